"""One transaction, shared by the changes of many callers."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sqlalchemy import Connection, delete, update
from sqlmodel import col

from onceward.core.errors import SendsHeld
from onceward.core.model import events, lookalikes
from onceward.core.model.events import Entry
from onceward.core.model.fold import apply
from onceward.core.model.record import Record, Source
from onceward.core.model.states import OPEN, Attention, Hold
from onceward.core.model.stored import FORMAT
from onceward.core.protocol import pruning, reversal
from onceward.core.protocol.next_actions import Claim, Result
from onceward.core.protocol.transaction import NotDecoded, Transaction
from onceward.ledger import alerts, keys, rows, tombstones, witnesses
from onceward.ledger.codec import LATE, Codec, Memo, Needed, is_encoded, is_late, is_lost
from onceward.ledger.database import Database
from onceward.ledger.shared import ReadSet, Shared, Work
from onceward.ledger.tables import EffectRow, EventRow, KeyRow, PayloadRow, TombstoneRow
from onceward.ledger.watermarks import KnownWatermarks

# An owner normally acts within this time, so the reconciler need not look sooner.
RECONCILER_GRACE = 2.0
RECONCILER_GRACE_HELD = 6.0
"""For what an outage holds, whose driver starts later."""
_PLAIN = ReadSet()

_UPSERT = """
    ON CONFLICT (effect_id) DO UPDATE SET version = excluded.version, state = excluded.state,
        attention = excluded.attention, visit_at = excluded.visit_at, record = excluded.record,
        witness = excluded.witness, witness_at = excluded.witness_at
    WHERE onceward_effects.version <= excluded.version
    RETURNING effect_id, number
"""
_FILLING = f"""
    ON CONFLICT (effect, digest) DO UPDATE SET body = excluded.body
    WHERE substr(onceward_payloads.body, 1, {len(LATE)}) = '{LATE}'
"""
# The last row gives the next number, if the highest is a tombstone's: SQLite would use that again.
_TOMBSTONES = f"""
    SELECT {", ".join(tombstones.COLUMN_NAMES)} FROM onceward_stubs
    WHERE short {{wanted}} UNION ALL SELECT (
        SELECT max(number) + 1 FROM onceward_stubs
        WHERE number > (SELECT coalesce(max(number), 0) FROM onceward_effects)
    ), NULL, NULL, NULL, NULL, NULL
"""


@dataclass(slots=True)
class Write:
    effect_id: str
    change: Callable[[Transaction], Any]
    read_set: ReadSet = _PLAIN
    memo: Memo = field(default_factory=Memo)

    @property
    def locks(self) -> list[str]:
        names = [self.effect_id]
        if capped := self.read_set.capped:
            names.append(f"cap:{capped}")
        if intent := self.read_set.intent:  # So that of two look-alikes, one sees the other.
            names.append(lookalikes.spelling(intent.subject.identity.values()))
        return names


class Linked(Exception):
    """Some effects reverse others, so the transaction must begin again with those locked too."""

    def __init__(self, effect_ids: set[str]) -> None:
        self.effect_ids = effect_ids


@dataclass(slots=True)
class _Effect:
    record: Record
    row: Sequence[Any] | None = None
    """As it was read, if it was there."""
    entries: list[Entry] = field(default_factory=list)
    payloads: dict[str, str] = field(default_factory=dict)
    """By digest, those that are plain, decoded or new."""
    bodies: dict[str, str] = field(default_factory=dict)
    """By digest, as they were read."""
    new_bodies: dict[str, str] = field(default_factory=dict)
    visit_at: float | None = None
    tombstone: tuple[Sequence[Any], Entry] | None = None
    """Its row and its one event, if it is pruned."""
    attention_before: Attention | None = field(init=False)

    def __post_init__(self) -> None:
        self.attention_before = self.record.attention

    @property
    def payload(self) -> str | None:
        return self.payloads.get(self.record.binding.digest) if self.record.binding else None

    @property
    def changed(self) -> bool:
        """It has new events, a new visit or a late payload, or its row is of an older format."""
        if self.tombstone:
            return any(pruning.must_be_stored(entry.event) for entry in self.entries)
        current = self.row is None or self.row[2].startswith(f'{{"format":{FORMAT},')
        late = any(is_late(self.bodies.get(digest, "")) for digest in self.new_bodies)
        return bool(self.entries or self.visit_at or late) or not current


class Batch:
    """Reads what the changes need in a few statements, runs them in order, and writes the sum."""

    def __init__(
        self,
        database: Database,
        connection: Connection,
        now: float,
        writes: Sequence[Write],
        linked: Collection[str],
        known: KnownWatermarks,
        codec: Codec,
    ) -> None:
        self._why_held = known.why_held(database.epoch)
        self._database, self._connection, self._now = database, connection, now
        self._writes, self._codec = writes, codec
        self.settled: list[Record] = []
        self._next_number: int | None = None
        self._effects = self._read_effects(linked)
        asking = [write.read_set.caller for write in writes]
        links = [it.reverses for it in (*(e.record for e in self._effects.values()), *asking) if it]
        if more := {link.effect_id for link in links if link} - {
            *linked,
            *(w.effect_id for w in writes),
        }:
            raise Linked(more)
        self._read_payloads()
        work: list[Work] = [(self._effects[id_].record, _PLAIN, None) for id_ in linked]
        for write in writes:
            effect = self._effects[write.effect_id]
            work.append((effect.record, write.read_set, effect.payload))
        self.shared = Shared(database, connection, now, known, codec, work)

    def run(self) -> list[Any]:
        """Each change's result, or its exception. A change that raises leaves no trace."""
        results = [self._run(write) for write in self._writes]
        if changed := [effect for effect in self._effects.values() if effect.changed]:
            self._store(changed)
        if alerting := [it.record for it in changed if it.record.attention != it.attention_before]:
            alerts.note(self._database, self._connection, alerting)
        self.shared.store()
        return results

    @property
    def changes(self) -> list[tuple[Record, list[Entry]]]:
        return [(each.record, each.entries) for each in self._effects.values() if each.entries]

    def _read_effects(self, linked: Collection[str]) -> dict[str, _Effect]:
        ids = list(dict.fromkeys([*(write.effect_id for write in self._writes), *linked]))
        query = "SELECT number, effect_id, record FROM onceward_effects WHERE effect_id {wanted}"
        found = {row[1]: row for row in self._database.select(self._connection, query, ids)}
        stored = rows.records(self._connection, found.values())
        effects = {
            id_: _Effect(stored.get(id_) or Record.blank(id_), found.get(id_)) for id_ in ids
        }
        if unseen := {id_ for id_ in ids if id_ not in found and tombstones.is_id(id_)}:
            listed = self._database.select(
                self._connection, _TOMBSTONES, [*map(tombstones.short, unseen)]
            )
            self._next_number = listed.pop([row[1] for row in listed].index(None))[0]
            for id_, row in tombstones.named(listed, unseen).items():
                record, entry = tombstones.read(row)
                effects[id_] = _Effect(record, tombstone=(row, entry))
        return effects

    def _read_payloads(self) -> None:
        wanted = {
            effect.row[0]: effect
            for write in self._writes
            if (effect := self._effects[write.effect_id]).row
            and (write.read_set.fields or effect.record.proof or self._codec.present)
        }
        if wanted:
            query = "SELECT effect, digest, body FROM onceward_payloads WHERE effect {wanted}"
            for number, digest, body in self._database.select(self._connection, query, [*wanted]):
                wanted[number].bodies[digest] = body
                if not is_encoded(body):
                    wanted[number].payloads[digest] = body
        for write in self._writes:
            effect, decoded = self._effects[write.effect_id], write.memo.decoded
            for digest, body in effect.bodies.items() if decoded else ():
                if text := decoded.get(body):
                    effect.payloads[digest] = text

    def _transaction(self, effect: _Effect, write: Write) -> Transaction:
        read_set, salt = write.read_set, write.read_set.salt
        if salt is None:
            effect_type, fetched = read_set.effect_type(effect.record), write.memo.salt
            salt = self.shared.salt(effect_type) if effect_type else fetched or ""
            if salt is None and fetched == "":  # No worker declares the type, so it can have none.
                salt = ""
        bodies = {} if read_set.without_codec else effect.bodies
        encoded = [digest for digest, body in bodies.items() if not is_lost(body, self._now)]
        shared = self.shared.shared
        return Transaction(effect.record, self._now, shared, effect.payloads, encoded, salt)

    def _bodies(self, effect: _Effect, write: Write, tx: Transaction) -> dict[str, str]:
        """What to store of the payloads that a change has added."""
        new = {
            digest: text
            for digest, text in tx.payloads.items()
            if is_late(effect.bodies.get(digest, LATE))
            and is_late(effect.new_bodies.get(digest, LATE))
            and (tx.entries or digest in effect.bodies)
        }
        if not (new and (self._codec.of_worker or (self._codec.present and tx.salt))):
            return new
        encoded = write.memo.encoded
        lacking = [text for text in new.values() if text not in encoded]
        if lacking and not write.read_set.without_codec:
            raise Needed(encode=lacking)
        return {digest: encoded.get(text, f"{LATE}{self._now}") for digest, text in new.items()}

    def _run(self, write: Write) -> Any:
        effect = self._effects[write.effect_id]
        tx, before = self._transaction(effect, write), effect.record.state
        effect_type = write.read_set.effect_type(effect.record)
        try:
            result = write.change(tx)
            if self._why_held and (
                isinstance(result, Claim)
                or write.read_set.checks_watermarks
                or (isinstance(result, Result) and result.withdrawn)
            ):
                raise SendsHeld(self._why_held)
            if tx.payloads and not effect_type and write.read_set.salt is write.memo.salt is None:
                named = effect.record.subject.effect_type  # Only now is its type known.
                if self.shared.salt(named) != "":
                    raise Needed(salt_of=named)
            effect.new_bodies |= self._bodies(effect, write, tx)
        except Exception as error:
            stored = rows.records(self._connection, [effect.row] if effect.row else [])
            rehydrated = tombstones.record(effect.tombstone[0]) if effect.tombstone else None
            effect.record = (
                rehydrated or stored.get(write.effect_id) or Record.blank(write.effect_id)
            )
            for entry in effect.entries:
                apply(effect.record, entry.event, entry.at)
            if not isinstance(error, NotDecoded):
                return error
            if error.digest is None:
                return Needed(salt_of=effect_type)
            return Needed(decode=[effect.bodies[error.digest]])
        effect.entries += tx.entries
        self.shared.note(tx, write.read_set)
        if tx.entries and tx.entries[-1].state not in (before, None, *OPEN):
            self.settled.append(effect.record)
        effect.payloads, effect.visit_at = tx.payloads, tx.visit_at or effect.visit_at
        if tx.entries and (link := effect.record.reverses):
            self._run(Write(link.effect_id, partial(reversal.follow, undoer=effect.record)))
        return result

    def _numbered(self, changed: list[_Effect], new: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The rows whose numbers are not left to the database. A tombstone keeps its own."""
        reusing, back = self._connection.dialect.name == "sqlite", []
        for effect, row in zip(changed, new, strict=True):
            if effect.tombstone:
                back.append(row.setdefault("number", effect.tombstone[0][0]))
            elif reusing and self._next_number and not effect.row:
                row["number"], self._next_number = self._next_number, None
        if back:
            self._connection.execute(delete(TombstoneRow).where(col(TombstoneRow.number).in_(back)))
        return [row for row in new if "number" in row]

    def _store(self, changed: list[_Effect]) -> None:
        database, connection = self._database, self._connection
        new = [_effect_row(effect, self._now) for effect in changed]
        numbered = self._numbered(changed, new)
        numbers: dict[str, int] = {}
        for some in (numbered, [row for row in new if "number" not in row]):
            numbers |= database.insert(connection, EffectRow, some, _UPSERT) if some else []
        if len(numbers) != len(changed):
            raise RuntimeError("an effect changed while it was locked")
        history, payloads, key_rows, erased = [], [], [], []
        for effect in changed:
            number = numbers[effect.record.effect_id]
            first = [effect.tombstone[1]] if effect.tombstone else []
            history += [_event_row(number, entry) for entry in (*first, *effect.entries)]
            payloads += [
                {"effect": number, "digest": digest, "body": body}
                for digest, body in effect.new_bodies.items()
            ]
            found_by = keys.of(effect.record, effect.entries, first=not effect.row)
            key_rows += [{"value": value, "effect": number} for value in found_by]
            if effect.row and any(isinstance(e.event, events.Named) for e in effect.entries):
                # Not in the upsert, which would then rewrite this index at every change.
                row = update(EffectRow).where(col(EffectRow.number) == number)
                connection.execute(row.values(destination=effect.record.destination))
            if effect.record.erased and not effect.record.given_result:
                erased.append(number)
        for table, new, suffix in (
            (EventRow, history, ""),
            (PayloadRow, payloads, _FILLING),
            (KeyRow, key_rows, "ON CONFLICT DO NOTHING"),
        ):
            for start in range(0, len(new), 2000):  # SQLite limits a statement's parameters.
                database.insert(connection, table, new[start : start + 2000], suffix)
        if erased:
            connection.execute(delete(PayloadRow).where(col(PayloadRow.effect).in_(erased)))


def _effect_row(effect: _Effect, now: float) -> dict[str, Any]:
    record = effect.record
    sends, proof = record.witness, record.proof
    # What a probe has found needs no time to show, and may have been found long after its send.
    shown_at = sends and proof and (proof.at if proof.source is Source.REPLY else sends.first_at)
    urgent = any(
        isinstance(entry.event, events.Signed | events.Notified) for entry in effect.entries
    )
    state, attention, visit_at = record.state, record.attention, effect.visit_at
    if effect.entries or visit_at is None:
        grace = RECONCILER_GRACE_HELD if record.hold is Hold.BREAKER else RECONCILER_GRACE
        visit_at = now + (0 if urgent else grace)
    return {
        "effect_id": record.effect_id,
        "version": record.version,
        "effect_type": record.subject.effect_type,
        "scope": record.subject.scope,
        "destination": record.destination,
        "state": state and state.value,
        "attention": attention and attention.value,
        "created_at": record.created_at,
        "visit_at": visit_at if record.needs_reconciler and visit_at < math.inf else None,
        "record": rows.encode(record),
        "witness": sends and witnesses.place(record.destination, sends.account),
        "witness_at": shown_at,
    }


def _event_row(number: int, entry: Entry) -> dict[str, Any]:
    return {
        "effect": number,
        "version": entry.version,
        "at": entry.at,
        "state": entry.state and entry.state.value,
        "body": rows.encode(entry.event),
    }
