"""Accepting requests durably, handing them to Temporal, and waiting for their outcomes."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from temporalio.client import Client

from onceward.activities import dispatch
from onceward.activities.engine import Engine
from onceward.core.errors import LedgerUnavailable
from onceward.core.messages import CHUNK, Ticket
from onceward.core.model.callers import Caller
from onceward.core.model.effects import Intent
from onceward.core.model.events import Entry
from onceward.core.model.outcome import Outcome, unreachable
from onceward.core.model.record import Record
from onceward.core.model.states import Hold
from onceward.core.protocol.moves import Told
from onceward.ledger import search
from onceward.ledger.batch import RECONCILER_GRACE_HELD
from onceward.worker.supervisor import Job

# How often the ledger is asked about effects that another process may have settled.
POLL = 0.1
# Requests that come while a workflow is being started show load, and wait this long for company.
GATHER = 0.03
# What an outage holds is in no hurry, and fewer workflows leave Temporal free for the rest.
GATHER_HELD = RECONCILER_GRACE_HELD - 1
# Beyond this many, the oldest are left for the reconciler to start.
MAX_QUEUED = 100_000


class Intake:
    def __init__(
        self, engine: Engine, temporal: Callable[[], Awaitable[Client | None]], task_queue: str
    ) -> None:
        self.engine = engine
        self._temporal, self._task_queue = temporal, task_queue
        self._tickets: deque[Ticket] = deque(maxlen=MAX_QUEUED)
        self._held: list[Ticket] = []
        self._versions: dict[str, int] = {}
        self._queued = asyncio.Event()
        self._watched: dict[str, list[asyncio.Future[None]]] = {}
        self._watching, self._closing = asyncio.Event(), False
        engine.on_commit("waiting callers", self._committed)

    async def submit(self, intent: Intent, caller: Caller, wait: float) -> Outcome:
        """Raises only if the request may not be in the ledger."""
        clock, effect_id = asyncio.get_running_loop().time, intent.subject.effect_id
        give_up_at = clock() + wait
        told = await self._accept(intent, caller)
        while not told.outcome.kind.final and clock() < give_up_at and not self._closing:
            await self._ended(effect_id, min(give_up_at, clock() + (told.delay or wait)))
            try:
                told = await self._accept(intent, caller)
            except LedgerUnavailable:  # Another process may have sent it since the last answer.
                told = Told(unreachable(effect_id), 1)
        return told.outcome

    async def settled(self, effect_id: str, wait: float) -> None:
        """Returns once it is no longer open, or the time is up."""
        clock, read = asyncio.get_running_loop().time, self.engine.ledger.read
        give_up_at = clock() + wait
        while clock() < give_up_at and not self._closing:
            await self._ended(effect_id, give_up_at)
            if not any(record.open for record in await read(search.records, [effect_id])):
                return

    async def _accept(self, intent: Intent, caller: Caller) -> Told:
        told = await self.engine.accept(intent, caller)
        if told.needs_driver:
            ticket = Ticket(intent.subject.effect_id, intent.subject.effect_type)
            if told.outcome.hold is not Hold.BREAKER:
                self._enqueue([ticket])
            else:
                if not self._held:
                    asyncio.get_running_loop().call_later(GATHER_HELD, self._enqueue, self._held)
                self._held.append(ticket)
        return told

    def _enqueue(self, tickets: list[Ticket]) -> None:
        self._tickets.extend(tickets)
        tickets.clear()
        self._queued.set()

    @property
    def jobs(self) -> list[Job]:
        return [Job("intake", self._start_workflow), Job("outcomes", self._poll)]

    def close(self) -> None:
        """Answer everyone who waits. What they asked for is in the ledger, and goes on."""
        self._closing = True
        for effect_id in self._watched:
            self._ring(effect_id)

    async def _ended(self, effect_id: str, give_up_at: float) -> None:
        ended = asyncio.get_running_loop().create_future()
        watchers = self._watched.setdefault(effect_id, [])
        watchers.append(ended)
        self._watching.set()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(give_up_at):
                    await ended
        finally:
            watchers.remove(ended)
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
        await self._watching.wait()
        await asyncio.sleep(POLL)
        ledger, watched = self.engine.ledger, list(self._watched)
        current: dict[str, int] = {}
        if not watched:
            self._watching.clear()
        for start in range(0, len(watched), 1000):
            versions = await ledger.read(search.versions, watched[start : start + 1000])
            if moved := [id_ for id_, at in versions.items() if self._versions.get(id_) != at]:
                records = await ledger.read(search.records, moved)
                self._committed([(record, []) for record in records], 0)
            current |= versions
        self._versions = current

    async def _start_workflow(self) -> None:
        await self._queued.wait()
        tickets = [self._tickets.popleft() for _ in range(min(len(self._tickets), CHUNK))]
        try:
            if (client := await self._temporal()) is None:
                raise ConnectionError("Temporal has not been reached yet")
            with suppress(LedgerUnavailable):  # It runs; only the note of that is missing.
                await dispatch.start_accepted(client, self.engine.ledger, self._task_queue, tickets)
        except Exception:
            self._tickets.extend(tickets)  # Last, in case one of them is the cause.
            raise
        if 0 < len(self._tickets) < CHUNK:
            await asyncio.sleep(GATHER)
        if not self._tickets:
            self._queued.clear()
