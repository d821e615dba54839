"""One activity task: what its workflow's interceptor says of it, and what that is told back."""

import asyncio
import dataclasses
import math
import threading
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from temporalio import activity, worker
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory, CancelledError

from onceward.activities.waiting import retry_delay
from onceward.core import messages
from onceward.core.messages import Rerun
from onceward.core.model.states import OutcomeKind
from onceward.core.protocol.moves import Told
from onceward.guarded.decorator import RUNNER, Runner, spec_of
from onceward.guarded.destination import non_retryable, type_name


@dataclasses.dataclass
class Task:
    rerun: Rerun | None = None
    name: str | None = None
    told: Told | None = None
    """Where the guard left the effect, if it raised."""
    error: Exception | None = None
    """What the function raised in this attempt."""

    @property
    def time_left(self) -> float:
        until = self.rerun and self.rerun.until
        return until - activity.info().started_time.timestamp() if until else math.inf

    def first_failure(self, raised: Exception) -> Exception:
        """A refusal is not retried, since a retry would know only the exception's name."""
        info, final = activity.info(), self.told and self.told.outcome.kind.final
        last = info.retry_policy and info.retry_policy.maximum_attempts == info.attempt
        if (
            raised is not self.error
            or not final
            or last
            or non_retryable(raised, info.retry_policy)
        ):
            return raised
        own = raised if isinstance(raised, ApplicationError) else ApplicationError(str(raised))
        same = ApplicationError(
            own.message, *own.details, type=type_name(raised), non_retryable=True
        )
        same.__cause__ = raised.__cause__
        return same.with_traceback(raised.__traceback__)

    def rerun_failure(self, rerun: Rerun, raised: Exception, direct: bool) -> Exception:
        """It follows the guard, whatever the code around that has made of its exception."""
        told = self.told
        if told is None and direct:
            return raised
        if told is None or told.outcome.kind.final:
            ended = ApplicationError(
                "The effect is settled",
                self.error is not None,
                type=messages.ENDED,
                non_retryable=True,
                category=ApplicationErrorCategory.BENIGN,
            )
            ended.__cause__ = raised
            return ended
        unknown = told.outcome.kind is OutcomeKind.UNKNOWN
        left = self.time_left
        waiting = ApplicationError(
            told.outcome.message,
            type="EffectUnknown" if unknown else "EffectPending",
            # The workflow keeps the function's exception, in case it turns out to be the last.
            non_retryable=bool(self.error) or rerun.leaving,
            next_retry_delay=retry_delay([told], left if left > 0 else math.inf),
            category=ApplicationErrorCategory.BENIGN,
        )
        waiting.__cause__ = self.error
        return waiting


TASK: ContextVar[Task] = ContextVar("task")


class Inbound(worker.ActivityInboundInterceptor):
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
        if header := input.headers.get(messages.RERUN):
            task.rerun = msgspec.json.decode(header.data, type=Rerun)
        rerun, direct = task.rerun, spec_of(input.fn) is not None
        if rerun and not direct and (rerun.leaving or not rerun.seen):
            # It has lost its decorator, or only calls a guarded function. Its own failure stands.
            kind = "EffectUnknown" if rerun.seen else messages.UNGUARDED
            raise ApplicationError("It is not run again", type=kind, non_retryable=True)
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
            failure = (
                task.rerun_failure(rerun, error, direct) if rerun else task.first_failure(error)
            )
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
