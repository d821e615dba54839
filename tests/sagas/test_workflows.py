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
    perform_many,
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
class Undo:
    @workflow.run
    async def run(self, asks: str) -> str | None:
        if asks == "alone":
            await perform(Charge(order="1"), scope="acme")
        elif asks == "in a batch":
            await perform_many([Charge(order="1")], scope="acme")
        if receipt := await withdraw(Charge(order="1"), scope="acme"):
            return (await perform(Refund(order="1"), scope="acme", reverses=receipt)).destination_id
        return None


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
        if self.throttling:
            self.asked.set()
            return NotSent("HTTP 429", retry_after=1)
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
    return onceward_env(routes, workflows=[Order, GiveUp, Look, Undo])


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
        giving_up = await env.start(Undo.run, "no")
        await eventually(lambda: cancellation(env))
        await giving_up.cancel()
        bank.replying.set()
        assert await giving_up.result() == "re_1"


async def test_a_cancelled_repeat_does_not_refund_another_workflows_charge(serving, bank):
    async with serving as env:
        first = await env.start(Order.run)
        await bank.asked.wait()
        await (second := await env.start(Order.run)).cancel()
        await eventually(lambda: cancellation(env))
        bank.replying.set()
        assert (await first.result(), await second.result()) == ("shipped", "never charged")
        replayer = Replayer(workflows=[Order], plugins=[env.plugin])
        await replayer.replay_workflow(await second.fetch_history())
    assert (bank.charges, bank.refunds) == (1, 0)


async def test_only_a_workflow_that_did_not_ask_undoes_anothers_charge(serving, bank):
    bank.replying.set()
    async with serving as env:
        await env.run(Order.run)
        undone = [await env.run(Undo.run, asks) for asks in ("alone", "in a batch", "no")]
    assert (undone, bank.charges, bank.refunds) == ([None, None, "re_1"], 1, 1)


async def cancelled_while_it_refunds(env, bank):
    bank.replying.set()
    await env.run(Order.run)
    bank.throttling, bank.asked = True, asyncio.Event()
    undoing = await env.start(Undo.run, "no")
    await bank.asked.wait()
    await undoing.cancel()
    return undoing


async def test_a_cancel_does_not_stop_a_refund(serving, bank):
    async with serving as env:
        undoing = await cancelled_while_it_refunds(env, bank)
        bank.throttling = False
        assert await undoing.result() == "re_1"
    assert (bank.charges, bank.refunds) == (1, 1)


async def test_runs_that_were_told_otherwise_still_replay(serving, bank, monkeypatch):
    async with serving as env:
        with monkeypatch.context() as earlier:
            earlier.setattr(workflow, "patched", lambda _: False)
            stopped = await cancelled_while_it_refunds(env, bank)
            with pytest.raises(WorkflowFailureError):
                await stopped.result()
            bank.throttling = False
            repeat = await env.start(Undo.run, "alone")
            assert await repeat.result() == "re_1"
        replayer = Replayer(workflows=[Undo], plugins=[env.plugin])
        for run in (stopped, repeat):
            await replayer.replay_workflow(await run.fetch_history())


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
