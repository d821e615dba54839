"""Keeping a guarded activity's failure from its workflow until it is true.

Temporal ends an activity when its attempts or its time run out, even if the effect is in doubt or
held. So the activity is then run again, with no such limit and with a header that tells the guard
what the limits were. The guard ends it with a result, or with a failure that is proved.
"""

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, cast

import msgspec
from temporalio import exceptions, worker, workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError

from onceward.core import messages
from onceward.core.messages import Failed, Rerun, pack
from onceward.workflows.handles import RecoveringHandle
from onceward.workflows.waiting import RETRY, until_done

Start = worker.StartActivityInput | worker.StartLocalActivityInput
Handle = workflow.ActivityHandle[Any]

_WAITING = ("EffectUnknown", "EffectPending")
_FINAL = ("EffectConflict", "EffectDenied", "EffectFailed", "InvalidEffect", messages.WITHDRAWN)
_CANCEL_WITHIN = timedelta(seconds=10)
"""How long a cancel waits to learn that the effect was not sent."""


class Guarding(worker.Interceptor):
    """`unguarded` names the activities of this worker that have no `once`."""

    def __init__(self, at_home: bool, unguarded: frozenset[str] = frozenset()) -> None:
        class Inbound(worker.WorkflowInboundInterceptor):
            def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
                super().init(_Outbound(outbound, at_home, unguarded))

        self._inbound = Inbound

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        return self._inbound


class _Outbound(worker.WorkflowOutboundInterceptor):
    def __init__(
        self, next: worker.WorkflowOutboundInterceptor, at_home: bool, unguarded: frozenset[str]
    ) -> None:
        super().__init__(next)
        self.at_home, self._unguarded = at_home, unguarded
        self._failures, self._checked, self._uses = 0, set[str](), Counter[str]()

    def start_activity(self, input: worker.StartActivityInput) -> Handle:
        return self._start(self.next.start_activity, input)

    def start_local_activity(self, input: worker.StartLocalActivityInput) -> Handle:
        return self._start(self.next.start_local_activity, input)

    def _start(self, start: Callable[[Any], Handle], input: Start) -> Handle:
        if input.activity.startswith("onceward."):
            return start(input)
        reuses = 0
        if chosen := input.activity_id:  # An id that is used again names another request.
            if reuses := self._uses[chosen]:
                input.headers = {**input.headers, messages.REUSES: _header(reuses)}
            self._uses[chosen] += 1
        call = _Call(self, dataclasses.replace(input), input, reuses, workflow.time())
        return cast(Handle, RecoveringHandle(start(input), call.recover))

    def checks(self, activity: str, queue: str, waiting: bool) -> bool:
        """Whether this failure is looked into. The history keeps the answer, for a replay."""
        self._failures += 1
        if activity not in self._checked:
            plain = queue == workflow.info().task_queue and activity in self._unguarded
            suspect = waiting or not plain or workflow.unsafe.is_replaying()
            # Numbered, or one failure under older code would decide for the rest of the run.
            if suspect and workflow.patched(f"onceward-once-{self._failures}"):
                self._checked.add(activity)
        return activity in self._checked


@dataclasses.dataclass
class _Call:
    outbound: _Outbound
    asked: Start
    """As the workflow gave it."""
    started: Start
    """As other interceptors left it."""
    reuses: int
    began: float

    @property
    def queue(self) -> str:
        return getattr(self.started, "task_queue", None) or workflow.info().task_queue

    @property
    def policy(self) -> RetryPolicy:
        return self.started.retry_policy or RetryPolicy()

    @property
    def until(self) -> float | None:
        limit = self.started.schedule_to_close_timeout
        return self.began + limit.total_seconds() if limit else None

    def recover(self, error: FailureError, cancelled: bool) -> Coroutine[Any, Any, Any] | None:
        if not isinstance(error, ActivityError) or _type(error.cause) in _FINAL:
            return None
        remote = isinstance(self.started, worker.StartActivityInput)
        timed_out = remote and isinstance(error.cause, exceptions.TimeoutError)
        if timed_out and not (error.started_event_id or _beneath(error.cause)):
            return None  # No attempt began, and there may be no worker to ask.
        if not self.outbound.checks(self.asked.activity, self.queue, _waits(error.cause)):
            return None
        return self._cancel(error) if cancelled else self._settle(error)

    async def _settle(self, error: ActivityError) -> Any:
        try:
            if not (_waits(error.cause) or await self._guarded(error)):
                raise error
            return await self._rerun(error)
        except (asyncio.CancelledError, ActivityError) as ended:
            if not exceptions.is_cancelled_exception(ended):
                raise
        return await self._cancel(_with_cause(error, exceptions.CancelledError()))

    async def _rerun(self, error: ActivityError) -> Any:
        last, pause = _own(error.cause), self.policy.initial_interval
        while True:
            try:
                return await until_done(partial(self._start, error, leaving=False))
            except ActivityError as failure:
                cause = failure.cause
            if isinstance(cause, ApplicationError) and cause.type == messages.ENDED:
                raise _with_cause(error, self._final(cause, last))
            if _type(cause) == messages.UNGUARDED:
                raise error
            if _type(cause) in _FINAL:
                raise _with_cause(error, cause)
            last = _own(cause) or last
            if _type(cause) != "EffectUnknown":
                await workflow.sleep(pause)
                longest = self.policy.maximum_interval or 100 * self.policy.initial_interval
                pause = min(pause * self.policy.backoff_coefficient, longest)

    def _final(self, ended: ApplicationError, last: BaseException | None) -> BaseException | None:
        """The ledger keeps only the name of an exception, so the one that was seen is better."""
        [raised_now], said = ended.details, ended.cause
        if _type(said) == messages.WITHDRAWN:
            if last is None and self.until and workflow.time() >= self.until:
                kind = exceptions.TimeoutType.SCHEDULE_TO_CLOSE
                return exceptions.TimeoutError(
                    "activity ScheduleToClose timeout", type=kind, last_heartbeat_details=()
                )
            return last or said
        return last if last and not raised_now and _type(last) == _type(said) else said

    async def _cancel(self, error: ActivityError) -> Any:
        """This waits out nothing. The activity fails if it was not sent, and else is cancelled."""
        unsent = False
        with suppress(ActivityError):
            if _waits(error.cause) or await self._guarded(error, _CANCEL_WITHIN):
                try:
                    await self._start(error, leaving=True)
                except ActivityError as failure:
                    unsent = _type(failure.cause) in (messages.ENDED, messages.UNGUARDED)
            else:
                unsent = True
        raise error if unsent else asyncio.CancelledError

    async def _guarded(self, error: ActivityError, within: timedelta | None = None) -> bool:
        run, name = workflow.info(), self.asked.activity
        request_id = messages.request_id(run.run_id, error.activity_id, self.reuses)
        unanswered = not isinstance(error.cause, ApplicationError)
        failed = pack(Failed(self.queue, name, run.workflow_id, request_id, unanswered))
        options: dict[str, Any] = {
            "start_to_close_timeout": timedelta(seconds=30),
            "schedule_to_close_timeout": within,
            "retry_policy": RetryPolicy(maximum_interval=timedelta(minutes=5)),
        }
        guarded: bool | None = await workflow.execute_local_activity(
            messages.GUARDED, failed, local_retry_threshold=timedelta(seconds=2), **options
        )
        if guarded is None:
            guarded = await workflow.execute_activity(
                messages.GUARDED, failed, task_queue=messages.beside(self.queue), **options
            )
        return bool(guarded)

    def _start(self, error: ActivityError, leaving: bool) -> asyncio.Task[Any]:
        asked, policy = self.asked, self.policy
        rerun = Rerun(
            error.activity_id,
            self.began,
            policy.maximum_attempts,
            [*(policy.non_retryable_error_types or ())],
            self.until,
            seen=_waits(error.cause),
            leaving=leaving,
        )
        given = {it.name: getattr(asked, it.name) for it in dataclasses.fields(asked)}
        if isinstance(asked, worker.StartLocalActivityInput):
            # A local activity that waited for days would fill the history.
            del given["local_retry_threshold"]
            given |= {
                "task_queue": None if self.outbound.at_home else messages.beside(self.queue),
                "heartbeat_timeout": None,
                "disable_eager_execution": True,
                "versioning_intent": None,
                "priority": workflow.info().priority,
            }
        given |= {
            "activity_id": None,
            "headers": {**asked.headers, messages.RERUN: _header(rerun)},
            "retry_policy": RETRY,
            "start_to_close_timeout": self.started.start_to_close_timeout
            or self.started.schedule_to_close_timeout,
            "schedule_to_close_timeout": _CANCEL_WITHIN if leaving else None,
            "schedule_to_start_timeout": None,
            "cancellation_type": workflow.ActivityCancellationType.TRY_CANCEL,
        }
        return self.outbound.next.start_activity(worker.StartActivityInput(**given))


def _header(value: object) -> Payload:
    return Payload(metadata={"encoding": b"json/plain"}, data=msgspec.json.encode(value))


def _type(error: BaseException | None) -> str | None:
    return error.type if isinstance(error, ApplicationError) else None


def _waits(error: BaseException | None) -> bool:
    """Whether the guard said that the effect is not settled. A timeout holds the last failure."""
    timed_out = isinstance(error, exceptions.TimeoutError)
    return _type(_beneath(error) if timed_out else error) in _WAITING


def _own(error: BaseException | None) -> BaseException | None:
    """The function's failure or Temporal's, from beneath the guard's."""
    return _beneath(error) if _type(error) in _WAITING else error


def _beneath(error: BaseException | None) -> BaseException | None:
    return error.__cause__ if error else None


def _with_cause(error: ActivityError, cause: BaseException | None) -> ActivityError:
    if cause is error.cause:
        return error
    other = ActivityError(
        error.message,
        scheduled_event_id=error.scheduled_event_id,
        started_event_id=error.started_event_id,
        identity=error.identity,
        activity_type=error.activity_type,
        activity_id=error.activity_id,
        retry_state=error.retry_state,
    )
    other.__cause__ = cause
    return other
