"""One transaction, shared by the changes of many callers."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, get_args

from msgspec import Struct, field
from sqlalchemy import Connection, delete, update
from sqlmodel import col

from onceward.core.errors import SendsHeld
from onceward.core.model import events, lookalikes
from onceward.core.model.events import Entry
from onceward.core.model.fold import apply
from onceward.core.model.record import Record, Source
from onceward.core.model.states import OPEN, UNHURRIED, Attention
from onceward.core.protocol import pruning, reversal
from onceward.core.protocol.next_actions import Claim, Result
from onceward.core.protocol.transaction import NotDecoded, Transaction
from onceward.core.rules import rule
from onceward.ledger import alerts, keys, reads, rows, tombstones, witnesses
from onceward.ledger.codec import LATE, Codec, Memo, Needed, is_encoded, is_late, is_lost
from onceward.ledger.database import Database, Insert
from onceward.ledger.shared import Needs, ReadSet, Shared
from onceward.ledger.tables import EffectRow, EventRow, KeyRow, PayloadRow, TombstoneRow
from onceward.ledger.watermarks import KnownWatermarks

# An owner normally acts within this time, so the reconciler need not look sooner.
RECONCILER_GRACE = 2.0
RECONCILER_GRACE_HELD = 6.0
"""For held effects, which wait for company before their shared driver starts."""
_PLAIN = ReadSet()
_URGENT = frozenset([*get_args(events.Action), events.Notified])

_UPSERT = """
    ON CONFLICT (number) DO UPDATE SET version = excluded.version, state = excluded.state,
        attention = excluded.attention, visit_at = excluded.visit_at, record = excluded.record,
        witness = excluded.witness, witness_at = excluded.witness_at
    WHERE onceward_effects.effect_id = excluded.effect_id
        AND onceward_effects.version <= excluded.version
"""
_FILLING = f"""
    ON CONFLICT (effect, digest) DO UPDATE SET body = excluded.body
    WHERE substr(onceward_payloads.body, 1, {len(LATE)}) = '{LATE}'
"""
_PAYLOADS = "SELECT effect, digest, body FROM onceward_payloads WHERE effect {wanted}"


class Write(Struct):
    effect_id: str
    change: Callable[[Transaction], Any]
    read_set: ReadSet = _PLAIN
    memo: Memo = field(default_factory=Memo)

    @property
    def locks(self) -> list[str]:
        read_set, names = self.read_set, [self.effect_id]
        if capped := read_set.capped:
            names.append(f"cap:{capped}")
        if intent := read_set.intent:  # So that of two look-alikes, one sees the other.
            names.append(lookalikes.spelling(intent.subject.identity.values()))
        for destination, id_ in filter(None, (*read_set.objects, read_set.receipt)):
            names.append(f"object {destination} {id_}")
        return names


class Linked(Exception):
    """Some effects reverse others, so the transaction must begin again with those locked too."""

    def __init__(self, effect_ids: set[str]) -> None:
        self.effect_ids = effect_ids


class _Effect(Struct):
    record: Record
    number: int
    row: reads.StoredEffect | None = None
    """As it was read, if it was there."""
    tombstone: tuple[Sequence[Any], Entry] | None = None
    """Its row and its one event, if it is pruned."""
    attention_before: Attention | None = None
    entries: list[Entry] = []
    payloads: dict[str, str] = {}
    """By digest, those that are plain, decoded or new."""
    bodies: dict[str, str] = {}
    """By digest, as they were read."""
    new_bodies: dict[str, str] = {}
    visit_at: float | None = None
    changes: int = 0
    claim: str | None = None
    """The token of a claim that was its only change, so that nobody else has its record."""

    @property
    def changed(self) -> bool:
        """It has new events, a new visit or a late payload, or its row is of an older format."""
        if self.tombstone:
            return any(pruning.must_be_stored(entry.event) for entry in self.entries)
        return bool(
            self.entries
            or self.visit_at
            or any(is_late(self.bodies.get(digest, "")) for digest in self.new_bodies)
            or (self.row and rows.is_outdated(self.row.record))
        )


class Batch:
    """Reads what the changes need, runs them in order, and writes the sum."""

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
        asked = [(id_, _PLAIN) for id_ in linked] + [(it.effect_id, it.read_set) for it in writes]
        # What each effect needs depends on its record. Most are new, or come with their claim.
        claims = {id_: read_set.claim for id_, read_set in asked if read_set.claim}
        records = {
            id_: claims[id_].record if id_ in claims else Record.blank(id_) for id_, _ in asked
        }
        needs = Needs([(records[id_], read_set) for id_, read_set in asked], known)
        found = reads.read(database, connection, records, needs.wanted)
        self._effects = self._read_effects(records, claims, found)
        if any(self._effects[id_].record is not record for id_, record in records.items()):
            needs = Needs([(self._effects[id_].record, it) for id_, it in asked], known)
            found = reads.read(database, connection, (), needs.wanted)
        links = {
            it.reverses.effect_id
            for record, read_set in needs.work
            for it in (record, read_set.caller)
            if it and it.reverses
        }
        if more := links - records.keys():
            raise Linked(more)
        payloads = self._read_payloads()
        self.shared = Shared(database, connection, now, known, codec, needs, found, payloads)

    def run(self) -> list[Any]:
        """Each change's result, or its exception. A change that raises leaves no trace."""
        results = [self._run(write) for write in self._writes]
        self._store([effect for effect in self._effects.values() if effect.changed])
        return results

    @property
    def changes(self) -> list[tuple[Record, list[Entry]]]:
        return [(each.record, each.entries) for each in self._effects.values() if each.entries]

    def _read_effects(
        self, expected: Mapping[str, Record], claims: Mapping[str, Claim], found: reads.LedgerState
    ) -> dict[str, _Effect]:
        stored = {row.effect_id: row for row in found.effects}
        unknown = [it for it in found.effects if not _is_current(claims.get(it.effect_id), it)]
        records = self._records(unknown)
        pruned = (
            tombstones.of(self._connection, expected.keys() - stored) if found.tombstones else {}
        )
        effects, numbers = {}, iter(found.numbers)
        for id_, record in expected.items():
            if row := stored.get(id_):
                effect = _Effect(records.get(id_, record), row.number, row)
            elif tombstone := pruned.get(id_):
                rehydrated, entry = tombstones.read(tombstone)
                effect = _Effect(rehydrated, tombstone[0], None, (tombstone, entry))
            else:  # A restore may have lost a claim.
                effect = _Effect(Record.blank(id_) if id_ in claims else record, next(numbers))
            effect.attention_before = effect.record.attention
            effects[id_] = effect
        return effects

    def _records(self, listed: Sequence[reads.StoredEffect]) -> dict[str, Record]:
        records = rows.records(self._connection, listed)
        for row in listed:  # Without its claim, an effect would look unsent.
            if row.effect_id not in records or records[row.effect_id].version != row.version:
                raise RuntimeError(f"effect {row.effect_id[:12]} has lost some of its events")
        return records

    def _read_payloads(self) -> dict[str, str]:
        """Returns the fields that stand, by effect id."""
        wanted = {
            effect.number: effect
            for write in self._writes
            if (effect := self._effects[write.effect_id]).row
            and (write.read_set.fields or effect.record.proof or self._codec.present)
        }
        if not wanted:
            return {}
        for number, digest, body in self._database.select(self._connection, _PAYLOADS, [*wanted]):
            wanted[number].bodies[digest] = body
            if not is_encoded(body):
                wanted[number].payloads[digest] = body
        for write in self._writes:
            effect, decoded = self._effects[write.effect_id], write.memo.decoded
            for digest, body in effect.bodies.items() if decoded else ():
                if text := decoded.get(body):
                    effect.payloads[digest] = text
        return {
            it.record.effect_id: it.payloads[binding.digest]
            for it in wanted.values()
            if (binding := it.record.binding) and binding.digest in it.payloads
        }

    def _transaction(self, effect: _Effect, write: Write) -> Transaction:
        read_set, salt = write.read_set, write.read_set.salt
        if salt is None:
            effect_type, fetched = read_set.effect_type(effect.record), write.memo.salt
            salt = self.shared.salt(effect_type) if effect_type else fetched or ""
            if salt is None and fetched == "":  # No worker declares the type, so it can have none.
                salt = ""
        encoded = []
        if effect.bodies and not read_set.without_codec:
            encoded = [it for it, body in effect.bodies.items() if not is_lost(body, self._now)]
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
        effect.changes, effect.claim = effect.changes + 1, None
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
            stored = self._records([effect.row] if effect.row else [])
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
        if effect.changes == 1 and isinstance(result, Claim):
            effect.claim = result.token
        self.shared.note(tx, write.read_set)
        if (state := effect.record.state) and state is not before and state not in OPEN:
            self.settled.append(effect.record)
        effect.payloads, effect.visit_at = tx.payloads, tx.visit_at or effect.visit_at
        if tx.entries and (link := effect.record.reverses):
            self._run(Write(link.effect_id, partial(reversal.follow, undoer=effect.record)))
        return result

    def _store(self, changed: list[_Effect]) -> None:
        database, connection = self._database, self._connection
        effects, history, payloads, key_rows, alerting = [], [], [], [], []
        for effect in changed:
            number, record, entries = effect.number, effect.record, effect.entries
            kinds, attention = {type(entry.event) for entry in entries}, record.attention
            effects.append(_effect_row(effect, kinds, attention, self._now))
            for entry in [effect.tombstone[1], *entries] if effect.tombstone else entries:
                history.append(_event_row(number, entry))
            for digest, body in effect.new_bodies.items():
                payloads.append({"effect": number, "digest": digest, "body": body})
            for value in keys.of(record, entries, first=not effect.row):
                key_rows.append({"value": value, "effect": number})
            if attention is not effect.attention_before:
                alerting.append(record)
            if effect.row and events.Named in kinds:
                # Not in the upsert, which would then rewrite this index at every change.
                row = update(EffectRow).where(col(EffectRow.number) == number)
                connection.execute(row.values(destination=record.destination))
        if back := [it.number for it in changed if it.tombstone]:
            connection.execute(delete(TombstoneRow).where(col(TombstoneRow.number).in_(back)))
        written = database.write(
            connection,
            Insert(EffectRow, effects, _UPSERT),
            Insert(EventRow, history),
            Insert(PayloadRow, payloads, _FILLING),
            Insert(KeyRow, key_rows, "ON CONFLICT DO NOTHING"),
            *self.shared.store(),
        )
        if written != len(changed):
            raise RuntimeError("an effect changed while it was locked")
        if erased := [
            it.number for it in changed if it.record.erased and not it.record.given_result
        ]:
            connection.execute(delete(PayloadRow).where(col(PayloadRow.effect).in_(erased)))
        if alerting:
            alerts.note(database, connection, alerting)


@rule("a claim's record serves only while nothing has followed the claim")
def _is_current(claim: Claim | None, row: reads.StoredEffect) -> bool:
    """The version alone would not do: after a restore, another claim may have the same one."""
    return (
        claim is not None
        and claim.record.version == row.version <= rows.SHORT_HISTORY
        and rows.outline(row.record).claim == claim.token
    )


def _effect_row(
    effect: _Effect, kinds: set[type[events.Event]], attention: Attention | None, now: float
) -> dict[str, Any]:
    record, visit_at = effect.record, effect.visit_at
    subject, proof = record.subject, record.proof
    sends = record.witness if proof else None
    # What a probe has found needs no time to show, and may have been found long after its send.
    shown_at = sends and proof and (proof.at if proof.source is Source.REPLY else sends.first_at)
    if not record.needs_reconciler or (visit_at == math.inf and not kinds):
        visit_at = None
    elif not kinds.isdisjoint(_URGENT):
        visit_at = now
    elif kinds or visit_at is None:
        grace = RECONCILER_GRACE_HELD if record.hold in UNHURRIED else RECONCILER_GRACE
        visit_at = now + grace
    return {
        "number": effect.number,
        "effect_id": subject.effect_id,
        "version": record.version,
        "effect_type": subject.effect_type,
        "scope": subject.scope,
        "destination": record.destination,
        "state": record.state and str(record.state),
        "attention": attention and str(attention),
        "created_at": record.created_at,
        "visit_at": visit_at,
        "record": rows.stored_form(record, effect.claim),
        "witness": sends and witnesses.place(record.destination, sends.account),
        "witness_at": shown_at,
    }


def _event_row(number: int, entry: Entry) -> dict[str, Any]:
    return {
        "effect": number,
        "version": entry.version,
        "at": entry.at,
        "state": entry.state and str(entry.state),
        "body": rows.encode(entry.event),
    }
