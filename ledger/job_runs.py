"""When each periodic job last ran, in any process."""

import sqlmodel
from sqlalchemy import Connection

from onceward.ledger import tables
from onceward.ledger.database import Database
from onceward.ledger.tables import JobRow

RECONCILER = "reconciler"
_MOVING = "ON CONFLICT (name) DO UPDATE SET at = excluded.at"


def record_run(database: Database, name: str, at: float | None = None) -> None:
    with database.writing() as (connection, now):
        now = now if at is None else at
        database.insert(connection, JobRow, [{"name": name, "at": now}], _MOVING)


def claim_run(database: Database, name: str, every: float) -> bool:
    """True for one process in each period."""
    with database.writing([f"turn:{name}"]) as (connection, now):
        if abs(now - last_runs(connection).get(name, 0)) < every:
            return False
        database.insert(connection, JobRow, [{"name": name, "at": now}], _MOVING)
        return True


def last_runs(connection: Connection) -> dict[str, float]:
    return {job.name: job.at for job in tables.load(connection, sqlmodel.select(JobRow))}
