"""A guarded activity may fail only once nothing can send its request.

Its workflow takes a failure for "it did not happen", and compensates. So the request is withdrawn
first, which also stops an attempt that Temporal has timed out and that still runs.
"""

from onceward.core.model import events, outcomes
from onceward.core.model.callers import Caller, Signature
from onceward.core.model.effects import Intent, Route
from onceward.core.model.record import Record
from onceward.core.model.states import OutcomeKind, State
from onceward.core.protocol import next_actions, operator_actions, restore
from onceward.core.protocol.admit import differing
from onceward.core.protocol.next_actions import Result
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule

_CHANGED = Signature("onceward", "asked for afresh, after a request that was withdrawn")


@rule("only a send spends an attempt")
def spent(tx: Transaction, caller: Caller, attempts: float) -> bool:
    record, request_id = tx.record, caller.request_id
    made = record.open.claims.get(request_id, 0) if record.open else 0
    return made >= attempts or request_id in record.withdrawn


@rule("an activity fails only with nothing in doubt")
def unsent(tx: Transaction, route: Route) -> bool:
    record = tx.record
    idle = record.state in (None, State.PERSISTED) or record.renewable
    # A look-alike may have happened as the other effect.
    return idle and not (record.resembles or restore.is_unverified(tx, route.declaration))


@rule("an activity does not fail while another request may send")
def _wanted_by_another(record: Record, caller: Caller) -> bool:
    asking = [
        *record.accepted,
        *filter(None, [record.waiter]),
        *(record.open.guarded if record.open else ()),
    ]
    return any(it.request_id not in record.withdrawn and not caller.succeeds(it) for it in asking)


@rule("a request is withdrawn before its activity fails")
def withdraw(tx: Transaction, route: Route, intent: Intent, caller: Caller) -> None:
    """An effect that nobody else wants is closed too, so that it is on no list."""
    record = tx.record
    tx.name(intent.subject, route.destination)
    idle = record.state is State.PERSISTED and unsent(tx, route)
    closes = idle and not _wanted_by_another(record, caller)
    if closes or caller.request_id not in record.withdrawn:
        tx.emit(events.Withdrawn(caller, closes))


def give_up(tx: Transaction, route: Route, intent: Intent, caller: Caller) -> Result:
    """While another request may send it, this one waits to hear what comes of that."""
    record = tx.record
    if record.open or unsent(tx, route):
        withdraw(tx, route, intent, caller)
        _hand_over(tx, caller)
    if unsent(tx, route) and not _wanted_by_another(record, caller):
        outcome = next_actions.denied(tx, route, "its activity gave up, and it was not sent")
        return Result(outcome, withdrawn=True)
    if restore.is_unverified(tx, route.declaration):
        return Result(outcomes.unknown(record, record.hold))
    return Result(next_actions.current_outcome(tx, route, caller.request_id))


@rule("a withdrawn owner makes way for an activity that waits")
def _hand_over(tx: Transaction, caller: Caller) -> None:
    """Only an owner's end is noticed, and this one would wait for ever on one that had ended."""
    record = tx.record
    if record.waiter == caller and record.open and record.open.guarded:
        tx.emit(events.Left())


def after_refusal(
    tx: Transaction, route: Route, intent: Intent, caller: Caller, result: Result
) -> None:
    """A block may be lifted, and a rival with other values may give way."""
    refused = result.outcome.kind in (OutcomeKind.DENIED, OutcomeKind.CONFLICT)
    if refused and (tx.record.open or unsent(tx, route)):
        withdraw(tx, route, intent, caller)


@rule("a withdrawal does not bar a later request")
def renew(tx: Transaction, intent: Intent, caller: Caller) -> None:
    record = tx.record
    if not record.renewable or caller.request_id in record.withdrawn:
        return
    if record.erased or differing(record, intent, tx.salt, cancelled_too=True):
        operator_actions.next_reference(tx, _CHANGED)  # A reference has one payload.
    else:
        tx.emit(events.Renewed())


@rule("a workflow that lacks its result is on a list")
def await_result(tx: Transaction, caller: Caller) -> None:
    if tx.record.proof and tx.record.awaits_result is None:
        tx.emit(events.ResultAwaited(caller, unusable=bool(tx.stored(tx.record.result))))
