"""How many calls one process makes to a destination, lest all of a burst go into an outage."""

import asyncio
import math

from onceward.core.protocol.breaker import FAILURES

SLOW_START_CALLS = 2
# Failures mostly come fast, so a slow start waits no longer than this for its first answers.
SLOW_START_TIME = 0.25
IDLE = 2.0
"""After a lull this long, it starts slowly again."""


class Limiter:
    """At most `concurrency` calls at once, and a slow start after a lull or a failure."""

    def __init__(self, concurrency: int) -> None:
        self._slots, self._released = asyncio.Semaphore(concurrency), asyncio.Event()
        self._running, self._full_speed_until = 0, -math.inf
        self._failing: set[str] = set()
        """The effects whose calls have failed in a row."""
        self._tried_at = 0.0

    async def acquire(self) -> None:
        await self._slots.acquire()
        try:
            await self._slow_start()
        except BaseException:
            self._slots.release()
            raise
        self._running += 1

    def release(self, effect_id: str, succeeded: bool | None) -> None:
        """`succeeded` is None if the call showed nothing about the destination."""
        self._running -= 1
        self._slots.release()
        if succeeded:
            self._full_speed_until = _now() + IDLE
            self._failing.clear()
        elif succeeded is False:
            self._full_speed_until = -math.inf
            if len(self._failing) < FAILURES:
                self._failing.add(effect_id)
        self._released.set()

    def is_worth_trying(self, now: float) -> bool:
        """While one effect's call after another fails, one a second shows when that ends."""
        if len(self._failing) >= FAILURES and now < self._tried_at + 1:
            return False
        self._tried_at = max(now, self._tried_at)
        return True

    async def _slow_start(self) -> None:
        while self._running >= SLOW_START_CALLS and _now() >= self._full_speed_until:
            self._released.clear()
            try:
                async with asyncio.timeout(SLOW_START_TIME):
                    await self._released.wait()
            except TimeoutError:
                self._full_speed_until = _now() + SLOW_START_TIME


def _now() -> float:
    return asyncio.get_running_loop().time()
