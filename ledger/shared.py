"""What effects share: controls, limits, breakers, watermarks and the destinations' object ids."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from msgspec import Struct
from sqlalchemy import Connection, delete, text
from sqlmodel import col

from onceward.core.model import events
from onceward.core.model.breakers import Breaker, Tripped, advice
from onceward.core.model.callers import Caller, Signature, lineage
from onceward.core.model.controls import Control, ControlKind, Target
from onceward.core.model.effects import Intent, Route
from onceward.core.model.lookalikes import key_of
from onceward.core.model.record import Record
from onceward.core.protocol import restore, watermarks
from onceward.core.protocol.lookalikes import is_opening
from onceward.core.protocol.next_actions import Claim
from onceward.core.protocol.transaction import SharedState, Transaction
from onceward.core.protocol.watermarks import FLOOR, PREFIX, USED
from onceward.ledger import (
    breakers,
    controls,
    definitions,
    facts,
    fence,
    lookalikes,
    reads,
    renames,
    salts,
    schema,
    search,
    spending,
)
from onceward.ledger.codec import Codec
from onceward.ledger.database import Database, Insert
from onceward.ledger.keys import FOUND
from onceward.ledger.spending import Spending
from onceward.ledger.tables import FactRow, SendRow
from onceward.ledger.watermarks import KnownWatermarks

_RECENT = text(
    "SELECT count(*), min(at) FROM onceward_sends WHERE effect_type = :type AND at > :start"
)
_FACTS = "SELECT name, value FROM onceward_facts WHERE name {wanted}"
_KEYS = "SELECT value FROM onceward_keys WHERE value {wanted}"
SELF_DECLARED = Signature(
    "onceward",
    "the ledger has lost commits, so it may have forgotten sends. Effects are looked for before "
    "they are sent; `onceward list --needs-person` shows those that can't be. Run `onceward "
    "end-restore` once no caller can repeat a request from the lost period.",
)


class ReadSet(Struct, frozen=True, gc=False):
    """What a change will look at, so that it can be read before the change runs."""

    route: Route | None = None
    """For a change that runs the gate."""
    caller: Caller | None = None
    """Whom the gate judges, besides the requests that the service has accepted."""
    intent: Intent | None = None
    fields: bool = True
    """False if it looks at no payload but the result of an effect that is done."""
    failure: bool = False
    """It records a failed send, which a breaker counts."""
    checks_watermarks: bool = False
    """Like a claim, it must wait until Temporal's copy of the watermarks has been read."""
    objects: tuple[tuple[str, str], ...] = ()
    """The destination and id of each object that it may take for the effect's own."""
    receipt: tuple[str, str] | None = None
    """The same of a reply's, which matters only if a probe has given it to another effect."""
    salt: str | None = None
    """That of the claim or the probe whose result it records."""
    without_codec: bool = False
    """The codec fails, so what is encoded counts as absent, and new payloads follow later."""
    claim: Claim | None = None
    """The one that it answers, whose record need not be read again unless it has changed."""

    @classmethod
    def of_objects(
        cls,
        destination: str,
        ids: Iterable[str | None],
        fields: bool = True,
        salt: str | None = None,
    ) -> Self:
        return cls(fields=fields, objects=tuple((destination, it) for it in ids if it), salt=salt)

    def effect_type(self, record: Record) -> str:
        return (self.intent or record).subject.effect_type

    @property
    def capped(self) -> str | None:
        declared = self.route and self.route.effect_type
        return declared.name if declared and declared.rate_cap else None


Work: TypeAlias = tuple[Record, ReadSet]
"""An effect, and what a change to it needs."""


class Needs:
    """What some changes need to know of what effects share."""

    def __init__(self, work: Sequence[Work], known: KnownWatermarks) -> None:
        self.work = work
        self.watermarks = known.all
        """As known before the read. One that is learnt after it would look lost."""
        self.opening = [
            (intent, key_of(intent.subject))
            for record, read_set in work
            if (intent := read_set.intent) and is_opening(record)
        ]
        self.receipts = {read_set.receipt for _, read_set in work if read_set.receipt}
        destinations = {record.destination for record, _ in work}
        destinations |= {read_set.route.destination for _, read_set in work if read_set.route}
        self.places = {breakers.PREFIX + it for it in destinations}
        self.types = {(it.intent or record).subject.effect_type for record, it in work}
        named = {(it.subject.effect_type, it.subject.scope): it.subject for it, _ in self.opening}
        self.wanted = reads.Wanted(
            facts=[
                *(fence.FACT, FLOOR, *self.places),
                *(name for name in self.watermarks if name.startswith(PREFIX)),
                *(name for subject in named.values() for name in renames.alias_facts(subject)),
                *(definitions.PREFIX + it for it in self.types),
            ],
            keys=[key for _, key in self.opening] + [FOUND + id_ for _, id_ in self.receipts],
            controls=_names(work),
        )


class Shared:
    def __init__(
        self,
        database: Database,
        connection: Connection,
        now: float,
        known: KnownWatermarks,
        codec: Codec,
        needs: Needs,
        found: reads.LedgerState,
        payloads: Mapping[str, str],
    ) -> None:
        """`payloads` has the fields that stand, by effect id."""
        schema.refuse_newer(found.schema, database)
        self._codec, self._salts = codec, dict(found.salts)
        self._database, self._connection, self._now, self._known = database, connection, now, known
        self.alarms: list[str] = []
        self.watermarks: dict[str, float] = {}
        """Those that this transaction makes."""
        self._periods = {
            declared.name: declared.rate_cap.period
            for _, read_set in needs.work
            if read_set.route and (declared := read_set.route.effect_type).rate_cap
        }
        self._sends = {name: self._recent_sends(name) for name in self._periods}
        self._new_sends: list[dict[str, Any]] = []
        self._moved: set[str] = set()
        self._read(needs, found, payloads)

    def _read(self, needs: Needs, found: reads.LedgerState, payloads: Mapping[str, str]) -> None:
        database, connection, known = self._database, self._connection, needs.watermarks
        work, held, names = needs.work, dict(found.facts), [*needs.wanted.controls]
        # A change that writes nothing meets no trigger, and would answer from stale rows.
        fence.refuse(held.get(fence.FACT))
        self._alike = lookalikes.Lookalikes(needs.opening, held)
        in_force = controls.bearing(connection, database, names) if found.controls else {}
        marks = {name: float(at) for name, at in held.items() if name.startswith(PREFIX)}

        def lost() -> float | None:
            return watermarks.lost(known, marks, in_force.get((Target.ALL, ""), ()))

        # Only trouble takes these locks, so that healthy sends don't queue behind one another.
        troubled = {breakers.PREFIX + record.destination for record, it in work if it.failure}
        troubled |= needs.places & held.keys()
        kept, records = definitions.among(held), [record for record, _ in work]
        asked = _budgeted(work, payloads, kept, self.salt)
        keys, erased = spending.keys_of(database, connection, kept, records, asked)
        if locks := [
            *troubled,
            *self._alike.locks,
            *["restore"] * bool(lost()),
            *(spending.PREFIX + it for it in keys),
        ]:
            database.lock_more(connection, locks)
            held = dict(database.select(connection, _FACTS, [*troubled])) if troubled else {}
        if lost():
            in_force = controls.bearing(connection, database, names)
        if lost_at := lost():
            # After a failover the clock is another machine's.
            control = Control(
                ControlKind.RESTORE, Target.ALL, "", SELF_DECLARED, max(self._now, lost_at)
            )
            in_force.setdefault((Target.ALL, ""), []).append(controls.record(connection, control))
            self.alarms.append(f"a restore has declared itself: {SELF_DECLARED.reason}")
        self._breakers = breakers.decoded(held)
        references = {record.reference for record in records} if keys else ()
        self._spending = spent = Spending(database, connection, self._now, keys, references, kept)
        spent.merge(erased)
        self._claimants = self._read_claimants(work, needs.receipts if found.keys else set())
        self.shared = SharedState(
            in_force,
            self._sends,
            self._breakers,
            self._used(in_force, work) if in_force else (),
            spent.spent,
            spent.counted,
            self._claimants,
            self._alike.read(database, connection, any_key=found.keys > 0),
        )

    def _read_claimants(
        self, work: Sequence[Work], receipts: set[tuple[str, str]]
    ) -> dict[tuple[str, str], dict[str, Record]]:
        database, connection = self._database, self._connection
        objects = {
            it
            for record, read_set in work
            for it in read_set.objects
            if it[1] not in record.object_ids
        }
        found: dict[tuple[str, str], dict[str, Record]] = {it: {} for it in objects}
        for destination in {it[0] for it in objects}:
            ids = [id_ for place, id_ in objects if place == destination]
            for id_, records in search.claimants(connection, destination, ids).items():
                found[destination, id_] = {it.effect_id: it for it in records}
        # Some APIs answer every call with one id, so a reply does not look for all who have it.
        marked = {FOUND + it[1] for it in receipts - objects}
        for (key,) in database.select(connection, _KEYS, [*marked]) if marked else ():
            for destination, id_ in (it for it in receipts - objects if FOUND + it[1] == key):
                takers = search.claimants(connection, destination, [key]).get(key, [])
                found[destination, id_] = {it.effect_id: it for it in takers}
        return found

    def salt(self, effect_type: str) -> str | None:
        """None if it must first be made, or decoded."""
        return salts.known(self._codec, effect_type, self._salts.get(effect_type))

    def _used(
        self,
        in_force: Mapping[tuple[Target, str], list[Control]],
        work: Sequence[Work],
    ) -> set[str]:
        known_since = min((record.created_at or self._now for record, _ in work), default=0)
        if not any(restore.bears(it, known_since) for it in in_force.get((Target.ALL, ""), ())):
            return set()
        remembered = {name for name in self._known.all if name.startswith(USED)}
        return remembered | facts.starting(self._connection, USED).keys()

    def _recent_sends(self, effect_type: str) -> tuple[int, float]:
        wanted = {"type": effect_type, "start": self._now - self._periods[effect_type]}
        count, oldest = self._connection.execute(_RECENT, wanted).one()
        return count, oldest or self._now

    def note(self, tx: Transaction, read_set: ReadSet) -> None:
        """Take in a change, so that the next in this transaction sees what it did."""
        self._spending.note(tx)
        self._alike.note(tx.record)
        for id_ in tx.record.object_ids if self._claimants else ():
            if (held := self._claimants.get((tx.record.destination, id_))) is not None:
                held[tx.record.effect_id] = tx.record
        for place, breaker in tx.breakers.items():
            before, self._breakers[place] = self._breakers.get(place, Breaker()), breaker
            self._moved.add(place[0])
            if isinstance(breaker.phase, Tripped) and not isinstance(before.phase, Tripped):
                self.alarms.append(advice(*place, breaker))
            elif isinstance(before.phase, Tripped) and not isinstance(breaker.phase, Tripped):
                self.alarms.append(f"sends to {' '.join(place).strip()} are no longer held")
        kinds = {type(entry.event) for entry in tx.entries}
        if kinds.isdisjoint(watermarks.MOVED_BY):
            return
        name, own = self._known.name, self._known.own
        if name not in self.watermarks:
            self.watermarks[name] = max(self._now, math.nextafter(own.get(name, 0), math.inf))
        if events.Claimed in kinds:
            for used in watermarks.used(tx.record):
                if used not in own:
                    self.watermarks[used] = 1
            if self._periods and (capped := read_set.capped):
                count, oldest = self._sends[capped]
                self._sends[capped] = (count + 1, oldest)
                self._new_sends.append({"effect_type": capped, "at": self._now})

    def store(self) -> list[Insert]:
        """Writes what is rare, and returns the rest, to be written with the effects."""
        database, connection = self._database, self._connection
        self._spending.store()
        for destination in sorted(self._moved):
            breakers.store(connection, database, destination, self._breakers)
        for effect_type in {row["effect_type"] for row in self._new_sends}:
            stale = col(SendRow.at) <= self._now - self._periods[effect_type]
            connection.execute(
                delete(SendRow).where(col(SendRow.effect_type) == effect_type, stale)
            )
        marks = [{"name": name, "value": repr(at)} for name, at in sorted(self.watermarks.items())]
        return [Insert(FactRow, marks, facts.REPLACING), Insert(SendRow, self._new_sends)]


def _budgeted(
    work: Sequence[Work],
    payloads: Mapping[str, str],
    kept: spending.Kept,
    salt_of: Callable[[str], str | None],
) -> Iterator[spending.Asked]:
    for record, read_set in work:
        route, intent = read_set.route, read_set.intent
        if route and (route.effect_type.budgets or route.effect_type.name in kept):
            subject = (intent or record).subject
            payload = payloads.get(record.effect_id) or (intent and intent.payload)
            if payload and (salt := salt_of(subject.effect_type)) is not None:
                yield route.effect_type, subject, payload, salt


def _names(work: Sequence[Work]) -> set[str]:
    """The effects, grants and branches whose controls can bear on these changes."""
    names, callers = set[str](), list[Caller | None]()
    for record, read_set in work:
        names.add(record.subject.effect_id)
        # An operator's change in this very batch may hand it over for its owner or its sender.
        callers += (read_set.caller, record.sender)
        if record.open:
            callers += (*record.accepted, getattr(record.open.owner, "caller", None))
    for caller in filter(None, callers):
        if caller.branch:
            names.update(lineage(caller.branch))
        if caller.authority:
            names.add(caller.authority.name)
    return names
