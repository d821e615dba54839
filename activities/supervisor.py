"""Running background work so that none of it dies unnoticed."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from onceward.activities.health import Health

LONGEST_BACKOFF = 5.0


@dataclass(frozen=True)
class Job:
    name: str
    run: Callable[[], Coroutine[Any, Any, object]]
    """One pass. A job that never returns tells `Health` itself once it is under way."""
    every: float
    """With 0, the pass waits for its own work."""


async def supervise(jobs: Sequence[Job], health: Health) -> None:
    """Until it is cancelled, or a job raises `WrongLedger`."""
    tasks = [asyncio.create_task(_repeat(job, health), name=job.name) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _repeat(job: Job, health: Health) -> None:
    while True:
        # In a task of its own, so that a cancel from within is not taken for ours, nor ours lost.
        attempt = asyncio.create_task(job.run())
        try:
            await asyncio.wait([attempt])
        finally:
            if attempt.cancel():
                await asyncio.gather(attempt, return_exceptions=True)
        with health.watching(job.name):
            if attempt.cancelled():
                raise RuntimeError("something that it awaited was cancelled")
            attempt.result()
        if streak := health.streak(job.name):
            await asyncio.sleep(min(streak / 2, LONGEST_BACKOFF))
        elif job.every:
            # On the same beat in every process, so that they ask for one pass between them.
            await asyncio.sleep(job.every - time.time() % job.every)
