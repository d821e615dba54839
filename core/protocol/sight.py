"""A probe that finds nothing is believed only once it has found something that is known to exist.

A misspelt filter, a shortened field, the wrong account and a search outage all answer "nothing".
"""

import math

from msgspec import Struct

from onceward.core.model.answers import Sight
from onceward.core.model.declaration import Declaration
from onceward.core.model.record import Record
from onceward.core.model.states import FindingKind, State
from onceward.core.protocol import restore
from onceward.core.protocol.draft import Draft
from onceward.core.rules import rule

RECENT = 10.0
WITNESSES = 5
"""Objects get deleted, so this many are tried."""
# With no bound, nothing says how soon an object shows. Older witnesses stand in for the newest.
_SURELY_SHOWN = 60.0


class Look(Struct, frozen=True):
    """One sight check. Witnesses go by when they were sent, and are tried newest first."""

    began: float
    newest: float | None = None
    found: float | None = None
    answered: bool = True
    """False if every probe failed."""
    overdue: bool = False
    """It missed a witness that is past its claim's deadline by the bound."""


def ages(declared: Declaration) -> tuple[float, ...]:
    """How long ago a witness's receipt must have come."""
    return (0, _SURELY_SHOWN) if declared.settle_within is None else (declared.settle_within,)


def needed_since(draft: Draft, declared: Declaration) -> float | None:
    """If a probe's absence could now permit a send, the earliest check that can vouch for it."""
    record, probes = draft.record, draft.record.round.probes
    cover = restore.cover(draft, declared)
    clearing = cover and cover.clearable
    first = declared.probe_first and record.state is State.PERSISTED and not record.round.sends
    if not (
        declared.sight_check and (probes.first_counted or probes.blind_at or clearing or first)
    ):
        return None
    return max(draft.now - RECENT, probes.counted_at, probes.blind_at)


@rule("a probe must show that it can see")
def verdict(look: Look, draft: Draft, declared: Declaration) -> Sight | None:
    """None if the check failed, and so shows nothing either way."""
    if look.newest is None:
        return _without_witness(draft, declared)
    if look.found is None:
        return Sight.BLIND if look.answered else None
    return Sight.BLIND if _frozen(look.found, look.newest, draft.record) else Sight.SEES


def is_news(look: Look, record: Record, declared: Declaration) -> bool:
    """Whether a blind verdict is worth a finding. It holds the effect either way.

    The bound runs from a claim's deadline, so a young witness may be missed by a probe that sees.
    """
    probes = record.round.probes
    since = probes.blind_at or math.inf
    reported = any(it.kind is FindingKind.BLIND and it.at >= since for it in record.findings)
    lasted = probes.blindness is Sight.BLIND and look.began >= since + declared.send_timeout
    return (look.overdue or lasted) and not reported


@rule("no witness, no resend")
def _without_witness(draft: Draft, declared: Declaration) -> Sight:
    """A first send may go, or an account could never get a witness."""
    cover = restore.cover(draft, declared)
    sent_before = draft.record.attempts_in_doubt or (cover and cover.clearable)
    return Sight.UNWITNESSED if sent_before else Sight.UNCHECKED


@rule("an old witness does not vouch for a frozen index")
def _frozen(found: float, newest: float, record: Record) -> bool:
    claim = record.last_claim
    return bool(record.attempts_in_doubt) and any(
        found <= at < newest for at in (claim.at, claim.deadline)
    )
