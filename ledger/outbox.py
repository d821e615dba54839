"""Requests that are made inside an application's own transaction.

That transaction may stay open for long, so it writes a row of its own and locks no effect.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from sqlalchemy import Connection, delete, func, insert, inspect, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, scoped_session
from sqlmodel import col

from onceward.core.errors import ConfigError, InvalidEffect, WrongLedger
from onceward.core.model.effects import Intent
from onceward.core.model.events import Bound
from onceward.core.model.identity import CASELESS
from onceward.core.model.record import Record
from onceward.core.model.states import State
from onceward.ledger import fence, rows
from onceward.ledger.database import Database, schema_seen
from onceward.ledger.tables import EffectRow, OutboxRow, TypeRow

AppTransaction: TypeAlias = Connection | Session
_NO_LEDGER = "this database has no ledger of this release; start a worker on it, or name its schema"


def schema_of(given: AppTransaction, named: str | None) -> str | None:
    return schema_seen(_reach(given, None)[0], named)


def bound(given: AppTransaction, intent: Intent, schema: str | None) -> tuple[Record, str | None]:
    """As much of the effect's record as shows a conflict, and its type's salt as that is stored.

    Refuses what no worker would take.
    """
    connection, options = _reach(given, schema)
    if not inspect(connection).has_table("onceward_inbox", options["schema_translate_map"][None]):
        raise ConfigError(_NO_LEDGER)
    subject = intent.subject
    # Every column, since naming one that an older ledger lacks would abort the transaction.
    row = select(text("*")).select_from(TypeRow).where(col(TypeRow.name) == subject.effect_type)
    declared = connection.execute(row, execution_options=options).mappings().first()
    if declared is None or sorted(subject.identity) != [
        it.removesuffix(CASELESS) for it in json.loads(declared["identity"])
    ]:
        raise InvalidEffect(
            "type", f"no worker has declared {subject.effect_type} with this identity"
        )
    if "salt" not in declared:
        raise ConfigError(_NO_LEDGER)
    query = select(col(EffectRow.state), col(EffectRow.record))
    query = query.where(col(EffectRow.effect_id) == subject.effect_id)
    record = Record.blank(subject.effect_id)
    for state, stored in connection.execute(query, execution_options=options):
        if state and (material := rows.outline(stored).material) is not None:
            record.state, record.binding = State(state), Bound("", material)
    return record, declared["salt"]


def put(given: AppTransaction, effect_type: str, request: str, schema: str | None) -> None:
    connection, options = _reach(given, schema)
    row = {"effect_type": effect_type, "request": request}
    try:
        connection.execute(insert(OutboxRow).values(row), execution_options=options)
    except DBAPIError as error:
        # SQLite's refusal is an IntegrityError, which an application may take for a duplicate.
        if (reason := str(error.orig)).startswith(fence.REFUSAL):
            raise WrongLedger(reason.splitlines()[0]) from None
        raise


def _reach(given: AppTransaction, schema: str | None) -> tuple[Connection, dict[str, Any]]:
    connection = given.connection() if isinstance(given, Session | scoped_session) else given
    if not isinstance(connection, Connection):
        raise ConfigError(
            f"accept takes a SQLAlchemy connection or session, not {type(given).__name__}"
        )
    return connection, {"schema_translate_map": {None: schema}}


def waiting(
    connection: Connection, types: Collection[str], after: int, limit: int
) -> dict[int, str]:
    """Each row's text, by its number."""
    query = select(col(OutboxRow.number), col(OutboxRow.request)).where(
        col(OutboxRow.number) > after, col(OutboxRow.effect_type).in_(types)
    )
    return {
        row[0]: row[1]
        for row in connection.execute(query.order_by(col(OutboxRow.number)).limit(limit))
    }


def count(connection: Connection) -> int:
    return connection.execute(select(func.count()).select_from(OutboxRow)).scalar_one()


def remove(database: Database, taken: Mapping[int, str]) -> None:
    with database.writing() as (connection, _):
        # By its text too: SQLite gives the number of a removed row to the next.
        same = (
            col(OutboxRow.number).in_(list(taken)),
            col(OutboxRow.request).in_(list(taken.values())),
        )
        connection.execute(delete(OutboxRow).where(*same))
