"""An activity's handle that can go on with something else when the activity fails."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Generator
from typing import Any

Callback = Callable[[Any], object]
Recover = Callable[[asyncio.Task[Any], bool], Coroutine[Any, Any, Any] | None]
"""Given the activity once it has ended, and whether it was cancelled. None lets its end stand."""


class RecoveringHandle:
    """To asyncio this is a future.

    A task around the activity's would be simpler, but would wake its caller one step later. A
    workflow with two coroutines could then give its commands in another order, and fail to replay.
    """

    _asyncio_future_blocking = False

    def __init__(self, activity: asyncio.Task[Any], recover: Recover) -> None:
        self._activity = self._task = activity
        self._cancelled = False
        self._recover: Recover | None = recover
        self._callbacks: list[tuple[Callback, Callback]] = []
        self._context = contextvars.copy_context()
        activity.add_done_callback(lambda _: self._current())

    def _current(self) -> asyncio.Task[Any]:
        if self._recover and self._task.done():
            recover, self._recover = self._recover, None
            if work := recover(self._task, self._cancelled):
                self._task = self._context.run(asyncio.create_task, work)
        return self._task

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current(), name)

    # Each may be kept and called later, as by `wait_condition(handle.done)`.

    def done(self) -> bool:
        return self._current().done()

    def cancelled(self) -> bool:
        return self._current().cancelled()

    def result(self) -> Any:
        return self._current().result()

    def exception(self) -> BaseException | None:
        return self._current().exception()

    def cancel(self, msg: Any = None) -> bool:
        task, self._cancelled = self._current(), True
        if task is self._activity or task.done():
            return task.cancel(msg)
        task.get_loop().call_soon(task.cancel, msg)  # Once it has begun, and can handle that.
        return True

    def add_done_callback(self, callback: Callback, *, context: Any = None) -> None:
        def relay(finished: asyncio.Task[Any]) -> None:
            if self._current() is finished:
                callback(self)
            else:
                self._task.add_done_callback(relay, context=context)

        self._callbacks.append((callback, relay))
        self._current().add_done_callback(relay, context=context)

    def remove_done_callback(self, callback: Callback) -> int:
        relays = [relay for each, relay in self._callbacks if each == callback]
        self._callbacks = [pair for pair in self._callbacks if pair[0] != callback]
        return sum(map(self._current().remove_done_callback, relays))

    def __await__(self) -> Generator[Any, None, Any]:
        if not self.done():
            self._asyncio_future_blocking = True
            yield self
        return self.result()
