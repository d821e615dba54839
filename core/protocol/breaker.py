"""Every send into an outage is one more effect in doubt, so an outage holds the others back."""

from msgspec.structs import replace

from onceward.core.model.answers import Ambiguous, Answer, NotSent
from onceward.core.model.breakers import Breaker, RampUp, Tripped
from onceward.core.model.declaration import Declaration
from onceward.core.model.record import Attempt
from onceward.core.model.states import Hold
from onceward.core.protocol import timing
from onceward.core.protocol.timing import Due, Step, Wait
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule

FAILURES = 5
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0
LONGEST_QUIET = 300.0
"""The most that one `Retry-After` holds other effects."""
RAMP_UP_RATE = 10
"""Effects a second, unless the last would then go later than `DELIVERED_WITHIN`."""
DELIVERED_WITHIN = 36.0
FIRST_LOOK, LONGEST_LOOK = 2.0, 10.0
# Held effects wake at different times within this long, and not all for each trial.
SPREAD = 8.0
RECENT = 60.0
_REMEMBERED = 20


@rule("an outage holds the other sends")
def before_sending(tx: Transaction, declared: Declaration) -> Step | None:
    breaker, now, record = _of(tx, declared), tx.now, tx.record
    if (phase := breaker.phase) is None:
        return None
    share = int(record.effect_id[:4], 16) / 0x10000
    if isinstance(phase, RampUp):
        release_at = phase.at + share * (phase.until - phase.at)
        return (
            Wait(release_at, Hold.BREAKER)
            if record.hold is Hold.BREAKER and now < release_at
            else None
        )
    if _spared(tx, breaker):
        return None
    spread, ready_at = min(phase.pause, SPREAD), phase.trial_at
    counted = len(breaker.failed) >= FAILURES
    if counted and (name := record.effect_id[:16]) in breaker.failed:
        # It may be this effect that fails, so any other goes first.
        ready_at += spread + (1 + breaker.failed.index(name)) / _REMEMBERED
        share = 0 if not phase.trying else share
    if now < ready_at:
        soonest = min(ready_at, now + 0.5) if phase.trying else ready_at
        return Wait(soonest + share * spread, Hold.BREAKER)
    unanswered = phase.answered_at < breaker.failed_at > now - timing.PATIENCE
    if declared.probes and unanswered and not breaker.quiet_until:
        later = Wait(phase.look_at + share * SPREAD, Hold.BREAKER)
        return Due.PROBE if now >= phase.look_at else later
    return None


def not_before(tx: Transaction, declared: Declaration) -> float | None:
    """Until when there is no point in asking about an effect that it holds, and that is unsent."""
    if tx.record.hold is not Hold.BREAKER or tx.record.generation.sends:
        return None
    step = before_sending(tx, declared)
    return step.until if isinstance(step, Wait) else None


def held(tx: Transaction, declared: Declaration) -> None:
    breaker = _of(tx, declared)
    _put(tx, declared, replace(breaker, backlog=breaker.backlog + 1))


def claimed(tx: Transaction, declared: Declaration) -> None:
    breaker = _of(tx, declared)
    if isinstance(phase := breaker.phase, Tripped) and not _spared(tx, breaker):
        trial_at = max(phase.trial_at, tx.now + min(declared.send_timeout, LONGEST_PAUSE))
        _put(tx, declared, replace(breaker, phase=replace(phase, trial_at=trial_at, trying=True)))


def probing(tx: Transaction, declared: Declaration) -> None:
    breaker = _of(tx, declared)
    if isinstance(phase := breaker.phase, Tripped) and phase.look_at <= tx.now:
        # Each look wakes the whole backlog, which slows the healthy destinations.
        pause = min(max(tx.now - phase.at, FIRST_LOOK), LONGEST_LOOK)
        phase = replace(phase, look_at=tx.now + pause)
        _put(tx, declared, replace(breaker, phase=phase))


def probe_answered(tx: Transaction, declared: Declaration, began: float) -> None:
    breaker = _of(tx, declared)
    if isinstance(phase := breaker.phase, Tripped) and began > phase.answered_at:
        _put(tx, declared, replace(breaker, phase=replace(phase, answered_at=began)))


def answered(tx: Transaction, declared: Declaration, attempt: Attempt, answer: Answer) -> None:
    if not isinstance(answer, Ambiguous | NotSent):
        return arrived(tx, declared, attempt)
    breaker, now, subject = _of(tx, declared), tx.now, tx.record.subject
    name, phase = subject.effect_id[:16], breaker.phase
    failed = (*(each for each in breaker.failed if each != name), name)[-_REMEMBERED:]
    quiet = _quiet(answer)
    quiet_until = max(
        now + quiet if quiet else 0, breaker.quiet_until * (breaker.quiet_until > now)
    )
    if not (quiet_until or len(failed) >= FAILURES):
        phase = phase if isinstance(phase, RampUp) else None
    elif not isinstance(phase, Tripped):
        ramp_up = phase if phase and now < phase.until else None
        phase = Tripped(now, quiet_until or now + FIRST_PAUSE, FIRST_PAUSE, interrupted=ramp_up)
    elif attempt.claimed_at > phase.at:  # A trial, and not a send that was already under way.
        pause = min(phase.pause * 2, LONGEST_PAUSE)
        phase = replace(phase, trial_at=quiet_until or now + pause, pause=pause, trying=False)
    else:
        phase = replace(phase, trial_at=max(phase.trial_at, quiet_until))
    scope = subject.scope if not breaker.failed or breaker.scope == subject.scope else None
    since = breaker.since if breaker.failed else attempt.claimed_at
    facts = (failed, scope, since, now, answer.reason, quiet_until, phase, breaker.backlog)
    _put(tx, declared, Breaker(*facts))
    return None


@rule("a send that arrives ends the outage")
def arrived(tx: Transaction, declared: Declaration, attempt: Attempt) -> None:
    breaker, now = _of(tx, declared), tx.now
    if breaker is _HEALTHY:
        return
    stale = attempt.claimed_at < breaker.since or attempt.deadline < now - RECENT
    if stale or now < breaker.quiet_until:
        return
    if isinstance(phase := breaker.phase, Tripped):
        if not _spared(tx, breaker):
            ramp_up = phase.interrupted or RampUp(now, now + _ramp_up_time(breaker, phase, now))
            _put(tx, declared, Breaker(phase=ramp_up))
    else:
        _put(tx, declared, Breaker(phase=phase if phase and now < phase.until else None))


def _ramp_up_time(breaker: Breaker, phase: Tripped, now: float) -> float:
    """A backlog that went all at once would slow the other destinations, and this one's return."""
    unnoticed = now - breaker.failed_at  # The outage may have been over for this long.
    if phase.answered_at:
        unnoticed = min(unnoticed, now - phase.answered_at + LONGEST_LOOK)
    return min(breaker.backlog / RAMP_UP_RATE, max(DELIVERED_WITHIN - unnoticed, 5))


@rule("a destination is left alone for as long as it asks")
def _quiet(answer: Answer) -> float:
    return min(answer.retry_after or 0, LONGEST_QUIET) if isinstance(answer, NotSent) else 0


def _spared(tx: Transaction, breaker: Breaker) -> bool:
    """Failures in one scope alone may be that tenant's own, whatever is declared."""
    return not breaker.quiet_until and breaker.scope not in (None, tx.record.subject.scope)


def _place(tx: Transaction, declared: Declaration) -> tuple[str, str]:
    return tx.record.destination, declared.account(tx.record.subject.scope) or ""


def _of(tx: Transaction, declared: Declaration) -> Breaker:
    known = tx.breakers or tx.shared.breakers
    return known.get(_place(tx, declared), _HEALTHY) if known and declared.breaker else _HEALTHY


def _put(tx: Transaction, declared: Declaration, breaker: Breaker) -> None:
    if declared.breaker and breaker != _of(tx, declared):
        tx.breakers[_place(tx, declared)] = breaker


_HEALTHY = Breaker()
