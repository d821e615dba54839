"""The service's callers, who wait for an outcome while a driver in some process does the work."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from onceward.activities import waiting
from onceward.core.errors import LedgerUnavailable
from onceward.core.model.callers import Caller
from onceward.core.model.effects import Intent
from onceward.core.model.events import Entry
from onceward.core.model.outcomes import Outcome, unreachable
from onceward.core.model.record import Record
from onceward.core.protocol.next_actions import Result
from onceward.ledger import search
from onceward.worker.dispatcher import Dispatcher
from onceward.worker.supervisor import Job

# How often the ledger is asked about effects that another process may have settled.
POLL = 0.1


class _Subscriber(NamedTuple):
    condition: Callable[[Record], bool]
    met: asyncio.Event


class Intake:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.engine, self._dispatcher = dispatcher.engine, dispatcher
        self._subscribers: dict[str, list[_Subscriber]] = {}
        self._versions: dict[str, int] = {}
        self._subscribed, self._closing = asyncio.Event(), False
        self.engine.on_commit("waiting callers", self._committed)

    @property
    def jobs(self) -> list[Job]:
        return [Job("intake", self._dispatcher.serve), Job("outcomes", self._poll)]

    async def submit(self, intent: Intent, caller: Caller, wait: float) -> Outcome:
        """Raises only if the request may not be in the ledger."""
        clock, effect_id = asyncio.get_running_loop().time, intent.subject.effect_id
        give_up_at, accepted = clock() + wait, False

        async def step() -> Result:
            nonlocal accepted
            try:
                result = await self._dispatcher.accept(intent, caller)
            except LedgerUnavailable:
                if not accepted:
                    raise
                return Result(unreachable(effect_id), 1)  # Another process may have sent it since.
            accepted = True
            return result

        async def pause(result: Result) -> bool:
            if (left := give_up_at - clock()) <= 0 or self._closing:
                return False
            await self._until(
                effect_id, lambda it: not it.accepted, min(left, result.delay or left)
            )
            return True

        return (await waiting.wait(step, pause)).outcome

    async def settled(self, effect_id: str, wait: float) -> None:
        """Returns once it is no longer open, or the time is up."""
        if not self._closing:
            self._versions.pop(effect_id, None)  # It may have settled since its caller looked.
            await self._until(effect_id, lambda it: not it.open, wait)

    def close(self) -> None:
        """Answer everyone who waits. What they asked for is in the ledger, and goes on."""
        self._closing = True
        for subscribers in self._subscribers.values():
            for subscriber in subscribers:
                subscriber.met.set()

    async def _until(
        self, effect_id: str, condition: Callable[[Record], bool], at_most: float
    ) -> None:
        subscribers = self._subscribers.setdefault(effect_id, [])
        subscribers.append(subscriber := _Subscriber(condition, asyncio.Event()))
        self._subscribed.set()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(at_most):
                    await subscriber.met.wait()
        finally:
            subscribers.remove(subscriber)
            if not subscribers:
                del self._subscribers[effect_id]

    def _committed(self, changes: Sequence[tuple[Record, list[Entry]]], _: float) -> None:
        for record, _entries in changes:
            self._changed(record)

    def _changed(self, record: Record) -> None:
        for subscriber in self._subscribers.get(record.effect_id, ()):
            if subscriber.condition(record):
                subscriber.met.set()

    async def _poll(self) -> None:
        await self._subscribed.wait()
        await asyncio.sleep(POLL)
        ledger, watched = self.engine.ledger, list(self._subscribers)
        current: dict[str, int] = {}
        if not watched:
            self._subscribed.clear()
        for start in range(0, len(watched), 1000):
            versions = await ledger.read(search.versions, watched[start : start + 1000])
            if moved := [id_ for id_, at in versions.items() if self._versions.get(id_) != at]:
                for record in await ledger.read(search.records, moved):
                    self._changed(record)
            current |= versions
        self._versions = current
