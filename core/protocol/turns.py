"""A turn at an effect, for each kind of caller. Each is the body of one ledger transaction."""

import math
from dataclasses import replace

from onceward.core.model import events, outcome
from onceward.core.model.answers import Indeterminate
from onceward.core.model.callers import Caller, Signature
from onceward.core.model.declaration import spell
from onceward.core.model.effects import EffectType, Intent, Route
from onceward.core.model.possible_sends import any_clearable
from onceward.core.model.record import Fate, Nobody
from onceward.core.model.states import Hold, Stage, State
from onceward.core.protocol import (
    actions,
    breaker,
    gate,
    lookalikes,
    moves,
    progress,
    restore,
    steps,
    withdrawal,
)
from onceward.core.protocol.admit import admit, tell
from onceward.core.protocol.draft import Draft
from onceward.core.protocol.gate import Permission
from onceward.core.protocol.moves import Move, Probe, Told
from onceward.core.protocol.pace import Due, Wait
from onceward.core.rules import rule


def request(
    draft: Draft,
    token: str,
    route: Route,
    intent: Intent,
    caller: Caller,
    retried: bool,
    inherited: bool = False,
    attempts: float = math.inf,
) -> Move:
    """For a workflow, which brings its own payload and stays until it has an answer.

    `inherited` is true if code without Onceward may have run its earlier attempts. `attempts`
    is how many sends a guarded activity's retry policy allows.
    """
    route = _begin(draft, route)
    if inherited:
        _inherit(draft, route, intent, caller)
    lookalikes.compare(draft, route, intent, caller)
    if withdrawal.spent(draft, caller, attempts) and withdrawal.unsent(draft, route):
        return withdrawal.give_up(draft, route, intent, caller)
    withdrawal.renew(draft, intent, caller)
    allowed = admit(draft, route, caller, intent, retried)
    if isinstance(allowed, Told) and caller.activity:
        withdrawal.after_refusal(draft, route, intent, caller, allowed)
    if not isinstance(allowed, Permission):
        return allowed
    move = _advance(draft, token, route, allowed, intent, retried)
    if isinstance(draft.record.owner, Nobody):
        draft.emit(events.Awaited(caller))
    return move


def give_up(
    draft: Draft, route: Route, intent: Intent, caller: Caller, inherited: bool = False
) -> Told:
    """For a guarded activity that will make no further attempt. It never sends."""
    route = _begin(draft, route)
    if inherited:
        _inherit(draft, route, intent, caller)
    lookalikes.compare(draft, route, intent, caller)
    return withdrawal.give_up(draft, route, intent, caller)


def _inherit(draft: Draft, route: Route, intent: Intent, caller: Caller) -> None:
    if not (draft.record.proof or draft.record.knows(caller.request_id)):
        draft.name(intent.subject, route.destination)
        draft.emit(events.Inherited(caller.request_id))


def accept(draft: Draft, route: Route, intent: Intent, caller: Caller) -> Probe | Told:
    """For a caller that may go away, so the service becomes the owner."""
    record, repeat = draft.record, draft.record.binding is not None
    route = _begin(draft, route)
    lookalikes.compare(draft, route, intent, caller)
    withdrawal.renew(draft, intent, caller)
    allowed = admit(draft, route, caller, intent)
    if not isinstance(allowed, Permission):
        return allowed
    repeat = repeat and caller not in record.accepted
    if new := not any(earlier.covers(caller) for earlier in record.accepted):
        draft.emit(events.Accepted(caller))
    outage = breaker.before_sending(draft, route.declaration)
    hold = allowed.hold or (outage.hold if isinstance(outage, Wait) else None)
    if hold and not record.hold and record.state is State.PERSISTED:
        _hold(draft, route, allowed.held(hold))
    told = moves.current_outcome(draft, route, caller.request_id)
    if repeat:
        tell(draft, allowed, told, intent)
    return Told(told, needs_driver=new)


def resume(draft: Draft, token: str, route: Route, retried: bool) -> Move:
    """For the service's driver, on behalf of the first accepted request that the gate passes."""
    route, record = _begin(draft, route), draft.record
    for caller in (callers := record.accepted):
        allowed, last = admit(draft, route, caller, None), caller == callers[-1]
        if isinstance(allowed, Permission):
            if last or not allowed.denial:
                return _advance(draft, token, route, allowed, None, retried)
        elif last or caller in record.accepted:
            return allowed
    if record.state in (None, State.PERSISTED):
        return Told(moves.denied(draft, route, "no accepted request is left"))
    return Told(moves.current_outcome(draft, route))


@rule("a withdrawal answers only what is proved")
def withdraw(draft: Draft, route: Route, intent: Intent, caller: Caller) -> Probe | Told:
    """For a saga that must know whether its step happened. It cancels, and never sends."""
    record = draft.record
    lookalikes.compare(draft, route, intent, caller)
    if record.renewable or not (record.proof or record.round.end):
        actions.cancel(
            draft, intent.subject, Signature(caller.workflow_id or "a caller", "withdrawn")
        )
    route = _begin(draft, route)
    if record.round.unverified:  # A probe needs fields.
        draft.bind(intent)
    if record.proof:
        ours = record.sender and record.sender.workflow_id == caller.workflow_id
        return Told(moves.current_outcome(draft, route, (ours and record.proof.request_id) or ""))
    if record.resembles:  # It may have happened as the other effect.
        return Told(outcome.unknown(record, Hold.LOOKALIKE), last=True)
    if not any_clearable(restore.possible_sends(draft, route.declaration)):
        return Told(moves.current_outcome(draft, route))
    step = steps.next_to_find_out(draft, route.declaration, caller)
    if not isinstance(step, Wait):
        return moves.probe(draft, route, intent)
    if step.hold is Hold.RELEASE or (step.hold is Hold.BLIND and not record.open):
        return Told(outcome.unknown(record, None), last=True)
    if step.hold and step.hold is not record.hold and record.open:
        draft.emit(events.Held(step.hold))
    return moves.waiting(draft, outcome.unknown(record, step.hold), step)


@rule("only an owner sends")
def observe(draft: Draft, route: Route, seen: int | None = None) -> Probe | Told:
    """For the reconciler, which reads the destination and never sends.

    `seen` is the version for which it has already woken whom it should.
    """
    record, probes = draft.record, route.declaration.probes
    route = _begin(draft, route)
    if record.watched_since is not None and not probes:
        draft.emit(events.WatchEnded())
    if record.round.probes.wanted and not progress.can_ask(record, route.declaration):
        draft.emit(events.Probed(draft.now, Indeterminate("its destination can't be asked")))
    step = steps.next_step(draft, route.declaration, None)
    if not isinstance(step, Wait):
        return moves.probe(draft, route)
    if step.hold and step.hold.needs_person and step.hold is not record.hold:
        draft.emit(events.Held(step.hold))
    if record.version == seen and record.open and record.open.stirred and record.held:
        draft.emit(record.held)  # Its sleepers were woken, and need it only once.
    if record.version == seen:
        expiry = record.state is State.PERSISTED and gate.expires_at(draft, route.effect_type)
        soonest = (step.until, expiry if expiry and expiry > draft.now else None)
        draft.visit_at = min(filter(None, soonest), default=math.inf)
    return moves.waiting(draft, moves.current_outcome(draft, route), step)


def follow(draft: Draft, route: Route, request_id: str) -> Probe | Told:
    if isinstance(move := observe(draft, route), Probe):
        return move
    told = moves.current_outcome(draft, route, request_id)
    left = (progress.ends_at(draft.record, route.declaration) or 0) - draft.now
    return Told(told, move.delay or left, following=told.progress is Stage.PENDING and left > 0)


@rule("an owner that has gone is recorded as gone")
def leave(draft: Draft, request_id: str) -> None:
    """A workflow waits no longer."""
    if (waiter := draft.record.waiter) and waiter.request_id == request_id:
        draft.emit(events.Left())


def _advance(
    draft: Draft,
    token: str,
    route: Route,
    allowed: Permission,
    intent: Intent | None,
    retried: bool,
) -> Move:
    record, caller = draft.record, allowed.caller
    step = steps.next_step(draft, route.declaration, allowed, retried)
    if step is Due.PROBE:
        return moves.probe(draft, route)
    if not isinstance(step, Wait):
        return moves.claim(draft, route, allowed, intent, token, step is Due.REPLAY)
    held = step.hold and allowed.held(step.hold)
    changed = held not in (None, record.held)
    if held and changed:
        _hold(draft, route, held)
    told = moves.current_outcome(draft, route, caller.request_id)
    refused = not allowed.passes and record.state is not State.DISPATCHED
    if refused or not (caller in record.accepted or caller == record.sender):
        tell(draft, allowed, told, intent, again=changed and refused)
    return moves.waiting(draft, told, step)


def _hold(draft: Draft, route: Route, held: events.Held) -> None:
    draft.emit(held)
    if held.hold is Hold.BREAKER:
        breaker.held(draft, route.declaration)


def _begin(draft: Draft, route: Route) -> Route:
    _expire(draft)
    route = _routed(draft, route)
    if route.effect_type.expires_after and not (
        draft.record.resembles or restore.is_unverified(draft, route.declaration)
    ):
        _lapse(draft, route.effect_type)
    progress.begin(draft, route.declaration)
    progress.report_overdue(draft, route.declaration)
    return route


@rule("what is not sent in time is cancelled")
def _lapse(draft: Draft, declared: EffectType) -> None:
    record, life = draft.record, declared.expires_after
    if life and record.state is State.PERSISTED and draft.now >= record.round.bound_at + life:
        why = Signature("onceward", f"it expired, unsent, after {spell(life)}")
        actions.cancel(draft, record.subject, why)


@rule("an expired claim is a doubt")
def _expire(draft: Draft) -> None:
    for attempt in draft.record.attempts:
        if attempt.fate is Fate.OPEN and attempt.deadline <= draft.now:
            draft.emit(events.Expired(attempt.number, attempt.token))


@rule("a new destination knows nothing of a send to the old one")
def _routed(draft: Draft, route: Route) -> Route:
    record = draft.record
    account, sends = route.declaration.account(record.subject.scope), record.round.sends
    moved = record.destination != route.destination
    if not record.version or not (moved or (sends and sends.account != account)):
        return route
    unaided = replace(route.declaration, probes=False, key_window=None, settle_within=None)
    blind = replace(route, declaration=unaided)
    # An operator's resend speaks for the old destination, and is gated and recorded as the new's.
    doubted = record.attempts_in_doubt and not (record.permit or (record.proof and not moved))
    if doubted or (moved and record.destination and restore.is_unverified(draft, unaided)):
        return blind
    if moved:
        draft.emit(events.Named(record.subject, route.destination))
    return route
