"""A probe that finds nothing is believed only once it has found something that is known to exist.

A misspelt filter, a shortened field, the wrong account and a search outage all answer "nothing".
"""

import math

from msgspec import Struct

from onceward.core.model.answers import SightVerdict
from onceward.core.model.declaration import Declaration
from onceward.core.model.record import Record
from onceward.core.model.states import FindingKind, State
from onceward.core.protocol import restore
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule

RECENT = 10.0
WITNESSES = 5
"""Objects get deleted, so this many are tried."""
# With no bound, nothing says how soon an object shows. Older witnesses stand in for the newest.
_SURELY_SHOWN = 60.0


class SightCheck(Struct, frozen=True):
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


def needed_since(tx: Transaction, declared: Declaration) -> float | None:
    """If a probe's absence could now permit a send, the earliest check that can vouch for it."""
    record, probes = tx.record, tx.record.generation.probes
    recovery = restore.recovery_check(tx, declared)
    clearing = recovery and recovery.clearable
    first = declared.probe_first and record.state is State.PERSISTED and not record.generation.sends
    if not (
        declared.sight_check and (probes.first_counted or probes.blind_at or clearing or first)
    ):
        return None
    return max(tx.now - RECENT, probes.counted_at, probes.blind_at)


@rule("a probe must show that it can see")
def verdict(sight_check: SightCheck, tx: Transaction, declared: Declaration) -> SightVerdict | None:
    """None if the check failed, and so shows nothing either way."""
    if sight_check.newest is None:
        return _without_witness(tx, declared)
    if sight_check.found is None:
        return SightVerdict.BLIND if sight_check.answered else None
    return (
        SightVerdict.BLIND
        if _frozen(sight_check.found, sight_check.newest, tx.record)
        else SightVerdict.SEES
    )


def merits_finding(sight_check: SightCheck, record: Record, declared: Declaration) -> bool:
    """Whether a blind verdict is worth a finding. It holds the effect either way.

    The bound runs from a claim's deadline, so a young witness may be missed by a probe that sees.
    """
    probes = record.generation.probes
    since = probes.blind_at or math.inf
    reported = any(it.kind is FindingKind.BLIND and it.at >= since for it in record.findings)
    lasted = (
        probes.blindness is SightVerdict.BLIND
        and sight_check.began >= since + declared.send_timeout
    )
    return (sight_check.overdue or lasted) and not reported


@rule("no witness, no resend")
def _without_witness(tx: Transaction, declared: Declaration) -> SightVerdict:
    """A first send may go, or an account could never get a witness."""
    recovery = restore.recovery_check(tx, declared)
    sent_before = tx.record.attempts_in_doubt or (recovery and recovery.clearable)
    return SightVerdict.UNWITNESSED if sent_before else SightVerdict.UNCHECKED


@rule("an old witness does not vouch for a frozen index")
def _frozen(found: float, newest: float, record: Record) -> bool:
    claim = record.last_claim
    return bool(record.attempts_in_doubt) and any(
        found <= at < newest for at in (claim.at, claim.deadline)
    )
