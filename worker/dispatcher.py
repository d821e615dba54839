"""Giving each accepted effect a driver: a workflow that sees up to `CHUNK` of them through.

The service, the outbox and the reconciler all come here. The queue is only in memory, since the
reconciler finds whatever was lost from it.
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
from onceward.core.model.states import Hold
from onceward.core.protocol.next_actions import Result
from onceward.core.rules import rule
from onceward.ledger import waiters
from onceward.ledger.batch import RECONCILER_GRACE_HELD
from onceward.worker import workflow_calls

log = logging.getLogger("onceward.dispatch")

# Requests that come while a workflow is being started show load, and wait this long for company.
GATHER = 0.03
# What the breaker holds is in no hurry, and fewer workflows leave Temporal free for the rest.
GATHER_HELD = RECONCILER_GRACE_HELD - 1
MAX_QUEUED = 100_000


class Dispatcher:
    def __init__(
        self, engine: Engine, client: Callable[[], Client | None], task_queue: str
    ) -> None:
        self.engine, self._client, self._task_queue = engine, client, task_queue
        self._queue: deque[Ticket] = deque(maxlen=MAX_QUEUED)
        self._held: list[Ticket] = []
        self._queued = asyncio.Event()

    async def accept(self, intent: Intent, caller: Caller) -> Result:
        """Record a request durably, and queue it for a driver if it needs one."""
        result = await self.engine.accept(intent, caller)
        if result.needs_driver:
            ticket = Ticket(intent.subject.effect_id, intent.subject.effect_type)
            if result.outcome.hold is not Hold.BREAKER:
                self._enqueue([ticket])
            else:
                if not self._held:
                    asyncio.get_running_loop().call_later(GATHER_HELD, self._enqueue_held)
                self._held.append(ticket)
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
        await self._start_driver()
        if 0 < len(self._queue) < CHUNK:
            await asyncio.sleep(GATHER)

    async def flush(self) -> None:
        while self._queue:
            await self._start_driver()

    def _connected(self) -> Client:
        if (client := self._client()) is None:
            raise ConnectionError("Temporal has not been reached yet")
        return client

    def _enqueue(self, tickets: Sequence[Ticket]) -> None:
        self._queue.extend(tickets)
        self._queued.set()

    def _enqueue_held(self) -> None:
        self._enqueue(self._held)
        self._held.clear()

    async def _start_driver(self) -> None:
        client = self._connected()
        tickets = [self._queue.popleft() for _ in range(min(len(self._queue), CHUNK))]
        try:
            with suppress(LedgerUnavailable):  # It runs; only the note of that is missing.
                await workflow_calls.start_accepted(
                    client, self.engine.ledger, self._task_queue, tickets
                )
        except Exception:
            self._queue.extend(tickets)  # Last, in case one of them is the cause.
            raise
        if not self._queue:
            self._queued.clear()
