"""Accepting requests durably, handing them to Temporal, and waiting for their outcomes."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from temporalio.client import Client
from temporalio.service import RPCError

from onceward.activities import dispatch
from onceward.activities.engine import Engine
from onceward.core.callers import Caller
from onceward.core.effects import Intent
from onceward.core.errors import LedgerUnavailable
from onceward.core.events import Entry
from onceward.core.messages import CHUNK, Ticket
from onceward.core.outcome import Outcome, unreachable
from onceward.core.record import Record
from onceward.ledger import search

log = logging.getLogger("onceward.intake")

# How often the ledger is asked about effects that another process may have settled.
POLL = 0.1
# Requests that come while a workflow is being started show load, and wait this long for company.
GATHER = 0.05
# Beyond this many, the oldest are left for the reconciler to start.
MAX_QUEUED = 100_000


class Intake:
    def __init__(
        self, engine: Engine, temporal: Callable[[], Awaitable[Client | None]], task_queue: str
    ) -> None:
        self.engine = engine
        self._temporal, self._task_queue = temporal, task_queue
        self._tickets: deque[Ticket] = deque(maxlen=MAX_QUEUED)
        self._queued = asyncio.Event()
        self._watched: dict[str, set[asyncio.Future[None]]] = {}
        self._closing = False
        engine.ledger.observers.append(self._committed)

    async def submit(self, intent: Intent, caller: Caller, wait: float) -> Outcome:
        """Raises only if the request may not be in the ledger."""
        loop, subject = asyncio.get_running_loop(), intent.subject
        give_up_at = loop.time() + wait
        outcome, new = await self.engine.accept(intent, caller)
        if new:
            self._tickets.append(Ticket(subject.effect_id, subject.effect_type))
            self._queued.set()
        while not outcome.kind.final and loop.time() < give_up_at and not self._closing:
            await self._ended(subject.effect_id, give_up_at)
            try:
                outcome = await self.engine.status(subject, caller)
            except LedgerUnavailable:  # Another process may have sent it since the last answer.
                outcome = unreachable(subject.effect_id)
        return outcome

    async def run(self) -> None:
        await asyncio.gather(self._start_workflows(), self._poll())

    def close(self) -> None:
        """Answer everyone who waits. What they asked for is in the ledger, and goes on."""
        self._closing = True
        for effect_id in self._watched:
            self._ring(effect_id)

    async def _ended(self, effect_id: str, give_up_at: float) -> None:
        ended = asyncio.get_running_loop().create_future()
        watchers = self._watched.setdefault(effect_id, set())
        watchers.add(ended)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(give_up_at):
                    await ended
        finally:
            watchers.discard(ended)
            if not watchers:
                del self._watched[effect_id]

    def _ring(self, effect_id: str) -> None:
        for ended in self._watched.get(effect_id, ()):
            if not ended.done():
                ended.set_result(None)

    def _committed(self, changes: Sequence[tuple[Record, list[Entry]]], _: float) -> None:
        for record, _entries in changes:
            if not record.accepted:
                self._ring(record.effect_id)

    async def _poll(self) -> None:
        ledger = self.engine.ledger
        seen: dict[str, int] = {}
        while True:
            await asyncio.sleep(POLL)
            watched = list(self._watched)
            current: dict[str, int] = {}
            with suppress(LedgerUnavailable):
                for start in range(0, len(watched), 1000):
                    versions = await ledger.read(search.versions, watched[start : start + 1000])
                    if moved := [id_ for id_, at in versions.items() if seen.get(id_) != at]:
                        records = await ledger.read(search.records, moved)
                        self._committed([(record, []) for record in records], 0)
                    current |= versions
            seen = current

    async def _start_workflows(self) -> None:
        while True:
            await self._queued.wait()
            tickets = [self._tickets.popleft() for _ in range(min(len(self._tickets), CHUNK))]
            if not await self._start(tickets):
                self._tickets.extendleft(tickets)
                await asyncio.sleep(1)
            elif 0 < len(self._tickets) < CHUNK:
                await asyncio.sleep(GATHER)
            if not self._tickets:
                self._queued.clear()

    async def _start(self, tickets: list[Ticket]) -> bool:
        if (client := await self._temporal()) is None:
            return False
        try:
            await dispatch.start_accepted(client, self.engine.ledger, self._task_queue, tickets)
        except RPCError as error:
            log.warning("accepted effects wait for Temporal: %s", error)
            return False
        except LedgerUnavailable as error:  # The workflow runs; only the note of it is missing.
            log.warning("%s", error)
        return True
