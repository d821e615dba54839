"""Which workflows drive which open effects."""

from collections.abc import Sequence

from sqlalchemy import Connection, delete, select

from onceward.core.states import OPEN
from onceward.ledger import tables
from onceward.ledger.database import Database

_row = tables.waiters.c
_DISMISS_SETTLED = f"""
    DELETE FROM onceward_waiters WHERE (
        SELECT state FROM onceward_effects WHERE effect_id = onceward_waiters.effect_id
    ) NOT IN ({", ".join(f"'{state}'" for state in OPEN)})
    RETURNING workflow_id, asleep
"""


def enlist(database: Database, effect_ids: Sequence[str], workflow_id: str, asleep: bool) -> bool:
    """Returns whether anything changed. Only a sleeping workflow needs waking."""
    rows = [
        {"effect_id": effect_id, "workflow_id": workflow_id, "asleep": asleep}
        for effect_id in sorted(set(effect_ids))
    ]
    suffix = (
        "ON CONFLICT (effect_id, workflow_id) DO UPDATE SET asleep = excluded.asleep "
        "WHERE excluded.asleep AND NOT onceward_waiters.asleep RETURNING effect_id"
    )
    with database.writing([f"waiter:{workflow_id}"]) as (connection, _):
        return bool(database.insert(connection, tables.waiters, rows, suffix))


def workflows_of(connection: Connection, effect_ids: Sequence[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {effect_id: [] for effect_id in effect_ids}
    for row in connection.execute(select(tables.waiters).where(_row.effect_id.in_(effect_ids))):
        found[row.effect_id].append(row.workflow_id)
    return found


def sleepers(connection: Connection, effect_ids: Sequence[str] | None) -> list[str]:
    """The workflows asleep on these effects, or on any."""
    query = select(_row.workflow_id).where(_row.asleep).distinct()
    if effect_ids is not None:
        query = query.where(_row.effect_id.in_(effect_ids))
    return list(connection.scalars(query))


def dismiss_settled(database: Database) -> set[str]:
    """Forget the waiters of settled effects, and return those that were asleep."""
    with database.writing() as (connection, _):
        gone = database.execute(connection, _DISMISS_SETTLED)
        return {workflow_id for workflow_id, asleep in gone if asleep}


def dismiss(database: Database, workflow_ids: Sequence[str]) -> None:
    with database.writing() as (connection, _):
        connection.execute(delete(tables.waiters).where(_row.workflow_id.in_(workflow_ids)))
