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
from onceward.core.errors import InvalidEffect, LedgerUnavailable
from onceward.core.identity import subject_of
from onceward.core.messages import Message, Perform, Performed, Request, Resume, pack, unpack
from onceward.core.outcome import Outcome, unreachable
from onceward.core.protocol import Rest
from onceward.core.record import Record
from onceward.core.states import OPEN, Hold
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
            retried = order.retried or activity.info().attempt > 1
            steps = [await self._step(request, retried) for request in order.requests]
        except (InvalidEffect, ValidationError) as error:
            details = (error.field, error.problem) if isinstance(error, InvalidEffect) else ()
            raise ApplicationError(
                str(error), *details, type=InvalidEffect.__name__, non_retryable=True
            ) from None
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

    async def _step(self, request: Request, retried: bool) -> tuple[str, Step]:
        try:
            fields = values.parse_object("fields", request.payload)
            intent = self._engine.routes.intent(request.effect_type, request.scope, fields)
        except InvalidEffect as error:
            return await self._valid_elsewhere(request, error)
        step = partial(self._engine.perform, intent, request.caller, retried=retried)
        return intent.subject.effect_id, step

    async def _valid_elsewhere(self, request: Request, error: InvalidEffect) -> tuple[str, Step]:
        """In a rolling deploy, another worker may know the type, or have sent this request."""
        engine = self._engine
        identity = (await engine.ledger.read(schema.identities)).get(request.effect_type)
        if identity is None:
            raise error
        try:
            fields = values.parse_object("fields", request.payload)
            named = {field: fields.get(field) for field in identity}
            subject = subject_of(request.effect_type, request.scope, named)
        except InvalidEffect:
            raise error from None
        found = await engine.ledger.history(subject.effect_id)
        record = found.record if found else Record.blank(subject.effect_id)
        taken = record.sent_for(request.caller.request_id) or (
            record.binding is not None and record.binding.digest == values.digest(request.payload)
        )
        declared = request.effect_type in engine.routes
        if taken and declared and record.state not in OPEN:

            async def answer() -> Rest:
                return Rest(await engine.status(subject, request.caller))

            return subject.effect_id, answer
        if taken or (not declared and activity.info().attempt <= HANDOVERS):
            raise ApplicationError(f"left for another worker: {error}") from None
        raise error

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
