"""`withdraw`, `status` and `reverses`, as a workflow uses them."""

import asyncio
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.client import WorkflowFailureError
from temporalio.testing import ActivityEnvironment
from temporalio.worker import Replayer

from onceward import (
    Effect,
    FunctionDestination,
    Identity,
    NotSent,
    perform,
    status,
    try_perform,
    withdraw,
)
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.activities.temporal import Activities
from onceward.core.messages import Perform, Request, pack
from onceward.core.model.callers import Caller
from onceward.core.model.effects import effect_id
from tests.support.counter import BLIND, Till, counter_in
from tests.support.waiting import eventually


class Charge(Effect, name="charge"):
    order: Identity[str]


class Refund(Effect, name="refund"):
    order: Identity[str]


@workflow.defn(sandboxed=False)
class Order:
    @workflow.run
    async def run(self) -> str:
        try:
            await perform(Charge(order="1"), scope="acme")
            return "shipped"
        except asyncio.CancelledError:
            if receipt := await withdraw(Charge(order="1"), scope="acme"):
                await perform(Refund(order="1"), scope="acme", reverses=receipt)
            return "refunded" if receipt else "never charged"


@workflow.defn(sandboxed=False)
class GiveUp:
    @workflow.run
    async def run(self, wait: float | None) -> str | None:
        await try_perform(Charge(order="1"), scope="acme", wait=timedelta(0))
        limit = {"wait": timedelta(seconds=wait)} if wait else {"until_parked": wait == 0}
        receipt = await withdraw(Charge(order="1"), scope="acme", **limit)
        return receipt and receipt.destination_id


@workflow.defn(sandboxed=False)
class Look:
    @workflow.run
    async def run(self) -> str | None:
        found = await status(Charge(order="1"), scope="acme")
        return found and found.state


class Bank:
    def __init__(self):
        self.asked, self.replying = asyncio.Event(), asyncio.Event()
        self.charges, self.refunds, self.throttling, self.mute = 0, 0, False, False

    async def charge(self, *_):
        self.asked.set()
        if self.throttling:
            return NotSent("HTTP 429", retry_after=60)
        self.charges += 1
        if self.mute:
            raise TimeoutError
        await self.replying.wait()
        return "ch_1"

    async def refund(self, *_):
        self.refunds += 1
        return "re_1"


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def serving(onceward_env, bank):
    routes = {
        Charge: FunctionDestination("charges", bank.charge, probe=None, send_timeout=60),
        Refund: FunctionDestination("refunds", bank.refund, probe=None),
    }
    return onceward_env(routes, workflows=[Order, GiveUp, Look])


async def record_of(env):
    found = await env.plugin.engine.ledger.history(effect_id(Charge(order="1"), scope="acme"))
    return found and found.record


async def cancellation(env):
    return (record := await record_of(env)) and record.cancellation


async def test_a_charge_on_the_wire_is_refunded_and_a_rerun_is_told_so(serving, bank):
    async with serving as env:
        order = await env.start(Order.run)
        await bank.asked.wait()
        await order.cancel()
        await eventually(lambda: cancellation(env))
        bank.replying.set()
        assert await order.result() == "refunded"
        with pytest.raises(WorkflowFailureError) as rerun:
            await env.run(Order.run)
        assert rerun.value.cause.type == "EffectFailed"
        assert "was later undone" in rerun.value.cause.details[1]
        replayer = Replayer(workflows=[Order], plugins=[env.plugin])
        await replayer.replay_workflow(await order.fetch_history())
    assert (bank.charges, bank.refunds) == (1, 1)


async def test_after_a_429_nothing_is_charged(serving, bank):
    bank.throttling = True
    async with serving as env:
        order = await env.start(Order.run)
        await bank.asked.wait()
        bank.throttling = False
        await order.cancel()
        assert await order.result() == "never charged"
        with pytest.raises(WorkflowFailureError) as rerun:
            await env.run(Order.run)
        assert rerun.value.cause.type == "EffectDenied"
    assert (bank.charges, bank.refunds) == (0, 0)


@pytest.mark.parametrize("wait", [0.2, 0])
async def test_a_doubt_that_outlasts_the_wait_is_raised(serving, bank, wait):
    bank.mute = True
    async with serving as env:
        with pytest.raises(WorkflowFailureError) as failure:
            await env.run(GiveUp.run, wait)
    assert failure.value.cause.type == "EffectUnknown"


async def test_a_cancel_during_withdraw_does_not_lose_the_receipt(serving, bank):
    async with serving as env:
        await env.start(Order.run)
        await bank.asked.wait()
        giving_up = await env.start(GiveUp.run, None)
        await eventually(lambda: cancellation(env))
        await giving_up.cancel()
        bank.replying.set()
        assert await giving_up.result() == "ch_1"


async def test_status_changes_nothing(serving, bank):
    bank.replying.set()
    async with serving as env:
        assert await env.run(Look.run) is None
        assert await record_of(env) is None
        await env.run(Order.run)
        before = await record_of(env)
        assert await env.run(Look.run) == before.state
        assert await record_of(env) == before


@pytest.mark.parametrize(("name", "final"), [("refund.create", False), ("misspelt", True)])
async def test_an_older_worker_leaves_a_withdrawal_to_one_that_knows_its_type(
    tmp_path, name, final
):
    async with counter_in(tmp_path, Till(**BLIND)) as counter:
        older = Activities(Engine(counter.ledger, Routes({})))
        order = Perform([Request(name, "acme", counter.intent.payload, Caller("saga"))])
        with pytest.raises(Exception, match=name) as refusal:
            await ActivityEnvironment().run(older.withdraw, pack(order))
    assert refusal.value.non_retryable is final
