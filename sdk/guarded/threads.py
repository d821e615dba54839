"""Running a sync function in its activity's own thread, while the engine runs on the loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import Any

from onceward.destinations.function import TOO_LATE


class ThisThread(Executor):
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._closed, self._lock = False, threading.Lock()

    def serve(self, work: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop) -> Any:
        """Run the work on the loop, and here whatever it submits."""
        running = asyncio.run_coroutine_threadsafe(work, loop)
        running.add_done_callback(lambda _: self._jobs.put(None))
        try:
            while job := self._jobs.get():
                job()
            return running.result()
        finally:
            running.cancel()
            self._close()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        done: Future[Any] = Future()

        def job() -> None:
            if done.set_running_or_notify_cancel():
                try:
                    done.set_result(TOO_LATE if self._closed else fn(*args, **kwargs))
                except BaseException as error:
                    done.set_exception(error)

        with self._lock:
            if self._closed:
                job()
            else:
                self._jobs.put(job)
        return done

    def _close(self) -> None:
        """A claim that outlives a cancelled thread was never used, and leaves no doubt."""
        with self._lock:
            self._closed = True
        while not self._jobs.empty():
            if job := self._jobs.get():
                job()
