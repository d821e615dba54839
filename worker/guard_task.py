"""One activity task: what its workflow's interceptor says of it, and what that is told back."""

import asyncio
import dataclasses
import inspect
import math
import threading
from collections.abc import Callable
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from functools import wraps
from typing import Any

import msgspec
from temporalio import activity, worker
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory, CancelledError

from onceward.activities.waiting import retry_delay
from onceward.core import messages
from onceward.core.messages import Origin, Purpose, Rerun
from onceward.core.model.outcomes import summary
from onceward.core.model.states import OutcomeKind
from onceward.core.protocol.next_actions import Result
from onceward.guarded.decorator import RUNNER, Runner, spec_of
from onceward.guarded.destination import non_retryable, type_name
from onceward.workflows.errors import EffectError

_DEFINITION = "__temporal_activity_definition"


@dataclasses.dataclass
class Task:
    rerun: Rerun | None = None
    name: str | None = None
    origin: Origin = dataclasses.field(default_factory=Origin)
    result: Result | None = None
    """Where the guard left the effect."""
    error: Exception | None = None
    """What the function raised in this attempt."""

    @property
    def purpose(self) -> Purpose:
        return self.rerun.purpose if self.rerun else Purpose.RETRY

    @property
    def time_left(self) -> float:
        until = self.rerun and self.rerun.until
        return until - activity.info().started_time.timestamp() if until else math.inf

    def first_failure(self, raised: Exception, direct: bool) -> Exception:
        """Made non-retryable where a retry would be worse than none.

        After a refusal it would know only the exception's name. A local activity that waited by its
        retries would fill the history, and its workflow's interceptor is sure to be there.
        """
        info, result = activity.info(), self.result
        refused = result and result.outcome.kind.final and raised is self.error
        local_wait = direct and info.is_local and isinstance(raised, EffectError)
        last = info.retry_policy and info.retry_policy.maximum_attempts == info.attempt
        if not (refused or local_wait) or last or non_retryable(raised, info.retry_policy):
            return raised
        own = raised if isinstance(raised, ApplicationError) else ApplicationError(str(raised))
        same = ApplicationError(
            own.message,
            *own.details,
            type=type_name(raised),
            non_retryable=True,
            category=own.category,
        )
        same.__cause__ = raised.__cause__
        return same.with_traceback(raised.__traceback__)

    def rerun_failure(self, raised: Exception) -> Exception:
        """It follows the guard, whatever the code around that has made of its exception."""
        if (result := self.result) is None:
            return raised
        if result.outcome.receipt:
            stuck = ApplicationError(
                "The effect happened, so this activity may not fail, but its own code raised",
                next_retry_delay=retry_delay([result], math.inf),
            )
            stuck.__cause__ = raised
            return stuck
        if result.outcome.kind.final:
            ended = ApplicationError(
                "The effect is settled",
                self.error is not None,
                type=messages.ENDED,
                non_retryable=True,
                category=ApplicationErrorCategory.BENIGN,
            )
            ended.__cause__ = raised
            return ended
        unknown = result.outcome.kind is OutcomeKind.UNKNOWN
        left = self.time_left
        waiting = ApplicationError(
            summary(result.outcome),
            result.outcome.effect_id,
            result.outcome.message,
            type="EffectUnknown" if unknown else "EffectPending",
            # The workflow keeps the function's exception, in case it turns out to be the last.
            non_retryable=bool(self.error) or self.purpose is Purpose.LEAVE,
            next_retry_delay=retry_delay([result], left if left > 0 else math.inf),
            category=ApplicationErrorCategory.BENIGN,
        )
        waiting.__cause__ = self.error
        return waiting


TASK: ContextVar[Task] = ContextVar("task")


def name_of(function: object) -> str:
    """The name that `activity.defn` gave it. The SDK has no public way to ask."""
    return getattr(getattr(function, _DEFINITION, None), "name", None) or ""


def rerun_of(guarded: Any) -> Callable[..., Any]:
    """The same activity, under the name by which a workflow runs it again."""
    function = guarded if inspect.isroutine(guarded) else guarded.__call__

    async def call_async(*args: Any) -> Any:
        return await function(*args)

    def call(*args: Any) -> Any:
        return function(*args)

    again = wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)
    vars(again).pop(_DEFINITION, None)
    # It is cancelled whenever its workflow is woken, which must not cut a send short.
    name = messages.RERUN_PREFIX + name_of(guarded)
    return activity.defn(name=name, no_thread_cancel_exception=True)(again)


class GuardedActivityInterceptor(worker.ActivityInboundInterceptor):
    def __init__(self, next: worker.ActivityInboundInterceptor, runner: Runner) -> None:
        super().__init__(next)
        self._runner, self._task = runner, Task()

    def init(self, outbound: worker.ActivityOutboundInterceptor) -> None:
        super().init(_Outbound(outbound, self._task))

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        task = self._task
        RUNNER.set(self._runner)
        TASK.set(task)
        if header := input.headers.get(messages.REQUEST):
            task.name = msgspec.json.decode(header.data, type=str)
        if header := input.headers.get(messages.ORIGIN):
            task.origin = msgspec.json.decode(header.data, type=Origin)
        if header := input.headers.get(messages.RERUN):
            task.rerun = msgspec.json.decode(header.data, type=Rerun)
        rerun, direct = task.rerun, spec_of(input.fn) is not None
        if rerun and (early := rerun.not_before - activity.info().started_time.timestamp()) > 0:
            raise ApplicationError(
                "It waits for its next attempt",
                type="EffectPending",
                next_retry_delay=timedelta(seconds=early),
                category=ApplicationErrorCategory.BENIGN,
            )
        try:
            return await super().execute_activity(input)
        except CancelledError:
            raise
        except Exception as error:
            failure = task.rerun_failure(error) if rerun else task.first_failure(error, direct)
            if failure is error:
                raise
        raise failure


class _Outbound(worker.ActivityOutboundInterceptor):
    def __init__(self, next: worker.ActivityOutboundInterceptor, task: Task) -> None:
        super().__init__(next)
        self._task = task
        self._loop, self._home = asyncio.get_running_loop(), threading.current_thread()

    def info(self) -> activity.Info:
        """A rerun looks like a retry, to the guard and to a function that makes a key of its id."""
        info = super().info()
        if (rerun := self._task.rerun) is None:
            return info
        return dataclasses.replace(
            info,
            activity_type=rerun.activity,
            activity_id=rerun.activity_id or info.activity_id,
            attempt=info.attempt + 1,
            scheduled_time=datetime.fromtimestamp(rerun.scheduled_at, UTC),
            retry_policy=RetryPolicy(
                maximum_attempts=rerun.attempts, non_retryable_error_types=rerun.non_retryable
            ),
        )

    def heartbeat(self, *details: Any) -> None:
        # A sync send runs in a thread, from which the SDK's own can't be called.
        if threading.current_thread() is self._home:
            super().heartbeat(*details)
        else:
            self._loop.call_soon_threadsafe(super().heartbeat, *details)
