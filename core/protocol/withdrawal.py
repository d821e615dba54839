"""A guarded activity may fail only once nothing can send its request.

Its workflow takes a failure for "it did not happen", and compensates. So the request is withdrawn
first, which also stops an attempt that Temporal has timed out and that still runs.
"""

from onceward.core.model import events, outcome
from onceward.core.model.callers import Caller, Signature
from onceward.core.model.effects import Intent, Route
from onceward.core.model.record import Record
from onceward.core.model.states import OutcomeKind, State
from onceward.core.protocol import actions, moves, restore
from onceward.core.protocol.admit import differing
from onceward.core.protocol.draft import Draft
from onceward.core.protocol.moves import Told
from onceward.core.rules import rule

_CHANGED = Signature("onceward", "asked for afresh, after a request that was withdrawn")


@rule("only a send spends an attempt")
def spent(draft: Draft, caller: Caller, attempts: float) -> bool:
    record, request_id = draft.record, caller.request_id
    made = record.open.claims.get(request_id, 0) if record.open else 0
    return made >= attempts or request_id in record.withdrawn


@rule("an activity fails only with nothing in doubt")
def unsent(draft: Draft, route: Route) -> bool:
    record = draft.record
    idle = record.state in (None, State.PERSISTED) or record.renewable
    # A look-alike may have happened as the other effect.
    return idle and not (record.resembles or restore.is_unverified(draft, route.declaration))


@rule("an activity does not fail while another request may send")
def _wanted_by_another(record: Record, caller: Caller) -> bool:
    asking = [
        *record.accepted,
        *filter(None, [record.waiter]),
        *(record.open.guarded if record.open else ()),
    ]
    return any(it.request_id not in record.withdrawn and not caller.succeeds(it) for it in asking)


@rule("a request is withdrawn before its activity fails")
def withdraw(draft: Draft, route: Route, intent: Intent, caller: Caller) -> None:
    """An effect that nobody else wants is closed too, so that it is on no list."""
    record = draft.record
    draft.name(intent.subject, route.destination)
    idle = record.state is State.PERSISTED and unsent(draft, route)
    closes = idle and not _wanted_by_another(record, caller)
    if closes or caller.request_id not in record.withdrawn:
        draft.emit(events.Withdrawn(caller, closes))


def give_up(draft: Draft, route: Route, intent: Intent, caller: Caller) -> Told:
    """While another request may send it, this one waits to hear what comes of that."""
    record = draft.record
    if record.open or unsent(draft, route):
        withdraw(draft, route, intent, caller)
    if unsent(draft, route) and not _wanted_by_another(record, caller):
        told = moves.denied(draft, route, "its activity gave up, and it was not sent")
        return Told(told, withdrawn=True)
    if restore.is_unverified(draft, route.declaration):
        return Told(outcome.unknown(record, record.hold))
    return Told(moves.current_outcome(draft, route, caller.request_id))


def after_refusal(draft: Draft, route: Route, intent: Intent, caller: Caller, told: Told) -> None:
    """A block may be lifted, and a rival with other values may give way."""
    refused = told.outcome.kind in (OutcomeKind.DENIED, OutcomeKind.CONFLICT)
    if refused and (draft.record.open or unsent(draft, route)):
        withdraw(draft, route, intent, caller)


@rule("a withdrawal does not bar a later request")
def renew(draft: Draft, intent: Intent, caller: Caller) -> None:
    record = draft.record
    if not record.renewable or caller.request_id in record.withdrawn:
        return
    if record.erased or differing(record, intent, cancelled_too=True):
        actions.next_reference(draft, _CHANGED)  # A reference has one payload.
    else:
        draft.emit(events.Renewed())


@rule("a workflow that lacks its result is on a list")
def await_result(draft: Draft, caller: Caller) -> None:
    if draft.record.proof and draft.record.awaits_result is None:
        draft.emit(events.ResultAwaited(caller, unusable=draft.record.result in draft.payloads))
