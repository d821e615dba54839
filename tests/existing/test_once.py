"""`once` in a real worker. Each list named `paid` is the provider."""

import asyncio
import dataclasses
import threading
import uuid
from dataclasses import dataclass
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field
from temporalio import activity, worker
from temporalio.client import Client, WorkflowFailureError
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.exceptions import CancelledError

from onceward import Onceward, current, once
from tests.existing.flows import Call
from tests.support.codec import Reversing
from tests.support.command import onceward
from tests.support.waiting import eventually


def guarded(name="pay", probe=None, scope="s", **options):
    guard = once(name, identity=["order"], scope=scope, probe=probe, **options)
    return lambda function: activity.defn(name=name)(guard(function))


async def failure(running):
    with pytest.raises(WorkflowFailureError) as caught:
        await running
    return caught.value.cause.cause


@dataclass
class Order:
    order: str
    cents: int
    note: str = ""


@dataclass
class Paid:
    id: str


class Declined(Exception):
    pass


class Busy(Declined):
    pass


async def test_functions_and_methods_sync_and_async(onceward_env):
    paid, seen, threads = [], [], set()

    def pay(order):
        paid.append(order)
        seen.append(current())
        activity.heartbeat()
        return Paid(f"re_{len(paid)}")

    @guarded("a", wording=["note"], scope=lambda request: f"shop/{request.order}")
    async def a(request: Order) -> Paid:
        return pay(request.order)

    @guarded("b", wording=["note"])
    def b(order: str, cents: int, note: str = "") -> Paid:
        threads.add(threading.current_thread().name.partition("-")[0])
        return pay(order)

    class Payments:
        def find(self, request):
            return [Paid(f"re_{paid.index('c') + 1}")] if self is payments else None

        @guarded("c", find, wording=["note"])
        def c(self, request: Order) -> Paid:
            pay(request.order)
            raise TimeoutError

        @guarded("d", wording=["note"])
        async def d(self, request: Order) -> Paid:
            return self is payments and pay(request.order)

    payments = Payments()
    async with onceward_env(workflows=[Call], activities=[a, b, payments.c, payments.d]) as env:

        def ask(name, *rest):
            return env.run(Call.run, name, [name, *rest] if name == "b" else [Order(name, *rest)])

        for number, name in enumerate("abcd", 1):
            assert await ask(name, 5) == await ask(name, 5, "again") == {"id": f"re_{number}"}
        conflict = await failure(ask("a", 6))
    assert (conflict.type, conflict.non_retryable, paid) == ("EffectConflict", True, [*"abcd"])
    assert threads == {"ThreadPoolExecutor"}
    assert [it.scope for it in seen] == ["shop/a", "s", "s", "s"]
    assert all(it.reference == f"ow_{it.effect_id[:32]}" and 10 < it.remaining < 40 for it in seen)


class Invoice(BaseModel):
    order: int
    amount: Decimal


class Settled(BaseModel):
    id: str
    amount: Decimal
    fee: Decimal = Field(Decimal("0.10"), serialization_alias="theFee")


async def test_pydantic_and_a_codec_keep_every_digit(onceward_env):
    paid, got = [], []

    @once("pay", identity=["order"], scope="s", probe=None)
    async def pay(invoice: Invoice) -> Settled:
        paid.append(Settled(id="re_1", amount=invoice.amount))
        return paid[-1]

    @activity.defn
    async def calling(invoice: Invoice) -> Settled:
        got.append(await pay(invoice))
        return got[-1]

    converter = dataclasses.replace(pydantic_data_converter, payload_codec=Reversing())
    invoice = Invoice(order=7, amount=Decimal("12345678901234567890.1234567800"))
    async with onceward_env(
        workflows=[Call], activities=[calling], data_converter=converter
    ) as env:
        first, second = [await env.run(Call.run, "calling", [invoice]) for _ in range(2)]
    assert (first, first["amount"]) == (second, str(invoice.amount))
    assert (len(paid), got[0] is paid[0], repr(got[1])) == (1, True, repr(paid[0]))


async def test_what_each_exception_means(onceward_env):
    tries = []

    @guarded(rejected=(Declined,), not_sent=(Busy,))
    async def pay(order: str) -> str:
        tries.append(order)
        errors = {"declined": Declined("no funds"), "busy": Busy(), "lost": TimeoutError("reset")}
        if order in errors and tries.count(order) == 1:
            raise errors[order]
        return "x" * 5000 if order == "large" else order

    async with onceward_env(workflows=[Call], activities=[pay]) as env:

        def ask(order, attempts=1):
            return env.run(Call.run, "pay", [order], attempts)

        first, repeat = await failure(ask("declined")), await failure(ask("declined", 0))
        assert (first.type, first.message, first.non_retryable) == ("Declined", "no funds", False)
        assert (repeat.type, repeat.non_retryable) == ("Declined", True)

        assert (await failure(ask("busy"))).type == "Busy"
        assert await ask("busy", 0) == "busy"

        # Its workflow waits. In Temporal's UI, the activity's last failure says why.
        lost = await env.start(Call.run, "pay", ["lost"], 0)

        async def last_failure():
            pending = (await lost.describe()).raw_description.pending_activities
            return pending and pending[0].last_failure.application_failure_info.type

        assert await eventually(last_failure) == "EffectUnknown"
        await lost.terminate()

        assert await ask("large") == await ask("large") == "x" * 5000

        assert (await failure(ask(" ", 0))).type == "InvalidEffect"
    assert tries == ["declined", "busy", "busy", "lost", "large"]


@pytest.mark.parametrize("sync", [False, True])
async def test_a_cancel_during_the_send(onceward_env, sync):
    paid = []

    async def finishing(order: str) -> str:
        paid.append(order)
        await eventually(lambda: activity.heartbeat() or activity.is_cancelled())
        await asyncio.sleep(0.1)  # The cancel reaches the task just after the flag is set.
        return "re_1"

    def interrupted(order: str) -> str:
        paid.append(order)
        while not threading.Event().wait(0.05):
            activity.heartbeat()

    slow = guarded("slow")(interrupted if sync else finishing)
    async with onceward_env(workflows=[Call], activities=[slow]) as env:
        run = await env.start(Call.run, "slow", ["A"])
        await eventually(lambda: paid)
        await run.cancel()
        if sync:
            with pytest.raises(WorkflowFailureError) as caught:
                await run.result()
            assert isinstance(caught.value.cause, CancelledError)
        else:
            assert await run.result() == "re_1"
    assert paid == ["A"]


async def test_no_plugin_sends_nothing_and_its_retry_waits_for_a_release(
    temporal_address, sqlite_url, tmp_path
):
    paid, queue = [], uuid.uuid4().hex

    @guarded(probe=lambda order: [], settle_within=0.1)
    async def pay(order: str) -> str:
        paid.append(order)
        return "re_1"

    async def last_failure(kind):
        pending = (await run.describe()).raw_description.pending_activities
        last = pending and pending[0].last_failure
        return last and last.application_failure_info.type == kind and last.message

    bare = await Client.connect(temporal_address)
    async with worker.Worker(
        bare, task_queue=queue, workflows=[Call], activities=[pay], max_cached_workflows=0
    ):
        run = await bare.start_workflow(
            Call.run, args=["pay", ["A"], 0], id=queue, task_queue=queue
        )
        assert "lacks the Onceward plugin" in await eventually(lambda: last_failure("ConfigError"))
    plugin = Onceward(sqlite_url, reconcile_every=None)
    client = await Client.connect(temporal_address, plugins=[plugin])
    async with worker.Worker(client, task_queue=queue, workflows=[Call], activities=[pay]):
        assert "must check" in await eventually(lambda: last_failure("EffectUnknown"))
        assert paid == []
        effect = pay.__once__.intent(None, {"order": "A"}).subject.effect_id
        version = (await plugin.engine.ledger.history(effect)).record.version
        await asyncio.to_thread(
            onceward,
            *("release", effect, "--version", version, "--reason", "not at the provider"),
            cwd=tmp_path,
            env={"ONCEWARD_LEDGER": sqlite_url, "TEMPORAL_ADDRESS": temporal_address},
        )
        assert await run.result() == "re_1"
    assert paid == ["A"]


async def test_a_retry_after_the_cutover_is_sent(onceward_env):
    paid = []

    @once("pay", identity=["order"], scope="s", probe=None, cutover=None)
    async def pay(order: str) -> None:
        paid.append(order)

    @activity.defn
    async def flaky(order: str) -> None:
        assert order == "first" or activity.info().attempt > 1
        await pay(order)

    async with onceward_env(workflows=[Call], activities=[flaky]) as env:
        for order in ("first", "retried"):
            await env.run(Call.run, "flaky", [order], 2)
    assert paid == ["first", "retried"]
