"""Effects that are known to exist, on which a probe can be tried."""

from collections.abc import Callable, Collection

import msgspec
from sqlalchemy import Connection, select
from sqlmodel import col

from onceward.core.model.identity import Subject
from onceward.core.model.stored import Frozen
from onceward.ledger import facts, history
from onceward.ledger.database import Database
from onceward.ledger.history import History
from onceward.ledger.tables import EffectRow


def place(destination: str, account: str) -> str:
    return f"{destination}\n{account}".rstrip("\n")


class Sample(Frozen, frozen=True):
    """An object that `onceward verify` made and found. It is no effect of the ledger's."""

    subject: Subject
    stamp: str
    payload: str
    sent_at: float


def keep_sample(database: Database, where: str, sample: Sample) -> None:
    with database.writing() as (connection, _):
        facts.put(connection, database, f"witness {where}", msgspec.json.encode(sample).decode())


def sample(connection: Connection, where: str) -> Sample | None:
    stored = facts.get(connection, f"witness {where}")
    return msgspec.json.decode(stored, type=Sample) if stored else None


def regrouped(
    connection: Connection, destination: str, belongs: Callable[[str], bool]
) -> list[str]:
    """Other places, whose latest witnesses have scopes that now belong to an account."""
    query = select(col(EffectRow.witness), col(EffectRow.scope)).where(
        col(EffectRow.destination) == destination
    )
    found = connection.execute(query.order_by(col(EffectRow.number).desc()).limit(500))
    return sorted({where for where, scope in found if where is not None and belongs(scope)})


def newest(
    connection: Connection, where: str, types: Collection[str], before: float, limit: int
) -> list[History]:
    query = select(col(EffectRow.number), col(EffectRow.effect_id)).where(
        col(EffectRow.witness) == where
    )
    query = query.where(
        col(EffectRow.witness_at) <= before, (col(EffectRow.effect_type) + "").in_(types)
    )
    ids = dict(
        connection.execute(query.order_by(col(EffectRow.witness_at).desc()).limit(limit)).all()
    )
    return [it for it in history.histories(connection, ids).values() if it.record.witness]
