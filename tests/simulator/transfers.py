"""Guarded activities, in workflows that compensate on any failure.

The guard and both interceptors are the real ones. Temporal and an SDK that retries are imitations.
"""

import asyncio
import contextvars
import dataclasses
import itertools
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

from temporalio import activity, exceptions, worker, workflow
from temporalio.common import RetryPolicy
from temporalio.converter import DataConverter
from temporalio.exceptions import ActivityError, ApplicationError, FailureError
from temporalio.testing import ActivityEnvironment

from onceward import Ambiguous, Budget, NotSent, Ok, Present, RateCap, current, once
from onceward.core import messages, values
from onceward.core.model.answers import Absent
from onceward.core.protocol.operator_actions import Detail, Verb
from onceward.destinations.watch.rules import WATCH
from onceward.guarded.destination import CALL
from onceward.worker.failures import FailureLookup
from onceward.worker.guard import Guard
from onceward.workflows import guarded
from tests.simulator.cluster import INFO
from tests.simulator.loop import PROCESS
from tests.simulator.plan import BUDGET, CAP, CHAOS, LIFE, SEND_TIMEOUT, WATCH_FOR

TRANSFER = contextvars.ContextVar("transfer")
QUEUE = "queue"


class Busy(Exception):
    pass


class Declined(Exception):
    pass


class Lost(Exception):
    pass


def _account(world):
    call, plan = CALL.get(), world.plan
    sender = call.caller.request_id if call else "service" if world.transfers.watching else None
    declared = SimpleNamespace(key_window=plan.window)
    return SimpleNamespace(name="provider", declaration=declared, sender=sender)


async def _post(world, outbound):
    watch = WATCH.get()
    request = watch.begin("POST", "http://provider/pay", {"Idempotency-Key": outbound.reference})
    watch.body(request, outbound.payload.encode())
    request.left = True
    try:
        answer = await world.provider.send(_account(world), outbound)
    finally:
        request.failed()
    if not isinstance(answer, Ambiguous):
        request.answered({Ok: 200, NotSent: 429}.get(type(answer), 402))
    return answer


async def _find(key, amount, note):
    world = PROCESS.get().world
    sighting = await world.provider.probe(_account(world), current())
    if not isinstance(sighting, Present | Absent):
        raise Lost
    return [each.id for each in getattr(sighting, "matches", ())]


@cache
def _activity(probes, window, bound, max_resends, approval, capped, budgeted, expiring):
    @activity.defn(name="pay")
    @once(
        "payment",
        identity=["key"],
        wording=["note"],
        scope="s",
        probe=_find if probes else None,
        rejected=Declined,
        not_sent=Busy,
        cutover=None,
        key_window=window,
        settle_within=bound,
        max_resends=max_resends,
        send_timeout=SEND_TIMEOUT,
        watch_for=WATCH_FOR,
        approval=approval,
        rate_cap=RateCap(*CAP) if capped else None,
        budgets=[Budget(sum="amount", limit=BUDGET[0], per=BUDGET[1])] * budgeted,
        expires_after=LIFE if expiring else None,
    )
    async def pay(key: int, amount: int, note: str) -> str:
        """Its SDK retries, and its author takes more for a refusal than is one."""
        world, outbound = PROCESS.get().world, current()
        answer = await _post(world, outbound)
        if isinstance(answer, Ambiguous) and world.random.random() < 0.5:
            answer = await _post(world, outbound)
        if isinstance(answer, Ambiguous):
            raise world.random.choice([Lost, Lost, Busy])
        if not isinstance(answer, Ok):
            raise Busy if isinstance(answer, NotSent) else Declined
        if world.strikes("refuse"):
            world.judge.receipts.pop()  # It never reaches the engine.
            WATCH.get().begin("GET", "http://provider/receipt", {}).answered(429)
            raise world.random.choice([Busy, Declined])
        return answer.id

    return pay


class Transfers:
    def __init__(self, world):
        self.world, self.all, self.detached, self.watching = world, [], set(), True

    @property
    def activity(self):
        plan = self.world.plan
        limits = (plan.approval, plan.capped, plan.budgeted, plan.expiring)
        return _activity(plan.probes, plan.window, plan.bound, plan.max_resends, *limits)

    def intents(self):
        given = ({"key": it, "amount": it + 2, "note": ""} for it in range(self.world.plan.effects))
        return [self.activity.__once__.intent(None, each) for each in given]

    def guard(self, engine):
        guard = Guard(engine)
        guard.adopt(QUEUE, [self.activity], DataConverter.default)
        guard._known_since["payment"] = 0  # No code ran without it.
        return guard

    def start(self):
        self.all.append(transfer := Transfer(self.world))
        self.world.cluster.start(transfer.name, transfer.run)

    def detail(self, verb, record):
        """The operator may leave out a result, and insists only where nobody has compensated."""
        world, effect_id = self.world, record.effect_id
        if verb is Verb.MARK_DONE and (record.proof or world.random.random() < 0.5):
            return Detail(result=values.dumps({"value": world.provider.live(effect_id)[-1].id}))
        ours = [each for each in self.all if each.effect_id == effect_id]
        if verb.sends and not any(it.compensated for it in ours):
            self.detached.add(effect_id)
            return Detail(detached=True)
        return Detail(detached=not self.watching)

    async def see_through(self):
        """With the faults healed and the operator at work on their list, every workflow ends."""
        world = self.world
        for _ in range(120):  # A restore is probed for five minutes, and then once more.
            if all(each.ended for each in self.all):
                break
            for intent in world.intents:
                await world.operator.attend(world.record(intent.subject.effect_id))
            await asyncio.sleep(5)
        await asyncio.sleep(CHAOS)
        for transfer in self.all:
            world.judge.transferred(transfer)
        self.watching = False

    @contextmanager
    def imitated(self):
        """What the workflow's interceptor asks of the SDK."""
        sdk = SimpleNamespace(
            ActivityCancellationType=workflow.ActivityCancellationType,
            unsafe=SimpleNamespace(is_replaying=lambda: False),
            patched=lambda _: True,
            cancellation_reason=lambda: TRANSFER.get().cancellation,
            time=self.world.clock,
            sleep=lambda pause: asyncio.sleep(pause.total_seconds()),
            info=lambda: TRANSFER.get().info,
            execute_local_activity=lambda _, arg, **options: TRANSFER.get().ask(arg),
        )
        with patch.multiple(
            guarded, workflow=sdk, until_done=lambda start: TRANSFER.get().until_done(start)
        ):
            yield


class Transfer:
    """One workflow, and Temporal as that sees it."""

    def __init__(self, world):
        random = world.random
        self.world, self.name = world, f"transfer-{next(world.names)}"
        self.key = random.randrange(world.plan.effects)
        self.effect_id = world.intents[self.key].subject.effect_id
        self.attempts, self.limit = random.choice([0, 1, 1, 3]), random.choice([None, None, 4])
        self.info = SimpleNamespace(
            task_queue=QUEUE,
            run_id=self.name,
            workflow_id=self.name,
            original_execution_run_id=self.name,
        )
        self.request_id, self.began = messages.request_id(self.name, "1"), world.clock()
        self.rivals = set()
        self.ids, self.tasks, self.cancellation = itertools.count(1), [], None
        self.result, self.compensated, self.hedged, self.ended = None, False, False, False

    def out_of_time(self):
        return self.limit and self.world.clock() >= self.began + self.limit - 1e-3

    async def run(self, run):
        TRANSFER.set(self)
        world, self.woken = self.world, run.woken
        unset = dict.fromkeys(it.name for it in dataclasses.fields(worker.StartActivityInput))
        given = {
            "activity": "pay",
            "args": [self.key, self.key + 2, world.random.choice("ab")],
            "headers": {},
            "start_to_close_timeout": timedelta(seconds=world.random.choice([1, 5])),
            "schedule_to_close_timeout": self.limit and timedelta(seconds=self.limit),
            "retry_policy": RetryPolicy(timedelta(seconds=0.3), maximum_attempts=self.attempts),
        }
        outbound = guarded._Outbound(self, True, frozenset())
        handle = outbound.start_activity(worker.StartActivityInput(**unset | given))
        if world.random.random() < 0.1:
            world.loop.call_later(world.random.uniform(0, 8), self._cancel, handle)
        try:
            await asyncio.wait([handle])
            with suppress(asyncio.CancelledError):
                self.result = handle.result()
        except ActivityError as error:
            self.compensated = True
            self.hedged = world.restores and "may have happened" in str(error.cause)
            kind = getattr(error.cause, "type", None)
            world.judge.failed(self, kind if isinstance(kind, str) else type(error.cause).__name__)
        finally:  # Also when it is terminated.
            self.ended, self.cancellation = True, ""
            for task in self.tasks:
                task.cancel()

    def _cancel(self, handle):
        """The whole workflow, or only its activity."""
        if not self.ended:
            self.cancellation = self.world.random.choice([None, ""])
            handle.cancel()

    async def until_done(self, start):
        while True:
            self.woken.clear()
            running, woken = start(), asyncio.ensure_future(self.woken.wait())
            try:
                await asyncio.wait([running, woken], return_when=asyncio.FIRST_COMPLETED)
            finally:
                woken.cancel()
                finished = not running.cancel()
            if finished:
                return running.result()

    async def ask(self, failed):
        async def answer(it):
            ledger = it.engine.ledger
            ledger.open = lambda: asyncio.sleep(0, ledger)
            return [await FailureLookup(ledger, it.guard.activities).guarded(failed)]

        while not (said := await self.world.cluster.attempt(answer, ActivityEnvironment())):
            await asyncio.sleep(1)
        return said[0]

    def start_activity(self, input):
        self.tasks.append(asyncio.ensure_future(self._retrying(input, str(next(self.ids)))))
        return self.tasks[-1]

    async def _retrying(self, input, activity_id):
        if self.ended:
            raise asyncio.CancelledError
        policy, limit, failure = input.retry_policy, input.schedule_to_close_timeout, None
        info = dataclasses.replace(
            INFO,
            task_token=b"",
            activity_id=activity_id,
            activity_type="pay",
            workflow_id=self.name,
            workflow_run_id=self.name,
            retry_policy=policy,
            start_to_close_timeout=input.start_to_close_timeout,
        )
        try:
            async with asyncio.timeout(limit and limit.total_seconds()):
                for attempt in range(1, 10_000):
                    try:
                        return await self._attempt(
                            input, dataclasses.replace(info, attempt=attempt)
                        )
                    except FailureError as error:
                        failure = error
                    if attempt == policy.maximum_attempts or getattr(
                        failure, "non_retryable", False
                    ):
                        break
                    delay = getattr(failure, "next_retry_delay", None)
                    await asyncio.sleep(
                        delay.total_seconds() if delay else min(0.15 * 2**attempt, 5)
                    )
        except TimeoutError:
            failure = _timeout(failure)
        except asyncio.CancelledError:
            if self.ended:
                raise
            failure = exceptions.CancelledError()
        raise ActivityError(
            "failed",
            scheduled_event_id=1,
            started_event_id=1,
            identity="",
            activity_type="pay",
            activity_id=activity_id,
            retry_state=None,
        ) from failure

    async def _attempt(self, input, info):
        world, environment = self.world, ActivityEnvironment()
        environment.info = dataclasses.replace(
            info, started_time=datetime.fromtimestamp(world.clock(), UTC)
        )

        async def execute(it):
            inbound = it.guard.intercept_activity(_Function())
            inbound.init(SimpleNamespace(info=lambda: environment.info))
            task = worker.ExecuteActivityInput(
                world.transfers.activity, input.args, None, input.headers
            )
            try:
                return [await inbound.execute_activity(task)]
            except Exception as error:
                # Elsewhere, it is a dead process's coroutine that is being collected.
                return _as_failure(world, error) if PROCESS.get() is it else None

        said = None
        with suppress(TimeoutError):
            async with asyncio.timeout(input.start_to_close_timeout.total_seconds()):
                said = await world.cluster.attempt(execute, environment)
        if getattr(said, "type", None) == "EffectPending":
            world.judge.waiting[self.effect_id].add(self.request_id)
        if not isinstance(said, list):
            raise said or _timeout(None)
        return said[0]


class _Function:
    def init(self, outbound):
        activity._Context.current().info = outbound.info

    async def execute_activity(self, input):
        return await input.fn(*input.args)


def _timeout(last):
    error = exceptions.TimeoutError("timed out", type=None, last_heartbeat_details=())
    error.__cause__ = last
    return error


def _as_failure(world, error):
    if not isinstance(error, ApplicationError):
        world.judge.require(isinstance(error, Busy | Declined | Lost), f"raised {error!r}")
        return ApplicationError(str(error), type=type(error).__name__)
    error.__cause__ = error.__cause__ and _as_failure(world, error.__cause__)
    return error
