"""One transition for each kind of caller. Each is the body of one ledger transaction."""

import math
from dataclasses import replace

from onceward.core.model import events, outcomes
from onceward.core.model.answers import Indeterminate
from onceward.core.model.callers import Caller, Signature
from onceward.core.model.declaration import spell
from onceward.core.model.effects import EffectType, Intent, Route
from onceward.core.model.possible_sends import any_clearable
from onceward.core.model.record import AttemptStatus, Nobody
from onceward.core.model.states import Hold, Stage, State
from onceward.core.protocol import (
    breaker,
    gate,
    lookalikes,
    next_actions,
    operator_actions,
    progress,
    restore,
    steps,
    withdrawal,
)
from onceward.core.protocol.admit import admit, record_decision
from onceward.core.protocol.gate import Permission
from onceward.core.protocol.next_actions import NextAction, Probe, Result
from onceward.core.protocol.timing import Due, Wait
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule


def request(
    tx: Transaction,
    token: str,
    route: Route,
    intent: Intent,
    caller: Caller,
    retried: bool,
    after_cutover: bool = False,
    attempts: float = math.inf,
) -> NextAction:
    """For a workflow, which brings its own payload and stays until it has an answer.

    `after_cutover` is true if code without Onceward may have run its earlier attempts. `attempts`
    is how many sends a guarded activity's retry policy allows.
    """
    route, caller = _begin(tx, route), tx.quoting(caller)
    if after_cutover:
        _note_cutover(tx, route, intent, caller)
    lookalikes.compare(tx, route, intent, caller)
    if withdrawal.spent(tx, caller, attempts) and withdrawal.unsent(tx, route):
        return withdrawal.give_up(tx, route, intent, caller)
    withdrawal.renew(tx, intent, caller)
    allowed = admit(tx, route, caller, intent, retried)
    if isinstance(allowed, Result) and caller.activity:
        withdrawal.after_refusal(tx, route, intent, caller, allowed)
    if not isinstance(allowed, Permission):
        return allowed
    action = _advance(tx, token, route, allowed, intent, retried)
    if isinstance(tx.record.owner, Nobody):
        tx.emit(events.Awaited(caller))
    return action


def give_up(
    tx: Transaction, route: Route, intent: Intent, caller: Caller, after_cutover: bool = False
) -> Result:
    """For a guarded activity that will make no further attempt. It never sends."""
    route = _begin(tx, route)
    if after_cutover:
        _note_cutover(tx, route, intent, caller)
    lookalikes.compare(tx, route, intent, caller)
    return withdrawal.give_up(tx, route, intent, caller)


def _note_cutover(tx: Transaction, route: Route, intent: Intent, caller: Caller) -> None:
    if not (tx.record.proof or tx.record.knows(caller.request_id)):
        tx.name(intent.subject, route.destination)
        tx.emit(events.CutoverNoted(caller.request_id))


def accept(tx: Transaction, route: Route, intent: Intent, caller: Caller) -> Probe | Result:
    """For a caller that may go away, so the service becomes the owner."""
    record, repeat = tx.record, tx.record.binding is not None
    route, caller = _begin(tx, route), tx.quoting(caller)
    lookalikes.compare(tx, route, intent, caller)
    withdrawal.renew(tx, intent, caller)
    allowed = admit(tx, route, caller, intent)
    if not isinstance(allowed, Permission):
        return allowed
    repeat = repeat and caller not in record.accepted
    if new := not any(earlier.covers(caller) for earlier in record.accepted):
        tx.emit(events.Accepted(caller))
    outage = breaker.before_sending(tx, route.declaration)
    hold = allowed.hold or (outage.hold if isinstance(outage, Wait) else None)
    if hold and not record.hold and record.state is State.PERSISTED:
        _hold(tx, route, allowed.held(hold))
    outcome = next_actions.current_outcome(tx, route, caller.request_id)
    if repeat:
        record_decision(tx, allowed, outcome, intent)
    return Result(outcome, needs_driver=new)


def resume(tx: Transaction, token: str, route: Route, retried: bool) -> NextAction:
    """For the service's driver, on behalf of the first accepted request that the gate passes."""
    route, record = _begin(tx, route), tx.record
    for caller in (callers := record.accepted):
        allowed, last = admit(tx, route, caller, None), caller == callers[-1]
        if isinstance(allowed, Permission):
            if last or not allowed.denial:
                return _advance(tx, token, route, allowed, None, retried)
        elif last or caller in record.accepted:
            return allowed
    if record.state in (None, State.PERSISTED):
        return Result(next_actions.denied(tx, route, "no accepted request is left"))
    return Result(next_actions.current_outcome(tx, route))


@rule("a withdrawal answers only what is proved")
def withdraw(tx: Transaction, route: Route, intent: Intent, caller: Caller) -> Probe | Result:
    """For a saga that must know whether its step happened. It cancels, and never sends."""
    record = tx.record
    lookalikes.compare(tx, route, intent, caller)
    if record.renewable or not (record.proof or record.generation.end):
        operator_actions.cancel(
            tx, intent.subject, Signature(caller.workflow_id or "a caller", "withdrawn")
        )
    route = _begin(tx, route)
    if record.generation.unverified:  # A probe needs fields.
        tx.bind(intent)
    if record.proof:
        ours = record.sender and record.sender.workflow_id == caller.workflow_id
        return Result(
            next_actions.current_outcome(tx, route, (ours and record.proof.request_id) or "")
        )
    if record.resembles:  # It may have happened as the other effect.
        return Result(outcomes.unknown(record, Hold.LOOKALIKE), last=True)
    if not any_clearable(restore.possible_sends(tx, route.declaration)):
        return Result(next_actions.current_outcome(tx, route))
    step = steps.next_to_find_out(tx, route.declaration, caller)
    if not isinstance(step, Wait):
        return next_actions.probe(tx, route, intent)
    if step.hold is Hold.RELEASE or (step.hold is Hold.BLIND and not record.open):
        return Result(outcomes.unknown(record, None), last=True)
    if step.hold and step.hold is not record.hold and record.open:
        tx.emit(events.Held(step.hold))
    return next_actions.waiting(tx, outcomes.unknown(record, step.hold), step)


@rule("only an owner sends")
def observe(tx: Transaction, route: Route, seen: int | None = None) -> Probe | Result:
    """For the reconciler, which reads the destination and never sends.

    `seen` is the version for which it has already woken whom it should.
    """
    record, probes = tx.record, route.declaration.probes
    route = _begin(tx, route)
    if record.watched_since is not None and not probes:
        tx.emit(events.WatchEnded())
    if record.generation.probes.wanted and not progress.can_ask(record, route.declaration):
        tx.emit(events.Probed(tx.now, Indeterminate("its destination can't be asked")))
    step = steps.next_step(tx, route.declaration, None)
    if not isinstance(step, Wait):
        return next_actions.probe(tx, route)
    if step.hold and step.hold.needs_person and step.hold is not record.hold:
        tx.emit(events.Held(step.hold))
    if record.version == seen and record.open and record.open.needs_wake and record.held:
        tx.emit(record.held)  # Its sleepers were woken, and need it only once.
    if record.version == seen:
        expiry = record.state is State.PERSISTED and gate.expires_at(tx, route.effect_type)
        soonest = (step.until, expiry if expiry and expiry > tx.now else None)
        tx.visit_at = min(filter(None, soonest), default=math.inf)
    return next_actions.waiting(tx, next_actions.current_outcome(tx, route), step)


def follow(tx: Transaction, route: Route, request_id: str) -> Probe | Result:
    if isinstance(action := observe(tx, route), Probe):
        return action
    outcome = next_actions.current_outcome(tx, route, request_id)
    left = (progress.ends_at(tx.record, route.declaration) or 0) - tx.now
    return Result(
        outcome, action.delay or left, following=outcome.progress is Stage.PENDING and left > 0
    )


@rule("an owner that has gone is recorded as gone")
def leave(tx: Transaction, request_id: str) -> None:
    """A workflow waits no longer."""
    if (waiter := tx.record.waiter) and waiter.request_id == request_id:
        tx.emit(events.Left())


def _advance(
    tx: Transaction,
    token: str,
    route: Route,
    allowed: Permission,
    intent: Intent | None,
    retried: bool,
) -> NextAction:
    record, caller = tx.record, allowed.caller
    step = steps.next_step(tx, route.declaration, allowed, retried)
    if step is Due.PROBE:
        return next_actions.probe(tx, route)
    if not isinstance(step, Wait):
        return next_actions.claim(tx, route, allowed, intent, token, step is Due.REPLAY)
    held = step.hold and allowed.held(step.hold)
    changed = held not in (None, record.held)
    if held and changed:
        _hold(tx, route, held)
    outcome = next_actions.current_outcome(tx, route, caller.request_id)
    refused = not allowed.passes and record.state is not State.DISPATCHED
    if refused or not (caller in record.accepted or caller == record.sender):
        record_decision(tx, allowed, outcome, intent, again=changed and refused)
    return next_actions.waiting(tx, outcome, step)


def _hold(tx: Transaction, route: Route, held: events.Held) -> None:
    tx.emit(held)
    if held.hold is Hold.BREAKER:
        breaker.held(tx, route.declaration)


def _begin(tx: Transaction, route: Route) -> Route:
    _expire(tx)
    route = _routed(tx, route)
    if route.effect_type.expires_after and not (
        tx.record.resembles or restore.is_unverified(tx, route.declaration)
    ):
        _lapse(tx, route.effect_type)
    progress.begin(tx, route.declaration)
    progress.report_overdue(tx, route.declaration)
    progress.report_unfollowed(tx)
    return route


@rule("what is not sent in time is cancelled")
def _lapse(tx: Transaction, declared: EffectType) -> None:
    record, life = tx.record, declared.expires_after
    if life and record.state is State.PERSISTED and tx.now >= record.generation.bound_at + life:
        why = Signature("onceward", f"it expired, unsent, after {spell(life)}")
        operator_actions.cancel(tx, record.subject, why)


@rule("an expired claim is a doubt")
def _expire(tx: Transaction) -> None:
    for attempt in tx.record.attempts:
        if attempt.status is AttemptStatus.OPEN and attempt.deadline <= tx.now:
            tx.emit(events.Expired(attempt.number, attempt.token))


@rule("a new destination knows nothing of a send to the old one")
def _routed(tx: Transaction, route: Route) -> Route:
    record = tx.record
    account, sends = route.declaration.account(record.subject.scope), record.generation.sends
    moved = record.destination != route.destination
    if not record.version or not (moved or (sends and sends.account != account)):
        return route
    unaided = replace(route.declaration, probes=False, key_window=None, settle_within=None)
    blind = replace(route, declaration=unaided)
    # An operator's resend speaks for the old destination, and is gated and recorded as the new's.
    doubted = record.attempts_in_doubt and not (record.permit or (record.proof and not moved))
    if doubted or (moved and record.destination and restore.is_unverified(tx, unaided)):
        return blind
    if moved:
        tx.emit(events.Named(record.subject, route.destination))
    return route
