"""Read, decide, do, record. Any step can die and be run again, by any worker."""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar

from onceward.activities import calls
from onceward.activities.routes import Route, Routes
from onceward.core import evidence, protocol
from onceward.core.answers import Ambiguous, Answer, Indeterminate, NotSent, Sighting
from onceward.core.callers import Caller
from onceward.core.draft import Draft
from onceward.core.effects import Intent
from onceward.core.errors import LedgerUnavailable
from onceward.core.identity import Subject
from onceward.core.messages import Reach
from onceward.core.outcome import Outcome
from onceward.core.protocol import Claim, Lookup, Rest, Turn
from onceward.destinations.base import Outbound
from onceward.ledger import Ledger

log = logging.getLogger("onceward.engine")

T = TypeVar("T")
Decide = Callable[[Draft, str], Turn]

# A receipt that is dropped leaves a doubt, which on C3 only a person can settle.
RECEIPT_PATIENCE = 300.0
# At shutdown, how long after the last send deadline the receipts may take.
DRAIN_GRACE = 5.0
# Each turn moves the effect on, so more in a row mean that others are moving it too.
MAX_TURNS = 10


class Engine:
    """Drives effects as far as they can go now. Waiting is left to whoever calls it."""

    def __init__(self, ledger: Ledger, routes: Routes, name: str | None = None) -> None:
        self.ledger, self.routes = ledger, routes
        worker = name or secrets.token_hex(6)
        self._tokens = (f"{worker}.{number}" for number in itertools.count(1))
        limits = {name: d.declaration.concurrency for name, d in routes.destinations.items()}
        self._send_slots = {name: asyncio.Semaphore(limit) for name, limit in limits.items()}
        self._probe_slots = {name: asyncio.Semaphore(limit) for name, limit in limits.items()}
        self._in_flight: set[asyncio.Task[Any]] = set()

    async def open(self) -> None:
        await self.ledger.open(route.rules.effect_type for route in self.routes)

    async def close(self) -> None:
        """Let sends in flight finish and be recorded, then release connections."""
        if self._in_flight:
            await asyncio.wait(self._in_flight, timeout=self.drain_time)
        for task in self._in_flight:
            task.cancel()
        for destination in self.routes.destinations.values():
            await destination.close()
        await self.ledger.close()

    @property
    def drain_time(self) -> float:
        timeouts = [route.rules.declaration.send_timeout for route in self.routes]
        return max(timeouts, default=0) + DRAIN_GRACE

    async def perform(self, intent: Intent, caller: Caller, *, retried: bool = False) -> Rest:
        route = self.routes[intent.subject.effect_type]

        def decide(draft: Draft, token: str) -> Turn:
            return protocol.request(draft, route.rules, intent, caller, token, retried=retried)

        return await self._drive(route, intent.subject.effect_id, decide)

    async def accept(self, intent: Intent, caller: Caller) -> tuple[Outcome, bool]:
        """Record a request durably. If true, call `resume`, or else the reconciler will."""
        rules = self.routes[intent.subject.effect_type].rules
        change = partial(protocol.accept, rules=rules, intent=intent, caller=caller)
        return await self.ledger.apply(intent.subject.effect_id, change, rules.effect_type)

    async def status(self, subject: Subject, caller: Caller) -> Outcome:
        rules = self.routes[subject.effect_type].rules
        change = partial(protocol.status, rules=rules, caller=caller)
        return await self.ledger.apply(subject.effect_id, change, rules.effect_type)

    async def look_up(self, effect_id: str, reach: Sequence[Reach]) -> Outcome | None:
        """Where an effect stands. None if it was never accepted, or is out of the asker's reach."""

        def read(draft: Draft) -> Outcome | None:
            record = draft.record
            if not (record.state and any(each.covers(record.subject) for each in reach)):
                return None
            name = record.subject.effect_type
            rules = self.routes[name].rules if name in self.routes else None
            return protocol.current_outcome(draft, rules)

        return await self.ledger.apply(effect_id.strip().lower(), read)

    async def resume(self, effect_id: str, effect_type: str, *, retried: bool = False) -> Rest:
        route = self.routes[effect_type]

        def decide(draft: Draft, token: str) -> Turn:
            return protocol.resume(draft, route.rules, token, retried=retried)

        return await self._drive(route, effect_id, decide)

    async def observe(self, effect_id: str, effect_type: str) -> Rest:
        """Probe if a probe is due. This never sends."""
        route = self.routes[effect_type]
        while True:
            turn = await self.ledger.apply(effect_id, partial(protocol.observe, rules=route.rules))
            if isinstance(turn, Rest):
                return turn
            await self._look(route, turn)

    async def _drive(self, route: Route, effect_id: str, decide: Decide) -> Rest:
        slots = self._send_slots[route.destination.name]
        for turns in itertools.count(1):
            # The slot comes first, so that nothing is claimed that can't be sent at once.
            await slots.acquire()
            task = self._spawn(self._turn(route, effect_id, decide))
            task.add_done_callback(lambda _: slots.release())
            try:
                turn = await asyncio.shield(task)
            except asyncio.CancelledError:
                # Dropping a send would put it in doubt, and a worker waits for its activities.
                await asyncio.wait([task], timeout=self.drain_time)
                raise
            if isinstance(turn, Rest):
                return turn
            if isinstance(turn, Lookup):
                await self._look(route, turn)
            elif turn.kind.final:
                return Rest(turn)
            elif turns >= MAX_TURNS:
                return Rest(turn, 0.1)
        raise AssertionError("unreachable")

    async def _turn(self, route: Route, effect_id: str, decide: Decide) -> Lookup | Rest | Outcome:
        loop, rules = asyncio.get_running_loop(), route.rules
        # Started before the claim, so this timer ends no later than the ledger's deadline.
        deadline = loop.time() + rules.declaration.send_timeout
        token = next(self._tokens)
        claims: list[Claim] = []

        def change(draft: Draft) -> Turn:
            turn = decide(draft, token)
            claims[:] = [turn] if isinstance(turn, Claim) else []
            return turn

        try:
            turn = await self.ledger.apply(effect_id, change, rules.effect_type)
        except LedgerUnavailable:
            for claim in claims:  # It may have been committed, and only we know that it is unused.
                unused = NotSent("the claim's commit was not confirmed")
                self._spawn(self._record(route, claim, unused))
            raise
        if not isinstance(turn, Claim):
            return turn
        return await self._record(route, turn, await self._send(route, turn, deadline))

    async def _send(self, route: Route, claim: Claim, deadline: float) -> Answer:
        loop = asyncio.get_running_loop()
        # The destination's own timer ends first: only it can tell whether a byte had left.
        margin = route.rules.declaration.send_timeout / 50
        outbound = Outbound(
            claim.subject,
            claim.reference,
            route.model,
            claim.payload,
            deadline - margin,
            clock=loop.time,
        )
        sending = asyncio.create_task(calls.send(route.destination, outbound))
        await asyncio.wait([sending], timeout=max(deadline - loop.time(), margin))
        if sending.done():
            answer = sending.result()
        else:
            sending.cancel()
            answer = Ambiguous("no answer before the send deadline")
            self._spawn(self._record_late(route, claim, sending))
        if isinstance(answer, Ambiguous):
            log.warning("send in doubt", extra=_about(claim, reason=answer.reason))
        return answer

    async def _record_late(self, route: Route, claim: Claim, sending: asyncio.Task[Answer]) -> None:
        answer = await sending
        if not isinstance(answer, Ambiguous):
            await self._record(route, claim, answer)

    async def _record(self, route: Route, claim: Claim, answer: Answer) -> Outcome:
        change = partial(evidence.record_answer, rules=route.rules, claim=claim, answer=answer)
        waited, pause = 0.0, 0.05
        while True:
            try:
                return await self.ledger.apply(claim.subject.effect_id, change)
            except LedgerUnavailable as error:
                if waited >= RECEIPT_PATIENCE:
                    log.error("answer not recorded", extra=_about(claim, reason=str(error)))
                    raise
            await asyncio.sleep(pause)
            waited, pause = waited + pause, min(pause * 2, 1.0)

    async def _look(self, route: Route, lookup: Lookup) -> None:
        loop = asyncio.get_running_loop()
        sighting: Sighting = Indeterminate("the payload was erased")
        async with self._probe_slots[route.destination.name]:
            # References are scanned in turn, and each adds its own allowance.
            timeout = route.rules.declaration.probe_timeout
            deadlines = itertools.count(loop.time() + timeout, timeout)
            if outbounds := [
                Outbound(lookup.subject, ref, route.model, text, deadline, lookup.since, loop.time)
                for (ref, text), deadline in zip(lookup.payloads.items(), deadlines, strict=False)
            ]:
                sighting = await calls.probe(route.destination, outbounds)
        change = partial(evidence.record_probe, rules=route.rules, lookup=lookup, sighting=sighting)
        await self.ledger.apply(lookup.subject.effect_id, change)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._in_flight.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._in_flight.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, LedgerUnavailable):
            log.error("step failed", exc_info=error)


def _about(claim: Claim, reason: str) -> dict[str, object]:
    return {"effect_id": claim.subject.effect_id, "attempt": claim.attempt, "reason": reason}
