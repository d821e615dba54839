"""Running an activity that may wait for days, and cutting its wait short on a signal."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from onceward.core import messages
from onceward.core.errors import InvalidEffect
from onceward.core.messages import Message

T = TypeVar("T")

# Retries add no history, so a wait of any length costs none. The activity names each delay;
# these intervals apply only after a crash.
RETRY = RetryPolicy(
    initial_interval=timedelta(milliseconds=200), maximum_interval=timedelta(seconds=5)
)
HEARTBEAT_TIMEOUT = timedelta(seconds=3)


class _WakeSignal:
    """Counts wake signals for all the waiting effects of one workflow run."""

    def __init__(self) -> None:
        self.rings = 0

    def ring(self, *_: RawValue) -> None:
        self.rings += 1


def _wake_signal() -> _WakeSignal:
    signal = getattr(workflow.get_signal_handler(messages.WAKE), "__self__", None)
    if not isinstance(signal, _WakeSignal):
        signal = _WakeSignal()
        workflow.set_signal_handler(messages.WAKE, signal.ring)
    return signal


async def run_to_end(name: str, message: Message, task_queue: str | None = None) -> Message:
    def start() -> asyncio.Task[Message]:
        return workflow.start_activity(
            name,
            message,
            task_queue=task_queue,
            start_to_close_timeout=timedelta(hours=6),
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=RETRY,
        )

    try:
        reply: Message = await until_done(start)
    except ActivityError as error:
        cause = error.cause
        if isinstance(cause, ApplicationError) and cause.type == InvalidEffect.__name__:
            raise InvalidEffect(*(cause.details or ("request", cause.message))) from None
        raise
    return reply


async def past_cancels(work: Coroutine[Any, Any, T]) -> T:
    """Finish it although the workflow is cancelled meanwhile. That cancel is not raised."""
    running = asyncio.ensure_future(work)
    while not running.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(running)
    return running.result()


async def until_done(start: Callable[[], asyncio.Task[Any]]) -> Any:
    """An activity's result. It is started afresh whenever the workflow is woken."""
    signal = _wake_signal()
    while True:
        rings, running = signal.rings, start()
        try:
            await workflow.wait_condition(partial(_over, running, signal, rings))
        finally:
            # A send in flight is not interrupted by this. It finishes and is recorded.
            woken = running.cancel()
            running.add_done_callback(lambda task: task.cancelled() or task.exception())
        if not woken:
            return running.result()


def _over(running: asyncio.Task[Message], signal: _WakeSignal, rings: int) -> bool:
    # Waking writes the request to history again. Past half of a limit, the poll must do.
    info = workflow.info()
    room = info.get_current_history_size() < 25 << 20 and info.get_current_history_length() < 25_000
    return running.done() or (signal.rings != rings and room)
