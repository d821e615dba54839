"""Running one attempt of a guarded activity through the engine."""

import asyncio
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from temporalio import activity, worker
from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError, CancelledError

from onceward.activities import calls
from onceward.activities.engine import Engine
from onceward.activities.waiting import add_waiter, ledger_outage, short_pauses, wait
from onceward.core import messages
from onceward.core.errors import ConfigError, InvalidEffect, LedgerUnavailable
from onceward.core.messages import Purpose
from onceward.core.model.callers import Caller
from onceward.core.model.effects import Route
from onceward.core.model.identity import clean_name, salted_id
from onceward.core.model.lookalikes import Alias
from onceward.core.model.outcomes import Receipt, lacks_result, summary
from onceward.core.model.states import OutcomeKind, State
from onceward.core.protocol import withdrawal
from onceward.core.protocol.next_actions import Result
from onceward.core.protocol.transaction import Transaction
from onceward.core.values import MAX_NAME, MAX_PAYLOAD_BYTES, brief
from onceward.destinations.base import Outbound
from onceward.destinations.function import id_of
from onceward.guarded.decorator import Once, spec_of
from onceward.guarded.destination import CALL, Call, GuardedFunction, non_retryable
from onceward.guarded.signature import Arguments, takes_self
from onceward.guarded.threads import ThisThread
from onceward.ledger import facts
from onceward.worker import cutover
from onceward.worker.guard_task import TASK, GuardedActivityInterceptor, Task, name_of
from onceward.workflows.errors import error_of


class Guard(worker.Interceptor):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._converter = engine, DataConverter.default
        self._guarded: dict[str, GuardedFunction] = {}
        self._known_since: dict[str, float] = {}
        self.activities: dict[tuple[str, str], Once] = {}
        """By task queue and name."""
        self.clients: dict[str, Callable[[], Client]] = {}
        """By namespace. The SDK gives a sync activity none."""

    def adopt(self, queue: str, activities: Iterable[Any], converter: DataConverter) -> None:
        """Route a worker's activities, so that their doubts are probed between their attempts."""
        self._converter = converter
        for function in activities:
            if spec := spec_of(function):
                self.activities[queue, name_of(function)] = spec
                method = function if hasattr(function, "__once__") else function.__call__
                owner = getattr(method, "__self__", None)
                if owner is not None or not takes_self(spec.function):
                    self._route(spec, owner)

    @property
    def guards(self) -> bool:
        return bool(self._guarded)

    def names(self, queue: str) -> dict[str, list[Alias]]:
        """What each activity and destination of the queue sends, so that a renaming shows."""
        found = defaultdict[str, list[Alias]](list)
        for (home, name), spec in self.activities.items():
            if home == queue:
                scope = None if callable(spec.scope) else clean_name("scope", spec.scope)
                identity = tuple(sorted(spec.identity))
                found[f"activity {name}"].append(Alias(spec.name, scope, identity))
        for route in self._engine.routes:
            if (declared := route.effect_type).name not in self._guarded:
                alias = Alias(declared.name, None, declared.identity)
                found[f"destination {route.destination}"].append(alias)
        return found

    async def open(self) -> None:
        for guarded in self._guarded.values():
            await self._register(guarded)
        if self.activities:
            await self._engine.ledger.run(facts.note_guarded, self.activities)

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        self._loop, self._home = asyncio.get_running_loop(), threading.current_thread()
        return GuardedActivityInterceptor(next, self)

    async def run(self, spec: Once, owner: object, arguments: Arguments) -> Any:
        attempt = self._attempt(spec, owner, arguments, None)
        if asyncio.get_running_loop() is self._loop:
            return await attempt
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(attempt, self._loop))

    def run_here(self, spec: Once, owner: object, arguments: Arguments) -> Any:
        if threading.current_thread() is self._home:
            raise ConfigError(f"{spec.name} would block the worker's loop; call it in a thread")
        here = ThisThread()
        return here.serve(self._attempt(spec, owner, arguments, here), self._loop)

    def _route(self, spec: Once, owner: object) -> GuardedFunction:
        if (known := self._guarded.get(spec.name)) is None:
            known = GuardedFunction(spec, owner, self._converter.payload_converter)
            self._engine.routes.add(spec.shape.model, known)
            self._guarded[spec.name] = known
        elif known.spec is not spec:
            raise ConfigError(f"two activities are guarded as {spec.name}")
        return known

    async def _register(self, guarded: GuardedFunction) -> float:
        if (name := guarded.name) not in self._known_since:
            ledger, results = self._engine.ledger, guarded.results
            await ledger.register([self._engine.routes[name].effect_type])
            await ledger.run(facts.note_result, name, results.schema if results.needed else None)
            self._known_since[name] = await ledger.run(facts.first_time, f"once {name}")
        return self._known_since[name]

    async def _attempt(
        self, spec: Once, owner: object, arguments: Arguments, threads: Executor | None
    ) -> Any:
        guarded, task, info = self._route(spec, owner), TASK.get(), activity.info()
        try:
            intent = spec.intent(owner, arguments)
        except InvalidEffect as error:
            raise ApplicationError(str(error), type="InvalidEffect", non_retryable=True) from None
        run_id = info.workflow_run_id or info.activity_run_id or ""
        caller = Caller(
            messages.request_id(run_id, task.name or info.activity_id),
            workflow_id=info.workflow_id,
            activity=info.activity_type,
        )
        call = Call(intent, caller, owner, arguments, threads, info.retry_policy)
        token = CALL.set(call)
        try:
            result = await self._settle(guarded, call, task)
            # Whatever changed before this workflow was enlisted sent it no signal.
            over = result.outcome.kind.final or call.error or task.purpose is Purpose.LEAVE
            waits = task.rerun and not over
            if waits and await add_waiter(self._engine.ledger, [intent.subject.effect_id]):
                result = await self._settle(guarded, call, task)
        except asyncio.CancelledError:
            if not call.returned:  # A workflow that waits for the cancel must hear of it.
                raise
            return call.returned[0]
        finally:
            CALL.reset(token)
        task.result, task.error = result, call.error
        if call.returned:
            return call.returned[0]
        raise _failure(result, call.error)

    async def _settle(self, guarded: GuardedFunction, call: Call, task: Task) -> Result:
        """Take the effect as far as it can go now. If it is done, its result is in the call."""
        try:
            await self._engine.serve(activity.info().task_queue)
            if task.purpose is not Purpose.RETRY:
                older = await self._began_before(await self._register(guarded), task)
                result = await self._engine.give_up(call.intent, call.caller, after_cutover=older)
            if not (leaving := task.purpose is Purpose.LEAVE):
                result = await self._perform(guarded, call, task)
            if (receipt := result.outcome.receipt) and not call.returned:
                call.returned += [] if leaving else await self._result(guarded, call, receipt)
                return result if call.returned else Result(lacks_result(result.outcome))
        except LedgerUnavailable as error:
            return ledger_outage(call.intent.subject.effect_id, error)
        return result

    async def _perform(self, guarded: GuardedFunction, call: Call, task: Task) -> Result:
        info, clock, spec = activity.info(), asyncio.get_running_loop().time, guarded.spec
        retried, known_since = info.attempt > 1, await self._register(guarded)
        allowed = (call.policy and call.policy.maximum_attempts) or math.inf
        perform = partial(
            self._engine.perform,
            call.intent,
            call.caller,
            retried=retried,
            after_cutover=await self._began_before(known_since + spec.cutover, task),
            attempts=allowed if task.purpose is Purpose.RETRY and task.time_left > 0 else 0,
            route=self._timed(spec, info),
        )
        timeouts = filter(None, (info.heartbeat_timeout, info.start_to_close_timeout))
        patience = min([task.time_left, *(it.total_seconds() / 2 for it in timeouts)])
        sleep = short_pauses(clock() + patience)

        async def pause(result: Result) -> bool:
            # After a send, it is for the activity's own retry policy to allow another.
            return not call.error and await sleep(result)

        latest = await wait(perform, pause)
        if _unsent(latest) and call.error and non_retryable(call.error, call.policy):
            return await self._engine.give_up(call.intent, call.caller)
        return latest

    def _client(self) -> Client:
        return self.clients[activity.info().namespace]()

    async def _began_before(self, end: float, task: Task) -> bool:
        return await cutover.began_before(end, task.origin, self._client)

    def _timed(self, spec: Once, info: activity.Info) -> Route:
        route = self._engine.routes[spec.name]
        limit = info.start_to_close_timeout or info.schedule_to_close_timeout
        if "send_timeout" in spec.options or not limit:
            return route
        return replace(
            route, declaration=replace(route.declaration, send_timeout=limit.total_seconds())
        )

    async def _result(self, guarded: GuardedFunction, call: Call, receipt: Receipt) -> list[Any]:
        """From the ledger, or else from the probe. With neither, a person is asked for it."""
        if not guarded.results.needed:
            return [None]
        ledger, effect_id = self._engine.ledger, receipt.effect_id
        digest, stored, salt = await ledger.apply(
            effect_id, lambda tx: (tx.record.result, tx.stored(tx.record.result), tx.salt)
        )

        def ask_a_person(tx: Transaction) -> None:
            if tx.record.result == digest:  # Otherwise a person has just given one.
                withdrawal.await_result(tx, call.caller)

        if result := guarded.results.restored(stored):
            # A codec may shrink it, so it is tried all the same. A person can give a smaller one.
            if len(stored or "") > MAX_PAYLOAD_BYTES and activity.info().attempt > 1:
                await ledger.apply(effect_id, ask_a_person)
            return result
        if guarded.declaration.probes and not call.found:
            clock, intent = asyncio.get_running_loop().time, call.intent
            deadline, model = clock() + guarded.declaration.probe_timeout, guarded.spec.shape.model
            outbound = Outbound(
                intent.subject, receipt.reference, model, intent.payload, deadline, 0, clock
            )
            await calls.probe(guarded, [outbound])
        found = [it for it in call.found if _is_named(it, receipt.destination_id, salt)]
        if found := [it for it in found if guarded.results.stored(it) is not None]:
            with suppress(LedgerUnavailable):  # The reconciler notices too.
                await self._engine.leave(effect_id, call.caller)
        else:
            await ledger.apply(effect_id, ask_a_person)
        return found[:1]


def _is_named(made: object, named: str | None, salt: str) -> bool:
    object_id = brief(id_of(made) or "", MAX_NAME)
    return named in (None, object_id, salted_id(object_id, salt))


def _unsent(result: Result) -> bool:
    return result.outcome.kind is OutcomeKind.PENDING and result.outcome.state is State.PERSISTED


def _failure(result: Result, error: Exception | None) -> Exception:
    """The function's own exception wherever that is the truth, and else ours."""
    outcome = result.outcome
    failed = outcome.kind is OutcomeKind.FAILED
    # Temporal cancels a sync activity by raising this in its thread.
    cancelled = isinstance(error, CancelledError) and activity.is_cancelled()
    if error and (failed or cancelled or result.withdrawn or _unsent(result)):
        return error
    if outcome.error_type or result.withdrawn:
        kind = outcome.error_type or messages.WITHDRAWN
        details = (outcome.effect_id, outcome.message)
        return ApplicationError(summary(outcome), *details, type=kind, non_retryable=True)
    # Failing is how an activity waits, and Temporal would log each retry with a traceback.
    ours = error_of(outcome, benign=not outcome.kind.final)
    ours.__cause__ = error
    return ours
