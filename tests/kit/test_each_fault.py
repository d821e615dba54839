"""`each_fault`, on a user's own client and worker. The provider counts what happened."""

import asyncio
import http.client
import inspect
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial

import aiohttp
import pytest
import requests
from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.worker import Worker

import onceward
from examples import test_transfer as example
from onceward import ConfigError, Effect, Identity, Onceward, OncewardError, once
from onceward.activities.engine import Engine
from onceward.ledger import Ledger, breakers
from onceward.testing import each_fault
from tests.once.provider import HANG

# The SDK says this when a worker shuts down just as an activity ends.
pytestmark = pytest.mark.filterwarnings("ignore:Cannot find activity to cancel")
bank = example.bank
KINDS = ["lost reply", "dropped request", "503"]
guard = partial(once, identity=["order"], scope="s")


class Pay(Effect, name="pay"):
    order: Identity[str]


@workflow.defn(sandboxed=False)
class Order:
    """Every wait in it is long."""

    @workflow.run
    async def run(self, order: str, how: str) -> None:
        options = {
            "start_to_close_timeout": timedelta(minutes=5),
            "retry_policy": RetryPolicy(timedelta(minutes=1), maximum_attempts=3),
        }
        if how == "perform":
            await onceward.perform(Pay(order=order), scope="s")
        elif how == "child":
            await workflow.execute_child_workflow(Order.run, args=[order, "remote"])
        elif how == "local":
            await workflow.execute_local_activity("pay", order, **options)
        elif how == "pair":
            pay = partial(workflow.execute_activity, "pay", **options)
            await asyncio.gather(pay(f"{order}1"), pay(f"{order}2"))
        else:
            limit = timedelta(seconds=30) if how == "hurried" else None
            await workflow.execute_activity(
                "pay", order, schedule_to_close_timeout=limit, **options
            )


@pytest.fixture
def shop(temporal_address):
    """Starts a worker, and yields a function that runs one order and returns its id."""

    @asynccontextmanager
    async def start(pay=None, plugin=None, codec=None):
        client = await Client.connect(
            temporal_address,
            plugins=[plugin] if plugin else [],
            data_converter=DataConverter(payload_codec=codec),
        )
        queue, activities = uuid.uuid4().hex, [activity.defn(pay, name="pay")] if pay else []

        async def run(how="remote", order=None):
            run.orders.append(order := order or uuid.uuid4().hex)
            await client.execute_workflow(Order.run, args=[order, how], id=order, task_queue=queue)
            return order

        run.client, run.orders = client, []
        with ThreadPoolExecutor(100) as threads:
            async with Worker(
                client,
                task_queue=queue,
                workflows=[Order],
                activities=activities,
                activity_executor=threads,
            ):
                yield run

    return start


@pytest.fixture
def api(provider):
    """What a user's functions do, with `paid` for the judge."""

    class Api:
        def post(order: str) -> None:
            url = f"{provider.url}/orders/{order}/pay?key=hunter2"
            requests.post(url, json={"cents": 5}).raise_for_status()

        async def apost(order: str) -> None:
            url = f"{provider.url}/orders/{order}/pay"
            async with aiohttp.request("POST", url, raise_for_status=True):
                pass

        def find(order: str):
            requests.post(f"{provider.url}/search").raise_for_status()
            return [f"{order}-{it['id']}" for it in provider.visible(f"/orders/{order}/pay")]

        def paid(order):
            return len(provider.made[f"/orders/{order}/pay"])

    return Api


async def test_the_example_fails_without_its_decorator(bank, temporal_address, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("withdraw", "deposit", "refund"):
            bare = inspect.unwrap(getattr(example, name))
            patch.setattr(example, name, activity.defn(copy_of(bare), name=name))
        with pytest.raises(AssertionError, match="2 == 1") as caught:
            await example.test_money_moves_once(bank, temporal_address, tmp_path)
    request = f"POST {bank.url.removeprefix('http://')}/transfers/*/withdraw"
    assert caught.value.__notes__ == [
        f"each_fault, round 2 of 7, lost reply: {request} in activity withdraw"
    ]
    assert caught.traceback[-1].name == "test_money_moves_once"


def copy_of(function):
    """`activity.defn` marks the function that it is given."""
    copy = type(function)(function.__code__, function.__globals__, closure=function.__closure__)
    copy.__annotations__ = function.__annotations__
    return copy


@pytest.mark.parametrize("how", ["thread", "local", "executor"])
async def test_with_no_plugin_each_fault_has_its_true_result(shop, api, how):
    async def in_executor(order: str) -> None:
        await asyncio.get_running_loop().run_in_executor(None, api.post, order)

    paid = {}
    async with shop(in_executor if how == "executor" else api.post) as run:
        for fault in each_fault():
            with fault:
                paid[fault.kind] = api.paid(await run(how))
                await api.apost("the-tests-own")
    assert paid == {None: 1, "lost reply": 2, "dropped request": 1, "503": 2}
    assert (fault.activity, fault.request.partition("/")[2]) == ("pay", "orders/*/pay")
    assert "hunter2" not in str(fault)


async def test_a_retry_that_would_come_too_late_is_not_made(shop, api):
    async def test():
        for fault in each_fault():
            with fault:
                await run("hurried")

    async with shop(api.apost) as run:
        with pytest.raises(WorkflowFailureError, match=r"lost reply: POST .* in activity pay"):
            await test()


@pytest.mark.parametrize("how", ["thread", "local"])
async def test_long_waits_are_short_and_leave_no_trace(shop, api, ledger_url, how):
    plugin = Onceward(ledger_url)
    pay = guard("pay", probe=api.find, settle_within="10m")(api.post)
    async with shop(pay, plugin) as run:
        for fault in each_fault():
            with fault:
                assert api.paid(await run(how)) == 1
            assert not fault.parked
        assert len(run.orders) == 4  # The probe's POST is no write.
        assert await plugin.engine.ledger.read(breakers.read) == {}
        assert api.paid(await run(how)) == 1


async def test_a_codecs_requests_are_no_writes(shop, api, provider, sqlite_url):
    class Remote(PayloadCodec):
        async def encode(self, payloads):
            async with aiohttp.request("POST", f"{provider.url}/keys", raise_for_status=True):
                return [Payload(data=it.SerializeToString()) for it in payloads]

        async def decode(self, payloads):
            return [it if it.metadata else Payload.FromString(it.data) for it in payloads]

    @guard("pay", probe=api.find, settle_within="10m")
    async def pay(order: str) -> None:
        activity.heartbeat("paying")
        await api.apost(order)

    async with shop(pay, Onceward(sqlite_url), Remote()) as run:
        for fault in each_fault():
            with fault:
                assert api.paid(await run()) == 1
            assert not fault.parked
    assert len(run.orders) == 4


async def test_a_lookup_that_lags_is_waited_for(shop, api, provider, sqlite_url):
    provider.lag = 1.5
    pay = guard("pay", probe=api.find, settle_within="10m", sight_check=False)(api.apost)
    async with shop(pay, Onceward(sqlite_url)) as run:
        for fault in each_fault():
            with fault:
                assert api.paid(await run()) == 1
            if fault.kind:
                break


async def test_no_time_is_skipped_while_the_server_may_be_at_work(
    shop, api, provider, sqlite_url, monkeypatch
):
    monkeypatch.setattr("onceward.testing.writes.LAG", 0)
    provider.script["/slow"], attempts = [HANG], asyncio.Queue()

    @guard("pay", probe=lambda order: [], settle_within="10m", sight_check=False)
    def send(order: str) -> None:
        requests.post(f"{provider.url}/slow", timeout=0.1)

    async def pay(order: str) -> None:
        attempts.put_nowait(None)
        await asyncio.to_thread(send, order)

    async def test():
        with next(each_fault()):
            waiting = asyncio.ensure_future(run())
            await asyncio.wait(
                [waiting, asyncio.gather(*(attempts.get() for _ in range(3)))],
                return_when=asyncio.FIRST_COMPLETED,
            )
            waiting.cancel()
            await run.client.get_workflow_handle(run.orders[0]).terminate()

    async with shop(pay, Onceward(sqlite_url)) as run:
        with pytest.raises(OncewardError, match="No write was answered"):
            await test()
    assert provider.counts() == {"slow": 1}


@pytest.mark.filterwarnings("error::UserWarning")
async def test_a_parked_round_ends_and_is_reported(shop, api, sqlite_url):
    parked, paid = [], []
    async with shop(guard("pay", probe=None)(api.apost), Onceward(sqlite_url)) as run:

        async def test():
            for fault in each_fault():
                with fault:
                    await run("child")
                    assert fault.kind is None
                parked.append(fault.parked)
                paid.append(api.paid(run.orders[-1]))

        with pytest.warns(UserWarning, match="each_fault parked") as said:
            await test()
    assert (parked, paid) == ([False, True, True, True], [1, 1, 0, 1])
    reports = [str(it.message) for it in said if it.filename == __file__]
    assert [kind in text for kind, text in zip(KINDS, reports, strict=True)] == [True] * 3
    assert asyncio.current_task().cancelling() == 0
    for order in run.orders[1:]:
        status = (await run.client.get_workflow_handle(order).describe()).status
        assert status is WorkflowExecutionStatus.TERMINATED


def test_a_sync_test_with_a_worker_in_each_round(shop, api, sqlite_url):
    pay, parked = guard("pay", probe=api.find)(api.post), []

    async def once_through():
        async with shop(copy(), Onceward(sqlite_url)) as run:
            assert api.paid(await run()) == 1

    def copy():
        vars(pay).pop("__temporal_activity_definition", None)
        return pay

    def test():
        for fault in each_fault():
            with fault:
                asyncio.run(once_through())
            parked.append(fault.parked)

    with pytest.warns(UserWarning, match="parked in round 3 of 4, dropped request"):
        test()
    assert parked == [False, False, True, False]


async def test_a_test_that_waits_in_another_thread(shop, api, sqlite_url):
    loop = asyncio.get_running_loop()

    def test():
        for fault in each_fault():
            with fault:
                asyncio.run_coroutine_threadsafe(run(), loop).result()
            if fault.parked:
                return

    async with shop(guard("pay", probe=None)(api.apost), Onceward(sqlite_url)) as run:
        with pytest.warns(UserWarning, match="parked in round 2 of 4"):
            await asyncio.to_thread(test)


async def test_a_person_is_no_success_in_the_first_round(shop, api, sqlite_url):
    pay = guard("pay", probe=None)(api.apost)
    async with shop(pay, Onceward(sqlite_url)) as run:
        await run(order=f"ord-{(order := uuid.uuid4().hex)}")
        with pytest.raises(OncewardError, match="no fault had come"), next(each_fault()):
            await run(order=f"ORD-{order}")


@pytest.mark.parametrize("kind", ["function", "http"])
async def test_perform_in_the_kits_environment(onceward_env, api, provider, kind):
    provider.honours_keys = True
    destination = (
        onceward.HttpDestination(
            "shop",
            f"{provider.url}/orders/{{order}}/pay",
            idempotency=onceward.Idempotency(window="24h"),
        )
        if kind == "http"
        else onceward.FunctionDestination(
            "shop",
            lambda it, _: api.post(it.order),
            probe=lambda it, _: api.find(it.order),
            settle_within="10m",
        )
    )
    async with onceward_env({Pay: destination}, workflows=[Order], skip_time=True) as env:
        for fault in each_fault():
            with fault:
                await env.run(Order.run, order := uuid.uuid4().hex, "perform")
                assert api.paid(order) == 1
            assert not fault.parked
    assert str(fault).endswith("/orders/*/pay in activity onceward.perform, sending pay")


async def test_writes_that_swap_places_are_each_faulted(shop, api):
    async def pay(order: str) -> None:
        if order.endswith(str(len(run.orders) % 2 + 1)):
            other = order[:-1] + str(3 - int(order[-1]))
            await done.setdefault(other, asyncio.Event()).wait()
        try:
            await api.apost(order)
        finally:
            done.setdefault(order, asyncio.Event()).set()

    done, paid = {}, []
    async with shop(pay) as run:
        for fault in each_fault():
            with fault:
                order = await run("pair")
            if fault.kind in ("lost reply", "503"):
                paid.append((api.paid(f"{order}1"), api.paid(f"{order}2")))
    assert paid == [(2, 1), (2, 1), (1, 2), (1, 2)]


async def test_a_fault_that_never_came_is_an_error(shop, api, sqlite_url):
    async def test():
        for fault in each_fault():
            with fault:
                await run(order=order)

    order = uuid.uuid4().hex
    async with shop(guard("pay", probe=None)(api.apost), Onceward(sqlite_url)) as run:
        with pytest.raises(OncewardError, match=r"lost reply: POST .* never injected.* fresh ids"):
            await test()


async def test_only_loopback_and_named_hosts_are_faulted(shop, api, provider):
    """The provider is also the proxy for `bank.test`, so nothing leaves loopback."""

    def pay(order: str) -> None:
        requests.post("http://bank.test:81/pay", proxies={"http": provider.url})
        if both:
            api.post(order)

    async def test(**options):
        for fault in each_fault(**options):
            with fault:
                await run()
            if fault.kind:
                return fault.request
        return None

    async with shop(pay) as run:
        both = False
        with pytest.raises(OncewardError, match=r'hosts=\["bank.test"\]'):
            await test()
        assert await test(hosts=" Bank.Test.") == "POST bank.test:81/pay"
        both = True
        with pytest.warns(UserWarning, match="bank.test.* 3 more rounds"):
            assert "127.0.0.1" in await test()


@pytest.mark.parametrize(
    "hosts", [["https://u:hunter2@a.test"], ["a.test:80"], "*.test", [""], [7], None, b"a.test"]
)
def test_bad_hosts_are_refused_at_once(hosts):
    with pytest.raises(ConfigError, match="hosts: takes") as caught:
        each_fault(hosts=hosts)
    assert "hunter2" not in str(caught.value)


def test_misuse_is_named_and_leaves_nothing_behind(api):
    def state():
        owners = (http.client.HTTPConnection, aiohttp.ClientRequest, Engine, Ledger)
        return [
            (id(it), id(getattr(it, "__wrapped__", 0))) for o in owners for it in vars(o).values()
        ]

    before = state()
    with pytest.raises(ConfigError, match="`with fault:` inside"):
        list(each_fault())
    with pytest.raises(ConfigError, match="nested"), next(each_fault()), next(each_fault()):
        pass
    with pytest.raises(OncewardError, match="No activity made a write"), next(each_fault()) as used:
        api.post("the-tests-own")
    with pytest.raises(ConfigError, match="runs once"), used:
        pass
    assert state() == before


async def test_a_forgotten_plugin_is_named_and_is_no_hang(shop, api):
    async with shop(guard("pay", probe=None)(api.post)) as run:
        with pytest.raises(OncewardError, match="lacks the Onceward plugin"), next(each_fault()):
            await run()
