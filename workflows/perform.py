"""Asking for an effect from workflow code."""

from datetime import timedelta
from typing import TypedDict, Unpack

from temporalio import workflow

from onceward.core import messages
from onceward.core.callers import Authority, Caller, caller_of
from onceward.core.effects import Effect, payload_of, type_of
from onceward.core.errors import InvalidEffect
from onceward.core.identity import clean_name
from onceward.core.messages import Inquiry, Perform, Performed, Reach, Request, pack, unpack
from onceward.core.outcome import Outcome, Receipt
from onceward.workflows.errors import receipt_of
from onceward.workflows.waiting import run_to_end


class Options(TypedDict, total=False):
    wait: timedelta | None
    """How long to wait for a pause, an approval or a doubt to end. By default, for ever."""
    until_parked: bool
    """Answer `unknown` as soon as only a person can settle a doubt."""
    authority: Authority | None
    branch: str | None
    """A path such as "plan-7/option-b". Cancelling it, or an ancestor, denies the request."""
    rationale: str | None
    """Why the caller wants this. Kept as evidence."""
    call_id: str | None
    """A model's tool-call id. Kept as evidence, and never part of the identity."""
    task_queue: str | None
    """Where the plugin's workers listen, if not on this workflow's queue."""


async def perform(effect: Effect, *, scope: str, **options: Unpack[Options]) -> Receipt:
    """Make the effect happen once. Returns when it exists, and raises `EffectError` otherwise."""
    return receipt_of(await try_perform(effect, scope=scope, **options))


async def try_perform(effect: Effect, *, scope: str, **options: Unpack[Options]) -> Outcome:
    """Like `perform`, but every outcome is a value. An invalid effect still raises."""
    [outcome] = await send_requests([_request(effect, scope, options)], options)
    return outcome


async def send_requests(requests: list[Request], options: Options) -> list[Outcome]:
    order = Perform(
        requests, _until(options), workflow.info().attempt > 1, options.get("until_parked", False)
    )
    done = await run_to_end(messages.PERFORM, pack(order), options.get("task_queue"))
    return unpack(done, Performed).outcomes


async def status_of(effect_id: str, reach: list[Reach]) -> Outcome | None:
    done = await run_to_end(messages.STATUS, pack(Inquiry(effect_id, reach)))
    return next(iter(unpack(done, Performed).outcomes), None)


def _until(options: Options) -> float | None:
    wait = options.get("wait")
    if not isinstance(wait, timedelta | None):
        raise InvalidEffect("wait", "must be a timedelta")
    return None if wait is None else workflow.time() + wait.total_seconds()


def _request(effect: Effect, scope: str, options: Options) -> Request:
    return request_of(effect, scope, options, workflow.uuid4().hex, workflow.info().workflow_id)


def request_of(
    effect: Effect, scope: str, options: Options, request_id: str, workflow_id: str
) -> Request:
    if not isinstance(effect, Effect):
        raise InvalidEffect("effect", f"must be an Effect, not {type(effect).__name__}")
    caller = caller_for(options, request_id, workflow_id)
    name = type_of(type(effect)).name
    return Request(name, clean_name("scope", scope), payload_of(effect), caller)


def caller_for(options: Options, request_id: str, workflow_id: str) -> Caller:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise InvalidEffect(min(unknown), "is not an option of perform")
    return caller_of(
        request_id,
        authority=options.get("authority"),
        branch=options.get("branch"),
        rationale=options.get("rationale"),
        call_id=options.get("call_id"),
        workflow_id=workflow_id,
    )
