"""What a queue costs Temporal when nothing happens, and a first try in a local activity."""

import uuid
from datetime import timedelta

import pytest
from temporalio import client as temporal
from temporalio import workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.service import RPCError
from temporalio.worker import Worker

from onceward import Onceward, Receipt, perform
from onceward.contrast.reference import Profile
from onceward.contrast.shop import SCOPE, Order, shop
from onceward.ledger import due_work, job_runs
from onceward.testing.proxy import Action, Fault
from onceward.worker.schedule import schedule_id
from tests.support.flows import Place, order
from tests.support.site import site
from tests.support.waiting import eventually


@workflow.defn(sandboxed=False)
class Locally:
    @workflow.run
    async def run(self, fields: dict, queue: str | None) -> Receipt:
        return await perform(Order(**fields), scope=SCOPE, local=True, task_queue=queue)


async def interval(client, queue):
    try:
        found = await client.get_schedule_handle(schedule_id(queue)).describe()
    except RPCError:
        return None
    return found.schedule.spec.intervals[0].every.total_seconds()


async def test_an_idle_queue_starts_nothing_and_gets_a_schedule_only_once_used(
    temporal_address, sqlite_url, reference, monkeypatch
):
    looks, due = [], due_work.anything_due
    monkeypatch.setattr(due_work, "anything_due", lambda *given: looks.append(1) or due(*given))
    routes = {Order: shop(reference.url, Profile.C2)}
    async with site(temporal_address, sqlite_url, routes, reconcile=0.2) as user:
        await eventually(lambda: len(looks) > 10)
        assert await interval(user.client, user.queue) is None
        await user.run(Place, order())
        assert await eventually(lambda: interval(user.client, user.queue)) == 300
        looks.clear()
        await eventually(lambda: len(looks) > 15)
        with pytest.raises(RPCError, match="not found"):
            await user.client.get_workflow_handle(schedule_id(user.queue)).describe()
        assert job_runs.RECONCILER in await user.plugin.engine.ledger.read(job_runs.last_runs)


async def test_a_released_schedule_is_brought_into_line(temporal_address, sqlite_url):
    client = await Client.connect(temporal_address, plugins=[Onceward(sqlite_url)])
    name = schedule_id(queue := uuid.uuid4().hex)
    action = temporal.ScheduleActionStartWorkflow("onceward.Reconcile", id=name, task_queue=queue)
    every = temporal.ScheduleSpec(intervals=[temporal.ScheduleIntervalSpec(timedelta(seconds=10))])
    handle = await client.create_schedule(name, temporal.Schedule(action, every))

    async def slowed():
        return await interval(client, queue) == 300

    async with Worker(client, task_queue=queue):
        await eventually(slowed)
    await handle.delete()


async def test_a_local_first_try_falls_back_to_wait(temporal_address, sqlite_url, reference, proxy):
    async def scheduled(handle):
        events = (await handle.fetch_history()).events
        return sum(each.HasField("activity_task_scheduled_event_attributes") for each in events)

    routes = {Order: shop(proxy.url, Profile.C2, send_timeout=1, settle_within=1)}
    async with site(temporal_address, sqlite_url, routes, [Locally]) as user:
        quick = await user.start(Locally, order(), None)
        assert ((await quick.result()).duplicate, await scheduled(quick)) == (False, 0)
        assert (await user.run(Locally, order(), None)).duplicate
        proxy.add(Fault(Action.DROP))
        slow = await user.start(Locally, order(order_id="2"), None)
        assert (await slow.result()).duplicate is False
        assert await scheduled(slow) >= 1
        with pytest.raises(WorkflowFailureError) as refusal:
            await user.run(Locally, order(order_id="3"), "elsewhere")
        assert "task_queue" in str(refusal.value.cause)
    assert len(await reference.committed()) == 2
