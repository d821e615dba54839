"""Nine ways to place an order on Temporal, each written as its advocate would write it."""

import asyncio
import hashlib
import json
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import StrEnum
from itertools import product
from types import new_class
from typing import Any

from temporalio import activity, workflow
from temporalio.client import WorkflowFailureError, WorkflowHandle
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError, TerminatedError
from temporalio.service import RPCError, RPCStatusCode

from onceward import Destination, Effect, FunctionDestination, NotSent, once, try_perform
from onceward.activities.waiting import heartbeating
from onceward.contrast.b5 import start_or_join
from onceward.contrast.experiment import calls
from onceward.contrast.experiment.calls import SEND_TIMEOUT, SETTLE_WITHIN, Call, CallOutcome
from onceward.contrast.experiment.orders import Item, KeyReused, Orders, Throttled, fields
from onceward.contrast.reference import Profile
from onceward.contrast.shop import SCOPE, Order, shop
from onceward.contrast.stage import Stage
from onceward.core.model import controls
from onceward.core.model.callers import Authority, Signature
from onceward.core.model.declaration import DestinationOptions
from onceward.core.model.record import Record
from onceward.core.model.states import FindingKind, OutcomeKind
from onceward.ledger import Ledger, search
from onceward.workflows.waiting import HEARTBEAT_TIMEOUT

Handle = WorkflowHandle[Any, Any]


class Arm(StrEnum):
    NO_KEY = "no-key"
    ARGS_HASH = "args-hash"
    POSITION_KEY = "position-key"
    B5 = "b5"
    ONCE = "once"
    ONE_ATTEMPT = "one-attempt"
    CHECK_FIRST = "check-first"
    WAIT_THEN_CHECK = "wait-then-check"
    ONCEWARD = "onceward"


GUARDED = (Arm.ONCE, Arm.ONCEWARD)
"""The arms that use Onceward, whose harm fails the run."""
# These answer "outcome unknown" where the other workflows take a failure for "not done".
_CAUTIOUS = (Arm.ONE_ATTEMPT, Arm.CHECK_FIRST, Arm.WAIT_THEN_CHECK)
# These make the order's id both the workflow id and the key.
_BUSINESS_ID = (Arm.B5, Arm.ONCE, *_CAUTIOUS)
_REFUSED = "Refused"
_WRAPPED = (calls.RETRIED, calls.RECEIPTED)
_UNSEEN = (calls.BLIND, calls.SHORT)
_DESTINATIONS = [*product(Profile, (calls.ORDERS, calls.BRIEF, *_UNSEEN, *_WRAPPED))]


def _key(arm: Arm, call: Call) -> str | None:
    if arm is Arm.ARGS_HASH:
        return hashlib.sha256(json.dumps(fields(call), sort_keys=True).encode()).hexdigest()
    if arm is Arm.POSITION_KEY:
        return f"{call.run}:{call.step}:order.create"
    return f"order.create:{call.order_id}" if arm in _BUSINESS_ID else None


@dataclass(frozen=True)
class Result:
    told: CallOutcome
    amount: str | None = None
    """Of the order that the destination returned."""


class Baselines:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders

    @activity.defn(name="contrast.refund")
    async def refund(self, call: Call) -> None:
        await self._orders.refund(call)

    @activity.defn(name="contrast.send")
    async def send(self, arm: Arm, call: Call) -> Result:
        info = activity.info()
        in_doubt = info.attempt > 1 and list(info.heartbeat_details) != [info.attempt - 1]
        try:
            async with heartbeating():
                return await self._attempt(arm, call, in_doubt)
        except KeyReused:
            return Result(CallOutcome.CONFLICT)
        except Throttled:
            if not in_doubt:  # Tells the next attempt that nothing has happened so far.
                activity.heartbeat(info.attempt)
            raise ApplicationError("HTTP 429", type=_REFUSED) from None

    async def _attempt(self, arm: Arm, call: Call, in_doubt: bool) -> Result:
        patient = arm is Arm.WAIT_THEN_CHECK
        if in_doubt and call.tier is Profile.C3 and (patient or arm is Arm.CHECK_FIRST):
            return Result(CallOutcome.UNKNOWN)
        if patient and in_doubt:
            await asyncio.sleep(SEND_TIMEOUT + SETTLE_WITHIN)
        # The patient arm looks before a first attempt too, since a reset starts again at one.
        looks = (patient or (arm is Arm.CHECK_FIRST and in_doubt)) and call.tier is not Profile.C3
        if looks and (found := await self._orders.find(call)):
            return Result(CallOutcome.DONE, found[0]["amount"])
        if _expired(call):
            return Result(CallOutcome.UNKNOWN if in_doubt else CallOutcome.NOT_DONE)
        return Result(CallOutcome.DONE, (await self._orders.place(call, _key(arm, call)))["amount"])


def _expired(call: Call) -> bool:
    return call.expires_at is not None and time.time() >= call.expires_at


def _window(collection: str) -> float | str:
    return calls.SHORT_KEY_LIFE if collection == calls.BRIEF else "24h"


def _timing(tier: Profile) -> DestinationOptions:
    bound = SETTLE_WITHIN if tier is Profile.C2 else None
    return {"settle_within": bound, "send_timeout": SEND_TIMEOUT, "probe_timeout": SEND_TIMEOUT}


def _declared(tier: Profile, collection: str) -> DestinationOptions:
    """The truth about a destination that one's own function reaches."""
    return _timing(tier) | {"key_window": _window(collection) if tier is Profile.C1 else None}


def _once_name(tier: Profile, collection: str) -> str:
    return f"once.{collection}.{tier}"


def _once_activity(orders: Orders, tier: Profile, collection: str) -> Callable[..., Any]:
    """B5's activity, with the decorator."""

    async def find(call: Call) -> list[Result]:
        return [Result(CallOutcome.DONE, each["amount"]) for each in await orders.find(call)]

    @activity.defn(name=_once_name(tier, collection))
    @once(
        _once_name(tier, collection),
        identity=["order_id"],
        wording=["note", "run", "step", "expires_at"],
        scope=SCOPE,
        probe=None if tier is Profile.C3 else find,
        not_sent=Throttled,
        cutover=None,  # It never ran without the decorator.
        **_declared(tier, collection),
    )
    async def send(call: Call) -> Result:
        if _expired(call):
            raise ApplicationError("The grant has expired", non_retryable=True)
        async with heartbeating():
            return Result(
                CallOutcome.DONE, (await orders.place(call, _key(Arm.ONCE, call)))["amount"]
            )

    return send


def activities(orders: Orders) -> list[Callable[..., Any]]:
    plain = Baselines(orders)
    return [plain.send, plain.refund, *(_once_activity(orders, *each) for each in _DESTINATIONS)]


async def _conclude(call: Call, outcome: CallOutcome) -> Result:
    if outcome is CallOutcome.NOT_DONE and call.compensates:
        await workflow.execute_activity_method(
            Baselines.refund,
            call,
            start_to_close_timeout=timedelta(minutes=1),
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=2)),
        )
    return Result(outcome)


@workflow.defn(name="contrast.baseline")
class BaselineWorkflow:
    """It knows nothing of Onceward. `once` differs from `b5` only in the activity that it names."""

    @workflow.run
    async def run(self, arm: Arm, call: Call) -> Result:
        decorated, attempts = arm is Arm.ONCE, 3 if call.compensates else 0
        try:
            result: Result = await workflow.execute_activity(
                _once_name(call.tier, call.collection) if decorated else "contrast.send",
                args=[call] if decorated else [arm, call],
                result_type=Result,
                start_to_close_timeout=timedelta(minutes=1),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=RetryPolicy(
                    maximum_interval=timedelta(seconds=5),
                    maximum_attempts=1 if arm is Arm.ONE_ATTEMPT else attempts,
                ),
            )
        except ActivityError as error:
            cause = error.cause
            if isinstance(cause, CancelledError):
                raise
            refused = isinstance(cause, ApplicationError) and cause.type == _REFUSED
            doubted = arm in _CAUTIOUS and not refused
            return await _conclude(call, CallOutcome.UNKNOWN if doubted else CallOutcome.NOT_DONE)
        return result


# A route is chosen by effect type, so each destination has its own type of order.
_MODELS: dict[tuple[Profile, str], type[Order]] = {
    (tier, kind): new_class("Order", (Order,), {"name": f"{kind}.{tier}"})
    for tier, kind in _DESTINATIONS
}


def routes(base_url: str, orders: Orders) -> dict[type[Effect], Destination]:
    return {
        model: _wrapped(orders, tier, kind)
        if kind in _WRAPPED
        else shop(base_url, tier, collection=kind, window=_window(kind), **_timing(tier))
        for (tier, kind), model in _MODELS.items()
    }


def _wrapped(orders: Orders, tier: Profile, collection: str) -> Destination:
    """Onceward's own client neither retries nor reads a receipt, so it would miss those faults."""

    def call_of(order: Order) -> Call:
        return Call(tier, order.order_id, str(order.amount), order.note, collection=collection)

    async def send(order: Order, reference: str) -> Item | NotSent:
        try:
            return await orders.place(call_of(order), reference)
        except Throttled:
            return NotSent("HTTP 429")

    async def find(order: Order, reference: str) -> list[Item]:
        return await orders.find(call_of(order))

    name, probe = f"{collection}-{tier.lower()}", None if tier is Profile.C3 else find
    return FunctionDestination(name, send, probe=probe, **_declared(tier, collection))


def _effect(call: Call) -> Effect:
    return _MODELS[call.tier, call.collection].from_fields(fields(call))


_TOLD = {
    OutcomeKind.COMMITTED: CallOutcome.DONE,
    OutcomeKind.DUPLICATE: CallOutcome.DONE,
    OutcomeKind.CONFLICT: CallOutcome.CONFLICT,
    OutcomeKind.DENIED: CallOutcome.NOT_DONE,
    OutcomeKind.FAILED: CallOutcome.NOT_DONE,
}


def _wait_when_parked(call: Call) -> float:
    """For a parked effect. No person comes, and without a probe nothing else can end a doubt."""
    return SEND_TIMEOUT if call.tier is Profile.C3 else 45


@workflow.defn(name="contrast.onceward")
class OncewardWorkflow:
    @workflow.run
    async def run(self, arm: Arm, call: Call) -> Result:
        grant = None
        if call.expires_at is not None:
            grant = Authority(call.run, datetime.fromtimestamp(call.expires_at, UTC))
        while True:
            outcome = await try_perform(
                _effect(call),
                scope=SCOPE,
                authority=grant,
                branch=call.run,
                wait=timedelta(seconds=_wait_when_parked(call)),
                until_parked=call.collection in _UNSEEN,
            )
            if outcome.kind in _TOLD:
                return await _conclude(call, _TOLD[outcome.kind])
            if outcome.hold and outcome.hold.needs_person:
                return Result(CallOutcome.UNKNOWN)


@dataclass(frozen=True)
class ArmClient:
    """An arm, as its callers see it."""

    arm: Arm
    stage: Stage
    queue: str
    ledger: Ledger

    async def start(self, call: Call) -> Handle:
        kind = "contrast.onceward" if self.arm is Arm.ONCEWARD else "contrast.baseline"
        name = call.order_id if self.arm in _BUSINESS_ID else f"{call.run}/{uuid.uuid4().hex}"
        options = {"args": [self.arm, call], "task_timeout": timedelta(seconds=5)}
        return await start_or_join(self.stage.client, kind, name, self.queue, **options)

    async def answer(self, call: Call, handle: Handle) -> CallOutcome:
        typed = self.stage.client.get_workflow_handle(handle.id, result_type=Result)
        ending = self.stage.start_task(self._end_if_parked(call, handle))
        try:
            result: Result = await typed.result()
        except WorkflowFailureError as error:
            if isinstance(error.cause, CancelledError):
                return CallOutcome.NOT_DONE
            if isinstance(error.cause, TerminatedError):
                return CallOutcome.UNKNOWN
            raise
        finally:
            ending.cancel()
        # A caller that joined an earlier workflow checks that it got what it asked for.
        if result.amount is not None and Decimal(result.amount) != Decimal(call.amount):
            return CallOutcome.CONFLICT
        return result.told

    async def _end_if_parked(self, call: Call, handle: Handle) -> None:
        """The `once` workflow would wait for a person for ever. Terminated, it refunds nothing."""
        while self.arm is Arm.ONCE:
            await asyncio.sleep(1 if call.collection in _UNSEEN else _wait_when_parked(call))
            records = await self._records(call)
            if any((it.hold and it.hold.needs_person) or it.awaits_result for it in records):
                await _unless_ended(handle.terminate(reason="Parked, and no person comes."))
                return

    async def _records(self, call: Call) -> list[Record]:
        return (await self.ledger.read(search.find, search.Filter(call.order_id))).records

    async def cancel(self, call: Call, handle: Handle) -> None:
        if self.arm is Arm.ONCEWARD:
            operator = self.stage.operator(self.queue)
            by = Signature("planner", "Another branch was chosen.")
            await operator.place(controls.ControlKind.BLOCK, controls.Target.BRANCH, call.run, by)
            return
        await _unless_ended(handle.cancel())

    async def raises_duplicate(self, call: Call, timeout: float) -> bool:
        """Whether the arm notices by itself. No baseline looks again after it has answered."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self.arm in GUARDED:
                    records = await self._records(call)
                    if any(it.classification is FindingKind.DUPLICATE for it in records):
                        return True
                    await asyncio.sleep(0.1)
        return False


async def _unless_ended(request: Awaitable[None]) -> None:
    try:
        await request
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
