"""However the activity is called, and whatever becomes of its worker."""

import asyncio
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from functools import wraps

import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.client import Interceptor as ClientInterceptor
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.worker import ActivityInboundInterceptor, Interceptor, Replayer, Worker

from onceward import Onceward, once
from onceward.contrast import worker
from onceward.core.protocol.operator_actions import Verb
from onceward.ledger import search
from tests.existing.flows import Call
from tests.existing.test_once import failure, guarded
from tests.once.bank import Bank, Transfer, activities, outlasts_its_attempts
from tests.once.provider import DROP, HANG
from tests.once.test_transfer import DEPOSITED, REFUNDED, replays
from tests.support.waiting import eventually

ONCE = {
    "start_to_close_timeout": timedelta(seconds=5),
    "retry_policy": RetryPolicy(maximum_attempts=1),
}


@dataclass
class Remote:
    url: str


def activity_worker(ledger, url):
    return {
        "plugins": [Onceward(ledger, reconcile_every=None)],
        "activities": activities(Remote(url)),
        "activity_executor": ThreadPoolExecutor(8),
    }


@pytest.mark.parametrize("layout", ["one queue", "two queues", "two ledgers"])
async def test_the_last_attempt_dies_with_its_worker(
    provider, temporal_address, sqlite_url, tmp_path, layout
):
    """The workflow's worker has no activities, and knows this one only by name."""
    provider.script["/deposit"], queue = [HANG], uuid.uuid4().hex
    theirs = queue if layout == "one queue" else uuid.uuid4().hex
    ours = f"sqlite:///{tmp_path}/other.db" if layout == "two ledgers" else sqlite_url
    client = await Client.connect(temporal_address, plugins=[Onceward(ours, reconcile_every=None)])
    bank = Bank(client, queue, Onceward(sqlite_url))
    async with AsyncExitStack() as stack:

        async def hire():
            log, given = tmp_path / uuid.uuid4().hex, {"ledger": sqlite_url, "url": provider.url}
            child = worker.spawn(log, temporal_address, theirs, activity_worker, **given)
            stack.push_async_callback(child.kill)
            return await child.ready(worker.READY)

        victim = await hire()
        await stack.enter_async_context(Worker(client, task_queue=queue, workflows=[Transfer]))
        run = await bank.transfer(attempts=1, timeout=3, queue=theirs)
        await eventually(lambda: provider.made["/deposit"])
        victim.signal(signal.SIGKILL)
        await hire()
        await outlasts_its_attempts(run)
        await bank.act(Verb.MARK_DONE, await bank.deposit(attention="parked"), result={"id": "d"})
        assert await run.result() == ["deposited", "d", 0]
        await bank.ledger.close()
    assert provider.counts() == DEPOSITED
    await replays(run)


async def test_a_worker_with_only_local_activities(provider, temporal_address, sqlite_url):
    provider.script["/deposit"], queue = [DROP], uuid.uuid4().hex
    plugin = Onceward(sqlite_url, reconcile_every=None)
    bank = Bank(await Client.connect(temporal_address, plugins=[plugin]), queue, plugin)
    async with Worker(
        bank.client,
        task_queue=queue,
        workflows=[Transfer],
        activities=activities(provider),
        activity_executor=ThreadPoolExecutor(8),
        no_remote_activities=True,
    ):
        run = await bank.transfer(local=True)
        await outlasts_its_attempts(run)
        await bank.act(Verb.ABANDON, await bank.deposit(attention="parked"))
        assert (await run.result())[2] == "EffectFailed"
    assert provider.counts() == REFUNDED


class Payments:
    def __init__(self):
        self.paid, self.ids, self.visible = [], [], False

    async def find(self, order):
        return [f"re_{it}" for it in self.paid if it == order and self.visible]

    @activity.defn
    @once(
        "pay",
        identity=["order"],
        scope="s",
        probe=find,
        settle_within=0.3,
        send_timeout=1,
        sight_check=False,
    )
    async def pay(self, order: str) -> str:
        self.ids.append(activity.info().activity_id)
        self.paid += [order] * (order != "dropped" or len(self.ids) > 1)
        self.visible = True
        raise TimeoutError


@workflow.defn(sandboxed=False)
class ByMethod:
    @workflow.run
    async def run(self, order: str) -> list[str]:
        policy = RetryPolicy(timedelta(seconds=0.1), maximum_attempts=2)
        handle = workflow.start_activity_method(
            Payments.pay, order, **ONCE | {"retry_policy": policy}
        )
        [done], _ = await workflow.wait(
            [handle, asyncio.ensure_future(workflow.sleep(1000))],
            return_when=asyncio.FIRST_COMPLETED,
        )
        assert done is handle
        return [handle.result(), *await asyncio.gather(handle)]


async def test_a_method_is_run_again_with_its_activity_id(onceward_env):
    payments = Payments()
    async with onceward_env(workflows=[ByMethod], activities=[payments.pay]) as env:
        assert await env.run(ByMethod.run, "dropped") == ["re_dropped"] * 2
    assert (payments.paid, payments.ids) == (["dropped"], ["1", "1"])


async def test_code_around_the_guard_cannot_turn_doubt_into_failure(onceward_env, provider):
    def translating(function):
        @wraps(function)
        async def translated(order: str) -> str:
            try:
                assert order != "invalid"
                return await function(order)
            except Exception:
                raise ApplicationError("no", type="Translated", non_retryable=True) from None

        return translated

    async def find(order):
        asked.append(order)
        return ["re_1"] * (len(asked) > 2)

    @activity.defn(name="pay")
    @translating
    @once("pay", identity=["order"], scope="s", probe=find)
    async def pay(order: str) -> str:
        paid.append(order)
        raise TimeoutError

    paid, asked = [], []
    async with onceward_env(workflows=[Call], activities=[pay]) as env:
        assert (await failure(env.run(Call.run, "pay", ["invalid"]))).type == "Translated"
        assert await env.run(Call.run, "pay", ["A"]) == "re_1"
    assert paid == ["A"]


@workflow.defn(sandboxed=False)
class Failing:
    @workflow.run
    async def run(self, queue: str | None, name: str) -> str:
        try:
            await workflow.execute_activity(
                name, "A", task_queue=queue, schedule_to_start_timeout=timedelta(seconds=2), **ONCE
            )
        except ActivityError as error:
            return type(error.cause).__name__
        raise AssertionError


async def test_other_failures_stand_and_nothing_is_run_again(onceward_env, temporal_address):
    tries = []

    @activity.defn
    async def plain(order: str) -> None:
        tries.append(order)
        raise ApplicationError("passed on from `execute_effect`", type="EffectPending")

    bare, elsewhere = await Client.connect(temporal_address), uuid.uuid4().hex
    async with (
        onceward_env(workflows=[Failing], activities=[plain]) as env,
        Worker(bare, task_queue=elsewhere, activities=[plain]),
    ):
        here = await env.start(Failing.run, None, "plain")
        assert (
            await here.result()
            == await env.run(Failing.run, elsewhere, "plain")
            == "ApplicationError"
        )
        assert len((await here.fetch_history()).events) == 11
        assert await env.run(Failing.run, "nobody-polls-this", "plain") == "TimeoutError"
    assert tries == ["A", "A"]


@pytest.mark.parametrize("with_plugin", [True, False])
async def test_an_activity_that_has_lost_its_decorator_is_not_run_again(
    temporal_address, sqlite_url, with_plugin
):
    tries, queue = [], uuid.uuid4().hex

    async def pay(order: str) -> None:
        tries.append(order)
        await asyncio.Event().wait()

    def hired(plugged=True, **work):
        plugins = [Onceward(sqlite_url, reconcile_every=None)] * plugged
        return Worker(Client(**bare.config() | {"plugins": plugins}), **work)

    bare, flows = await Client.connect(temporal_address), f"{queue}-flows"
    decorated = hired(task_queue=queue, activities=[guarded()(pay)])
    async with decorated:
        await eventually(lambda: decorated.is_running)
    async with (
        hired(with_plugin, task_queue=queue, activities=[activity.defn(name="pay")(pay)]),
        hired(task_queue=flows, workflows=[Failing]),
    ):
        said = await bare.execute_workflow(
            Failing.run, args=[queue, "pay"], id=queue, task_queue=flows
        )
    assert (said, tries) == ("TimeoutError", ["A"])


@workflow.defn(sandboxed=False)
class Polling:
    @workflow.run
    async def run(self) -> str:
        handle = workflow.start_activity("pay", "A", **ONCE)
        await workflow.wait_condition(handle.done)
        return handle.exception().cause.type


class Redacting(Interceptor, ClientInterceptor):
    """The client's interceptors come before the plugin's."""

    def intercept_activity(self, next):
        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                try:
                    return await super().execute_activity(input)
                except Exception:
                    raise ApplicationError("hidden", type="Redacted", non_retryable=True) from None

        return Inbound(next)


async def test_an_interceptor_that_hides_every_error_neither_hangs_nor_fools_it(
    onceward_env, temporal_address
):
    @guarded(probe=lambda order: [], settle_within=0.3, send_timeout=1, sight_check=False)
    async def pay(order: str) -> None:
        raise TimeoutError

    client = await Client.connect(temporal_address, interceptors=[Redacting()])
    async with onceward_env(workflows=[Polling], activities=[pay], client=client) as env:
        assert await env.run(Polling.run) == "Redacted"
        [record] = (await env.plugin.engine.ledger.read(search.find, search.Filter())).records
    assert (record.state, record.classification) == ("CANCELLED", "LOST")


async def test_a_result_that_the_converter_refuses_is_asked_of_a_person(onceward_env):
    @guarded(probe=lambda order: [Decimal(5)])
    async def pay(order: str) -> Decimal | str:
        return Decimal(5)

    async with onceward_env(workflows=[Call], activities=[pay]) as env:
        await env.start(Call.run, "pay", ["A"])
        [record] = await eventually(Bank(env.client, env.task_queue, env.plugin).listed)
    assert record.attention == "result"


@workflow.defn(sandboxed=False)
class Impatient:
    @workflow.run
    async def run(self, name: str) -> str:
        try:
            return await asyncio.wait_for(workflow.execute_activity(name, "A", **ONCE), 1)
        except TimeoutError:
            return "gave up"


@pytest.mark.parametrize(
    ("name", "said"), [("pay", "re_1"), ("doubt", "re_1"), ("plain", "gave up")]
)
async def test_a_timer_and_the_activitys_end_in_one_workflow_task(
    temporal_address, sqlite_url, name, said
):
    queue, fired = uuid.uuid4().hex, asyncio.Event()

    async def pay(order: str) -> str:
        await fired.wait()
        if name == "doubt":
            raise ConnectionResetError
        return "re_1"

    async def has(kind):
        return any(
            it.HasField(f"{kind}_event_attributes") for it in (await run.fetch_history()).events
        )

    async def ended():
        return await has("activity_task_completed") or await has("activity_task_failed")

    found, plugin = [], Onceward(sqlite_url, reconcile_every=None)
    client = await Client.connect(temporal_address, plugins=[plugin])
    define = activity.defn(name=name) if name == "plain" else guarded(name, lambda order: found)
    flows = {"task_queue": queue, "workflows": [Impatient], "max_cached_workflows": 0}
    run = await client.start_workflow(Impatient.run, name, id=queue, task_queue=queue)
    async with Worker(await Client.connect(temporal_address), **flows):
        await eventually(lambda: has("timer_started"))
    async with Worker(client, task_queue=queue, activities=[define(pay)]):
        await eventually(lambda: has("timer_fired"))
        fired.set()
        await eventually(ended)
        found.append("re_1")
        async with Worker(client, **flows):
            assert await run.result() == said


@workflow.defn(sandboxed=False)
class SameId:
    @workflow.run
    async def run(self) -> str:
        try:
            return await workflow.execute_activity("pay", "A", activity_id="pay", **ONCE)
        except ActivityError:
            return await workflow.execute_activity("pay", "A", activity_id="pay", **ONCE)


async def test_an_activity_id_that_is_used_again_is_a_fresh_request(onceward_env):
    errors = [ConnectionRefusedError()]

    @guarded(not_sent=ConnectionRefusedError)
    async def pay(order: str) -> str:
        if errors:
            raise errors.pop()
        return "re_1"

    async with onceward_env(workflows=[SameId], activities=[pay]) as env:
        assert await env.run(SameId.run) == "re_1"


@workflow.defn(sandboxed=False)
class Racing:
    """An activity's end and a timer come in one task, and each leads to a command."""

    @workflow.run
    async def run(self, steps: int, name: str, queue: str) -> str:
        async def after_the_activity():
            with suppress(ActivityError):
                await workflow.execute_activity(name, "A", task_queue=queue, **ONCE)
            await workflow.execute_activity("fine", "A", task_queue=queue, **ONCE)

        async def after_the_timer():
            await workflow.sleep(3)
            for _ in range(steps):
                await asyncio.sleep(0)
            await workflow.sleep(0.01)

        await asyncio.gather(after_the_activity(), after_the_timer())
        return await workflow.execute_activity("pay", "A", **ONCE)


@pytest.mark.slow
async def test_running_workflows_replay_in_the_same_order_and_are_then_covered(
    temporal_address, sqlite_url
):
    queue, other, asked = uuid.uuid4().hex, uuid.uuid4().hex, []
    bare = await Client.connect(temporal_address)

    @activity.defn
    async def fine(order: str) -> None: ...

    @guarded(probe=lambda order: asked.append(order) or ["re_1"] * (len(asked) > 2))
    async def pay(order: str) -> str:
        raise TimeoutError

    async def until(kind, count):
        async def reached():
            histories = [await run.fetch_history() for run in runs]
            found = (
                sum(any(it.HasField(f"{k}_event_attributes") for k in kind) for it in h.events)
                for h in histories
            )
            return min(found) >= count

        await eventually(reached)

    old = {"task_queue": queue, "workflows": [Racing], "max_cached_workflows": 0}
    runs = [
        await bare.start_workflow(
            Racing.run, args=[steps, name, other], id=uuid.uuid4().hex, task_queue=queue
        )
        for steps in range(5)
        for name in ("fine", "missing")
    ]
    async with Worker(bare, **old):
        await until(["activity_task_scheduled"], 1)
    async with Worker(bare, task_queue=other, activities=[fine]):
        await until(["activity_task_completed", "activity_task_failed"], 1)
        await until(["timer_fired"], 1)
        async with Worker(bare, **old):
            await until(["activity_task_scheduled"], 3)
    plugin = Onceward(sqlite_url, reconcile_every=None)
    replayer = Replayer(workflows=[Racing], plugins=[plugin])
    for run in runs:
        await replayer.replay_workflow(await run.fetch_history())
    client = await Client.connect(temporal_address, plugins=[plugin])
    async with Worker(client, activities=[pay], **old):
        assert [await run.result() for run in runs] == ["re_1"] * len(runs)
    for run in runs:
        await replayer.replay_workflow(await run.fetch_history())


async def test_a_field_that_was_gained_with_a_default_is_no_conflict(temporal_address, sqlite_url):
    @dataclass
    class Before:
        order: str

    @dataclass
    class After(Before):
        currency: str = "USD"
        tags: list[str] = field(default_factory=list)

    async def ask(kind, **fields):
        async def pay(request):
            paid.append(request)
            return f"re_{len(paid)}"

        pay.__annotations__ = {"request": kind, "return": str}
        client = await Client.connect(
            temporal_address, plugins=[Onceward(sqlite_url, reconcile_every=None)]
        )
        async with Worker(
            client,
            task_queue=(queue := uuid.uuid4().hex),
            workflows=[Call],
            activities=[guarded()(pay)],
        ):
            return await client.execute_workflow(
                Call.run, args=["pay", [{"order": "A", **fields}]], id=queue, task_queue=queue
            )

    paid = []
    assert await ask(Before) == await ask(After) == await ask(After, currency="USD") == "re_1"
    assert (await failure(ask(After, currency="EUR"))).type == "EffectConflict"
    assert len(paid) == 1
