"""Which workflows drive which open effects."""

from collections.abc import Sequence

from sqlalchemy import Connection, select

from onceward.ledger import tables
from onceward.ledger.database import Database

_row = tables.waiters.c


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
        return bool(database.insert(connection, tables.waiters, rows, suffix).all())


def workflows_of(connection: Connection, effect_id: str) -> list[str]:
    return list(connection.scalars(select(_row.workflow_id).where(_row.effect_id == effect_id)))
