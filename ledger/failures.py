"""The background jobs that keep failing in any process, for `onceward doctor`."""

import msgspec
from sqlalchemy import Connection

from onceward.ledger import facts
from onceward.ledger.database import Database

FRESH = 30.0
"""A process that has not repeated its report for this long has gone."""
_PREFIX = "failing in "


class JobFailure(msgspec.Struct, frozen=True):
    job: str
    process: str
    count: int
    cause: str
    outage: bool
    """Something outside did not answer, which no restart of the process would mend."""


def publish(database: Database, process: str, failing: list[JobFailure]) -> None:
    with database.writing([_PREFIX]) as (connection, now):
        stale = [name for name, (at, _) in _reports(connection).items() if at < now - FRESH]
        facts.remove(connection, *stale, _PREFIX + process)
        if failing:
            report = msgspec.json.encode((now, failing)).decode()
            facts.put(connection, database, _PREFIX + process, report)


def current(connection: Connection, now: float) -> list[JobFailure]:
    return [it for at, some in _reports(connection).values() if at >= now - FRESH for it in some]


def _reports(connection: Connection) -> dict[str, tuple[float, list[JobFailure]]]:
    return {
        name: msgspec.json.decode(text, type=tuple[float, list[JobFailure]])
        for name, text in facts.starting(connection, _PREFIX).items()
    }
