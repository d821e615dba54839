"""The one loop that applies the steps of a plan, for `bulk`, `settle`, `adopt` and `submit`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from onceward.core.model.record import Record

Step = TypeVar("Step")

AT_ONCE = 400
"""Steps that arrive at the ledger together share a commit."""
WAKE_EVERY = 0.5
WAKE_BATCH = 10_000


async def run(
    steps: Iterable[Step],
    apply: Callable[[Step], Awaitable[Record | None]],
    *,
    wake: Callable[[Sequence[Record]], Awaitable[None]] | None = None,
    rate: float | None = None,
    advance: Callable[[], None] = lambda: None,
) -> None:
    """Start the steps in order: many at once, or with a `rate`, singly and so many a second.

    `apply` returns the effect that it changed, if its workflow must be told by `wake`. The first
    error stops the run. `advance` is called after each step.
    """
    remaining, clock = iter(steps), asyncio.get_running_loop().time
    to_wake: list[Record] = []

    async def take_steps() -> None:
        next_at = clock()
        for step in remaining:
            if rate:
                await asyncio.sleep(next_at - clock())
                next_at = clock() + 1 / rate  # From now, so that no burst makes up for a stall.
            if changed := await apply(step):
                to_wake.append(changed)
            advance()

    async def wake_changed() -> None:
        while wake and (batch := to_wake[:WAKE_BATCH]):
            await wake(batch)
            del to_wake[: len(batch)]

    async def keep_waking() -> None:
        while True:
            await asyncio.sleep(WAKE_EVERY)
            await wake_changed()

    try:
        async with asyncio.TaskGroup() as tasks:
            waking = tasks.create_task(keep_waking())
            workers = [tasks.create_task(take_steps()) for _ in range(1 if rate else AT_ONCE)]
            await asyncio.wait(workers)
            waking.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    finally:  # Also when it is stopped half way: what was recorded must take effect.
        await wake_changed()
