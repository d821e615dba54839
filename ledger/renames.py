"""The names that effect types have had, so that a renamed type still meets its old effects."""

import json
from collections.abc import Collection, Mapping

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, select
from sqlmodel import col

from onceward.core.model.identity import Subject
from onceward.core.model.lookalikes import Alias
from onceward.core.model.states import OPEN
from onceward.ledger import facts
from onceward.ledger.database import Database
from onceward.ledger.tables import EffectRow

ALIASES = "aliases "


def alias_facts(subject: Subject) -> tuple[str, str]:
    """The facts that list its other names."""
    return _aliases_of(subject.effect_type, subject.scope), _aliases_of(subject.effect_type, None)


def note_names(database: Database, queue: str, served: Mapping[str, Collection[Alias]]) -> None:
    """`served` is what each activity or destination of a worker sends.

    A name that has taken another's place there is an alias of it, in both directions, since
    workers with either may run side by side.
    """
    with database.writing(["names"]) as (connection, _):
        for place, given in served.items():
            now, stored = set(given), facts.get(connection, f"names {queue}\n{place}")
            before = set(decoded(stored)) or _before_upgrade(connection, place, now)
            if gone := before - now:
                older = {it for name in gone for it in _linked(connection, name)}
                for new in now - before:
                    for old in (gone | older) - now:
                        _link(connection, database, new, old)
                        _link(connection, database, old, new)
            if before != now or not stored:
                facts.put(connection, database, f"names {queue}\n{place}", _encoded(now))


def open_under_old_names(connection: Connection) -> list[str]:
    """The ids of open effects whose type has been renamed, and is served on no queue."""

    def types_in(prefix: str) -> set[str]:
        stored = facts.starting(connection, prefix)
        listed = (text for name, text in stored.items() if not name.startswith("names \n"))
        return {it.effect_type for text in listed for it in decoded(text)}

    if not (retired := types_in(ALIASES) - types_in("names ")):
        return []
    open_ = col(EffectRow.state).in_([state.value for state in OPEN])
    return [
        *connection.scalars(
            select(col(EffectRow.effect_id)).where(
                open_, (col(EffectRow.effect_type) + "").in_(retired)
            )
        )
    ]


def _before_upgrade(connection: Connection, place: str, now: Collection[Alias]) -> set[Alias]:
    """Format 2 noted no queues, so what the migration found goes to the first that asks."""
    found = decoded(facts.get(connection, f"names \n{place}"))
    facts.remove(connection, f"names \n{place}")
    varying = {it.effect_type for it in now if it.scope is None}
    before = {replace(it, scope=None) if it.effect_type in varying else it for it in found}
    # One that was declared then is not new, although it has no effect yet.
    declared = json.loads(facts.get(connection, "types before names") or "[]")
    unused = {*declared} - {it.effect_type for it in found}
    return before | {it for it in now if it.effect_type in unused}


def _linked(connection: Connection, name: Alias) -> list[Alias]:
    return decoded(facts.get(connection, _aliases_of(name.effect_type, name.scope)))


def _link(connection: Connection, database: Database, name: Alias, other: Alias) -> None:
    both = {*_linked(connection, name), other}
    facts.put(connection, database, _aliases_of(name.effect_type, name.scope), _encoded(both))


def _aliases_of(effect_type: str, scope: str | None) -> str:
    return f"{ALIASES}{effect_type}\n{scope or ''}"


def _encoded(names: Collection[Alias]) -> str:
    return msgspec.json.encode(sorted(names, key=repr)).decode()


def decoded(text: str | None) -> list[Alias]:
    return msgspec.json.decode(text, type=list[Alias]) if text else []
