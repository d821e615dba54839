"""Giving each accepted effect a driver: a workflow that sees up to `CHUNK` of them through.

The service, the outbox and the reconciler all come here. The queue is only in memory, since the
reconciler finds whatever was lost from it.

Effects that are held share drivers however slowly they come: a new one takes over the effects of
the last, until it is full.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from temporalio.client import Client

from onceward.activities.engine import Engine
from onceward.core.errors import LedgerUnavailable
from onceward.core.messages import CHUNK, Ticket
from onceward.core.model.callers import Caller
from onceward.core.model.effects import Intent
from onceward.core.model.record import Record
from onceward.core.model.states import UNHURRIED
from onceward.core.protocol.next_actions import Result
from onceward.core.rules import rule
from onceward.ledger import search, waiters
from onceward.worker import workflow_calls

log = logging.getLogger("onceward.dispatch")

# Requests that come while a workflow is being started show load, and wait this long for company.
GATHER = 0.03
# What is held waits longer, and so is late by this much at most if its hold ends meanwhile.
GATHER_HELD = 1.0
MAX_QUEUED = 100_000


class Dispatcher:
    def __init__(
        self, engine: Engine, client: Callable[[], Client | None], task_queue: str
    ) -> None:
        self.engine, self._client, self._task_queue = engine, client, task_queue
        self._queue: deque[Ticket] = deque(maxlen=MAX_QUEUED)
        self._gathering: list[Ticket] = []
        self._held: deque[Ticket] = deque(maxlen=MAX_QUEUED)
        self._unfilled: tuple[str, list[Ticket]] | None = None
        """The latest driver of held effects and its tickets, if it has room for more."""
        self._queued = asyncio.Event()

    async def accept(self, intent: Intent, caller: Caller) -> Result:
        """Record a request durably, and queue it for a driver if it needs one."""
        result = await self.engine.accept(intent, caller)
        if result.needs_driver:
            ticket = Ticket(intent.subject.effect_id, intent.subject.effect_type)
            if result.outcome.hold not in UNHURRIED:
                self._enqueue([ticket])
            else:
                if not self._gathering:
                    asyncio.get_running_loop().call_later(GATHER_HELD, self._enqueue_held)
                self._gathering.append(ticket)
        return result

    @rule("what the service owns has a driver")
    async def restart(self, accepted: Sequence[Record]) -> None:
        """Start one for those whose driver has ended, or never began."""
        if not accepted:
            return
        ledger, errors = self.engine.ledger, list[Exception]()
        waiting = await ledger.read(waiters.workflows_of, [it.effect_id for it in accepted])
        drivers = {
            it for each in waiting.values() for it in each if it.endswith(workflow_calls.ACCEPTED)
        }
        if gone := await workflow_calls.gone(self._connected(), drivers, errors=errors):
            await ledger.run(waiters.remove_waiters, list(gone))
        live = drivers - gone
        if lost := [it for it in accepted if live.isdisjoint(waiting[it.effect_id])]:
            log.info("restarting accepted effects", extra={"count": len(lost)})
            self._enqueue([Ticket(it.effect_id, it.subject.effect_type) for it in lost])
            await self.flush()
        if errors:
            raise errors[0]

    async def serve(self) -> None:
        """A job: start the next driver, once there is anything for it."""
        await self._queued.wait()
        await self._start_next()
        if 0 < len(self._queue) < CHUNK:
            await asyncio.sleep(GATHER)

    async def flush(self) -> None:
        while self._queue or self._held:
            await self._start_next()

    def _connected(self) -> Client:
        if (client := self._client()) is None:
            raise ConnectionError("Temporal has not been reached yet")
        return client

    def _enqueue(self, tickets: Sequence[Ticket]) -> None:
        self._queue.extend(tickets)
        self._queued.set()

    def _enqueue_held(self) -> None:
        self._held.extend(self._gathering)
        self._gathering.clear()
        self._queued.set()

    async def _start_next(self) -> None:
        if self._queue:
            await self._start_driver(self._queue)
        if self._held:
            await self._start_shared_driver()
        if not (self._queue or self._held):
            self._queued.clear()

    async def _start_driver(
        self, queue: deque[Ticket], taken_over: Sequence[Ticket] = ()
    ) -> tuple[str, list[Ticket]] | None:
        client = self._connected()
        new = [queue.popleft() for _ in range(min(len(queue), CHUNK - len(taken_over)))]
        ledger, tickets = self.engine.ledger, [*taken_over, *new]
        try:
            driver = await workflow_calls.start_accepted(client, ledger, self._task_queue, tickets)
        except LedgerUnavailable:  # It runs; only the note of that is missing.
            return None
        except Exception:
            queue.extend(new)  # Last, in case one of them is the cause.
            raise
        return driver, tickets

    async def _start_shared_driver(self) -> None:
        # Forgotten first, so that whatever fails below leaves it to go on as it was.
        (last, tickets), self._unfilled = self._unfilled or ("", []), None
        taken_over = await self._only_waiting(last, tickets)
        if self._held and (started := await self._start_driver(self._held, taken_over)):
            if taken_over:
                await workflow_calls.cancel(self._connected(), self.engine.ledger, last)
            self._unfilled = started if len(started[1]) < CHUNK else None

    async def _only_waiting(self, driver: str, tickets: list[Ticket]) -> list[Ticket]:
        """A driver's open effects if all are held, and none if it has work to be left to."""
        ledger, ids = self.engine.ledger, [it.effect_id for it in tickets]
        with suppress(LedgerUnavailable):
            # Or else busy workers might never get to a driver before it is cancelled.
            has_run = ids and driver in await ledger.read(waiters.sleepers, ids)
            records = await ledger.read(search.records, ids) if has_run else []
            holds = {it.effect_id: it.hold for it in records if it.open}
            if all(hold in UNHURRIED for hold in holds.values()):
                return [it for it in tickets if it.effect_id in holds]
        return []
