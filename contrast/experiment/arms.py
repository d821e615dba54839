"""Seven ways to place an order on Temporal, each written as its advocate would write it."""

import asyncio
import hashlib
import json
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import StrEnum
from typing import Any

import httpx
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowFailureError, WorkflowHandle
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    CancelledError,
    WorkflowAlreadyStartedError,
)
from temporalio.service import RPCError, RPCStatusCode

from onceward.activities.temporal import heartbeating
from onceward.contrast.experiment.terms import (
    SEND_TIMEOUT,
    SETTLE_WITHIN,
    SHORT_KEY_LIFE,
    Call,
    Told,
)
from onceward.contrast.reference import Profile
from onceward.contrast.shop import SCOPE, Order, shop
from onceward.core import controls
from onceward.core.callers import Authority, Signature
from onceward.core.declaration import Terms
from onceward.core.effects import Effect, effect_id
from onceward.core.states import FindingKind, Hold, OutcomeKind
from onceward.destinations.base import Destination
from onceward.ledger import Ledger
from onceward.service.operator import Operator
from onceward.workflows.perform import try_perform
from onceward.workflows.waiting import HEARTBEAT_TIMEOUT

Handle = WorkflowHandle[Any, Any]


class Arm(StrEnum):
    NO_KEY = "no-key"
    ARGS_HASH = "args-hash"
    POSITION_KEY = "position-key"
    B5 = "b5"
    ONE_ATTEMPT = "one-attempt"
    CHECK_FIRST = "check-first"
    ONCEWARD = "onceward"


# These make the order's id both the workflow id and the key.
_BUSINESS_ID = (Arm.B5, Arm.ONE_ATTEMPT, Arm.CHECK_FIRST)
_REFUSED = "Refused"


def _fields(call: Call) -> dict[str, str]:
    return {
        "order_id": call.order_id,
        "customer_ref": "C-0007",
        "amount": call.amount,
        "note": call.note,
    }


def _key(arm: Arm, call: Call) -> str | None:
    if arm is Arm.ARGS_HASH:
        return hashlib.sha256(json.dumps(_fields(call), sort_keys=True).encode()).hexdigest()
    if arm is Arm.POSITION_KEY:
        return f"{call.run}:{call.step}:order.create"
    return f"order.create:{call.order_id}" if arm in _BUSINESS_ID else None


@dataclass(frozen=True)
class Result:
    told: Told
    amount: str | None = None
    """Of the order that the destination returned."""


class Baselines:
    def __init__(self, base_url: str) -> None:
        # Plain HTTP on loopback, so there is no need to spend time on loading certificates.
        self._http = httpx.AsyncClient(
            base_url=base_url, timeout=None, verify=False, trust_env=False
        )

    @activity.defn(name="contrast.send")
    async def send(self, arm: Arm, call: Call) -> Result:
        info, path = activity.info(), f"/{call.tier.lower()}/{call.collection}"
        in_doubt = info.attempt > 1 and list(info.heartbeat_details) != [info.attempt - 1]
        async with heartbeating():
            if arm is Arm.CHECK_FIRST and in_doubt:
                if call.tier is Profile.C3:
                    return Result(Told.UNKNOWN)
                async with asyncio.timeout(SEND_TIMEOUT):
                    page = await self._http.get(path, params={"order_id": call.order_id})
                if found := page.raise_for_status().json()["data"]:
                    return Result(Told.DONE, found[0]["amount"])
            if call.expires_at is not None and time.time() >= call.expires_at:
                return Result(Told.UNKNOWN if in_doubt else Told.NOT_DONE)
            headers = {"Idempotency-Key": key} if (key := _key(arm, call)) else {}
            async with asyncio.timeout(SEND_TIMEOUT):
                reply = await self._http.post(path, json=_fields(call), headers=headers)
        if reply.status_code == httpx.codes.UNPROCESSABLE_ENTITY:
            return Result(Told.CONFLICT)
        if reply.status_code == httpx.codes.TOO_MANY_REQUESTS:
            if not in_doubt:  # Tells the next attempt that nothing has happened so far.
                activity.heartbeat(info.attempt)
            raise ApplicationError("HTTP 429", type=_REFUSED)
        return Result(Told.DONE, reply.raise_for_status().json()["amount"])


@workflow.defn(name="contrast.baseline")
class BaselineWorkflow:
    @workflow.run
    async def run(self, arm: Arm, call: Call) -> Result:
        try:
            return await workflow.execute_activity_method(
                Baselines.send,
                args=[arm, call],
                start_to_close_timeout=timedelta(minutes=1),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=RetryPolicy(
                    maximum_interval=timedelta(seconds=5),
                    maximum_attempts=1 if arm is Arm.ONE_ATTEMPT else 0,
                ),
            )
        except ActivityError as error:
            cause = error.cause
            if isinstance(cause, CancelledError):
                raise
            refused = isinstance(cause, ApplicationError) and cause.type == _REFUSED
            return Result(Told.NOT_DONE if refused else Told.UNKNOWN)


class OrderC1(Order, name="order.c1"):
    pass


class OrderC1Brief(Order, name="order.c1-brief"):
    pass


class OrderC2(Order, name="order.c2"):
    pass


class OrderC3(Order, name="order.c3"):
    pass


def routes(base_url: str) -> dict[type[Effect], Destination]:
    terms = Terms(send_timeout=SEND_TIMEOUT, probe_timeout=SEND_TIMEOUT)
    bounded = terms | Terms(settle_within=SETTLE_WITHIN)
    return {
        OrderC1: shop(base_url, Profile.C1, **terms),
        OrderC1Brief: shop(
            base_url, Profile.C1, collection="brief-orders", window=SHORT_KEY_LIFE, **terms
        ),
        OrderC2: shop(base_url, Profile.C2, **bounded),
        OrderC3: shop(base_url, Profile.C3, **terms),
    }


def _effect(call: Call) -> Effect:
    keyed = OrderC1Brief if call.short_keys else OrderC1
    models: dict[Profile, type[Order]] = {Profile.C2: OrderC2, Profile.C3: OrderC3}
    return models.get(call.tier, keyed).from_fields(_fields(call))


_TOLD = {
    OutcomeKind.COMMITTED: Told.DONE,
    OutcomeKind.DUPLICATE: Told.DONE,
    OutcomeKind.CONFLICT: Told.CONFLICT,
    OutcomeKind.DENIED: Told.NOT_DONE,
    OutcomeKind.FAILED: Told.NOT_DONE,
}


@workflow.defn(name="contrast.onceward")
class OncewardWorkflow:
    @workflow.run
    async def run(self, arm: Arm, call: Call) -> Result:
        grant = None
        if call.expires_at is not None:
            grant = Authority(call.run, datetime.fromtimestamp(call.expires_at, UTC))
        # No person comes, and without a probe nothing else can end a doubt.
        wait = timedelta(seconds=SEND_TIMEOUT if call.tier is Profile.C3 else 45)
        while True:
            outcome = await try_perform(
                _effect(call), scope=SCOPE, authority=grant, branch=call.run, wait=wait
            )
            if outcome.kind in _TOLD:
                return Result(_TOLD[outcome.kind])
            if outcome.hold in (Hold.PARKED, Hold.RESENDS_SPENT):
                return Result(Told.UNKNOWN)


@dataclass(frozen=True)
class Desk:
    """An arm, as its callers see it."""

    arm: Arm
    client: Client
    queue: str
    ledger: Ledger

    async def start(self, call: Call) -> Handle:
        name = call.order_id if self.arm in _BUSINESS_ID else f"{call.run}/{uuid.uuid4().hex}"
        workflow_id = f"{self.queue}/{name}"
        try:
            return await self.client.start_workflow(
                "contrast.onceward" if self.arm is Arm.ONCEWARD else "contrast.baseline",
                args=[self.arm, call],
                id=workflow_id,
                task_queue=self.queue,
                task_timeout=timedelta(seconds=5),
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            )
        except WorkflowAlreadyStartedError:
            return self.client.get_workflow_handle(workflow_id)

    async def answer(self, call: Call, handle: Handle) -> Told:
        typed = self.client.get_workflow_handle(handle.id, result_type=Result)
        try:
            result: Result = await typed.result()
        except WorkflowFailureError as error:
            if isinstance(error.cause, CancelledError):
                return Told.NOT_DONE
            raise
        # A caller that joined an earlier workflow checks that it got what it asked for.
        if result.amount is not None and Decimal(result.amount) != Decimal(call.amount):
            result = replace(result, told=Told.CONFLICT)
        return result.told

    async def cancel(self, call: Call, handle: Handle) -> None:
        if self.arm is Arm.ONCEWARD:
            operator = Operator(self.ledger, self._temporal, self.queue)
            by = Signature("planner", "Another branch was chosen.")
            await operator.place(controls.Order.BLOCK, controls.Target.BRANCH, call.run, by)
            return
        try:
            await handle.cancel()
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:  # It has already ended.
                raise

    async def raises_duplicate(self, call: Call, patience: float) -> bool:
        """Whether the arm notices by itself. No baseline looks again after it has answered."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while self.arm is Arm.ONCEWARD:
                    history = await self.ledger.history(effect_id(_effect(call), scope=SCOPE))
                    findings = history.record.findings if history else ()
                    if any(each.kind is FindingKind.DUPLICATE for each in findings):
                        return True
                    await asyncio.sleep(0.25)
        return False

    async def _temporal(self) -> Client:
        return self.client
