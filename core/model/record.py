"""Everything that the protocol knows about one effect. It is the fold of the effect's events."""

from enum import StrEnum
from typing import TypeAlias

from onceward.core.model.answers import RAISED, NotSent, Rejected, SightVerdict
from onceward.core.model.callers import Caller, Undoing
from onceward.core.model.events import Bound, Held, LookalikeFound, Progressed, Resolved
from onceward.core.model.identity import REFERENCE, Subject, reference_of
from onceward.core.model.states import Attention, FindingKind, Hold, OutcomeKind, Stage, State
from onceward.core.model.stored import FORMAT, Frozen, Stored


class AttemptStatus(StrEnum):
    OPEN = "open"
    DOUBTFUL = "doubtful"
    OK = "ok"
    LOST = "lost"
    TAKEN = "taken"
    """The destination already held the name, and nothing says that it is ours."""


_DOUBTS = frozenset([AttemptStatus.OPEN, AttemptStatus.DOUBTFUL, AttemptStatus.TAKEN])


class Attempt(Stored):
    """A claim that was not refused. Refused ones did nothing, so only their events are kept."""

    number: int
    token: str
    reference: str
    request_id: str
    claimed_at: float
    deadline: float
    status: AttemptStatus
    replay: bool = False
    permitted: bool = False
    refusal: Rejected | NotSent | None = None
    """What its sender said, which stands if it is found lost."""

    @property
    def in_doubt(self) -> bool:
        return self.status in _DOUBTS


class Seen(Stored):
    """The objects known to have been made under one reference."""

    ids: list[str]
    count: int
    undone: int = 0
    failed: list[str | None] = []


class Source(StrEnum):
    REPLY = "reply"
    PROBE = "probe"
    OPERATOR = "operator"


class Proof(Frozen, frozen=True):
    """The first evidence that the effect exists."""

    source: Source
    reference: str
    destination_id: str | None = None
    result: str | None = None
    """The digest of the destination's reply, which is stored apart so that it can be erased."""
    attempt: int | None = None
    request_id: str | None = None
    at: float = 0

    def names(self, reference: str, object_id: str | None) -> bool:
        return reference == self.reference and self.destination_id in (None, object_id)


class Ending(StrEnum):
    REJECTED = "rejected"
    ABANDONED = "abandoned"
    REVERSED = "reversed"


class Failure(Frozen, frozen=True, tag="failure"):
    ending: Ending
    reason: str

    @property
    def error_type(self) -> str | None:
        by_exception = self.ending is Ending.REJECTED and self.reason.startswith(RAISED)
        return self.reason.removeprefix(RAISED) if by_exception else None


class Cancel(Frozen, frozen=True, tag="cancel"):
    """No claim may follow. A send already in doubt may still turn out to have happened."""

    reason: str
    renewable: bool = False
    """Only its requests were withdrawn, so a new one opens it again."""


class Finding(Stored):
    number: int
    kind: FindingKind
    at: float
    detail: str
    resolution: Resolved | None = None

    @property
    def open(self) -> bool:
        return self.kind.alarming and self.resolution is None


class Service(Frozen, frozen=True, tag="service"):
    """A driver sends it, for whichever of these requests the gate passes."""

    callers: tuple[Caller, ...]


class Workflow(Frozen, frozen=True, tag="workflow"):
    caller: Caller


class Nobody(Frozen, frozen=True, tag="nobody"):
    caller: Caller | None = None
    """The request that stopped waiting. None if the last one was denied."""


Owner: TypeAlias = Service | Workflow | Nobody


class Open(Stored):
    """What an effect has only until it settles."""

    owner: Owner
    """Who will send it."""
    held: Held | None = None
    rival: Caller | None = None
    """Another request that was told to wait, in case the owner's is denied."""
    needs_wake: bool = False
    """Something has given a sleeping workflow work, so it must be woken."""
    guarded: list[Caller] = []
    """The guarded activities that wait for it. When the owner goes, the next takes its place."""
    claims: dict[str, int] = {}
    """How many each guarded activity has made, by request id."""


class Sends(Stored):
    """The claims under one reference."""

    first_at: float
    count: int
    keyed: bool
    """Every one carried a key. Declaring a key window later does not make a replay safe."""
    account: str = ""
    answered_at: float = 0
    retry_after: float = 0
    losses: int = 0
    permit: bool = False
    """An operator has allowed one resend, and no send has used that yet."""
    elsewhere: bool = False
    """One went to another destination than the record now names."""


class Probes(Stored):
    """When probes for one reference began. Zero stands for never."""

    first: float = 0
    latest: float = 0
    answered: float = 0
    latest_absent: float = 0
    first_counted: float = 0
    """The first that counts towards `LOST`."""
    counted_at: float = 0
    """When that one was recorded."""
    blind_at: float = 0
    """When a sight check failed, if none has passed since."""
    blindness: SightVerdict | None = None
    narrow: bool = False
    awaited: bool = False
    """Its first send has been held for want of an answer."""
    wanted: float = 0
    """When an operator asked for one that has not been made yet."""


class Generation(Stored):
    """What belongs to the current reference. Reopening starts a new one."""

    probes: Probes
    sends: Sends | None = None
    end: Cancel | Failure | None = None
    bound_at: float = 0
    approved: str | None = None
    past_budget: bool = False
    budgets: tuple[str, ...] = ()
    """The keys of those in which it may be counting."""
    progress: Progressed | None = None
    notified_at: float = 0
    released_at: float = 0
    met: bool = False
    """The destination has said that it holds the name, when nothing of ours was in doubt."""
    cutover_at: float = 0
    waited: bool = False
    """It has been held, which explains why Temporal runs its activity again."""
    unverified: bool = False
    """Cancelled while a restore was declared, so a forgotten send may exist."""


class LastClaim(Frozen, frozen=True):
    number: int
    at: float
    deadline: float
    """The latest deadline of any claim."""


def answer_key(request_id: str, outcome: OutcomeKind) -> str:
    return f"{outcome}:{request_id}"


class Record(Stored):
    format: int
    subject: Subject
    generation: Generation
    reference: str
    state: State | None = None
    """None if no request was ever accepted: the record holds only denials, or an orphan."""
    destination: str = ""
    version: int = 0
    created_at: float = 0
    reopenings: int = 0
    binding: Bound | None = None
    erased: bool = False
    attempts: list[Attempt] = []
    seen: dict[str, Seen] = {}
    reversals: int = 0
    proof: Proof | None = None
    findings: list[Finding] = []
    watched_since: float | None = None
    open: Open | None = None
    sender: Caller | None = None
    last_claim: LastClaim = LastClaim(0, 0, 0)
    earlier: dict[str, str] = {}
    """The payload digest of each earlier reference that was sent."""
    stamps: dict[str, str] = {}
    """The form in which each reference was sent, if not as it is."""
    pruned: bool = False
    reverses: Undoing | None = None
    undone: dict[str, Proof] = {}
    """The objects that other effects have reversed, by the id of each of those."""
    updated_at: float = 0
    notable_version: int = 0
    """The last version that could change a person's mind. Routine probes and repeats don't."""
    decisions: int = 0
    askers: list[str] = []
    """The names of the tokens that have asked for it."""
    recent_answers: list[str] = []
    """The latest answers given, so that a polling caller is recorded once."""
    workflow: str | None = None
    """The last whose guarded activity asked for it."""
    withdrawn: list[str] = []
    """The latest requests for which nothing may be sent."""
    awaits_result: Caller | None = None
    given_result: str | None = None
    """The digest of an operator's, which is kept although the effect was erased before."""
    void: list[str] = []
    """Objects that its probe finds, and that were void before it was sent."""
    resembles: LookalikeFound | None = None
    """The effect that it may repeat, until a person says that it does not."""
    distinct: bool = False

    @classmethod
    def blank(cls, effect_id: str) -> "Record":
        subject = Subject(effect_id, "", "", {})
        return cls(FORMAT, subject, Generation(Probes()), reference_of(effect_id))

    @property
    def effect_id(self) -> str:
        return self.subject.effect_id

    def stamp(self, reference: str | None = None) -> str:
        """What the destination was given for a reference, or for the current one."""
        reference = reference or self.reference
        return self.stamps.get(reference, reference)

    def reference_of(self, stamp: str) -> str | None:
        """Which of its references a destination means."""
        plain = stamp if REFERENCE.fullmatch(stamp) and stamp[3:35] == self.effect_id[:32] else None
        return next((ref for ref, sent in self.stamps.items() if sent == stamp), plain)

    @property
    def owner(self) -> Owner | None:
        return self.open.owner if self.open else None

    @property
    def accepted(self) -> tuple[Caller, ...]:
        return owner.callers if isinstance(owner := self.owner, Service) else ()

    @property
    def held(self) -> Held | None:
        return self.open.held if self.open else None

    @property
    def hold(self) -> Hold | None:
        return held.hold if (held := self.held) else None

    def why(self, hold: Hold) -> str:
        if hold is Hold.LOOKALIKE and self.resembles:
            return f"{hold.why} It looks like {self.resembles}."
        blindness = self.generation.probes.blindness if hold is Hold.BLIND else None
        return f"{hold.why} {blindness.why}" if blindness else hold.why

    @property
    def object_ids(self) -> set[str]:
        ids = {self.proof.destination_id} if self.proof and self.proof.destination_id else set()
        for seen in self.seen.values():
            ids.update(seen.ids)
        return ids

    @property
    def progress(self) -> Stage | None:
        latest = self.generation.progress
        stands = latest and (latest.stage is Stage.FAILED) == (self.proof is None)
        return latest.stage if latest and stands else None

    @property
    def failure(self) -> Failure | None:
        return self.generation.end if isinstance(self.generation.end, Failure) else None

    @property
    def cancellation(self) -> str | None:
        end = self.generation.end
        return f"it was cancelled by {end.reason}" if isinstance(end, Cancel) else None

    @property
    def renewable(self) -> bool:
        end = self.generation.end
        return isinstance(end, Cancel) and end.renewable and not self.proof

    @property
    def result(self) -> str | None:
        """Its digest."""
        return (self.given_result or self.proof.result) if self.proof else None

    @property
    def waiter(self) -> Caller | None:
        """The request whose workflow is believed to wait, for the effect or for its result."""
        return self.owner.caller if isinstance(self.owner, Workflow) else self.awaits_result

    @property
    def permit(self) -> bool:
        return bool(self.generation.sends and self.generation.sends.permit)

    @property
    def attempts_in_doubt(self) -> list[Attempt]:
        """Those under the current reference. They decide the state."""
        if not self.attempts:
            return []
        return [
            it for it in self.attempts if it.status in _DOUBTS and it.reference == self.reference
        ]

    @property
    def witness(self) -> Sends | None:
        """Its sends, if the destination itself has shown that a probe must be able to find it."""
        proof, sends = self.proof, self.generation.sends
        outcome = (
            proof and proof.source is not Source.OPERATOR and proof.reference == self.reference
        )
        gone = self.erased or self.reversals or (sends and sends.elsewhere)
        return (sends or Sends(0, 0, keyed=False)) if outcome and not gone else None

    @property
    def copies(self) -> int:
        return sum([seen.count for seen in self.seen.values()]) - self.reversals

    @property
    def classification(self) -> FindingKind | None:
        """The finding of most concern."""
        kinds = {finding.kind for finding in self.findings}
        if self.proof:
            kinds -= {FindingKind.LOST, FindingKind.BLIND}
        return max(kinds, key=list(FindingKind).index, default=None)

    @property
    def unowned(self) -> bool:
        """Whether it could be sent, resent or replayed, if its caller had not gone."""
        owner, current = self.owner, self.generation
        if not (isinstance(owner, Nobody) and owner.caller) or current.end:
            return False
        state, keyed = self.state, bool(current.sends and current.sends.keyed)
        return state is State.PERSISTED or (state is State.AMBIGUOUS and (keyed or self.permit))

    @property
    def attention(self) -> Attention | None:
        if self.open and (hold := self.hold) and hold.needs_person:
            return Attention(hold.value)
        if self.awaits_result:
            return Attention.RESULT
        if self.findings and any(finding.open for finding in self.findings):
            return Attention.FINDING
        return Attention.UNOWNED if self.open and self.unowned else None

    @property
    def watched(self) -> bool:
        return bool(self.watched_since or self.generation.probes.wanted)

    @property
    def needs_reconciler(self) -> bool:
        # Only a reply is sure to have said whether there is progress to follow.
        unheard = self.proof and self.proof.source is not Source.REPLY and self.attempts
        waited_for = self.open or self.awaits_result
        return bool(
            waited_for or self.watched or unheard or (self.proof and self.generation.progress)
        )

    def unchanged_since(self, seen: int) -> bool:
        return self.notable_version <= seen <= self.version

    def asked_by(self, caller: Caller) -> bool:
        """Whether this request is the one, or one of those, for which it would be sent."""
        owner = self.owner
        return caller in (owner.callers if isinstance(owner, Service) else [owner and owner.caller])

    def knows(self, request_id: str) -> bool:
        callers = (self.sender, *self.accepted, getattr(self.owner, "caller", None))
        asked = any(caller and caller.request_id == request_id for caller in callers)
        recent_answers = any(key.partition(":")[2] == request_id for key in self.recent_answers)
        claimed = self.sent_for(request_id) or bool(self.open and request_id in self.open.claims)
        return asked or recent_answers or claimed or request_id in self.withdrawn

    def refused(self, request_id: str) -> bool:
        """Whether this request has had its final answer, which is that it did not happen."""
        outcome = (answer_key(request_id, it) for it in (OutcomeKind.DENIED, OutcomeKind.CONFLICT))
        closed = self.renewable and request_id in self.withdrawn
        return (
            closed
            or self.state is State.SETTLED_FAILED
            or any(it in self.recent_answers for it in outcome)
        )

    def sent_for(self, request_id: str) -> bool:
        """Whether this request has claimed a send under the current reference."""
        wanted = (request_id, self.reference)
        return any((each.request_id, each.reference) == wanted for each in self.attempts)

    def attempt(self, token: str) -> Attempt | None:
        return next((attempt for attempt in self.attempts if attempt.token == token), None)
