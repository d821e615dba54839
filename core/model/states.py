"""The words in which the ledger describes an effect."""

from enum import StrEnum


class State(StrEnum):
    PERSISTED = "PERSISTED"
    """Recorded, with nothing in doubt. Its owner may claim it."""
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
    BREAKER = "breaker"
    BUDGET = "budget"
    RESTORE = "restore"
    APPROVAL = "approval"
    RELEASE = "release"
    PARKED = "parked"
    RESENDS_SPENT = "resends_spent"
    PROBE = "probe"
    BLIND = "blind"
    LOOKALIKE = "lookalike"
    RENAMED = "renamed"

    @property
    def needs_person(self) -> bool:
        return self.name in Attention.__members__

    @property
    def why(self) -> str:
        return _WHY[self]


APPROVABLE = (Hold.APPROVAL, Hold.BUDGET)
UNHURRIED = (*APPROVABLE, Hold.PAUSED, Hold.RATE_CAP, Hold.LOOKALIKE, Hold.BREAKER)
"""They may hold thousands of effects for hours, so what they hold shares its drivers."""
_WHY = {
    Hold.PAUSED: "An operator has paused sends.",
    Hold.RATE_CAP: "The rate cap for this type is reached.",
    Hold.BREAKER: "The destination is failing, so sends wait until it is back.",
    Hold.BUDGET: "It would pass a budget, so it waits for room or for an approval.",
    Hold.RESTORE: "The ledger was restored, so the destination is checked before any send.",
    Hold.APPROVAL: "It waits for an operator's approval.",
    Hold.RELEASE: "It may have been sent without the ledger's knowledge; an operator must check.",
    Hold.PARKED: "Nothing can prove that it did not happen, so it is parked for an operator.",
    Hold.RESENDS_SPENT: "Every send allowed was confirmed lost; an operator must allow another.",
    Hold.PROBE: "The destination is looked at before the first send, and has not answered.",
    Hold.BLIND: "The probe can't show that it is absent; mend it, or check by hand.",
    Hold.LOOKALIKE: "It may repeat another effect, which only an operator can tell.",
    Hold.RENAMED: "Its type has been renamed, and no worker serves the old name.",
}


class Attention(StrEnum):
    """Why a person is needed. Those named as a hold are the holds that wait for one."""

    APPROVAL = "approval"
    RELEASE = "release"
    PARKED = "parked"
    RESENDS_SPENT = "resends_spent"
    BLIND = "blind"
    LOOKALIKE = "lookalike"
    RENAMED = "renamed"
    UNOWNED = "unowned"
    """It may be sent, and its caller has gone."""
    RESULT = "result"
    """It happened, and its workflow waits for a result that only a person can give."""
    FINDING = "finding"


class FindingKind(StrEnum):
    """In order of rising concern."""

    LOST = "LOST"
    """Absence was confirmed."""
    BLIND = "BLIND"
    """The probe did not find effects that are known to exist. Its hold calls for the person."""
    CONFIRMED_UNIQUE = "CONFIRMED_UNIQUE"
    """A probe found exactly one object."""
    ORPHANED = "ORPHANED"
    """A sweep found an object that the ledger doesn't know."""
    STILL_PENDING = "STILL_PENDING"
    """It had neither succeeded nor failed when `follow_for` ended, or when it was erased."""
    CONTRADICTED = "CONTRADICTED"
    """It exists after all, although it was held to be absent, or to be another effect's."""
    FAILED_LATER = "FAILED_LATER"
    """The destination took it, and then failed it."""
    DUPLICATE = "DUPLICATE"
    """More than one object exists."""

    @property
    def alarming(self) -> bool:
        return self not in (FindingKind.LOST, FindingKind.BLIND, FindingKind.CONFIRMED_UNIQUE)


class Stage(StrEnum):
    """How far an effect that exists has got, where the destination finishes it later."""

    PENDING = "pending"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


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
