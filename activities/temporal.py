"""The Temporal activities. Each is safe to repeat."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from msgspec import ValidationError
from temporalio import activity
from temporalio.exceptions import ApplicationError

from onceward.activities import not_before
from onceward.activities.engine import Engine
from onceward.activities.waiting import Step, outcomes_or_retry
from onceward.core import messages, values
from onceward.core.errors import InvalidEffect, LedgerUnavailable, within
from onceward.core.messages import Message, Perform, Request, Resume, reply_of, unpack
from onceward.core.model.identity import subject_by
from onceward.core.model.states import Stage
from onceward.core.protocol.next_actions import Result
from onceward.ledger import authors, schema

HANDOVERS = 30


class Activities:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._ledger = engine, engine.ledger

    @activity.defn(name=messages.CHECK)
    async def check(self, message: Message) -> Message:
        """Refuse what `perform` would refuse, and send nothing."""
        await self._steps(message)
        return {}

    @activity.defn(name=messages.PERFORM)
    async def perform(self, message: Message) -> Message:
        batch, steps = await self._steps(message)
        if batch.until_final:
            pairs = zip(steps, batch.requests, strict=True)
            steps = [
                (id_, partial(self._to_the_end, step, request)) for (id_, step), request in pairs
            ]
        outcomes = await outcomes_or_retry(self._ledger, steps, batch.until, batch.until_parked)
        if leaving := [
            self._engine.leave(outcome.effect_id, request.caller)
            for request, outcome in zip(batch.requests, outcomes, strict=True)
            if not outcome.kind.final
        ]:
            with suppress(LedgerUnavailable):  # The reconciler notices too.
                await asyncio.gather(*leaving)
        return reply_of(outcomes, batch.room)

    @activity.defn(name=messages.FIRST_TRY)
    async def first_try(self, message: Message) -> Message:
        """As a local activity, which never waits. `perform` takes over unless it is settled."""
        _, [(_, step)] = await self._steps(message)
        return reply_of([(await step()).outcome])

    @activity.defn(name=messages.RESUME)
    async def resume(self, message: Message) -> Message:
        await self._engine.serve(activity.info().task_queue)
        retried = activity.info().attempt > 1
        steps: dict[str, Step] = {
            it.effect_id: partial(
                self._engine.resume, it.effect_id, it.effect_type, retried=retried
            )
            for it in unpack(message, Resume).tickets
        }
        if retried and len(steps) > 1:  # A signal starts the count again, and all are asked.
            steps = await not_before.skip_held(self._engine, steps)
        await outcomes_or_retry(self._ledger, list(steps.items()))
        return {}

    @activity.defn(name=messages.WITHDRAW)
    async def withdraw(self, message: Message) -> Message:
        await self._engine.serve(activity.info().task_queue)
        with _refusing():
            batch = unpack(message, Perform)
            [request] = batch.requests
            if not self._engine.routes.get(request.effect_type):
                # In a rolling deploy, the worker that sent it may know a type that this one lacks.
                known = request.effect_type in await self._ledger.read(schema.identities)
                if known and activity.info().attempt <= HANDOVERS:
                    raise ApplicationError(f"left for a worker that knows {request.effect_type}")
            intent = self._engine.routes.read(request)
        step = (intent.subject.effect_id, partial(self._engine.withdraw, intent, request.caller))
        [outcome] = await outcomes_or_retry(self._ledger, [step], batch.until, batch.until_parked)
        if not (batch.asked and outcome.receipt):
            return reply_of([outcome])
        asker = (outcome.effect_id, request.caller.workflow_id)
        return reply_of([outcome]) | {"anothers": await self._ledger.read(authors.another, *asker)}

    @activity.defn(name=messages.STATUS)
    async def status(self, message: Message) -> Message:
        inquiry = unpack(message, messages.Inquiry)
        effect_id, asker = inquiry.effect_id, ""
        if request := inquiry.request:
            with _refusing():
                intent = self._engine.routes.read(request)
            effect_id, asker = intent.subject.effect_id, request.caller.request_id
        found = await self._engine.look_up(effect_id, inquiry.reach, asker)
        return reply_of([found] if found else [])

    async def _to_the_end(self, step: Step, request: Request) -> Result:
        if (result := await step()).outcome.progress is not Stage.PENDING:
            return result
        asked = (request.effect_type, request.caller.request_id)
        return await self._engine.follow(result.outcome.effect_id, *asked)

    async def _steps(self, message: Message) -> tuple[Perform, list[tuple[str, Step]]]:
        await self._engine.serve(activity.info().task_queue)
        with _refusing():
            batch = unpack(message, Perform)
            retried, steps = batch.retried or activity.info().attempt > 1, []
            for index, request in enumerate(batch.requests):
                with within(None if batch.first is None else f"effects.{batch.first + index}"):
                    steps.append(await self._step(request, retried))
        return batch, steps

    async def _step(self, request: Request, retried: bool) -> tuple[str, Step]:
        try:
            intent = self._engine.routes.read(request)
            await self._engine.vet(intent.subject)
        except InvalidEffect as error:
            return await self._valid_elsewhere(request, error)
        step = partial(self._engine.perform, intent, request.caller, retried=retried)
        return intent.subject.effect_id, step

    async def _valid_elsewhere(self, request: Request, error: InvalidEffect) -> tuple[str, Step]:
        """In a rolling deploy, another worker may know the type, or have sent this request."""
        engine, request_id = self._engine, request.caller.request_id
        identity = (await self._ledger.read(schema.identities)).get(request.effect_type)
        if identity is None:
            raise error
        try:
            fields = values.parse_object("fields", request.payload)
            effect_id = subject_by(request.effect_type, request.scope, identity, fields).effect_id
        except InvalidEffect:
            raise error from None
        digest = values.digest(request.payload)
        taken, is_open = await self._ledger.apply(
            effect_id,
            lambda tx: (tx.record.sent_for(request_id) or tx.is_bound_to(digest), tx.record.open),
        )
        declared = engine.routes.get(request.effect_type)
        if taken and declared and not is_open:

            async def answer() -> Result:
                return Result(await engine.outcome(effect_id, request_id))

            return effect_id, answer
        if taken or (not declared and activity.info().attempt <= HANDOVERS):
            raise ApplicationError(f"left for another worker: {error}") from None
        raise error


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (InvalidEffect, ValidationError) as error:
        details = (error.field, error.problem) if isinstance(error, InvalidEffect) else ()
        raise ApplicationError(
            str(error), *details, type=InvalidEffect.__name__, non_retryable=True
        ) from None
