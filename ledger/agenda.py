"""What the reconciler has to visit, which workflows it wakes, and when its jobs last ran."""

from collections.abc import Collection, Sequence

import sqlmodel
from sqlalchemy import Connection, bindparam, delete, select, text
from sqlmodel import col

from onceward.core.model.record import Record
from onceward.core.model.states import OPEN, Attention
from onceward.ledger import rows, tables
from onceward.ledger.database import Database
from onceward.ledger.tables import EffectRow, JobRow, WaiterRow

RECONCILER = "reconciler"

# Built once, since building a query costs more than running one of these.
_DUE = (
    select(*rows.RECORD_COLUMNS)
    # The concatenation keeps the planner off the index on type, which may match every row.
    .where(
        (col(EffectRow.effect_type) + "").in_(bindparam("types")),
        col(EffectRow.visit_at) <= bindparam("now"),
    )
    .order_by(col(EffectRow.visit_at))
    .limit(bindparam("most"))
)
# Whether a waiter has what it waits for.
_ANSWERED = f"""(
    SELECT state FROM onceward_effects WHERE effect_id = onceward_waiters.effect_id
    AND coalesce(attention, '') <> '{Attention.RESULT}'
) NOT IN ({", ".join(f"'{state}'" for state in OPEN)})"""
_MOVING = "ON CONFLICT (name) DO UPDATE SET at = excluded.at"
_WAITERS = select(WaiterRow).where(col(WaiterRow.effect_id).in_(bindparam("ids")))


def due(connection: Connection, types: Collection[str], now: float, limit: int) -> list[Record]:
    found = connection.execute(_DUE, {"types": [*types], "now": now, "most": limit})
    return list(rows.records(connection, found.all()).values())


def anything_due(connection: Connection, types: Collection[str], now: float) -> bool:
    forgotten = f"SELECT 1 FROM onceward_waiters WHERE asleep AND {_ANSWERED} LIMIT 1"
    return bool(due(connection, types, now, 1) or connection.scalar(text(forgotten)))


def mark(database: Database, name: str, at: float | None = None) -> None:
    with database.writing() as (connection, now):
        now = now if at is None else at
        database.insert(connection, JobRow, [{"name": name, "at": now}], _MOVING)


def take_turn(database: Database, name: str, every: float) -> bool:
    """True for one process in each period."""
    with database.writing([f"turn:{name}"]) as (connection, now):
        if abs(now - marks(connection).get(name, 0)) < every:
            return False
        database.insert(connection, JobRow, [{"name": name, "at": now}], _MOVING)
        return True


def marks(connection: Connection) -> dict[str, float]:
    return {job.name: job.at for job in tables.load(connection, sqlmodel.select(JobRow))}


_DISMISS_SETTLED = f"DELETE FROM onceward_waiters WHERE {_ANSWERED} RETURNING workflow_id, asleep"


def enlist(database: Database, effect_ids: Sequence[str], workflow_id: str, asleep: bool) -> bool:
    """Returns whether anything changed. Only a sleeping workflow needs waking."""
    new = [
        {"effect_id": effect_id, "workflow_id": workflow_id, "asleep": asleep}
        for effect_id in sorted(set(effect_ids))
    ]
    suffix = (
        "ON CONFLICT (effect_id, workflow_id) DO UPDATE SET asleep = excluded.asleep "
        "WHERE excluded.asleep AND NOT onceward_waiters.asleep RETURNING effect_id"
    )
    with database.writing([f"waiter:{workflow_id}"]) as (connection, _):
        return bool(database.insert(connection, WaiterRow, new, suffix))


def workflows_of(connection: Connection, effect_ids: Sequence[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {effect_id: [] for effect_id in effect_ids}
    for row in connection.execute(_WAITERS, {"ids": effect_ids}):
        found[row.effect_id].append(row.workflow_id)
    return found


def sleepers(connection: Connection, effect_ids: Sequence[str] | None) -> list[str]:
    """The workflows asleep on these effects, or on any."""
    query = select(col(WaiterRow.workflow_id)).where(col(WaiterRow.asleep)).distinct()
    if effect_ids is not None:
        query = query.where(col(WaiterRow.effect_id).in_(effect_ids))
    return list(connection.scalars(query))


def dismiss_settled(database: Database) -> set[str]:
    """Forget the waiters of settled effects, and return those that were asleep."""
    with database.writing() as (connection, _):
        gone = database.execute(connection, _DISMISS_SETTLED)
        return {workflow_id for workflow_id, asleep in gone if asleep}


def dismiss(database: Database, workflow_ids: Sequence[str]) -> None:
    with database.writing() as (connection, _):
        connection.execute(delete(WaiterRow).where(col(WaiterRow.workflow_id).in_(workflow_ids)))
