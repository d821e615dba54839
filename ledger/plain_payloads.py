"""Fields and results that were stored before their type had a codec."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, select, update
from sqlmodel import col

from onceward.ledger import codec
from onceward.ledger.database import Database
from onceward.ledger.tables import EffectRow, PayloadRow

PAGE = 100


class Plain(NamedTuple):
    effect: int
    digest: str
    body: str


def page(connection: Connection, effect_type: str, after: int) -> tuple[list[Plain], int | None]:
    """Those of the next effects, and where the page after begins."""
    query = select(col(EffectRow.number)).where(
        col(EffectRow.effect_type) == effect_type, col(EffectRow.number) > after
    )
    numbers = connection.scalars(query.order_by(col(EffectRow.number)).limit(PAGE)).all()
    stored = select(col(PayloadRow.effect), col(PayloadRow.digest), col(PayloadRow.body)).where(
        col(PayloadRow.effect).in_(numbers), ~col(PayloadRow.body).startswith(codec.PREFIX)
    )
    found = [Plain(*row) for row in connection.execute(stored)]
    return found, numbers[-1] if len(numbers) == PAGE else None


def replace(database: Database, encoded: Sequence[Plain]) -> None:
    """One that has been erased or pruned meanwhile stays gone."""
    with database.writing() as (connection, _):
        for effect, digest, body in encoded:
            same = (col(PayloadRow.effect) == effect, col(PayloadRow.digest) == digest)
            connection.execute(update(PayloadRow).where(*same).values(body=body))
