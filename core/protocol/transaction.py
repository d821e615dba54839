"""One effect inside one ledger transaction. Everything that a step may read is here as a value."""

from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from onceward.core import values
from onceward.core.model import quotes
from onceward.core.model.breakers import Breaker
from onceward.core.model.callers import Caller
from onceward.core.model.controls import Control, Target
from onceward.core.model.effects import Intent
from onceward.core.model.events import Bound, Entry, Event, Named
from onceward.core.model.fold import apply
from onceward.core.model.identity import Subject
from onceward.core.model.record import Record


class Spent(Struct, frozen=True):
    total: Decimal
    frees_at: float | None
    """When the oldest part of it stops counting."""


class SharedState(Struct, frozen=True):
    """What the ledger read beyond the effect itself, before the step began."""

    controls: Mapping[tuple[Target, str], Sequence[Control]] = {}
    """The controls in force that can bear on this effect, and the restores that were ended."""
    recent_sends: Mapping[str, tuple[int, float]] = {}
    """For a capped type: the claims within its period, and the time of the oldest."""
    breakers: Mapping[tuple[str, str], Breaker] = {}
    """By destination and `scopes` entry."""
    used: Collection[str] = ()
    """After a restore, what any effect is known to have used, as `watermarks.used` names it."""
    spent: Mapping[str, Spent] = {}
    """By a budget's key."""
    counted: Collection[tuple[str, str]] = ()
    """The keys and references of this transaction's effects that are part of those sums."""
    claimants: Mapping[tuple[str, str], Mapping[str, Record]] = {}
    """By destination and object id, the effects that have each object that a change names."""
    lookalikes: Mapping[str, Sequence[Mapping[str, Record]]] = {}
    """For each effect that a request may open, groups of those that it may repeat."""

    def on(self, target: Target, name: str) -> Sequence[Control]:
        return self.controls.get((target, name), ())


class NotDecoded(Exception):
    """The step needs what a codec has encoded. The ledger has that decoded, and runs it again."""

    def __init__(self, digest: str | None) -> None:
        self.digest = digest
        """None for the salt."""


class Transaction:
    """A step reads the record and emits events. The ledger commits all of them or none."""

    def __init__(
        self,
        record: Record,
        now: float,
        shared: SharedState,
        payloads: Mapping[str, str],
        encoded: Collection[str] = (),
        salt: str | None = "",
    ) -> None:
        self.record = record
        self.now = now
        """The database's clock, read after the effect was locked."""
        self.shared = shared
        self.payloads = dict(payloads)
        """The effect's fields and results, by digest, but for those that are still `encoded`."""
        self._encoded, self._salt = encoded, salt
        self.entries: list[Entry] = []
        self.breakers: dict[tuple[str, str], Breaker] = {}
        """Those that this step has changed."""
        self.spends: dict[str, tuple[Decimal, float]] = {}
        """What a claim adds to each budget, and until when. Events keep no amount."""
        self.trace: str | None = None
        """The caller's trace, if it has one."""
        self.visit_at: float | None = None
        """Set by a step that changes nothing, to put off the reconciler's next visit."""

    @property
    def salt(self) -> str:
        """The secret of a type that a codec covers. Without it a hash would give a value away."""
        if self._salt is None:
            raise NotDecoded(None)
        return self._salt

    def emit(self, event: Event) -> None:
        state = apply(self.record, event, self.now)
        self.entries.append(Entry(self.record.version, self.now, state, event))

    def name(self, subject: Subject, destination: str) -> None:
        """Begin the effect's history, unless it has one."""
        if not self.record.version:
            self.emit(Named(subject, destination))

    def bind(self, intent: Intent) -> None:
        """Make these the fields that stand, unless some do already."""
        if self.record.binding is None:
            self.emit(self.binding_of(intent))

    def binding_of(self, intent: Intent) -> Bound:
        material = {field: values.salted(it, self.salt) for field, it in intent.material.items()}
        return Bound(self.keep(intent.payload), material)

    def is_bound_to(self, digest: str) -> bool:
        """Whether those very fields stand. They may have been stored before there was a salt."""
        if (binding := self.record.binding) is None:
            return False
        return binding.digest == digest or binding.digest == values.salted(digest, self.salt)

    def stored(self, digest: str | None) -> str | None:
        if digest not in self.payloads and digest in self._encoded:
            raise NotDecoded(digest)
        return self.payloads.get(digest or "")

    def payload(self, intent: Intent | None = None) -> str | None:
        """The fields that stand, or else those of a request that would bind them."""
        binding = self.record.binding
        return self.stored(binding.digest) if binding else (intent.payload if intent else None)

    def keep(self, payload: str, *, although_erased: bool = False) -> str:
        """Store JSON apart from the events, where it can be erased, and return its digest."""
        digest = values.salted(values.digest(payload), self.salt)
        if although_erased or not self.record.erased:
            self.payloads[digest] = payload
        return digest

    def keep_result(self, result: Any) -> str | None:
        return None if result is None else self._keep_value(result)

    def _keep_value(self, value: Any) -> str:
        """Under a short key, which need only tell apart the payloads of one effect."""
        text = values.dumps(value)
        key = values.salted(values.digest(text), self.salt)[: quotes.KEY_LENGTH]
        if not self.record.erased:
            self.payloads[key] = text
        return key

    def quote(self, words: str) -> str:
        """What an event may hold of a destination's or a caller's words."""
        return quotes.citation(self._keep_value(words)) if words and self.salt else words

    def quoting(self, caller: Caller) -> Caller:
        if not caller.rationale:
            return caller
        return replace(caller, rationale=self.quote(caller.rationale))
