"""The words in which the ledger describes an effect."""

from enum import StrEnum


class State(StrEnum):
    PERSISTED = "PERSISTED"
    """Recorded, with nothing in doubt. A live caller may claim it."""
    DISPATCHED = "DISPATCHED"
    """Claimed. The sender's answer, a probe or the claim's deadline moves it on."""
    AMBIGUOUS = "AMBIGUOUS"
    """A send may have landed. A replay, a probe, a late answer or a person moves it on."""
    SETTLED_COMMITTED = "SETTLED_COMMITTED"
    """It happened. Only a recorded reversal changes that."""
    SETTLED_FAILED = "SETTLED_FAILED"
    """Rejected, abandoned or reversed. Reopening or evidence of presence moves it on."""
    CANCELLED = "CANCELLED"
    """Withdrawn with nothing in doubt. Reopening or evidence of presence moves it on."""


IN_DOUBT = (State.DISPATCHED, State.AMBIGUOUS)
OPEN = (State.PERSISTED, *IN_DOUBT)


class Hold(StrEnum):
    """Why an open effect is not being sent."""

    PAUSED = "paused"
    RATE_CAP = "rate_cap"
    RESTORE = "restore"
    APPROVAL = "approval"
    RELEASE = "release"
    PARKED = "parked"
    RESENDS_SPENT = "resends_spent"

    @property
    def needs_person(self) -> bool:
        return self in (Hold.APPROVAL, Hold.RELEASE, Hold.PARKED, Hold.RESENDS_SPENT)

    @property
    def why(self) -> str:
        return _WHY[self]


_WHY = {
    Hold.PAUSED: "An operator has paused sends.",
    Hold.RATE_CAP: "The rate cap for this type is reached.",
    Hold.RESTORE: "The ledger was restored, so the destination is checked before any send.",
    Hold.APPROVAL: "It waits for an operator's approval.",
    Hold.RELEASE: "The ledger was restored and may have forgotten a send; an operator must check.",
    Hold.PARKED: "Nothing can prove that it did not happen, so it is parked for an operator.",
    Hold.RESENDS_SPENT: "Every send allowed was confirmed lost; an operator must allow another.",
}


class Attention(StrEnum):
    """Why a person is needed: one of the holds that only a person lifts, or an open finding."""

    APPROVAL = "approval"
    RELEASE = "release"
    PARKED = "parked"
    RESENDS_SPENT = "resends_spent"
    FINDING = "finding"


class FindingKind(StrEnum):
    """In order of rising concern."""

    LOST = "LOST"
    """Absence was confirmed."""
    CONFIRMED_UNIQUE = "CONFIRMED_UNIQUE"
    """A probe found exactly one object."""
    ORPHANED = "ORPHANED"
    """A sweep found an object that the ledger doesn't know."""
    CONTRADICTED = "CONTRADICTED"
    """It exists after all, although it was held to be absent."""
    DUPLICATE = "DUPLICATE"
    """More than one object exists."""

    @property
    def alarming(self) -> bool:
        return self not in (FindingKind.LOST, FindingKind.CONFIRMED_UNIQUE)


class OutcomeKind(StrEnum):
    COMMITTED = "committed"
    """This request did it."""
    DUPLICATE = "duplicate"
    """It was already done, and the outcome carries the original result."""
    CONFLICT = "conflict"
    """The same identity was requested with other material values. This request sent nothing."""
    DENIED = "denied"
    """The gate refused, or the effect is cancelled."""
    FAILED = "failed"
    """The destination rejected it, or an operator closed it."""
    PENDING = "pending"
    """Recorded, and not at the destination yet."""
    UNKNOWN = "unknown"
    """It may have happened. This is never a failure."""

    @property
    def final(self) -> bool:
        return self not in (OutcomeKind.PENDING, OutcomeKind.UNKNOWN)
