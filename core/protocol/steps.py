"""The next step for an effect on any tier: send, probe, or wait until when and why."""

import math

from onceward.core.model.callers import Caller
from onceward.core.model.declaration import Declaration
from onceward.core.model.possible_sends import name_is_taken
from onceward.core.model.record import Record, Sends
from onceward.core.model.states import IN_DOUBT, Hold, State
from onceward.core.protocol import breaker, progress, restore, timing
from onceward.core.protocol.gate import Permission
from onceward.core.protocol.timing import Due, Step, Wait, backed_off
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule

# Most sends are answered within a second, so probing an open claim sooner only adds load.
OPEN_CLAIM_GRACE = 1.0
LONGEST_SEND_PAUSE = 300.0
LONGEST_OWNER_CHECK = 300.0
# Where a key lasts for ever, a person hears of a doubt that this much replaying has not settled.
LONGEST_REPLAY = 86400.0


def next_step(
    tx: Transaction, declared: Declaration, allowed: Permission | None, retried: bool = False
) -> Step:
    """Claims past their deadline must have been recorded as expired.

    `allowed` is the gate's word on the caller, or None for the reconciler, which never sends.
    `retried` is true if Temporal has run this request before.
    """
    record, now = tx.record, tx.now
    state, hold = record.state, None
    times = [probe_at := next_probe_at(record, declared), progress.ends_at(record, declared)]
    if probe_at is not None and probe_at <= now:
        return Due.PROBE
    if state is State.DISPATCHED:
        times.append(record.last_claim.deadline)
        if allowed:  # Another worker's answer may be recorded at any moment.
            times.append(now + max(0.05, (now - record.last_claim.at) / 2))
    elif state is State.PERSISTED or state is State.AMBIGUOUS:
        recovery = restore.recovery_check(tx, declared)
        step = _towards_send(record, declared, now, retried, recovery)
        if step in (Due.SEND, Due.REPLAY) and allowed and allowed.passes:
            step = _held_by_breaker(tx, declared, step is Due.REPLAY) or step
        if isinstance(step, Wait):
            times.append(step.until)
            hold = step.hold
        elif (allowed and allowed.passes) or (step is Due.PROBE and recovery):
            return step
        elif state is State.AMBIGUOUS:
            times.append(_replay_until(record, declared))
        if allowed and not (hold and hold.needs_person):
            hold = _gated(record, declared, allowed, hold)
    times += allowed.changes_at if allowed else [_next_check(record, now)]
    return Wait(min((time for time in times if time and time > now), default=None), hold)


def next_to_find_out(tx: Transaction, declared: Declaration, caller: Caller) -> Step:
    """For a cancelled effect with a possible send: a probe, a wait, or a hold for a person."""
    if tx.record.open:
        return next_step(tx, declared, Permission(caller, ()))
    recovery = restore.recovery_check(tx, declared)
    return (recovery and recovery.before_sending()) or Wait(None, Hold.RELEASE)


@rule("a replay is not held until its window closes")
def _held_by_breaker(tx: Transaction, declared: Declaration, replay: bool) -> Step | None:
    step, record = breaker.before_sending(tx, declared), tx.record
    if not (
        step and replay and record.generation.sends and (end := _replay_until(record, declared))
    ):
        return step
    if tx.now >= (halfway := (record.generation.sends.first_at + end) / 2):
        return None
    return Wait(min(step.until or halfway, halfway), step.hold) if isinstance(step, Wait) else step


def _gated(
    record: Record, declared: Declaration, allowed: Permission, hold: Hold | None
) -> Hold | None:
    if record.attempts_in_doubt and allowed.denial:
        return _stuck(record, declared)
    return allowed.hold or hold


def _next_check(record: Record, now: float) -> float | None:
    """When the reconciler looks in, although nothing is due."""
    aged = max((now - record.updated_at) / 4, 1)
    if record.waiter or record.accepted:  # Its workflow can end at any time.
        return now + min(aged, LONGEST_OWNER_CHECK)
    # In a rolling deploy, another worker may have a probe that this one lacks.
    return now + min(aged, timing.LONGEST_PROBE_PAUSE) if record.state in IN_DOUBT else None


def _towards_send(
    record: Record,
    declared: Declaration,
    now: float,
    retried: bool,
    recovery: restore.RecoveryCheck | None,
) -> Step:
    sends = record.generation.sends
    keyed = now < (_replay_until(record, declared) or 0)
    if record.attempts_in_doubt:
        if record.generation.end or not (keyed or record.permit):
            return Wait(None, _stuck(record, declared))
    elif sends and sends.losses > declared.max_resends and not (keyed or sends.permit):
        return Wait(None, Hold.RESENDS_SPENT)
    if recovery and (step := recovery.before_sending()):
        return step
    if sends is None:
        looks = declared.probe_first or (declared.probes and _suspect(record, retried))
        return _look_first(record, now) if looks else Due.SEND
    if now < (ready_at := sends.answered_at + _send_pause(record, sends, declared)):
        return Wait(ready_at)
    sent = any(attempt.reference == record.reference for attempt in record.attempts)
    return Due.REPLAY if keyed and sent else Due.SEND


@rule("a probe that fails permits no send")
def _suspect(record: Record, retried: bool) -> bool:
    """Whether the destination may know of a send that this ledger does not, and has not said."""
    current = record.generation
    unexplained = (retried or current.probes.latest) and not current.waited
    return (
        bool(unexplained or record.earlier or current.probes.awaited)
        and not current.probes.answered
    )


def _look_first(record: Record, now: float) -> Step:
    probes = record.generation.probes
    if probes.latest_absent or record.generation.released_at:
        return Due.SEND
    if not probes.latest or now >= (due := backed_off(probes.first, probes.latest)):
        return Due.PROBE
    hopeless = probes.blind_at or probes.latest >= probes.first + timing.PATIENCE
    return Wait(due, Hold.BLIND if hopeless else Hold.PROBE)


@rule("a key is replayed, and only inside its window")
def _replay_until(record: Record, declared: Declaration) -> float | None:
    """The last moment to claim a replay. A tenth of the window is kept for delay and skew."""
    sends = record.generation.sends
    if declared.key_window is None or not (sends and sends.keyed):
        return None
    if declared.key_window == math.inf and record.attempts_in_doubt:
        return record.attempts_in_doubt[0].claimed_at + LONGEST_REPLAY
    return sends.first_at + declared.key_window * 0.9 - declared.send_timeout


@rule("absence counts only past the bound")
def absence_counts_from(record: Record, declared: Declaration) -> float | None:
    """From when an `ABSENT` probe means something. Any new claim moves this later."""
    if (
        declared.settle_within is None
        or record.state is not State.AMBIGUOUS
        or name_is_taken(record)
    ):
        return None
    return record.last_claim.deadline + declared.settle_within


def _stuck(record: Record, declared: Declaration) -> Hold | None:
    """Set if only a person can rule out a doubtful send, the destination having been asked."""
    probes = record.generation.probes
    provable = declared.settle_within is not None and not name_is_taken(record)
    if not declared.probes or (not provable and probes.latest >= record.last_claim.deadline):
        return Hold.PARKED
    start = absence_counts_from(record, declared) or math.inf
    failing = probes.latest >= max(start, probes.latest_absent) + timing.PATIENCE
    return Hold.BLIND if probes.blind_at or failing else None


@rule("what may yet appear is probed for")
def next_probe_at(record: Record, declared: Declaration) -> float | None:
    if record.erased or not (
        progress.can_ask(record, declared) and (record.binding or record.earlier)
    ):
        return None
    probes, sends, last = record.generation.probes, record.generation.sends, record.last_claim
    state, probed_at = record.state, probes.latest
    if probes.wanted:
        return probes.wanted
    if state is State.DISPATCHED:
        return (
            last.at + OPEN_CLAIM_GRACE if probed_at <= last.at else backed_off(last.at, probed_at)
        )
    if state is State.AMBIGUOUS:
        if probed_at < (ended_at := max(last.at, sends.answered_at if sends else 0)):
            return ended_at
        moments = [absence_counts_from(record, declared) or last.deadline]
        if probes.first_counted:
            moments.append(probes.first_counted + declared.probe_gap)
        return min(
            [backed_off(last.at, probed_at), *(moment for moment in moments if moment > probed_at)]
        )
    times = [progress.next_probe_at(record, declared)]
    if (start := record.watched_since) is not None:
        end, grown = start + declared.watch_for, backed_off(start, max(start, probed_at))
        times.append(min(end, grown) if probed_at < end else backed_off(end, probed_at))
    return min(filter(None, times), default=None)


def _send_pause(record: Record, sends: Sends, declared: Declaration) -> float:
    # A guarded activity's retry policy paces its attempts, but not the replays that end a doubt.
    if record.waiter and record.waiter.activity and not record.attempts_in_doubt:
        return max(sends.retry_after, timing.SHORTEST_PAUSE)
    longest = min(LONGEST_SEND_PAUSE, (declared.key_window or float("inf")) / 10)
    doubled = timing.SHORTEST_PAUSE * 2.0 ** min(sends.count - 1, 20)
    return max(sends.retry_after, min(doubled, longest))
