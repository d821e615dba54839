"""Storing breakers: one fact for each destination that has any."""

from collections.abc import Mapping
from typing import TypeAlias

import msgspec
from sqlalchemy import Connection

from onceward.core.model.breakers import Breaker, Tripped
from onceward.core.model.callers import Signature
from onceward.core.model.controls import Control, ControlKind, Target
from onceward.ledger import controls, facts
from onceward.ledger.database import Database

PREFIX = "breaker "
Breakers: TypeAlias = dict[tuple[str, str], Breaker]


def decoded(held: Mapping[str, str]) -> Breakers:
    return {
        (name.removeprefix(PREFIX), account): breaker
        for name, text in held.items()
        if name.startswith(PREFIX)
        for account, breaker in msgspec.json.decode(text, type=dict[str, Breaker]).items()
    }


def store(connection: Connection, database: Database, destination: str, known: Breakers) -> None:
    name = PREFIX + destination
    kept = {at: it for (to, at), it in known.items() if to == destination and it != Breaker()}
    if kept:
        facts.put(connection, database, name, msgspec.json.encode(kept).decode())
    else:
        facts.remove(connection, name)


def read(connection: Connection) -> Breakers:
    return decoded(facts.starting(connection, PREFIX))


def tripped(connection: Connection) -> Breakers:
    found = read(connection)
    return {place: it for place, it in sorted(found.items()) if isinstance(it.phase, Tripped)}


def close(database: Database, destination: str, by: Signature) -> bool:
    """False if none was open. The decision is kept, as a pause that was lifted."""
    with database.writing([PREFIX + destination]) as (connection, now):
        opened = {place: it for place, it in tripped(connection).items() if place[0] == destination}
        if opened:
            store(connection, database, destination, {})
        for breaker in opened.values():
            cause = Signature("the breaker", breaker.reason)
            control = Control(
                ControlKind.PAUSE, Target.DESTINATION, destination, cause, breaker.since, now
            )
            controls.record(connection, control, by)
    return bool(opened)
