"""The one way in. Every request, from a workflow, the service or a driver, is admitted here."""

from onceward.core import values
from onceward.core.model import events, outcomes
from onceward.core.model.callers import Caller
from onceward.core.model.effects import Intent, Route
from onceward.core.model.events import Check
from onceward.core.model.fold import RECENT_ANSWERS
from onceward.core.model.outcomes import Outcome
from onceward.core.model.record import Record, answer_key
from onceward.core.model.states import OutcomeKind, State
from onceward.core.protocol import gate, next_actions, restore
from onceward.core.protocol.gate import Permission
from onceward.core.protocol.next_actions import Probe, Result
from onceward.core.protocol.timing import Wait
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule


def admit(
    tx: Transaction, route: Route, caller: Caller, intent: Intent | None, retried: bool = False
) -> Permission | Probe | Result:
    """Bind a new effect's payload, and answer at once any request that can't lead to a send.

    `intent` is None for a request that was accepted earlier. A `Permission` means that the effect
    is open and the request stands.
    """
    record = tx.record
    if intent:
        tx.name(intent.subject, route.destination)
    if intent and record.generation.unverified:  # The watch needs fields to probe with.
        tx.bind(intent)
    allowed = gate.permission(tx, route.effect_type, caller, intent)
    denial, closed = _denial(record, allowed), record.generation.end and not record.open
    undecided = record.resembles and not record.generation.end
    if denial and caller.activity and (undecided or restore.is_unverified(tx, route.declaration)):
        denial = None  # Its workflow would not read the caveat. The gate still stops any send.
    recovery = restore.recovery_check(tx, route.declaration) if denial or closed else None
    if recovery and (step := recovery.before_refusing(patient=bool(caller.activity))):
        if isinstance(step, Wait):
            return next_actions.waiting(tx, outcomes.unknown(record, step.hold), step)
        return next_actions.probe(tx, route, intent)
    # A worker that declares the type differently may read a request's own retry as a conflict.
    own_retry = retried and record.sent_for(caller.request_id)
    if (
        intent
        and not own_retry
        and (fields := differing(record, intent, tx.salt) + _relinked(record, caller))
    ):
        outcome = outcomes.conflict(record, fields)
    elif denial:
        outcome = next_actions.denied(tx, route, denial.evidence)
    else:
        if intent and record.state is not State.CANCELLED:
            tx.bind(intent)
        if caller.reverses and not record.reverses:
            tx.emit(events.Linked(caller.reverses))
        if record.open:
            return allowed
        outcome = next_actions.current_outcome(tx, route, caller.request_id)
        sender = record.sender and record.sender.request_id
        own = caller.request_id == (record.proof.request_id if record.proof else sender)
        # The sender's own retry is not a repeat. A denial is recorded, so that it stands.
        if own and outcome.kind is not OutcomeKind.DENIED:
            return Result(outcome)
    record_decision(tx, allowed, outcome, intent)
    return Result(outcome)


@rule("what may have happened is never denied")
def _denial(record: Record, allowed: Permission) -> Check | None:
    return allowed.denial if record.state in (None, State.PERSISTED) else None


def differing(
    record: Record, intent: Intent, salt: str, *, cancelled_too: bool = False
) -> tuple[str, ...]:
    if record.binding is None or (record.state is State.CANCELLED and not cancelled_too):
        return ()
    stored = record.binding.material
    gained = {it for it in intent.defaults.items() if it[0] not in stored}
    given = dict(intent.material.items() - gained)
    same = {field for field, it in given.items() if stored.get(field) in _spellings(it, salt)}
    return tuple(sorted((stored.keys() | given.keys()) - same))


@rule("what was stored before there was a codec is still recognised")
def _spellings(fingerprint: str, salt: str) -> tuple[str, ...]:
    return fingerprint, values.salted(fingerprint, salt)


def _relinked(record: Record, caller: Caller) -> tuple[str, ...]:
    """One refund can't undo two charges."""
    links = {(it.effect_id, it.reference) for it in (record.reverses, caller.reverses) if it}
    return ("reverses",) * (len(links) > 1 and record.state is not State.CANCELLED)


def record_decision(
    tx: Transaction,
    allowed: Permission,
    outcome: Outcome,
    intent: Intent | None,
    again: bool = False,
) -> None:
    """Record a decision that led to no send, once for each request and answer."""
    record, caller = tx.record, allowed.caller
    reworded = intent and record.binding and not tx.is_bound_to(intent.digest)
    # Among more waiting callers than the record remembers, each poll would look new.
    crowded = (
        not outcome.kind.final and len(record.recent_answers) >= RECENT_ANSWERS and not reworded
    )
    known = answer_key(caller.request_id, outcome.kind) in record.recent_answers
    if (known or crowded) and not again and not (outcome.kind.final and record.asked_by(caller)):
        return
    variant = next_actions.variant_of(tx, intent)
    checks = (*allowed.checks, *gate.dedup(record, sending=False, variant=variant))
    number = record.decisions + 1
    message = tx.quote(outcome.message) if outcome.kind is OutcomeKind.FAILED else outcome.message
    tx.emit(events.Decided(number, caller, checks, outcome.kind, message, variant))
