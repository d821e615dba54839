"""Keeping a guarded activity's failure from its workflow until it is true.

Temporal ends an activity when its attempts or its time run out, even if the effect is in doubt or
held. So the activity is then run again, with no such limit and with a header that tells the guard
what the limits were. The guard ends it with a result, or with a failure that is proved. The rerun
goes by a name that only the plugin registers, so that no worker can run it unguarded.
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
from onceward.core.messages import Failed, Origin, Purpose, Rerun, pack
from onceward.core.rules import rule
from onceward.workflows.handles import RecoveringHandle
from onceward.workflows.waiting import RETRY, until_done

Start = worker.StartActivityInput | worker.StartLocalActivityInput
Handle = workflow.ActivityHandle[Any]

_WAITING = ("EffectUnknown", "EffectPending")
_FINAL = ("EffectConflict", "EffectDenied", "EffectFailed", "InvalidEffect", messages.WITHDRAWN)
_NOT_FOUND = "NotFoundError"
_RETRY = dataclasses.replace(RETRY, non_retryable_error_types=[_NOT_FOUND])
_CANCEL_WITHIN = timedelta(seconds=10)
"""How long a cancel waits to learn that the effect was not sent."""


class FailureInterceptor(worker.Interceptor):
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
        name = self._name(input)
        if name:
            input.headers = {**input.headers, messages.REQUEST: _header(name)}
        if (origin := _origin(input)) != Origin():
            input.headers = {**input.headers, messages.ORIGIN: _header(origin)}
        call = _Call(self, dataclasses.replace(input), input, name, workflow.time())
        return cast(Handle, RecoveringHandle(start(input), call.recover))

    def _name(self, input: Start) -> str | None:
        """For the request, where the activity's id won't do. A local one's is in no history."""
        local = isinstance(input, worker.StartLocalActivityInput)
        if not (given := "local" if local else input.activity_id):
            return None
        self._uses[given] += 1
        return f"{given}.{self._uses[given]}" if local or self._uses[given] > 1 else None

    def checks(self, activity: str, queue: str) -> bool:
        """Whether this failure is looked into. The history keeps the answer, for a replay."""
        self._failures += 1
        if activity not in self._checked:
            plain = queue == workflow.info().task_queue and activity in self._unguarded
            suspect = not plain or workflow.unsafe.is_replaying()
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
    name: str | None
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

    @rule("a guarded activity's failure is checked before its workflow hears of it")
    def recover(self, ended: asyncio.Task[Any], cancelled: bool) -> Coroutine[Any, Any, Any] | None:
        if ended.cancelled():
            checked = cancelled and self.outbound.checks(self.asked.activity, self.queue)
            return self._settle_dropped(ended) if checked else None
        if not isinstance(error := ended.exception(), FailureError):
            return None
        cause = _cause(error)
        remote = isinstance(self.started, worker.StartActivityInput)
        unstarted = remote and isinstance(error, ActivityError) and not error.started_event_id
        if unstarted and isinstance(cause, exceptions.TimeoutError) and not cause.cause:
            return None  # No attempt began, and there may be no worker to ask.
        if _type(cause) in _FINAL:
            return None
        if not self.outbound.checks(self.asked.activity, self.queue):
            return None
        return self._settle(error, cancelled)

    async def _settle_dropped(self, ended: asyncio.Task[Any]) -> Any:
        """The SDK drops an activity's end if a cancel comes in the same workflow task."""
        # It has no public way to tell the id that it chose.
        activity_id = self.asked.activity_id or str(getattr(ended, "_seq", ""))
        unknown: dict[str, Any] = {"scheduled_event_id": 0, "started_event_id": 0, "identity": ""}
        error = ActivityError(
            "Activity cancelled",
            activity_type=self.asked.activity,
            activity_id=activity_id,
            retry_state=None,
            **unknown,
        )
        error.__cause__ = exceptions.CancelledError()
        try:
            return await self._settle(error, cancelled=True)
        except ActivityError as failure:
            if failure is error:
                raise asyncio.CancelledError from None
            raise

    async def _settle(self, error: FailureError, cancelled: bool) -> Any:
        # A cancel of the activity alone, as by `asyncio.wait_for`, is only one more timeout.
        while not cancelled or workflow.cancellation_reason() is None:
            with suppress(asyncio.CancelledError):
                if not await self._guarded(error, _unsettled(error)):
                    raise error
                return await self._rerun(error, Purpose.WITHDRAW if cancelled else Purpose.RETRY)
            error, cancelled = _with_cause(error, exceptions.CancelledError()), True
        return await self._leave(error)

    async def _rerun(self, error: FailureError, purpose: Purpose) -> Any:
        last, policy, not_before = _own(_cause(error)), self.policy, 0.0
        backoff, pause = policy.initial_interval, timedelta(seconds=1)
        while True:
            try:
                return await until_done(partial(self._start, error, purpose, not_before))
            except ActivityError as failure:
                cause = failure.cause
            if isinstance(cause, ApplicationError) and cause.type == messages.ENDED:
                raise _with_cause(error, self._final(cause, last))
            if _type(cause) in _FINAL:
                raise _with_cause(error, cause)
            if _type(cause) in _WAITING:
                last = _own(cause) or last
                # Not a timer, since only a pending activity shows that the workflow still waits.
                if _type(cause) == "EffectPending":
                    not_before = workflow.time() + backoff.total_seconds()
                longest = policy.maximum_interval or 100 * policy.initial_interval
                backoff = min(backoff * policy.backoff_coefficient, longest)
            # The worker has no guard, or an interceptor has hidden what the guard said.
            elif await self._guarded(error, unsettled=False):
                await workflow.sleep(pause)
                pause = min(pause * 2, timedelta(hours=1))
            else:
                raise error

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

    async def _leave(self, error: FailureError) -> Any:
        """This waits out nothing. The activity fails if it was not sent, and else is cancelled."""
        unsent = False
        try:
            if await self._guarded(error, _unsettled(error), _CANCEL_WITHIN):
                await self._start(error, Purpose.LEAVE)
            else:
                unsent = True
        except FailureError as failure:
            unsent = _type(_cause(failure)) == messages.ENDED
        raise error if unsent else asyncio.CancelledError

    async def _guarded(
        self, error: FailureError, unsettled: bool, within: timedelta | None = None
    ) -> bool:
        run = workflow.info()
        request_id = messages.request_id(run.run_id, self.name or _activity_id(error) or "")
        failed = Failed(self.queue, self.asked.activity, run.workflow_id, request_id, unsettled)
        options: dict[str, Any] = {
            "arg": pack(failed),
            "start_to_close_timeout": timedelta(seconds=30),
            "schedule_to_close_timeout": within,
            "retry_policy": RetryPolicy(maximum_interval=timedelta(minutes=5)),
        }
        try:
            guarded: bool | None = await workflow.execute_local_activity(
                messages.GUARDED, local_retry_threshold=timedelta(seconds=2), **options
            )
            if guarded is None:
                guarded = await workflow.execute_activity(
                    messages.GUARDED, task_queue=messages.system_queue(self.queue), **options
                )
        except FailureError as failure:
            if exceptions.is_cancelled_exception(failure):
                raise asyncio.CancelledError from None
            return True  # Nothing says that it is not, and a rerun can do no harm.
        return bool(guarded)

    def _start(
        self, error: FailureError, purpose: Purpose, not_before: float = 0
    ) -> asyncio.Task[Any]:
        asked, policy = self.asked, self.policy
        rerun = Rerun(
            asked.activity,
            asked.activity_id or _activity_id(error),
            self.began,
            policy.maximum_attempts,
            [*(policy.non_retryable_error_types or ())],
            self.until,
            min(not_before, self.until or not_before),
            purpose,
        )
        given = {it.name: getattr(asked, it.name) for it in dataclasses.fields(asked)}
        if isinstance(asked, worker.StartLocalActivityInput):
            # A local activity that waited for days would fill the history.
            del given["local_retry_threshold"]
            given |= {
                "task_queue": None if self.outbound.at_home else messages.system_queue(self.queue),
                "heartbeat_timeout": None,
                "disable_eager_execution": True,
                "versioning_intent": None,
                "priority": workflow.info().priority,
            }
        given |= {
            "activity": messages.RERUN_PREFIX + asked.activity,
            "activity_id": None,
            "headers": {**asked.headers, messages.RERUN: _header(rerun)},
            "retry_policy": _RETRY,
            "start_to_close_timeout": self.started.start_to_close_timeout
            or self.started.schedule_to_close_timeout,
            "schedule_to_close_timeout": _CANCEL_WITHIN if purpose is Purpose.LEAVE else None,
            "schedule_to_start_timeout": None,
            "cancellation_type": workflow.ActivityCancellationType.TRY_CANCEL,
        }
        return self.outbound.next.start_activity(worker.StartActivityInput(**given))


def _origin(input: Start) -> Origin:
    """No header is checked in a replay, so it may depend on whether this is one."""
    run, local = workflow.info(), isinstance(input, worker.StartLocalActivityInput)
    if run.original_execution_run_id not in ("", run.run_id):  # It was reset.
        return Origin(run.workflow_start_time.timestamp())
    if local and workflow.unsafe.is_replaying():  # If it runs now, an earlier task began it.
        return Origin(workflow.time())
    return Origin(event=run.get_current_history_length()) if local else Origin()


def _header(value: object) -> Payload:
    return Payload(metadata={"encoding": b"json/plain"}, data=msgspec.json.encode(value))


def _type(error: BaseException | None) -> str | None:
    return error.type if isinstance(error, ApplicationError) else None


def _cause(error: FailureError) -> BaseException | None:
    """Temporal wraps every failure but a local activity's own exception."""
    return error.cause if isinstance(error, ActivityError) else error


def _activity_id(error: FailureError) -> str | None:
    return error.activity_id if isinstance(error, ActivityError) else None


def _unsettled(error: FailureError) -> bool:
    """Whether it timed out, was cancelled, or says that its effect is not settled."""
    return not isinstance(cause := _cause(error), ApplicationError) or cause.type in _WAITING


def _own(error: BaseException | None) -> BaseException | None:
    """The function's failure or Temporal's, from beneath the guard's."""
    return error.__cause__ if error and _type(error) in _WAITING else error


def _with_cause(error: FailureError, cause: BaseException | None) -> FailureError:
    if not isinstance(error, ActivityError):
        return cause if isinstance(cause, FailureError) else error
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
