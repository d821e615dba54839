"""Finding the effects that a new one may repeat, and remembering the names that types have had."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import combinations
from typing import TypeAlias

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, select
from sqlmodel import col

from onceward.core import values
from onceward.core.model import lookalikes
from onceward.core.model.effects import Intent
from onceward.core.model.lookalikes import Alias
from onceward.core.model.record import Record
from onceward.core.model.states import OPEN
from onceward.ledger import facts, search
from onceward.ledger.database import Database
from onceward.ledger.tables import EffectRow

Candidates: TypeAlias = dict[str, Record]
_KEYED = "SELECT value, effect FROM onceward_keys WHERE value {wanted}"


def alias_facts(intent: Intent) -> list[str]:
    """The facts that list its other names."""
    subject = intent.subject
    return [_aliases_of(subject.effect_type, scope) for scope in (subject.scope, None)]


class Lookalikes:
    """For the requests that may open an effect, within one transaction."""

    def __init__(self, intents: Iterable[Intent], held: Mapping[str, str]) -> None:
        self._keys: dict[str, list[str]] = {}
        self._searches: dict[str, list[search.Filter]] = {}
        self._by_key: dict[str, Candidates] = {}
        self.locks: set[str] = set()
        """For names with other fields. They are taken second, so none is named as a first is."""
        for intent in intents:
            subject = intent.subject
            self._keys[subject.effect_id] = [lookalikes.key_of(subject)]
            for name in alias_facts(intent):
                for alias in _decoded(held.get(name)):
                    self._add(intent, alias)

    def _add(self, intent: Intent, alias: Alias) -> None:
        subject, fields = intent.subject, values.loads(intent.payload) | intent.subject.identity
        scope = alias.scope or subject.scope
        spellings = {lookalikes.spelling(subject.identity.values())}
        same = [str(fields[it]) for it in alias.identity if fields.get(it) is not None]
        spare = [it for field, it in subject.identity.items() if field not in alias.identity]
        # A field that the request lacks may be one of its own under another name.
        choices = [*combinations(spare, len(alias.identity) - len(same))]
        for spelt in (lookalikes.spelling([*same, *more]) for more in choices):
            self._keys[subject.effect_id].append(lookalikes.key(alias.effect_type, scope, spelt))
            spellings.add(spelt)
        if alias.identity != tuple(sorted(subject.identity)):
            self.locks |= {f"alias {each}" for each in spellings}
        if not choices:  # Or it is gone, and one that remains must do.
            wanted = search.Filter(max(same + spare, key=len), None, alias.effect_type, scope)
            self._searches.setdefault(subject.effect_id, []).append(wanted)

    def read(self, database: Database, connection: Connection) -> dict[str, list[Candidates]]:
        """By effect id."""
        self._by_key = {key: {} for keys in self._keys.values() for key in keys}
        if self._by_key and (found := database.select(connection, _KEYED, [*self._by_key])):
            records = search.numbered(connection, {number for _, number in found})
            for key, number in sorted(found):
                self._by_key[key][records[number].effect_id] = records[number]
        return {
            effect_id: [*map(self._by_key.__getitem__, keys), *self._found(connection, effect_id)]
            for effect_id, keys in self._keys.items()
        }

    def _found(self, connection: Connection, effect_id: str) -> Iterator[Candidates]:
        for wanted in self._searches.get(effect_id, ()):
            yield {it.effect_id: it for it in search.find(connection, wanted, limit=1000).records}

    def note(self, record: Record) -> None:
        """So that the later requests of this transaction meet it."""
        if keys := self._keys.get(record.effect_id):
            self._by_key[keys[0]][record.effect_id] = record


def note_names(database: Database, queue: str, served: Mapping[str, Collection[Alias]]) -> None:
    """`served` is what each activity or destination of a worker sends.

    A name that has taken another's place there is an alias of it, in both directions, since
    workers with either may run side by side.
    """
    with database.writing(["names"]) as (connection, _):
        for place, given in served.items():
            now, stored = set(given), facts.get(connection, f"names {queue}\n{place}")
            before = set(_decoded(stored)) or _before_upgrade(connection, place, now)
            if gone := before - now:
                older = {it for name in gone for it in _linked(connection, name)}
                for new in now - before:
                    for old in (gone | older) - now:
                        _link(connection, database, new, old)
                        _link(connection, database, old, new)
            if before != now or not stored:
                facts.put(connection, database, f"names {queue}\n{place}", _encoded(now))


def stranded(connection: Connection) -> list[str]:
    """The ids of open effects whose type has been renamed, and is served on no queue."""

    def types_in(prefix: str) -> set[str]:
        stored = facts.starting(connection, prefix)
        listed = (text for name, text in stored.items() if not name.startswith("names \n"))
        return {it.effect_type for text in listed for it in _decoded(text)}

    if not (retired := types_in("aliases ") - types_in("names ")):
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
    found = _decoded(facts.get(connection, f"names \n{place}"))
    facts.remove(connection, f"names \n{place}")
    varying = {it.effect_type for it in now if it.scope is None}
    before = {replace(it, scope=None) if it.effect_type in varying else it for it in found}
    # One that was declared then is not new, although it has no effect yet.
    declared = json.loads(facts.get(connection, "types before names") or "[]")
    unused = {*declared} - {it.effect_type for it in found}
    return before | {it for it in now if it.effect_type in unused}


def _linked(connection: Connection, name: Alias) -> list[Alias]:
    return _decoded(facts.get(connection, _aliases_of(name.effect_type, name.scope)))


def _link(connection: Connection, database: Database, name: Alias, other: Alias) -> None:
    both = {*_linked(connection, name), other}
    facts.put(connection, database, _aliases_of(name.effect_type, name.scope), _encoded(both))


def _aliases_of(effect_type: str, scope: str | None) -> str:
    return f"aliases {effect_type}\n{scope or ''}"


def _encoded(names: Collection[Alias]) -> str:
    return msgspec.json.encode(sorted(names, key=repr)).decode()


def _decoded(text: str | None) -> list[Alias]:
    return msgspec.json.decode(text, type=list[Alias]) if text else []
