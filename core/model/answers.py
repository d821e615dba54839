"""What a destination can say to a send and to a probe."""

from enum import StrEnum
from typing import Any, TypeAlias

from onceward.core.model.stored import Frozen


class Ok(Frozen, frozen=True, tag="ok"):
    """The destination did it. `id` must be the one that a probe reports for the same object."""

    id: str | None = None
    result: Any = None
    status: str | None = None
    """For `progress`. By default it is read from the result."""
    bare: bool = False
    """The id is the whole result, so a codec must cover it too."""


RAISED = "raised "
"""A stored code: a rejection by an exception has this and the exception's type for its reason."""


class Rejected(Frozen, frozen=True, tag="rejected"):
    """Proved: this attempt did nothing, and another would do no better."""

    reason: str
    stored: bool = False
    """The destination keeps this answer for the key, so it answers the earlier attempts too."""


class NotSent(Frozen, frozen=True, tag="not_sent"):
    """Proved: this attempt did nothing. Try again, after `retry_after` seconds if given."""

    reason: str
    retry_after: float | None = None


class Ambiguous(Frozen, frozen=True, tag="ambiguous"):
    """It may have happened."""

    reason: str
    stored: bool = False
    """The destination keeps this answer for the key, so a replay would learn nothing."""
    refusal: Rejected | NotSent | None = None
    """What the sender said, if the watch did not believe it. It stands once absence is proved."""


class Exists(Frozen, frozen=True, tag="exists"):
    """This attempt did nothing, because the destination already holds the reference or name."""

    reason: str


Answer: TypeAlias = Ok | Rejected | NotSent | Ambiguous | Exists


class HttpRequest(Frozen, frozen=True):
    """One request that the watch saw a send make."""

    method: str
    host: str
    path: str
    after: float
    """Seconds since the send began."""
    took: float
    status: int | None = None
    left: bool = True


class Flaw(StrEnum):
    """Why an object that a probe found may be no proof."""

    IGNORED = "ignored"
    """The probe's `ignore` names it."""
    SUSPECT = "suspect"
    """It looks like a failure, and nothing that is declared says what that means."""


class Match(Frozen, frozen=True):
    """An object at the destination, and the reference stamped on it."""

    id: str | None = None
    result: Any = None
    reference: str | None = None
    status: str | None = None
    flaw: Flaw | None = None
    bare: bool = False


class Present(Frozen, frozen=True, tag="PRESENT"):
    """Every object that carries the reference."""

    matches: tuple[Match, ...]
    complete: bool = True
    """False if part of the scan failed, so that there may be more."""


class Absent(Frozen, frozen=True, tag="ABSENT"):
    """A complete, successful scan found nothing."""


class Indeterminate(Frozen, frozen=True, tag="INDETERMINATE"):
    """The scan failed or was cut short, so it proves nothing."""

    reason: str
    answered: bool = False
    """The destination is up, and it is the kind of lookup that can't prove absence."""


ProbeResult: TypeAlias = Present | Absent | Indeterminate


class SightVerdict(StrEnum):
    """Whether a probe that found nothing of an effect's could have found it."""

    SEES = "sees"
    BLIND = "blind"
    UNCHECKED = "unchecked"
    """There is no witness, and only a first send is at stake."""
    UNWITNESSED = "unwitnessed"
    UNCLEAR = "unclear"

    @property
    def allows_absence(self) -> bool:
        return self in (SightVerdict.SEES, SightVerdict.UNCHECKED)

    @property
    def why(self) -> str:
        return _WHY[self]


_WHY = {
    SightVerdict.SEES: "The probe was checked: it finds an effect that is known to exist.",
    SightVerdict.BLIND: "The probe is blind: it misses effects that are known to exist.",
    SightVerdict.UNCHECKED: "The probe was unchecked: no effect is known to exist there yet.",
    SightVerdict.UNWITNESSED: "The probe has no witness: it has never been seen to find anything "
    "at this account. A later effect, or a passed `onceward verify`, gives it one.",
    SightVerdict.UNCLEAR: "The probe finds an object that is void or is another effect's, so an "
    "operator must check.",
}


def reached(probe_result: ProbeResult) -> bool:
    return not isinstance(probe_result, Indeterminate) or probe_result.answered
