"""The Temporal activities. Each is safe to repeat, and waits by asking to be retried later."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial

from msgspec import ValidationError
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from onceward.activities.engine import Engine
from onceward.core import messages, values
from onceward.core.effects import Intent
from onceward.core.errors import InvalidEffect, LedgerUnavailable
from onceward.core.identity import subject_of
from onceward.core.messages import Message, Perform, Performed, Request, Resume, pack, unpack
from onceward.core.outcome import Outcome, unreachable
from onceward.core.protocol import Rest
from onceward.core.states import Hold
from onceward.ledger import schema, waiters

# Temporal's timers are good to about a second, so shorter waits are slept through, for a while.
SHORT_WAIT = 1.0
LINGER = 5.0
# A waiting workflow is woken by a signal. This poll is for when that signal was lost.
LONGEST_WAIT = 300.0
HEARTBEAT_EVERY = 0.5
HANDOVERS = 30

Step = Callable[[], Awaitable[Rest]]


class Activities:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @activity.defn(name=messages.PERFORM)
    async def perform(self, message: Message) -> Message:
        try:
            order = unpack(message, Perform)
            intents = await self._intents(order)
        except (InvalidEffect, ValidationError) as error:
            details = (error.field, error.problem) if isinstance(error, InvalidEffect) else ()
            raise ApplicationError(
                str(error), *details, type=InvalidEffect.__name__, non_retryable=True
            ) from None
        retried = order.retried or activity.info().attempt > 1
        steps = [
            (
                intent.subject.effect_id,
                partial(self._engine.perform, intent, request.caller, retried=retried),
            )
            for intent, request in zip(intents, order.requests, strict=True)
        ]
        return pack(Performed(await self._settle(steps, order.until, order.until_parked)))

    @activity.defn(name=messages.RESUME)
    async def resume(self, message: Message) -> Message:
        retried = activity.info().attempt > 1
        steps = [
            (t.effect_id, partial(self._engine.resume, t.effect_id, t.effect_type, retried=retried))
            for t in unpack(message, Resume).tickets
        ]
        await self._settle(steps, None)
        return {}

    @activity.defn(name=messages.STATUS)
    async def status(self, message: Message) -> Message:
        inquiry = unpack(message, messages.Inquiry)
        found = await self._engine.look_up(inquiry.effect_id, inquiry.reach)
        return pack(Performed([found] if found else []))

    async def _valid_elsewhere(self, request: Request) -> bool:
        """In a rolling deploy, another worker may know the type, or have sent this payload."""
        ledger = self._engine.ledger
        identity = (await ledger.read(schema.identities)).get(request.effect_type)
        if identity is None:
            return False
        try:
            fields = values.parse_object("fields", request.payload)
            named = {field: fields.get(field) for field in identity}
            found = await ledger.history(
                subject_of(request.effect_type, request.scope, named).effect_id
            )
        except InvalidEffect:
            return False
        if (
            found
            and found.record.binding
            and found.record.binding.digest == values.digest(request.payload)
        ):
            return True
        return (
            request.effect_type not in self._engine.routes and activity.info().attempt <= HANDOVERS
        )

    async def _intents(self, order: Perform) -> list[Intent]:
        intents = []
        for request in order.requests:
            try:
                fields = values.parse_object("fields", request.payload)
                intents.append(
                    self._engine.routes.intent(request.effect_type, request.scope, fields)
                )
            except InvalidEffect as error:
                if await self._valid_elsewhere(request):
                    raise ApplicationError(f"left for another worker: {error}") from None
                raise
        return intents

    async def _settle(
        self, steps: Sequence[tuple[str, Step]], until: float | None, until_parked: bool = False
    ) -> list[Outcome]:
        """Every effect's outcome, or a request to be retried when the next one can move."""
        info, loop = activity.info(), asyncio.get_running_loop()
        began = loop.time()
        patience = float("inf") if until is None else until - info.started_time.timestamp()

        def ended(rest: Rest) -> bool:
            return rest.outcome.kind.final or (until_parked and rest.outcome.hold is Hold.PARKED)

        async def linger(effect_id: str, step: Step) -> Rest:
            stop_at = None
            while True:
                try:
                    rest = await step()
                except LedgerUnavailable as error:
                    activity.logger.warning(str(error))
                    return Rest(unreachable(effect_id), min(info.attempt, 10))
                if ended(rest) or rest.delay is None or rest.delay > SHORT_WAIT:
                    return rest
                stop_at = stop_at or min(loop.time() + LINGER, began + patience)
                if loop.time() + rest.delay > stop_at or activity.is_worker_shutdown():
                    return rest
                await asyncio.sleep(rest.delay)

        async with heartbeating():
            rests = await _all([linger(*step) for step in steps])
            waiting = [index for index, rest in enumerate(rests) if not ended(rest)]
            patient = waiting and loop.time() - began < patience
            if patient and await self._enlist([steps[index][0] for index in waiting]):
                # Whatever changed before this workflow was enlisted sent it no signal.
                again = await _all([linger(*steps[index]) for index in waiting])
                for index, rest in zip(waiting, again, strict=True):
                    rests[index] = rest
        left = patience - (loop.time() - began)
        open_ = [rest for rest in rests if not ended(rest)]
        if not open_ or left <= 0:
            return [rest.outcome for rest in rests]
        poll = min(LONGEST_WAIT, 5.0 * info.attempt)
        delay = min(left, poll, *(rest.delay or poll for rest in open_))
        raise ApplicationError(
            f"{len(open_)} of {len(rests)} waiting. {open_[0].outcome.message}",
            type="EffectWaiting",
            next_retry_delay=timedelta(seconds=max(delay, 0.01)),
            category=ApplicationErrorCategory.BENIGN,
        )

    async def _enlist(self, effect_ids: list[str]) -> bool:
        workflow_id = activity.info().workflow_id
        if workflow_id is None:
            return False
        try:
            return await self._engine.ledger.run(waiters.enlist, effect_ids, workflow_id, True)
        except LedgerUnavailable:
            return False


async def _all(work: list[Awaitable[Rest]]) -> list[Rest]:
    if len(work) == 1:
        return [await work[0]]
    # Collecting exceptions makes a cancelled gather wait for every send in flight.
    results = await asyncio.gather(*work, return_exceptions=True)
    rests = []
    for result in results:
        if isinstance(result, BaseException):
            raise result
        rests.append(result)
    return rests


@asynccontextmanager
async def heartbeating() -> AsyncIterator[None]:
    """Let Temporal notice a dead worker in seconds. A quick activity sends no heartbeat."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        activity.heartbeat()
        timer = loop.call_later(HEARTBEAT_EVERY, beat)

    timer = loop.call_later(HEARTBEAT_EVERY, beat)
    try:
        yield
    finally:
        timer.cancel()
