"""Read, decide, do, record. Any step can die and be run again, by any worker."""

import asyncio
import itertools
import logging
import math
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from onceward.activities import calls, object_ids, tracing
from onceward.activities.health import Health
from onceward.activities.limiter import Limiter
from onceward.activities.probing import Prober
from onceward.activities.routes import Routes
from onceward.core.errors import CodecFailed, InvalidEffect, LedgerUnavailable
from onceward.core.messages import SYSTEM_QUEUE_SUFFIX, Reach
from onceward.core.model.answers import Ambiguous, Answer, Exists, HttpRequest, NotSent, Ok
from onceward.core.model.callers import Caller
from onceward.core.model.effects import Intent, Route
from onceward.core.model.identity import Subject
from onceward.core.model.outcomes import Outcome
from onceward.core.model.states import Hold, OutcomeKind
from onceward.core.protocol import evidence, next_actions, transitions
from onceward.core.protocol.next_actions import Claim, NextAction, Probe, Result
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule
from onceward.destinations.base import Outbound
from onceward.destinations.watch.rules import Watch
from onceward.ledger import Ledger, ReadSet, facts, targets
from onceward.ledger.ledger import Observer

log = logging.getLogger("onceward.engine")

T = TypeVar("T")
Decide = Callable[[Transaction, str], NextAction]

# A receipt that is dropped leaves a doubt, which on C3 only a person can settle.
RECEIPT_PATIENCE = 300.0
# At shutdown, how long after the last send deadline the receipts may take.
DRAIN_GRACE = 5.0


class Engine:
    """Drives effects as far as they can go now. Waiting is left to whoever calls it."""

    def __init__(self, ledger: Ledger, routes: Routes, name: str | None = None) -> None:
        self.ledger, self.routes = ledger, routes
        worker = name or secrets.token_hex(6)
        self._tokens = (f"{worker}.{number}" for number in itertools.count(1))
        self._limiters: dict[str, Limiter] = {}
        """By destination, since a driver learns an effect's account only from its claim."""
        self._probe = Prober(ledger, routes).probe
        self._sole_scopes: dict[tuple[str, str], str] = {}
        self.queues: set[str] = set()
        """The task queues on which it has been asked for an effect."""
        self.require_binding: dict[str, Callable[[], Awaitable[None]]] = {}
        """By task queue: raises unless it is this ledger's. A throwaway ledger has none."""
        self.health = Health(ledger)
        self._in_flight: set[asyncio.Task[Any]] = set()

    async def open(self) -> None:
        await self.ledger.open(route.effect_type for route in self.routes)
        await self.ledger.run(targets.declare, list(self.routes.destinations))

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
        timeouts = [route.declaration.send_timeout for route in self.routes]
        return max(timeouts, default=0) + DRAIN_GRACE

    async def serve(self, task_queue: str) -> None:
        """Before any effect of that queue, which from then on belongs to this ledger."""
        if (queue := task_queue.removesuffix(SYSTEM_QUEUE_SUFFIX)) not in self.queues:
            if require := self.require_binding.get(queue):
                await require()
            self.queues.add(queue)

    def on_commit(self, job: str, observer: Observer) -> None:
        self.ledger.observers.append(self.health.watching(job)(observer))

    async def vet(self, subject: Subject) -> None:
        """Refuse a scope that the destination has no credentials for, or would mix up."""
        route = self.routes[subject.effect_type]
        where = (route.destination, route.account(subject.scope))
        if route.declaration.one_scope and self._sole_scopes.get(where) != subject.scope:
            self._sole_scopes[where] = await self.ledger.run(
                facts.sole_scope, *where, subject.scope
            )
            if self._sole_scopes[where] != subject.scope:
                raise InvalidEffect(
                    "scope",
                    f"the probe of {route.destination} can't tell it from another scope in its "
                    "account; put {scope} in its match, or give this one other credentials",
                )

    async def perform(
        self,
        intent: Intent,
        caller: Caller,
        *,
        retried: bool = False,
        after_cutover: bool = False,
        attempts: float = math.inf,
        route: Route | None = None,
    ) -> Result:
        route = route or self.routes[intent.subject.effect_type]
        decide = partial(
            transitions.request,
            route=route,
            intent=intent,
            caller=caller,
            retried=retried,
            after_cutover=after_cutover,
            attempts=attempts,
        )
        return await self._drive(
            route, intent.subject.effect_id, decide, ReadSet(route, caller, intent)
        )

    async def resume(self, effect_id: str, effect_type: str, *, retried: bool = False) -> Result:
        route = self.routes[effect_type]
        decide = partial(transitions.resume, route=route, retried=retried)
        return await self._drive(route, effect_id, decide, ReadSet(route))

    async def accept(self, intent: Intent, caller: Caller) -> Result:
        """Record a request durably. Asking again is how its caller learns the outcome."""
        route = self.routes[intent.subject.effect_type]
        await self.vet(intent.subject)
        transition = partial(transitions.accept, route=route, intent=intent, caller=caller)
        read_set = ReadSet(route, caller, intent)
        return await self._without_sending(route, intent.subject.effect_id, transition, read_set)

    async def withdraw(self, intent: Intent, caller: Caller) -> Result:
        route = self.routes[intent.subject.effect_type]
        transition = partial(transitions.withdraw, route=route, intent=intent, caller=caller)
        return await self._without_sending(
            route,
            intent.subject.effect_id,
            transition,
            ReadSet(intent=intent, checks_watermarks=True),
        )

    async def give_up(
        self, intent: Intent, caller: Caller, *, after_cutover: bool = False
    ) -> Result:
        route = self.routes[intent.subject.effect_type]
        transition = partial(
            transitions.give_up,
            route=route,
            intent=intent,
            caller=caller,
            after_cutover=after_cutover,
        )
        return await self.ledger.apply(intent.subject.effect_id, transition, ReadSet(intent=intent))

    async def observe(self, effect_id: str, effect_type: str, seen: int | None = None) -> Result:
        route = self.routes[effect_type]
        transition = partial(transitions.observe, route=route, seen=seen)
        return await self._without_sending(route, effect_id, transition, ReadSet())

    async def follow(self, effect_id: str, effect_type: str, request_id: str) -> Result:
        """For a caller that waits until an effect which exists has succeeded or failed."""
        route = self.routes[effect_type]
        transition = partial(transitions.follow, route=route, request_id=request_id)
        return await self._without_sending(route, effect_id, transition, ReadSet())

    async def leave(self, effect_id: str, caller: Caller) -> None:
        await self.ledger.apply(effect_id, partial(transitions.leave, request_id=caller.request_id))

    async def outcome(self, effect_id: str, request_id: str = "") -> Outcome:
        """Where an effect stands. This records nothing."""
        return await self.ledger.apply(effect_id, partial(self._outcome, request_id=request_id))

    async def look_up(
        self, effect_id: str, reach: Sequence[Reach] | None, request_id: str = ""
    ) -> Outcome | None:
        """None if it was never accepted, or is out of the asker's reach."""

        def read(tx: Transaction) -> Outcome | None:
            outcome = self._outcome(tx, request_id)
            known = outcome.state or outcome.kind is OutcomeKind.UNKNOWN
            allowed = reach is None or any(it.covers(tx.record.subject) for it in reach)
            return outcome if known and allowed else None

        return await self.ledger.apply(effect_id.strip().lower(), read)

    def _outcome(self, tx: Transaction, request_id: str) -> Outcome:
        route = self.routes.get(tx.record.subject.effect_type)
        return next_actions.current_outcome(tx, route, request_id)

    async def _without_sending(
        self,
        route: Route,
        effect_id: str,
        transition: Callable[[Transaction], Probe | Result],
        read_set: ReadSet,
    ) -> Result:
        while isinstance(action := await self.ledger.apply(effect_id, transition, read_set), Probe):
            await self._probe(route, action)
        return action

    async def _drive(
        self, route: Route, effect_id: str, decide: Decide, read_set: ReadSet
    ) -> Result:
        if route.destination not in self._limiters:
            self._limiters[route.destination] = Limiter(route.declaration.concurrency)
        limiter = self._limiters[route.destination]
        while True:
            # The slot comes first, so that nothing is claimed that can't be sent at once.
            await limiter.acquire()
            task = self._spawn(self._take_step(route, effect_id, decide, read_set))
            task.add_done_callback(lambda done: limiter.release(effect_id, _went_well(route, done)))
            try:
                action = await asyncio.shield(task)
            except asyncio.CancelledError:
                # Dropping a send would put it in doubt, and a worker waits for its activities.
                await asyncio.wait([task], timeout=route.declaration.send_timeout + DRAIN_GRACE)
                raise
            if isinstance(action, Result):
                return action
            if isinstance(action, Probe):
                await self._probe(route, action)
            elif action.kind.final:
                return Result(action)

    async def _take_step(
        self, route: Route, effect_id: str, decide: Decide, read_set: ReadSet
    ) -> Probe | Result | Outcome:
        # Started before the claim, so this timer ends no later than the ledger's deadline.
        deadline = asyncio.get_running_loop().time() + route.declaration.send_timeout
        with tracing.span("claim", route, effect_id) as span:
            if span.trace_id:
                decide = partial(_traced, decide, span.trace_id)
            action = await self._commit(route, effect_id, decide, read_set)
            span.outcome = (
                action.outcome.kind.value
                if isinstance(action, Result)
                else type(action).__name__.lower()
            )
        if not isinstance(action, Claim):
            return action
        with tracing.span("send", route, effect_id) as span:
            answer, watch = await self._send(route, action, deadline)
            outcome = await self._record(route, action, answer, watch)
            span.outcome = outcome.kind.value
        if isinstance(answer, Exists) and outcome.receipt and route.declaration.probes:
            await self.observe(effect_id, route.effect_type.name)  # It fetches the object's id.
            return await self.outcome(effect_id, action.request_id)
        return outcome

    @rule("one committed claim permits one send")
    async def _commit(
        self, route: Route, effect_id: str, decide: Decide, read_set: ReadSet
    ) -> NextAction:
        token, action = next(self._tokens), None

        def change(tx: Transaction) -> NextAction:
            nonlocal action
            return (action := decide(tx, token))

        try:
            return await self.ledger.apply(effect_id, change, read_set)
        except LedgerUnavailable:
            if isinstance(action, Claim):
                # It may be committed, and only we know that it is unused.
                unused = NotSent("the claim's commit was not confirmed")
                self._spawn(self._record(route, action, unused, None))
            raise

    async def _send(
        self, route: Route, claim: Claim, deadline: float
    ) -> tuple[Answer, Watch | None]:
        loop, destination = asyncio.get_running_loop(), self.routes.destinations[route.destination]
        # The destination's own timer ends first: only it can tell whether a byte had left.
        margin = route.declaration.send_timeout / 50
        outbound = Outbound(
            claim.subject,
            claim.stamp,
            route.effect_type.model,
            claim.payload,
            deadline - margin,
            clock=loop.time,
        )
        watch = calls.new_watch(destination, outbound)
        sending = asyncio.create_task(calls.send(destination, outbound, watch))
        await asyncio.wait([sending], timeout=max(deadline - loop.time(), margin))
        if sending.done():
            answer = sending.result()
        else:
            sending.cancel()
            answer = Ambiguous("no answer before the send deadline")
            self._spawn(self._record_late(route, claim, sending, watch))
        if isinstance(answer, Ambiguous):
            about = _about(claim, "encoded" if claim.salt and route.quotes else answer.reason)
            log.warning("the send of %s is in doubt", claim.subject.effect_id[:12], extra=about)
        return answer, watch

    async def _record_late(
        self, route: Route, claim: Claim, sending: asyncio.Task[Answer], watch: Watch | None
    ) -> None:
        answer = await sending
        if not isinstance(answer, Ambiguous):
            await self._record(route, claim, answer, watch)

    async def _record(
        self, route: Route, claim: Claim, answer: Answer, watch: Watch | None
    ) -> Outcome:
        waited, pause, requests = 0.0, 0.05, watch.requests if watch else ()
        while True:
            try:
                return await self._try_to_record(route, claim, answer, requests)
            except LedgerUnavailable as error:
                if waited >= RECEIPT_PATIENCE:
                    log.error("answer not recorded", extra=_about(claim, reason=str(error)))
                    raise
            await asyncio.sleep(pause)
            waited, pause = waited + pause, min(pause * 2, 1.0)

    async def _try_to_record(
        self, route: Route, claim: Claim, answer: Answer, requests: tuple[HttpRequest, ...]
    ) -> Outcome:
        ledger, receipt = self.ledger, None
        if isinstance(answer, Ok):
            if claim.salt:
                [answer] = await object_ids.salted(ledger, route.destination, claim.salt, [answer])
            if answer.id and route.declaration.probes:
                receipt = (route.destination, answer.id)
        failed = isinstance(answer, Ambiguous | NotSent)
        read_set = ReadSet(
            fields=False, failure=failed, receipt=receipt, salt=claim.salt, claim=claim
        )
        change = partial(
            evidence.record_answer, route=route, claim=claim, answer=answer, requests=requests
        )
        try:
            return await ledger.apply(claim.subject.effect_id, change, read_set)
        except CodecFailed:
            await self._record_without_codec(claim, change, read_set)
            raise

    @rule("an answer does not wait for a codec")
    async def _record_without_codec(
        self, claim: Claim, change: Callable[[Transaction], Outcome], read_set: ReadSet
    ) -> None:
        """What the destination said follows when the codec works again."""
        bare = replace(read_set, without_codec=True)
        await self.ledger.apply(claim.subject.effect_id, change, bare)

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


def _traced(decide: Decide, trace_id: str, tx: Transaction, token: str) -> NextAction:
    tx.trace = trace_id
    return decide(tx, token)


def _went_well(route: Route, transition: asyncio.Task[Probe | Result | Outcome]) -> bool | None:
    """An open breaker counts as well, since from then on it is the ledger that holds sends."""
    action = None if transition.cancelled() or transition.exception() else transition.result()
    if not route.declaration.breaker:
        return True
    if isinstance(action, Result):
        held = action.outcome.hold not in (None, Hold.PARKED)
        return True if action.outcome.kind.final or held else None
    return action.kind.final if isinstance(action, Outcome) else None


def _about(claim: Claim, reason: str) -> dict[str, object]:
    return {"effect_id": claim.subject.effect_id, "attempt": claim.attempt, "reason": reason}
