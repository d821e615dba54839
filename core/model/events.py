"""The facts that the ledger appends. Their tags and fields are a stored format: only add."""

from enum import StrEnum
from typing import TypeAlias

from msgspec import Struct, field

from onceward.core.model.answers import Answer, HttpRequest, Match, ProbeResult, SightVerdict
from onceward.core.model.callers import Caller, Signature, Undoing
from onceward.core.model.identity import Subject
from onceward.core.model.states import FindingKind, Hold, OutcomeKind, Stage, State
from onceward.core.model.stored import Frozen
from onceward.core.model.tombstones import Tombstone


class Verdict(StrEnum):
    ALLOW = "allow"
    WAIT = "wait"
    DENY = "deny"


class CheckName(StrEnum):
    DENY_LIST = "deny_list"
    AUTHORITY = "authority"
    BRANCH_LINEAGE = "branch_lineage"
    BUDGET = "budget"
    LOOKALIKE = "lookalike"
    DEDUP = "dedup"


class Check(Frozen, frozen=True):
    name: CheckName
    verdict: Verdict
    evidence: str = ""
    hold: Hold | None = None


_UNREMARKABLE = {
    CheckName.DENY_LIST: "no pause, block or cap applies",
    CheckName.LOOKALIKE: None,
    CheckName.AUTHORITY: "none needed",
    CheckName.BRANCH_LINEAGE: "no branch",
    CheckName.BUDGET: None,
    CheckName.DEDUP: "nothing done or in doubt",
}
"""The checks in their order, and what each says when it has found nothing to note."""


class _Fact(Frozen, frozen=True, tag_field="kind"):
    pass


class Pruned(_Fact, frozen=True, tag="pruned"):
    """Stands for all that came before."""

    subject: Subject
    destination: str
    tombstone: Tombstone = field(name="stub")


class Named(_Fact, frozen=True, tag="named"):
    subject: Subject
    destination: str


class Bound(_Fact, frozen=True, tag="bound"):
    """The payload that every attempt under the current reference will send."""

    digest: str
    material: dict[str, str]


class Accepted(_Fact, frozen=True, tag="accepted"):
    """The service now owns this request."""

    caller: Caller


class Awaited(_Fact, frozen=True, tag="awaited"):
    """A workflow now owns it. A decision says as much, so this is for when none is made."""

    caller: Caller


class Left(_Fact, frozen=True, tag="left"):
    """The workflow that owned it waits no longer."""


class Withdrawn(_Fact, frozen=True, tag="withdrawn"):
    """A guarded activity has given up, so nothing is sent for its request from now on."""

    caller: Caller
    closes: bool = False
    """Nothing is in doubt, and nobody else wants the effect."""


class Renewed(_Fact, frozen=True, tag="renewed"):
    """A new request has come for an effect that a withdrawal closed."""


class ResultAwaited(_Fact, frozen=True, tag="result_awaited"):
    """It happened, and a guarded activity has nothing to return."""

    caller: Caller
    unusable: bool = False
    """The ledger has a result, which the activity can't read or can't return."""


class CutoverNoted(_Fact, frozen=True, tag="inherited"):
    """A retry came whose earlier attempts may have been made by code without Onceward."""

    request_id: str = ""


class LookalikeFound(_Fact, frozen=True, tag="resembled"):
    """It may be another effect, under another spelling or name."""

    other: Subject
    state: State

    def __str__(self) -> str:
        """Escaped, since the difference may be invisible."""
        other = self.other
        facts = ", ".join(f"{field} {value!a}" for field, value in other.identity.items())
        where = f"{other.effect_type} in {other.scope}, {facts}"
        return f"effect {other.effect_id[:12]} ({where}), which was {self.state}"


class Linked(_Fact, frozen=True, tag="linked"):
    """While this effect stands, another counts as reversed."""

    reverses: Undoing


class Reinstated(_Fact, frozen=True, tag="reinstated"):
    """The effect that reversed this one has itself failed or been reversed."""

    by: str


class Decided(_Fact, frozen=True, tag="decided"):
    """The gate ran. `outcome` is the caller's answer when no send followed."""

    number: int
    caller: Caller
    noted: tuple[Check, ...] = field(default=(), name="checks")
    """Those checks that found something. Only these are stored."""
    outcome: OutcomeKind | None = field(default=None, name="told")
    message: str = ""
    variant: str | None = None

    @property
    def checks(self) -> tuple[Check, ...]:
        noted = {check.name: check for check in self.noted}
        return tuple(
            noted.get(name) or Check(name, Verdict.ALLOW, otherwise or "")
            for name, otherwise in _UNREMARKABLE.items()
            if otherwise or name in noted
        )


class Held(_Fact, frozen=True, tag="held"):
    hold: Hold
    why: str = ""
    budget: bool = False
    """Approving it lets it pass its budgets."""


class Claimed(_Fact, frozen=True, tag="claimed"):
    attempt: int
    token: str
    """Names the claim. Attempt numbers would not do: a restored ledger hands them out again."""
    deadline: float
    replay: bool = False
    keyed: bool = False
    """Sent with a key that the destination was declared to honour."""
    stamp: str | None = None
    """The form in which the reference is sent, if not as it is."""
    account: str = ""
    trace: str | None = None
    budgets: tuple[str, ...] = ()
    """The keys of those in which it begins to count."""


class Answered(_Fact, frozen=True, tag="answered"):
    attempt: int
    token: str
    reference: str
    answer: Answer
    needs_probe: bool = field(default=False, name="look")
    """It names no object, and a probe can."""
    requests: tuple[HttpRequest, ...] = ()


class Expired(_Fact, frozen=True, tag="expired"):
    attempt: int
    token: str


class Probed(_Fact, frozen=True, tag="probed"):
    began: float
    result: ProbeResult = field(name="sighting")
    counts: bool = False
    """An absence seen late enough to count towards `LOST`."""
    sight: SightVerdict | None = None
    """For an absence that could permit a send."""
    stamps: dict[str, str] = {}
    """The forms in which references were found that no claim remembers."""
    narrow: bool = False
    """It could have missed a forgotten send, such as one with other fields."""
    void: tuple[str, ...] = ()
    """The ids of void objects that it found before any send."""


class Swept(_Fact, frozen=True, tag="swept"):
    """A sweep of the destination saw more than the ledger knew."""

    result: ProbeResult = field(name="sighting")


class Notified(_Fact, frozen=True, tag="notified"):
    """A webhook came. With no match, it only brings the next probe forward."""

    match: Match | None = None


class Progressed(_Fact, frozen=True, tag="progressed"):
    stage: Stage
    status: str | None
    """The destination's own word for it."""
    as_of: float


class Found(_Fact, frozen=True, tag="found"):
    finding: FindingKind
    detail: str


class WatchEnded(_Fact, frozen=True, tag="watch_ended"):
    pass


class Signed(_Fact, frozen=True):
    signature: Signature


class Cancelled(Signed, frozen=True, tag="cancelled"):
    unverified: bool = False
    """Made while a restore is declared, so a forgotten send may exist."""


class Approved(Signed, frozen=True, tag="approved"):
    reference: str
    digest: str


class Released(Signed, frozen=True, tag="released"):
    pass


class MarkedDistinct(Signed, frozen=True, tag="distinguished"):
    """It is not the effect that it resembles."""


class ProbeRequested(Signed, frozen=True, tag="probe_requested"):
    pass


class MarkedDone(Signed, frozen=True, tag="marked_done"):
    destination_id: str | None = None
    result: str | None = None
    """The digest of the result that the operator gave."""


class Adopted(Signed, frozen=True, tag="adopted"):
    """It happened before Onceward."""

    destination_id: str | None = None


class Abandoned(Signed, frozen=True, tag="abandoned"):
    pass


class ResendAllowed(Signed, frozen=True, tag="resend_allowed"):
    pass


class Reversed(Signed, frozen=True, tag="reversed"):
    by: str | None = None
    """The id of the effect that undid it, if one did."""
    destination_id: str | None = None
    failed: str | None = None
    """The reference of an object that the destination itself has failed."""


class Reopened(Signed, frozen=True, tag="reopened"):
    unverified: bool = False
    """Made under a restore, so the old reference may have been sent although no claim says so."""


class Resolved(Signed, frozen=True, tag="resolved"):
    finding: int
    compensation: str | None = None
    """The id of the effect that makes up for it. Without one, the finding is accepted."""


class Erased(Signed, frozen=True, tag="erased"):
    pass


Action: TypeAlias = (
    Cancelled
    | Approved
    | Released
    | MarkedDistinct
    | ProbeRequested
    | MarkedDone
    | Adopted
    | Abandoned
    | ResendAllowed
    | Reversed
    | Reopened
    | Resolved
    | Erased
)
Event: TypeAlias = (
    Pruned
    | Named
    | Bound
    | Accepted
    | Awaited
    | Left
    | Withdrawn
    | Renewed
    | ResultAwaited
    | CutoverNoted
    | LookalikeFound
    | Linked
    | Reinstated
    | Decided
    | Held
    | Claimed
    | Answered
    | Expired
    | Probed
    | Swept
    | Notified
    | Progressed
    | Found
    | WatchEnded
    | Action
)


class Entry(Struct, frozen=True, gc=False):
    """An event in its place in an effect's history, with the state that it left."""

    version: int
    at: float
    state: State | None
    event: Event
