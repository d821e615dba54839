"""Which workers are using the ledger, idle ones too."""

import msgspec
from sqlalchemy import Connection

from onceward.ledger import facts, fence
from onceward.ledger.database import Database

FRESH = 30.0
"""A worker that has not renewed its lease for this long has gone."""
_PREFIX = "worker "


class Lease(msgspec.Struct, frozen=True):
    process: str
    until: float


def renew(database: Database, key: str, process: str) -> None:
    with database.writing([_PREFIX]) as (connection, now):
        fence.require_none(connection)
        if expired := [name for name, it in _leases(connection).items() if it.until <= now]:
            facts.remove(connection, *expired)
        lease = msgspec.json.encode(Lease(process, now + FRESH)).decode()
        facts.put(connection, database, _PREFIX + key, lease)


def release(database: Database, key: str) -> None:
    with database.writing([_PREFIX]) as (connection, _):
        facts.remove(connection, _PREFIX + key)


def current(connection: Connection, now: float) -> list[Lease]:
    return [it for it in _leases(connection).values() if it.until > now]


def _leases(connection: Connection) -> dict[str, Lease]:
    found = facts.starting(connection, _PREFIX)
    return {name: msgspec.json.decode(text, type=Lease) for name, text in found.items()}
