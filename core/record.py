"""Everything that the protocol knows about one effect. It is the fold of the effect's events."""

from enum import StrEnum

from msgspec import Struct

from onceward.core.callers import Caller
from onceward.core.events import Resolved
from onceward.core.identity import Subject, reference_of
from onceward.core.states import IN_DOUBT, OPEN, Attention, FindingKind, Hold, State


class Fate(StrEnum):
    OPEN = "open"
    DOUBTFUL = "doubtful"
    OK = "ok"
    LOST = "lost"


_UNSURE = (Fate.OPEN, Fate.DOUBTFUL)


class Attempt(Struct, omit_defaults=True):
    """A claim that was not refused. Refused ones did nothing, so only their events are kept."""

    number: int
    token: str
    reference: str
    request_id: str
    claimed_at: float
    deadline: float
    fate: Fate
    replay: bool = False
    permitted: bool = False


class Binding(Struct, frozen=True):
    digest: str
    material: dict[str, str]


class Seen(Struct):
    """The objects known to have been made under one reference."""

    ids: list[str]
    count: int


class Source(StrEnum):
    REPLY = "reply"
    PROBE = "probe"
    OPERATOR = "operator"


class Proof(Struct, frozen=True, omit_defaults=True):
    """The first evidence that the effect exists."""

    source: Source
    reference: str
    destination_id: str | None = None
    result: str | None = None
    """The digest of the destination's reply, which is stored apart so that it can be erased."""
    attempt: int | None = None
    request_id: str | None = None


class Ending(StrEnum):
    REJECTED = "rejected"
    ABANDONED = "abandoned"
    REVERSED = "reversed"


class Failure(Struct, frozen=True):
    ending: Ending
    reason: str


class Finding(Struct, omit_defaults=True):
    number: int
    kind: FindingKind
    at: float
    detail: str
    resolution: Resolved | None = None

    @property
    def open(self) -> bool:
        return self.kind.alarming and self.resolution is None


class Round(Struct, omit_defaults=True):
    """What belongs to the current reference. Reopening starts a new one."""

    approved: str | None = None
    cancelled: str | None = None
    unverified: bool = False
    """Cancelled while a restore was declared, so a forgotten send may exist."""
    failure: Failure | None = None
    first_claim_at: float | None = None
    unkeyed: bool = False
    """A send went without a key, so declaring a key window later does not make a replay safe."""
    claims: int = 0
    losses: int = 0
    permit: bool = False
    """An operator has allowed one resend, and no send has used that yet."""
    stirred: bool = False
    """A late refusal or a new request has given a sleeping workflow work, so it must be woken."""
    answered_at: float = 0
    retry_after: float = 0
    probed_at: float | None = None
    """When the latest probe began."""
    absent_since: float | None = None
    """When the first probe that counts towards `LOST` began."""
    absent_at: float | None = None
    released_at: float | None = None
    probe_wanted_at: float | None = None


class Record(Struct, omit_defaults=True):
    subject: Subject
    round: Round
    destination: str = ""
    version: int = 0
    news: int = 0
    """The last version that could change a person's mind. Routine probes and repeats don't."""
    created_at: float = 0
    updated_at: float = 0
    reopenings: int = 0
    binding: Binding | None = None
    earlier: dict[str, str] = {}
    """The payload digest of each earlier reference that was sent."""
    erased: bool = False
    accepted: list[Caller] = []
    """The requests for which the service is the live caller."""
    sender: Caller | None = None
    decisions: int = 0
    heard: list[str] = []
    """The latest answers given, so that a polling caller is recorded once."""
    hold: Hold | None = None
    claims: int = 0
    last_claim_at: float = 0
    last_deadline: float = 0
    attempts: list[Attempt] = []
    seen: dict[str, Seen] = {}
    reversals: int = 0
    proof: Proof | None = None
    findings: list[Finding] = []
    watched_since: float | None = None

    @classmethod
    def blank(cls, effect_id: str) -> "Record":
        return cls(Subject(effect_id, "", "", {}), Round())

    @property
    def effect_id(self) -> str:
        return self.subject.effect_id

    @property
    def reference(self) -> str:
        return reference_of(self.effect_id, self.reopenings)

    @property
    def doubts(self) -> list[Attempt]:
        """The attempts under the current reference that may have landed."""
        reference = self.reference
        return [
            each for each in self.attempts if each.fate in _UNSURE and each.reference == reference
        ]

    @property
    def unaccounted(self) -> bool:
        """Whether any send may exist unseen, counting those abandoned or lost in a restore."""
        return self.round.unverified or any(
            each.fate in _UNSURE and each.reference not in self.seen for each in self.attempts
        )

    @property
    def cancellation(self) -> str:
        return f"it was cancelled by {self.round.cancelled}"

    @property
    def copies(self) -> int:
        return sum(seen.count for seen in self.seen.values()) - self.reversals

    @property
    def state(self) -> State | None:
        """None if no request was ever accepted: the record holds only denials, or an orphan."""
        if self.proof:
            return State.SETTLED_COMMITTED
        if self.round.failure:
            return State.SETTLED_FAILED
        if self.attempts and (doubts := self.doubts):
            sending = any(attempt.fate is Fate.OPEN for attempt in doubts)
            return State.DISPATCHED if sending else State.AMBIGUOUS
        if self.round.cancelled is not None:
            return State.CANCELLED
        return State.PERSISTED if self.binding else None

    @property
    def classification(self) -> FindingKind | None:
        """The finding of most concern."""
        kinds = {finding.kind for finding in self.findings}
        if self.proof:
            kinds.discard(FindingKind.LOST)
        return max(kinds, key=list(FindingKind).index, default=None)

    @property
    def attention(self) -> Attention | None:
        if self.hold and self.hold.needs_person:
            return Attention(self.hold.value)
        return Attention.FINDING if any(finding.open for finding in self.findings) else None

    @property
    def needs_reconciler(self) -> bool:
        state = self.state
        return (
            state in IN_DOUBT
            or (state in OPEN and bool(self.accepted))
            or (state is State.PERSISTED and self.round.stirred)
            or self.watched_since is not None
            or self.round.probe_wanted_at is not None
        )

    def sent_for(self, request_id: str) -> bool:
        """Whether this request has claimed a send under the current reference."""
        wanted = (request_id, self.reference)
        return any((each.request_id, each.reference) == wanted for each in self.attempts)

    def attempt(self, token: str) -> Attempt | None:
        return next((attempt for attempt in self.attempts if attempt.token == token), None)
