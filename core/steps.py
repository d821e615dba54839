"""The next step for an effect, on any tier: a pure function of record, declaration and time."""

from typing import TypeAlias

from msgspec import Struct

from onceward.core.declaration import Declaration
from onceward.core.record import Record
from onceward.core.states import Hold, State

# Most sends are answered within a second, so probing an open claim sooner only adds load.
OPEN_CLAIM_GRACE = 1.0
SHORTEST_PAUSE = 0.5
LONGEST_SEND_PAUSE = 300.0
LONGEST_PROBE_PAUSE = 3600.0
# After a restore, how long a probe may keep failing before a person is asked to look.
INQUIRY_PATIENCE = 300.0


class Send(Struct, frozen=True):
    replay: bool = False


class Probe(Struct, frozen=True):
    pass


class Wait(Struct, frozen=True):
    until: float | None
    """None if time alone changes nothing."""
    hold: Hold | None = None


class Done(Struct, frozen=True):
    pass


Step: TypeAlias = Send | Probe | Wait | Done


def next_step(
    record: Record,
    declared: Declaration,
    now: float,
    *,
    may_send: bool = False,
    retried: bool = False,
    restored_at: float | None = None,
) -> Step:
    """Decide what to do. Claims past their deadline must have been recorded as expired.

    `may_send` is true for a live caller whom the gate would pass. `retried` is true if Temporal
    has run this request before. `restored_at` is when a restore that bears on it was declared.
    """
    state, hold = record.state, None
    times = [probe_at := next_probe_at(record, declared)]
    if probe_at is not None and probe_at <= now:
        return Probe()
    if state is State.DISPATCHED:
        times.append(record.last_deadline)
    elif state is State.PERSISTED or state is State.AMBIGUOUS:
        step = _towards_send(record, declared, now, retried, restored_at)
        if isinstance(step, Wait):
            times.append(step.until)
            hold = step.hold
        elif may_send or (isinstance(step, Probe) and restored_at is not None):
            return step
        elif state is State.AMBIGUOUS:
            times.append(replay_until(record, declared))
    elif probe_at is None:
        return Done()
    return Wait(min((time for time in times if time and time > now), default=None), hold)


def _towards_send(
    record: Record, declared: Declaration, now: float, retried: bool, restored_at: float | None
) -> Send | Probe | Wait:
    current = record.round
    last_replay_at = replay_until(record, declared)
    keyed = last_replay_at is not None and now < last_replay_at
    if record.doubts:
        if current.cancelled is not None or not (keyed or current.permit):
            return Wait(None, Hold.PARKED if beyond_proof(record, declared) else None)
    elif current.losses > declared.max_resends and not (keyed or current.permit):
        return Wait(None, Hold.RESENDS_SPENT)
    if restored_at is not None:
        replay = keyed and bool(record.doubts)
        if step := _after_restore(record, declared, now, restored_at, replay):
            return step
    # These are the signs that the destination may know of a send that this ledger does not.
    suspect = declared.probe_first or retried or bool(record.earlier)
    if declared.probes and suspect and not current.claims and current.probed_at is None:
        return Probe()
    if current.claims:
        ready_at = current.answered_at + _send_pause(record, declared)
        if now < ready_at:
            return Wait(ready_at)
    return Send(replay=keyed and any(a.reference == record.reference for a in record.attempts))


def _after_restore(
    record: Record, declared: Declaration, now: float, restored_at: float, replay: bool
) -> Probe | Wait | None:
    """The ledger may have forgotten any claim, so only the destination or a person can clear it."""
    if step := inquiry(record, declared, now, restored_at):
        return step
    bounded = declared.settle_within is not None
    if cleared(record, declared, restored_at) or (replay and not bounded):
        return None
    if not declared.probes:
        return Wait(None, Hold.RELEASE)
    began, probed_at = _inquiry_began(record, declared, restored_at), record.round.probed_at or 0
    hopeful = bounded and probed_at < began + INQUIRY_PATIENCE
    return Wait(_grown(began, probed_at), Hold.RESTORE if hopeful else Hold.RELEASE)


def inquiry(
    record: Record, declared: Declaration, now: float, restored_at: float
) -> Probe | Wait | None:
    """Wait until a forgotten send has had time to land, and look for it whenever that is due."""
    quiet_at, probed_at = _quiet_at(declared, restored_at), record.round.probed_at or 0
    if now < quiet_at:
        return Wait(quiet_at, Hold.RESTORE)
    if not declared.probes or cleared(record, declared, restored_at):
        return None
    again_at = _grown(_inquiry_began(record, declared, restored_at), probed_at)
    return Probe() if probed_at < quiet_at or now >= again_at else None


def cleared(record: Record, declared: Declaration, restored_at: float) -> bool:
    """Whether a person, or a probe under a bound, has ruled out a forgotten send."""
    current = record.round
    absent_at = None if declared.settle_within is None else current.absent_at
    return max(current.released_at or 0, absent_at or 0) >= _quiet_at(declared, restored_at)


def _quiet_at(declared: Declaration, restored_at: float) -> float:
    """Before this a forgotten send may still be on its way, so seeing nothing proves nothing."""
    return restored_at + declared.send_timeout + (declared.settle_within or 0)


def _inquiry_began(record: Record, declared: Declaration, restored_at: float) -> float:
    return max(_quiet_at(declared, restored_at), record.created_at)


def replay_until(record: Record, declared: Declaration) -> float | None:
    """The last moment to claim a replay. A tenth of the window is kept for delay and skew."""
    first = record.round.first_claim_at
    if declared.key_window is None or first is None or record.round.unkeyed:
        return None
    return first + declared.key_window * 0.9 - declared.send_timeout


def absence_counts_from(record: Record, declared: Declaration) -> float | None:
    """From when an `ABSENT` probe means something. Any new claim moves this later."""
    if declared.settle_within is None or record.state is not State.AMBIGUOUS:
        return None
    return record.last_deadline + declared.settle_within


def beyond_proof(record: Record, declared: Declaration) -> bool:
    """Whether only a person can rule out a doubtful send, the destination having been asked."""
    if not declared.probes:
        return True
    asked = (record.round.probed_at or 0) >= record.last_deadline
    return declared.settle_within is None and asked


def next_probe_at(record: Record, declared: Declaration) -> float | None:
    current, state = record.round, record.state
    if not declared.probes or record.erased or not (record.binding or record.earlier):
        return None
    if current.probe_wanted_at is not None:
        return current.probe_wanted_at
    probed_at = current.probed_at or 0
    if state is State.DISPATCHED:
        start = record.last_claim_at
        return start + OPEN_CLAIM_GRACE if probed_at <= start else _grown(start, probed_at)
    if state is State.AMBIGUOUS:
        if probed_at < (ended_at := max(record.last_claim_at, current.answered_at)):
            return ended_at
        marks = [absence_counts_from(record, declared) or record.last_deadline]
        if current.absent_since is not None:
            marks.append(current.absent_since + declared.probe_gap)
        ahead = [mark for mark in marks if mark > probed_at]
        return min([_grown(record.last_claim_at, probed_at), *ahead])
    if record.watched_since is not None:
        start = record.watched_since
        end, grown = start + declared.watch_for, _grown(start, max(start, probed_at))
        return min(end, grown) if probed_at < end else _grown(end, probed_at)
    return None


def _grown(start: float, last: float) -> float:
    """Probes thin out as a question ages."""
    return last + min(max((last - start) / 2, SHORTEST_PAUSE), LONGEST_PROBE_PAUSE)


def _send_pause(record: Record, declared: Declaration) -> float:
    longest = min(LONGEST_SEND_PAUSE, (declared.key_window or float("inf")) / 10)
    doubled = SHORTEST_PAUSE * 2.0 ** min(record.round.claims - 1, 20)
    return max(record.round.retry_after, min(doubled, longest))
