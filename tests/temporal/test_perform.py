import asyncio
import dataclasses
import sqlite3
from datetime import timedelta
from functools import partial

import pytest
from sqlalchemy import event
from temporalio.client import Client, WorkflowFailureError
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer, Worker

from onceward import ConfigError, Effect, Identity, InvalidEffect, Onceward, execute_effect, remote
from onceward.contrast.reference import Profile
from onceward.contrast.shop import SCOPE, Order, shop
from onceward.contrast.stage import reset
from onceward.core.messages import Request
from onceward.core.model.callers import Caller
from onceward.core.model.effects import type_of
from onceward.testing.proxy import Action, Fault
from tests.support.codec import Reversing
from tests.support.flows import Place, PlainActivity, TryPlace, order
from tests.support.site import site
from tests.support.waiting import eventually


@pytest.fixture
def open_site(temporal_address, sqlite_url, proxy):
    return partial(site, temporal_address, sqlite_url, {Order: shop(proxy.url, Profile.C2)})


@pytest.fixture
async def user(open_site):
    async with open_site() as running:
        yield running


async def failure_of(running):
    with pytest.raises(WorkflowFailureError) as caught:
        await running
    return caught.value.cause


async def test_the_happy_path_costs_two_commits_and_a_plain_activitys_history(user, reference):
    plain = await user.start(PlainActivity)
    await plain.result()
    ours = await user.start(Place, order())
    receipt = await ours.result()
    assert len((await ours.fetch_history()).events) <= len((await plain.fetch_history()).events)
    assert receipt.effect_id == "0bb7e8d64711e0cc5ec277fb9bb64d3d321fdd53dd92b8ebb1752fde822785f5"
    [made] = await reference.committed()
    assert made.item == receipt.result
    assert made.item["client_ref"] == made.key == f"ow_{receipt.effect_id[:32]}"
    assert made.item["amount"] == "180.00"

    commits, costs = [], []
    event.listen(user.plugin.engine.ledger.database.engine, "commit", commits.append)
    for number in range(5):
        commits.clear()
        await user.run(Place, order(order_id=f"counted-{number}"))
        costs.append(len(commits))
    assert min(costs) == 2  # Background jobs commit too, now and then.


async def test_a_repeat_from_a_new_workflow_gets_the_first_result(user, reference):
    first = await user.run(Place, order(note="first"))
    again = await user.run(Place, order(order_id=" 9410 ", amount=180, note="in other words"))
    assert (first.duplicate, again.duplicate) == (False, True)
    assert again.result == first.result
    assert [made.item["note"] for made in await reference.committed()] == ["first"]


async def test_a_changed_amount_is_a_conflict(user, reference):
    await user.run(Place, order())
    outcome = await user.run(TryPlace, order(amount="181"), 60)
    assert (outcome.kind, outcome.differing) == ("conflict", ("amount",))
    assert (await failure_of(user.run(Place, order(amount="181")))).type == "EffectConflict"
    assert len(await reference.committed()) == 1


async def test_a_reset_workflow_does_not_send_again(user, reference):
    handle = await user.start(Place, order())
    first = await handle.result()
    again = await (await reset(user.client, handle)).result()
    assert again["result"] == first.result
    assert len(await reference.committed()) == 1


async def test_a_declared_rejection_fails_and_a_rate_limit_is_retried(user, proxy, reference):
    proxy.add(Fault(Action.REFUSE, status=429), Fault(Action.REFUSE, status=401))
    failure = await failure_of(user.run(Place, order()))
    assert (failure.type, failure.non_retryable) == ("EffectFailed", True)
    assert "HTTP 401" in failure.details[1]
    assert (len(proxy.sends()), await reference.committed()) == (2, [])


@pytest.mark.parametrize(
    ("field", "value"),
    [("order_id", 94.1), ("order_id", " "), ("amount", "NaN"), ("colour", "red")],
)
async def test_an_invalid_effect_fails_its_workflow_by_name(user, proxy, sqlite_url, field, value):
    failure = await failure_of(user.run(Place, order(**{field: value})))
    assert failure.type == "InvalidEffect"
    assert failure.message.startswith(f"{field}: ")
    stored = sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))
    assert stored.execute("SELECT count(*) FROM onceward_effects").fetchone() == (0,)
    assert proxy.log == []


async def test_a_type_that_the_worker_does_not_declare_is_refused(user):
    class Stray(Effect, name="stray.create"):
        key: Identity[str]

    with pytest.raises(InvalidEffect, match=r"type: 'stray\.create' is not declared"):
        await execute_effect(user.client, Stray(key="1"), scope=SCOPE, task_queue=user.queue)


async def test_a_refusal_reaches_a_client_as_its_field_and_its_problem(user):
    payload = '{"order_id": "1", "amount": "1", "customer_ref": "c", "note: urgent": true}'
    request = Request(type_of(Order).name, SCOPE, payload, Caller("one", workflow_id=user.queue))
    with pytest.raises(InvalidEffect) as refused:
        await remote.outcome_from(
            await remote.start(user.client, request, {"task_queue": user.queue})
        )
    assert refused.value.field == "note: urgent"


async def test_nothing_is_sent_while_the_ledger_is_down(
    temporal_address, postgres, proxy, reference
):
    url = postgres.new_database()
    name = url.rsplit("/", 1)[1]
    async with site(temporal_address, url, {Order: shop(proxy.url, Profile.C3)}) as user:
        await user.run(Place, order(order_id="before"))
        postgres.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        postgres.execute(
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
        )
        handle = await user.start(Place, order())

        async def retried():
            pending = (await handle.describe()).raw_description.pending_activities
            return pending and pending[0].attempt > 1

        await eventually(retried)
        impatient = await execute_effect(
            user.client, Order(**order()), scope=SCOPE, task_queue=user.queue, wait=timedelta(0)
        )
        assert impatient.kind == "unknown"
        assert proxy.sends("9410") == []
        postgres.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        await handle.result()
    assert len(await reference.committed(order_id="9410")) == 1


async def test_the_users_codec_and_converter_survive(open_site):
    converter = dataclasses.replace(pydantic_data_converter, payload_codec=Reversing())
    async with open_site(data_converter=converter) as user:
        assert user.client.data_converter is converter
        handle = await user.start(Place, order(note="for your eyes only"))
        assert (await handle.result()).result["note"] == "for your eyes only"
        stored = b"".join(e.SerializeToString() for e in (await handle.fetch_history()).events)
    assert b"your eyes" not in stored
    assert b"your eyes"[::-1] in stored


async def test_replay_needs_no_ledger(user):
    handle = await user.start(Place, order())
    await handle.result()
    plugin = Onceward("postgresql://127.0.0.1:1/none", {})
    replayer = Replayer(workflows=[Place], plugins=[plugin])
    assert (await replayer.replay_workflow(await handle.fetch_history())).replay_failure is None


async def test_shutdown_waits_for_a_send_in_flight(open_site, proxy):
    proxy.add(Fault(Action.DELAY, delay=1))
    async with open_site() as user:
        await user.start(Place, order())
        await proxy.until(lambda exchange: exchange.fault)
    record = (await user.history()).record
    assert (record.state, record.proof.source) == ("SETTLED_COMMITTED", "reply")


async def test_a_worker_with_other_identity_fields_refuses_to_start(
    user, temporal_address, sqlite_url, proxy
):
    class Changed(Effect, name="order.create"):
        order_id: Identity[str]

    plugin = Onceward(sqlite_url, {Changed: shop(proxy.url, Profile.C2)})
    client = await Client.connect(temporal_address, plugins=[plugin])
    with pytest.raises(ConfigError, match="every old effect would look new"):
        await Worker(client, task_queue="other").run()


async def test_an_older_worker_leaves_a_new_type_to_a_newer_one(
    user, temporal_address, sqlite_url, proxy, reference
):
    class Gift(Effect, name="gift.create"):
        key: Identity[str]

    newer = Onceward(sqlite_url, {Gift: shop(proxy.url, Profile.C2)}, reconcile_every=None)
    await newer.engine.open()
    asking = asyncio.create_task(
        execute_effect(user.client, Gift(key="1"), scope=SCOPE, task_queue=user.queue)
    )

    async def passed_on():
        async for found in user.client.list_workflows(f"TaskQueue STARTS_WITH '{user.queue}'"):
            pending = (await user.client.get_workflow_handle(found.id).describe()).raw_description
            return any(each.attempt > 1 for each in pending.pending_activities)
        return False

    await eventually(passed_on)
    async with Worker(
        await Client.connect(temporal_address, plugins=[newer]), task_queue=user.queue
    ):
        assert (await asking).kind == "committed"
    assert len(await reference.committed()) == 1
