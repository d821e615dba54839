"""Making `worker.shutdown()` wait for the plugin, for which the SDK has no hook.

The SDK's own returns once that worker's activities have ended. The program may then exit while our
second worker is sending, which puts those sends in doubt. And it never returns if a plugin has kept
the worker from starting, as ours does with the wrong ledger, so `async with worker` would hang.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from temporalio.worker import Worker


class Shutdown:
    def __init__(self, worker: Worker) -> None:
        self.requested, self.done = asyncio.Event(), asyncio.Event()
        self.of_worker = worker.shutdown
        """The SDK's own."""

    async def request(self) -> None:
        self.requested.set()
        await self.done.wait()


@contextmanager
def intercepted(worker: Worker) -> Iterator[Shutdown]:
    """`worker.shutdown()` now only asks for it, and returns when this block has ended."""
    shutdown = Shutdown(worker)
    worker.shutdown = shutdown.request  # type: ignore[method-assign]
    try:
        yield shutdown
    finally:
        shutdown.done.set()
