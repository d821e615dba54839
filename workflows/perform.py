"""Asking for an effect from workflow code."""

from datetime import timedelta
from typing import Unpack

from msgspec.structs import replace
from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import FailureError, is_cancelled_exception

from onceward.core import messages
from onceward.core.errors import InvalidEffect
from onceward.core.messages import Inquiry, Perform, Reach, Request, outcomes_of, pack
from onceward.core.model.callers import Caller, CallerOptions, Undoing, caller_of
from onceward.core.model.effects import Effect, effect_id, payload_of, type_of
from onceward.core.model.identity import clean_name
from onceward.core.model.outcomes import Outcome, Receipt
from onceward.core.model.states import Stage
from onceward.workflows import asked
from onceward.workflows.errors import EffectPending, receipt_of
from onceward.workflows.waiting import past_cancels, run_to_end


class Options(CallerOptions, total=False):
    wait: timedelta | None
    """How long to wait for a pause, an approval or a doubt to end. By default, for ever."""
    until_parked: bool
    """Answer `unknown` as soon as only a person can settle a doubt."""
    until_final: bool
    """Where the destination reports progress, wait until it has succeeded or failed."""
    local: bool
    """Try first in a local activity. The send can then precede the record of what led to it."""
    task_queue: str | None
    """Where the plugin's workers listen, if not on this workflow's queue."""
    reverses: Receipt | None
    """What this undoes. When this commits, that is recorded as reversed. No cancel stops it."""


async def perform(effect: Effect, *, scope: str, **options: Unpack[Options]) -> Receipt:
    """Make the effect happen once. Returns when it exists, and raises `EffectError` otherwise."""
    outcome = await try_perform(effect, scope=scope, **options)
    if options.get("until_final") and outcome.progress is Stage.PENDING:
        raise EffectPending(outcome)
    return receipt_of(outcome)


async def try_perform(effect: Effect, *, scope: str, **options: Unpack[Options]) -> Outcome:
    """Like `perform`, but every outcome is a value. An invalid effect still raises."""
    request = request_of(effect, scope, options, workflow.uuid4().hex, workflow.info().workflow_id)
    asked.note(effect, request.scope)
    sending = send(message_of([request], options), options)
    # A cancel that came now would keep the money that this gives back.
    compensates = request.caller.reverses and workflow.patched("onceward-finish-reversal")
    [outcome] = await (past_cancels(sending) if compensates else sending)
    return outcome


async def _first_try(batch: Perform) -> Outcome | None:
    """None if it could not run here, as in a worker that has no activities."""
    try:
        reply = await workflow.execute_local_activity(
            messages.FIRST_TRY,
            pack(batch),
            start_to_close_timeout=timedelta(minutes=5),
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
    except FailureError as error:
        if is_cancelled_exception(error):
            raise
        return None
    return outcomes_of(reply)[0]


async def send(batch: Perform, options: Options) -> list[Outcome]:
    outcome = await _first_try(batch) if options.get("local") else None
    if (
        outcome
        and outcome.kind.final
        and not (batch.until_final and outcome.progress is Stage.PENDING)
    ):
        return [outcome]
    return outcomes_of(await run_to_end(messages.PERFORM, pack(batch), options.get("task_queue")))


def message_of(requests: list[Request], options: Options) -> Perform:
    retried, wait = workflow.info().attempt > 1, options.get("wait")
    if not isinstance(wait, timedelta | None):
        raise InvalidEffect("wait", "must be a timedelta")
    until = None if wait is None else workflow.time() + wait.total_seconds()
    parked, final = options.get("until_parked", False), options.get("until_final", False)
    return Perform(requests, until, retried, parked, until_final=final)


async def status_of(
    effect_id: str, reach: list[Reach] | None, task_queue: str | None = None
) -> Outcome | None:
    done = await run_to_end(messages.STATUS, pack(Inquiry(effect_id, reach)), task_queue)
    return next(iter(outcomes_of(done)), None)


def request_of(
    effect: Effect, scope: str, options: Options, request_id: str, workflow_id: str
) -> Request:
    if not isinstance(effect, Effect):
        raise InvalidEffect("effect", f"must be an Effect, not {type(effect).__name__}")
    caller = caller_for(options, request_id, workflow_id)
    if caller.reverses and caller.reverses.effect_id == effect_id(effect, scope=scope):
        raise InvalidEffect("reverses", "an effect can't reverse itself")
    name = type_of(type(effect)).name
    return Request(name, clean_name("scope", scope), payload_of(effect), caller)


def caller_for(options: Options, request_id: str, workflow_id: str) -> Caller:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise InvalidEffect(min(unknown), "is not an option of perform")
    if options.get("local") and options.get("task_queue"):
        raise InvalidEffect("local", "runs in this worker, so it can't be combined with task_queue")
    caller = caller_of(request_id, options, workflow_id)
    if (undone := options.get("reverses")) is None:
        return caller
    if not isinstance(undone, Receipt):
        raise InvalidEffect("reverses", f"must be a Receipt, not {type(undone).__name__}")
    return replace(
        caller, reverses=Undoing(undone.effect_id, undone.reference, undone.destination_id)
    )
