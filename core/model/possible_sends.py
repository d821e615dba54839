"""The one answer to "may it have been sent?": the sends that may exist, and were never seen.

A caller hears "it did not happen" only when this list is empty.
"""

from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from onceward.core.model.record import AttemptStatus, Record


class Cause(Enum):
    UNANSWERED = auto()
    """An attempt is under way, or got no clear answer."""
    NAME_TAKEN = auto()
    """The destination said that the name exists, and nothing says whose it is."""
    CUTOVER = auto()
    """Code without Onceward may have run the activity."""
    RESTORE = auto()
    """The ledger was restored from a backup, which may lack a send."""
    CANCELLED_AFTER_RESTORE = auto()
    """It was cancelled when the ledger could not say that nothing had been sent."""
    RESENT = auto()
    """An operator let it be sent again, and fewer objects were seen than were sent."""


class ClearedBy(Enum):
    EVIDENCE = auto()
    """A reply, a probe, or an operator who settles the attempt."""
    RECOVERY_CHECK = auto()
    """A probe that could not miss it, or an operator's release."""
    NOTHING = auto()
    """It stays as a caveat on the effect's answers, and holds nothing up."""


_CLEARED_BY = {
    Cause.UNANSWERED: ClearedBy.EVIDENCE,
    Cause.NAME_TAKEN: ClearedBy.EVIDENCE,
    Cause.CUTOVER: ClearedBy.RECOVERY_CHECK,
    Cause.RESTORE: ClearedBy.RECOVERY_CHECK,
    Cause.CANCELLED_AFTER_RESTORE: ClearedBy.NOTHING,
    Cause.RESENT: ClearedBy.NOTHING,
}


class PossibleSend(NamedTuple):
    cause: Cause
    reference: str

    @property
    def cleared_by(self) -> ClearedBy:
        return _CLEARED_BY[self.cause]


def in_record(record: Record) -> list[PossibleSend]:
    """All but `RESTORE`, which no record shows. `restore.possible_sends` adds that."""
    current, sends = record.generation, list[PossibleSend]()
    for attempt in record.attempts:
        # An object that was seen answers for its reference, unless the effect is open again.
        awaited = bool(record.open) and attempt.reference == record.reference
        if attempt.in_doubt and (awaited or attempt.reference not in record.seen):
            cause = Cause.NAME_TAKEN if attempt.status is AttemptStatus.TAKEN else Cause.UNANSWERED
            sends.append(PossibleSend(cause, attempt.reference))
    if current.cutover_at > current.released_at and not record.seen:
        sends.append(PossibleSend(Cause.CUTOVER, record.reference))
    if current.unverified:
        sends.append(PossibleSend(Cause.CANCELLED_AFTER_RESTORE, record.reference))
    return sends + _resent(record) if len(record.attempts) > 1 else sends


def _resent(record: Record) -> list[PossibleSend]:
    sent = Counter(
        attempt.reference
        for attempt in record.attempts
        if attempt.status in (AttemptStatus.OPEN, AttemptStatus.DOUBTFUL, AttemptStatus.OK)
        and not attempt.replay
    )
    return [
        PossibleSend(Cause.RESENT, reference)
        for reference, seen in record.seen.items()
        if sent[reference] > seen.count
    ]


def any_clearable(sends: Iterable[PossibleSend]) -> bool:
    """Whether there is still something to find out."""
    return any(send.cleared_by is not ClearedBy.NOTHING for send in sends)


def any_unverified(sends: Iterable[PossibleSend]) -> bool:
    """Whether one may exist of which the ledger has no attempt."""
    return any(send.cleared_by is ClearedBy.RECOVERY_CHECK for send in sends)


def name_is_taken(record: Record) -> bool:
    """Whether absence can prove nothing, since the destination says that the name exists."""
    return PossibleSend(Cause.NAME_TAKEN, record.reference) in in_record(record)
