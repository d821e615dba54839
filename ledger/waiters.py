"""The workflows that wait for each effect, so that they can be woken."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, delete, select, text
from sqlmodel import col

from onceward.core.model.states import OPEN, Attention
from onceward.ledger.database import Database
from onceward.ledger.tables import WaiterRow

# Whether a waiter has what it waits for.
_ANSWERED = f"""(
    SELECT state FROM onceward_effects WHERE effect_id = onceward_waiters.effect_id
    AND coalesce(attention, '') <> '{Attention.RESULT}'
) NOT IN ({", ".join(f"'{state}'" for state in OPEN)})"""
_WAITERS = select(WaiterRow).where(col(WaiterRow.effect_id).in_(bindparam("ids")))
_DISMISS_SETTLED = f"DELETE FROM onceward_waiters WHERE {_ANSWERED} RETURNING workflow_id, asleep"


def add_waiter(
    database: Database, effect_ids: Sequence[str], workflow_id: str, asleep: bool
) -> bool:
    """Returns whether anything changed. Only a sleeping workflow needs waking."""
    new = [
        {"effect_id": effect_id, "workflow_id": workflow_id, "asleep": asleep}
        for effect_id in sorted(set(effect_ids))
    ]
    suffix = (
        "ON CONFLICT (effect_id, workflow_id) DO UPDATE SET asleep = excluded.asleep "
        "WHERE excluded.asleep AND NOT onceward_waiters.asleep"
    )
    with database.writing([f"waiter:{workflow_id}"]) as (connection, _):
        return database.insert(connection, WaiterRow, new, suffix) > 0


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


def remove_settled_waiters(database: Database) -> set[str]:
    """Forget the waiters of settled effects, and return those that were asleep."""
    with database.writing() as (connection, _):
        gone = database.execute(connection, _DISMISS_SETTLED)
        return {workflow_id for workflow_id, asleep in gone if asleep}


def remove_waiters(database: Database, workflow_ids: Sequence[str]) -> None:
    with database.writing() as (connection, _):
        connection.execute(delete(WaiterRow).where(col(WaiterRow.workflow_id).in_(workflow_ids)))


def any_to_wake(connection: Connection) -> bool:
    """Whether a workflow still sleeps although its effect has settled."""
    query = f"SELECT 1 FROM onceward_waiters WHERE asleep AND {_ANSWERED} LIMIT 1"
    return bool(connection.scalar(text(query)))
