"""Running background work so that none of it dies unnoticed."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from onceward.activities.health import Health

LONGEST_BACKOFF = 5.0
LONGEST_PASS = 300.0
# A job that never returns works again once it has run this long for each failure, up to a minute.
PROBATION = 3.0


@dataclass(frozen=True)
class Job:
    name: str
    run: Callable[[], Coroutine[Any, Any, object]]
    every: float | None = None
    """Seconds between passes. With None it waits for its own work, and may never return."""


async def supervise(jobs: Sequence[Job], health: Health) -> None:
    """Until it is cancelled, or a job raises `WrongLedger`."""
    tasks = [asyncio.create_task(_repeat(job, health), name=job.name) for job in jobs]
    try:
        # Not `gather`, whose own cancel would make ours a second, and cut a worker's drain short.
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:
        await _stop(*tasks)
        raise
    await _stop(*tasks)
    done.pop().result()


async def _stop(*tasks: asyncio.Task[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def _repeat(job: Job, health: Health) -> None:
    while True:
        # In a task of its own, so that a cancel from within is not taken for ours, nor ours lost.
        attempt = asyncio.create_task(job.run())
        try:
            await _wait(attempt, job, health)
        except asyncio.CancelledError:
            await _stop(attempt)
            raise
        with health.watching(job.name):
            if not attempt.done():
                await _stop(attempt)
                raise TimeoutError
            if attempt.cancelled():
                raise RuntimeError("something that it awaited was cancelled")
            attempt.result()
        if streak := health.streak(job.name):
            await asyncio.sleep(min(streak / 2, LONGEST_BACKOFF))
        elif job.every:
            # On the same beat in every process, so that they ask for one pass between them.
            await asyncio.sleep(job.every - time.time() % job.every)


async def _wait(attempt: asyncio.Task[object], job: Job, health: Health) -> None:
    if job.every is None and (streak := health.streak(job.name)):
        done, _ = await asyncio.wait([attempt], timeout=min(PROBATION * streak, 60))
        if not done:
            health.recovered(job.name)
    await asyncio.wait([attempt], timeout=job.every and LONGEST_PASS)
