"""The one way in. Every request, from a workflow, the service or a driver, is admitted here."""

from onceward.core.model import events, outcome
from onceward.core.model.callers import Caller
from onceward.core.model.effects import Intent, Route
from onceward.core.model.events import Check
from onceward.core.model.fold import HEARD, heard_key
from onceward.core.model.outcome import Outcome
from onceward.core.model.record import Record
from onceward.core.model.states import State
from onceward.core.protocol import gate, moves, restore
from onceward.core.protocol.draft import Draft
from onceward.core.protocol.gate import Permission
from onceward.core.protocol.moves import Probe, Told
from onceward.core.protocol.pace import Wait
from onceward.core.rules import rule


def admit(
    draft: Draft, route: Route, caller: Caller, intent: Intent | None, retried: bool = False
) -> Permission | Probe | Told:
    """Bind a new effect's payload, and answer at once any request that can't lead to a send.

    `intent` is None for a request that was accepted earlier. A `Permission` means that the effect
    is open and the request stands.
    """
    record = draft.record
    if intent:
        draft.name(intent.subject, route.destination)
    if intent and record.round.unverified:  # The watch needs fields to probe with.
        draft.bind(intent)
    allowed = gate.permission(draft, route.effect_type, caller, intent)
    denial, closed = _denial(record, allowed), record.round.end and not record.open
    undecided = record.resembles and not record.round.end
    if (
        denial
        and caller.activity
        and (undecided or restore.is_unverified(draft, route.declaration))
    ):
        denial = None  # Its workflow would not read the caveat. The gate still stops any send.
    cover = restore.cover(draft, route.declaration) if denial or closed else None
    if cover and (step := cover.before_refusing(patient=bool(caller.activity))):
        if isinstance(step, Wait):
            return moves.waiting(draft, outcome.unknown(record, step.hold), step)
        return moves.probe(draft, route, intent)
    # A worker that declares the type differently may read a request's own retry as a conflict.
    own_retry = retried and record.sent_for(caller.request_id)
    if (
        intent
        and not own_retry
        and (fields := differing(record, intent) + _relinked(record, caller))
    ):
        told = outcome.conflict(record, fields)
    elif denial:
        told = moves.denied(draft, route, denial.evidence)
    else:
        if intent and record.state is not State.CANCELLED:
            draft.bind(intent)
        if caller.reverses and not record.reverses:
            draft.emit(events.Linked(caller.reverses))
        if record.open:
            return allowed
        told = moves.current_outcome(draft, route, caller.request_id)
        sender = record.sender and record.sender.request_id
        if caller.request_id == (record.proof.request_id if record.proof else sender):
            return Told(told)  # The sender's own retry is not a repeat.
    tell(draft, allowed, told, intent)
    return Told(told)


@rule("what may have happened is never denied")
def _denial(record: Record, allowed: Permission) -> Check | None:
    return allowed.denial if record.state in (None, State.PERSISTED) else None


def differing(record: Record, intent: Intent, *, cancelled_too: bool = False) -> tuple[str, ...]:
    if record.binding is None or (record.state is State.CANCELLED and not cancelled_too):
        return ()
    stored = record.binding.material
    gained = {it for it in intent.defaults.items() if it[0] not in stored}
    differences = stored.items() ^ (intent.material.items() - gained)
    return tuple(sorted({field for field, _ in differences}))


def _relinked(record: Record, caller: Caller) -> tuple[str, ...]:
    """One refund can't undo two charges."""
    links = {(it.effect_id, it.reference) for it in (record.reverses, caller.reverses) if it}
    return ("reverses",) * (len(links) > 1 and record.state is not State.CANCELLED)


def tell(
    draft: Draft, allowed: Permission, told: Outcome, intent: Intent | None, again: bool = False
) -> None:
    """Record a decision that led to no send, once for each request and answer."""
    record, caller = draft.record, allowed.caller
    reworded = intent and record.binding and record.binding.digest != intent.digest
    # Among more waiting callers than the record remembers, each poll would look new.
    crowded = not told.kind.final and len(record.heard) >= HEARD and not reworded
    known = heard_key(caller.request_id, told.kind) in record.heard
    if (known or crowded) and not again and not (told.kind.final and record.asked_by(caller)):
        return
    variant = moves.variant_of(draft, intent)
    checks = (*allowed.checks, gate.dedup(record, sending=False, variant=variant))
    number = record.decisions + 1
    draft.emit(events.Decided(number, caller, checks, told.kind, told.message, variant))
