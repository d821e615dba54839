"""One transaction, shared by the changes of many callers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, delete, func, select, update
from sqlalchemy.exc import DBAPIError

from onceward.core import events
from onceward.core.controls import Control, Target
from onceward.core.draft import Draft
from onceward.core.effects import EffectType
from onceward.core.events import Entry
from onceward.core.fold import apply
from onceward.core.record import Record
from onceward.core.values import MAX_NAME
from onceward.ledger import codec, tables
from onceward.ledger.controls import CONTROL_COLUMNS, control_from
from onceward.ledger.database import Database

# A live caller normally acts within this time, so the reconciler need not look sooner.
RECONCILER_GRACE = 2.0

_UPSERT = """
    ON CONFLICT (effect_id) DO UPDATE SET version = excluded.version, state = excluded.state,
        attention = excluded.attention, check_at = excluded.check_at, record = excluded.record
    WHERE onceward_effects.version < excluded.version
    RETURNING effect_id, number
"""


@dataclass(slots=True)
class Write:
    effect_id: str
    change: Callable[[Draft], Any]
    capped: EffectType | None = None
    """The effect's type, if the change may claim a send that counts against a rate cap."""

    @property
    def locks(self) -> tuple[str, ...]:
        return (self.effect_id, f"cap:{self.capped.name}") if self.capped else (self.effect_id,)


@dataclass(slots=True)
class Raised:
    error: Exception


@dataclass(slots=True)
class _Effect:
    record: Record
    stored: str | None = None
    number: int | None = None
    entries: list[Entry] = field(default_factory=list)
    new_payloads: dict[str, str] = field(default_factory=dict)


class Batch:
    """Reads what the changes need in a few statements, runs them in order, and writes the sum."""

    def __init__(
        self, database: Database, connection: Connection, now: float, writes: Sequence[Write]
    ) -> None:
        self._database, self._connection, self._now = database, connection, now
        self._writes = writes
        self._periods = {
            write.capped.name: write.capped.rate_cap.period
            for write in writes
            if write.capped and write.capped.rate_cap
        }
        self._sends: dict[str, tuple[int, float]] = {}
        self._new_sends: list[dict[str, Any]] = []
        self._controls: dict[tuple[Target, str], list[Control]] | None = None
        self._payloads: dict[tuple[int | None, str], str] | None = None
        ids = list({write.effect_id: None for write in writes})
        query = "SELECT effect_id, number, record FROM onceward_effects WHERE effect_id {wanted}"
        self._effects = {
            effect_id: _Effect(codec.decode_record(stored), stored, number)
            for effect_id, number, stored in database.select(connection, query, ids)
        }

    def run(self) -> list[Any]:
        """Each change's result, or `Raised`. A change that raises leaves no trace."""
        results = [self._run(write) for write in self._writes]
        if changed := [effect for effect in self._effects.values() if effect.entries]:
            self._store(changed)
        return results

    @property
    def changes(self) -> list[tuple[Record, list[Entry]]]:
        return [(each.record, each.entries) for each in self._effects.values() if each.entries]

    def _run(self, write: Write) -> Any:
        effect = self._effects.get(write.effect_id)
        if effect is None:
            effect = self._effects[write.effect_id] = _Effect(Record.blank(write.effect_id))
        draft = Draft(effect.record, self._now, self)
        try:
            result = write.change(draft)
        except Exception as error:
            if isinstance(error, DBAPIError):  # The whole transaction is over.
                raise
            stored = effect.stored
            effect.record = codec.decode_record(stored) if stored else Record.blank(write.effect_id)
            for entry in effect.entries:
                apply(effect.record, entry.event, entry.at)
            return Raised(error)
        effect.entries += draft.entries
        effect.new_payloads |= draft.payloads
        if write.capped and any(isinstance(e.event, events.Claimed) for e in draft.entries):
            count, oldest = self.recent_sends(write.capped.name)
            self._sends[write.capped.name] = (count + 1, oldest)
            self._new_sends.append({"effect_type": write.capped.name, "at": self._now})
        return result

    def controls(self, target: Target, name: str) -> list[Control]:
        binding = "(lifted_at IS NULL OR kind = 'restore')"
        query = f"SELECT {CONTROL_COLUMNS} FROM onceward_controls WHERE {binding} AND "
        if self._controls is None:
            # Orders on single effects, grants and branches can be many; the others are few.
            few = "target IN ('all', 'type', 'scope', 'destination')"
            both = f"{query} {few} UNION ALL {query} target = 'effect' AND name {{wanted}}"
            ids = [write.effect_id for write in self._writes]
            self._controls = {}
            for control in map(control_from, self._database.select(self._connection, both, ids)):
                self._controls.setdefault((control.target, control.name), []).append(control)
        if target in (Target.GRANT, Target.BRANCH) and (target, name) not in self._controls:
            query += f"target = '{target}' AND name {{wanted}}"
            rows = self._database.select(self._connection, query, [name])
            self._controls[target, name] = [control_from(row) for row in rows]
        return self._controls.get((target, name), [])

    def recent_sends(self, effect_type: str) -> tuple[int, float]:
        if effect_type not in self._sends:
            sends, start = tables.sends.c, self._now - self._periods[effect_type]
            count, oldest = self._connection.execute(
                select(func.count(), func.min(sends.at)).where(
                    sends.effect_type == effect_type, sends.at > start
                )
            ).one()
            self._sends[effect_type] = (count, oldest or self._now)
        return self._sends[effect_type]

    def payload(self, effect_id: str, digest: str) -> str | None:
        effect = self._effects[effect_id]
        if digest in effect.new_payloads or effect.number is None:
            return effect.new_payloads.get(digest)
        if self._payloads is None:
            numbers = [each.number for each in self._effects.values() if each.number is not None]
            query = "SELECT effect, digest, body FROM onceward_payloads WHERE effect {wanted}"
            rows = self._database.select(self._connection, query, numbers)
            self._payloads = {(number, digest): body for number, digest, body in rows}
        return self._payloads.get((effect.number, digest))

    def _store(self, changed: list[_Effect]) -> None:
        database, connection = self._database, self._connection
        rows = [effect_row(effect.record, effect.entries[-1]) for effect in changed]
        stored = database.insert(connection, tables.effects, rows, _UPSERT)
        numbers = {row[0]: row[1] for row in stored}
        if len(numbers) != len(changed):
            raise RuntimeError("an effect changed while it was locked")
        history, payloads, keys, erased = [], [], [], []
        for effect in changed:
            number = numbers[effect.record.effect_id]
            history += [event_row(number, entry) for entry in effect.entries]
            payloads += [
                {"effect": number, "digest": digest, "body": body}
                for digest, body in effect.new_payloads.items()
            ]
            keys += [{"value": value, "effect": number} for value in _search_keys(effect)]
            if effect.stored and any(isinstance(e.event, events.Named) for e in effect.entries):
                # Not in the upsert, which would then rewrite this index at every change.
                row = update(tables.effects).where(tables.effects.c.number == number)
                connection.execute(row.values(destination=effect.record.destination))
            if effect.record.erased:
                erased.append(number)
        for table, new, suffix in (
            (tables.events, history, ""),
            (tables.payloads, payloads, "ON CONFLICT DO NOTHING"),
            (tables.keys, keys, "ON CONFLICT DO NOTHING"),
            (tables.sends, self._new_sends, ""),
        ):
            for start in range(0, len(new), 2000):  # SQLite limits a statement's parameters.
                database.insert(connection, table, new[start : start + 2000], suffix)
        if erased:
            connection.execute(delete(tables.payloads).where(tables.payloads.c.effect.in_(erased)))
        for effect_type in {row["effect_type"] for row in self._new_sends}:
            sends, start_at = tables.sends.c, self._now - self._periods[effect_type]
            connection.execute(
                delete(tables.sends).where(sends.effect_type == effect_type, sends.at <= start_at)
            )


def effect_row(record: Record, last: Entry) -> dict[str, Any]:
    grace = 0 if isinstance(last.event, events.Signed) else RECONCILER_GRACE
    state, attention = record.state, record.attention
    return {
        "effect_id": record.effect_id,
        "version": record.version,
        "effect_type": record.subject.effect_type,
        "scope": record.subject.scope,
        "destination": record.destination,
        "state": state and state.value,
        "attention": attention and attention.value,
        "created_at": record.created_at,
        "check_at": last.at + grace if record.needs_reconciler else None,
        "record": codec.encode(record),
    }


def event_row(number: int, entry: Entry) -> dict[str, Any]:
    return {
        "effect": number,
        "version": entry.version,
        "at": entry.at,
        "state": entry.state and entry.state.value,
        "body": codec.encode(entry.event),
    }


def _search_keys(effect: _Effect) -> set[str]:
    record = effect.record
    keys = set(record.subject.identity.values()) if effect.number is None else set()
    if record.proof and record.proof.destination_id:
        keys.add(record.proof.destination_id[:MAX_NAME])
    return keys.union(id_[:MAX_NAME] for seen in record.seen.values() for id_ in seen.ids)
