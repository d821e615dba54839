"""Finding the effects that a new one may repeat."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from typing import TypeAlias

from sqlalchemy import Connection

from onceward.core import values
from onceward.core.model import lookalikes
from onceward.core.model.effects import Intent
from onceward.core.model.lookalikes import Alias
from onceward.core.model.record import Record
from onceward.ledger import renames, search
from onceward.ledger.database import Database

Candidates: TypeAlias = dict[str, Record]
_KEYED = "SELECT value, effect FROM onceward_keys WHERE value {wanted}"


class Lookalikes:
    """For the requests that may open an effect, within one transaction."""

    def __init__(self, opening: Iterable[tuple[Intent, str]], held: Mapping[str, str]) -> None:
        """Each comes with its own key."""
        self._keys: dict[str, list[str]] = {}
        self._searches: dict[str, list[search.Filter]] = {}
        self._by_key: dict[str, Candidates] = {}
        self.locks: set[str] = set()
        """For names with other fields. They are taken second, so none is named as a first is."""
        self._renamed = any(name.startswith(renames.ALIASES) for name in held)
        for intent, key in opening:
            self._keys[intent.subject.effect_id] = [key]
            for name in renames.alias_facts(intent.subject) if self._renamed else ():
                for alias in renames.decoded(held.get(name)):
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

    def read(
        self, database: Database, connection: Connection, *, any_key: bool
    ) -> dict[str, list[Candidates]]:
        """By effect id. `any_key` is false if the ledger has none of their own keys."""
        self._by_key = {key: {} for keys in self._keys.values() for key in keys}
        asks = self._by_key and (any_key or self._renamed)
        if asks and (found := database.select(connection, _KEYED, [*self._by_key])):
            records = search.numbered(connection, {number for _, number in found})
            for key, number in sorted(found):
                self._by_key[key][records[number].effect_id] = records[number]
        groups = {id_: [*map(self._by_key.__getitem__, keys)] for id_, keys in self._keys.items()}
        for effect_id in self._searches:
            groups[effect_id] += self._found(connection, effect_id)
        return groups

    def _found(self, connection: Connection, effect_id: str) -> Iterator[Candidates]:
        for wanted in self._searches[effect_id]:
            yield {it.effect_id: it for it in search.find(connection, wanted, limit=1000).records}

    def note(self, record: Record) -> None:
        """So that the later requests of this transaction meet it."""
        if keys := self._keys.get(record.effect_id):
            self._by_key[keys[0]][record.effect_id] = record
