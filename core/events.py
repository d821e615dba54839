"""The facts that the ledger appends. Their tags and fields are a stored format: only add."""

from enum import StrEnum
from typing import TypeAlias

from msgspec import Struct

from onceward.core.answers import Answer, Sighting
from onceward.core.callers import Caller, Signature
from onceward.core.identity import Subject
from onceward.core.states import FindingKind, Hold, OutcomeKind, State


class Verdict(StrEnum):
    ALLOW = "allow"
    WAIT = "wait"
    DENY = "deny"


class CheckName(StrEnum):
    DENY_LIST = "deny_list"
    AUTHORITY = "authority"
    BRANCH_LINEAGE = "branch_lineage"
    DEDUP = "dedup"


class Check(Struct, frozen=True, omit_defaults=True):
    name: CheckName
    verdict: Verdict
    evidence: str = ""
    hold: Hold | None = None


class _Fact(Struct, frozen=True, omit_defaults=True, tag_field="kind"):
    pass


class Named(_Fact, frozen=True, tag="named"):
    subject: Subject
    destination: str


class Bound(_Fact, frozen=True, tag="bound"):
    """The payload that every attempt under the current reference will send."""

    digest: str
    material: dict[str, str]


class Accepted(_Fact, frozen=True, tag="accepted"):
    """The service is now this request's live caller."""

    caller: Caller


class Decided(_Fact, frozen=True, tag="decided"):
    """The gate ran. `told` is the caller's answer when no send followed."""

    number: int
    caller: Caller
    checks: tuple[Check, ...]
    told: OutcomeKind | None = None
    message: str = ""
    variant: str | None = None


class Held(_Fact, frozen=True, tag="held"):
    hold: Hold


class Claimed(_Fact, frozen=True, tag="claimed"):
    attempt: int
    token: str
    """Names the claim. Attempt numbers would not do: a restored ledger hands them out again."""
    deadline: float
    replay: bool = False
    keyed: bool = False
    """Sent with a key that the destination was declared to honour."""


class Answered(_Fact, frozen=True, tag="answered"):
    attempt: int
    token: str
    reference: str
    answer: Answer


class Expired(_Fact, frozen=True, tag="expired"):
    attempt: int
    token: str


class Probed(_Fact, frozen=True, tag="probed"):
    began: float
    sighting: Sighting
    counts: bool = False
    """An absence seen late enough to count towards `LOST`."""


class Swept(_Fact, frozen=True, tag="swept"):
    """A sweep of the destination saw more than the ledger knew."""

    sighting: Sighting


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


class ProbeRequested(Signed, frozen=True, tag="probe_requested"):
    pass


class MarkedDone(Signed, frozen=True, tag="marked_done"):
    destination_id: str | None = None


class Abandoned(Signed, frozen=True, tag="abandoned"):
    pass


class ResendAllowed(Signed, frozen=True, tag="resend_allowed"):
    pass


class Reversed(Signed, frozen=True, tag="reversed"):
    pass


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
    | ProbeRequested
    | MarkedDone
    | Abandoned
    | ResendAllowed
    | Reversed
    | Reopened
    | Resolved
    | Erased
)
Event: TypeAlias = (
    Named
    | Bound
    | Accepted
    | Decided
    | Held
    | Claimed
    | Answered
    | Expired
    | Probed
    | Swept
    | Found
    | WatchEnded
    | Action
)


class Entry(Struct, frozen=True):
    """An event in its place in an effect's history, with the state that it left."""

    version: int
    at: float
    state: State | None
    event: Event
