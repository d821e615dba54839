"""What `scan` makes of real histories."""

import asyncio
import dataclasses
import uuid
from datetime import UTC, datetime

from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes
from temporalio.exceptions import ApplicationError
from temporalio.worker import (
    Interceptor,
    Worker,
    WorkflowInboundInterceptor,
    WorkflowOutboundInterceptor,
)

from onceward import Onceward, once
from tests.scan.attempts import HANG, scripted
from tests.scan.shop import run_orders, truth
from tests.support.codec import Reversing
from tests.support.waiting import eventually

DECLINED, BROKEN = ApplicationError("declined"), ConnectionResetError()
BRIEF = {"start_to_close_timeout": 1}


async def at_attempt(handle, attempt):
    async def reached():
        pending = (await handle.describe()).raw_description.pending_activities
        return pending and pending[0].attempt >= attempt

    await eventually(reached)


async def test_it_counts_what_the_activities_did_through_timeouts_and_a_kill(site, tmp_path):
    await run_orders(site.address, site.queue, tmp_path, range(30))
    await site.listed(30)
    expected = truth(tmp_path)
    assert sum(it["retried"] for it in expected) > sum(it["suspect"] for it in expected) > 5
    assert await site.scan() == {"activities": expected}
    assert list(site.folder.iterdir()) == []


async def test_activities_that_end_with_no_result(site):
    nowhere = {"task_queue": f"{site.queue}-unserved"}
    steps = {
        "unstarted": ([], {**nowhere, "schedule_to_start_timeout": 0.1}),
        "expired": ([], {**nowhere, "schedule_to_close_timeout": 0.1}),
        "timed_out": ([HANG], {**BRIEF, "attempts": 1}),
        "timed_out_twice": ([HANG, HANG], {**BRIEF, "attempts": 2}),
        "out_of_time": ([HANG], {"schedule_to_close_timeout": 3}),
        "refused": ([DECLINED, DECLINED], {"attempts": 2}),
        "refused_then_broken": ([DECLINED, BROKEN], {"attempts": 2}),
        "broken_then_refused": ([BROKEN, DECLINED], {"attempts": 2}),
    }
    async with site.worker(*(scripted(name, *it) for name, (it, _) in steps.items())):
        await asyncio.gather(*(site.run((name, it)) for name, (_, it) in steps.items()))
    await site.listed(len(steps))
    assert [*(await site.counts()).items()] == [
        ("timed_out_twice", (1, 1, 1, 1)),
        ("broken_then_refused", (1, 1, 1, 0)),
        ("refused_then_broken", (1, 1, 0, 1)),
        ("out_of_time", (1, 0, 0, 1)),
        ("timed_out", (1, 0, 0, 1)),
        ("refused", (1, 1, 0, 0)),
    ]


async def test_a_workers_shutdown_is_suspect_even_if_the_retry_never_starts(site):
    began, elsewhere = asyncio.Semaphore(0), {"task_queue": f"{site.queue}-other"}

    @activity.defn
    async def pay() -> None:
        if activity.info().attempt == 1:
            began.release()
            await asyncio.Future()

    async with site.worker():
        async with Worker(site.client, activities=[pay], **elsewhere):
            retried = await site.start(("pay", elsewhere))
            dropped = await site.start(("pay", {**elsewhere, "schedule_to_start_timeout": 3}))
            await began.acquire(), await began.acquire()
        await dropped.result()
        async with Worker(site.client, activities=[pay], **elsewhere):
            await retried.result()
    await site.listed(2)
    found = await site.scan()
    assert found["activities"] == [
        {"type": "pay", "runs": 2, "retried": 1, "suspect": 1, "workflows": [retried.id]}
    ]
    assert found["failed_in_doubt"] == [{"type": "pay", "runs": 1, "workflows": [dropped.id]}]


async def test_activities_that_have_not_ended(site):
    later = {"pause": 3600}
    scripts = {"due": [BROKEN], "refused": [DECLINED], "terminated": [BROKEN]}
    async with site.worker(*(scripted(name, *it) for name, it in scripts.items())):
        handles = {name: await site.start((name, later)) for name in scripts}
        await at_attempt(await site.start(("queued", {"task_queue": site.queue[::-1]})), 1)
        for handle in handles.values():
            await at_attempt(handle, 2)
    await handles["terminated"].terminate()
    await site.listed(1, running=3)
    assert await site.counts() == {
        "due": (1, 1, 1, 0),
        "refused": (1, 1, 0, 0),
        "terminated": (1, 0, 0, 1),
    }


async def test_local_activities_and_encoded_failures_need_no_codec(site):
    converter = dataclasses.replace(
        DataConverter.default,
        payload_codec=Reversing(),
        failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
    )
    client = await Client.connect(site.address, data_converter=converter)
    wrapped = ApplicationError("The payment failed", type="PaymentError")
    wrapped.__cause__ = TimeoutError()
    steps = {
        "wrapped": ([wrapped], {}),
        "unconnected": ([ConnectionRefusedError()], {}),
        "local_ok": ([], {"local": True}),
        "local_quick": ([BROKEN], {"local": True}),
        "local_timer": ([BROKEN], {"local": True, "local_retry_threshold": 0.01}),
        "local_failed": ([BROKEN], {"local": True, "attempts": 1}),
    }
    activities = [scripted(name, *it) for name, (it, _) in steps.items()]
    async with site.worker(*activities, client=client):
        await site.run(*((name, it) for name, (_, it) in steps.items()), client=client)
    await site.listed(1)
    assert await site.counts() == {
        "wrapped": (1, 1, 1, 0),
        "unconnected": (1, 1, 0, 0),
        "local_ok": (1, 0, 0, 0),
        "local_quick": (1, 1, 0, 0),  # Its failure is in no event.
        "local_timer": (1, 1, 1, 0),
        "local_failed": (1, 0, 0, 1),
    }


async def test_a_local_activity_that_a_failed_workflow_task_ran(site):
    calls = []

    @activity.defn
    async def pay() -> None:
        calls.append(activity.info().attempt)

    class Outbound(WorkflowOutboundInterceptor):
        def start_activity(self, input):
            if len(calls) == 1:
                raise RuntimeError("A bug that a deploy mends")
            return super().start_activity(input)

    class Inbound(WorkflowInboundInterceptor):
        def init(self, outbound):
            super().init(Outbound(outbound))

    class Bug(Interceptor):
        def workflow_interceptor_class(self, input):
            return Inbound

    async with site.worker(pay, scripted("first"), scripted("last"), interceptors=[Bug()]):
        await site.run(("pay", {"local": True}), "first", ("last", {"local": True}))
    await site.listed(1)
    assert calls == [1, 1]
    assert await site.counts() == {"pay": (1, 1, 1, 0), "first": (1, 0, 0, 0), "last": (1, 0, 0, 0)}


async def test_children_continued_runs_and_a_history_of_many_pages(site):
    async with site.worker(scripted("pay", BROKEN), scripted("note")):
        child, rest = ("child", {"steps": [("pay", {})]}), ("continue", {"steps": [("pay", {})]})
        handle = await site.run(*["note"] * 55, "pay", child, rest)
    await site.listed(3)
    pay, note = (await site.scan())["activities"]
    assert (pay["runs"], pay["suspect"], note["runs"]) == (3, 3, 55)
    assert len(pay["workflows"]) == 2
    assert handle.id in pay["workflows"]


async def test_what_a_reset_copied_counts_once(site):
    async with site.worker(scripted("before", BROKEN), scripted("after")):
        first = await site.run("before", "after")
        events = (await first.fetch_history()).events
        tasks = [it for it in events if it.HasField("workflow_task_completed_event_attributes")]
        for _ in range(2):
            request = ResetWorkflowExecutionRequest(
                namespace="default",
                workflow_execution=WorkflowExecution(
                    workflow_id=first.id, run_id=first.result_run_id
                ),
                workflow_task_finish_event_id=tasks[1].event_id,
                request_id=uuid.uuid4().hex,
            )
            reset = await site.client.workflow_service.reset_workflow_execution(request)
            await site.client.get_workflow_handle(first.id, run_id=reset.run_id).result()
    await site.listed(3)
    assert await site.counts() == {"before": (1, 1, 1, 0), "after": (3, 0, 0, 0)}
    assert "began with a reset, which may repeat activities: 2" in (await site.command()).stdout
    site.query += f" AND RunId != '{first.result_run_id}'"
    assert await site.counts() == {"before": (1, 1, 1, 0), "after": (2, 0, 0, 0)}


async def test_since_goes_by_the_activity_and_not_by_its_workflows_start(site):
    began, go = asyncio.Event(), asyncio.Event()

    @activity.defn
    async def new() -> None:
        began.set()
        await go.wait()

    async with site.worker(scripted("old", BROKEN), new):
        await site.run("old")
        long_running = await site.start("old", "new")
        await began.wait()
        since = datetime.now(UTC).isoformat()
        await site.listed(1, running=1)
        assert await site.counts("--since", since) == {"new": (1, 0, 0, 0)}
        go.set()
        await long_running.result()
    await site.listed(2)
    assert await site.counts("--since", since) == {"new": (1, 0, 0, 0)}
    assert await site.counts("--since", "all") == {"old": (2, 2, 2, 0), "new": (1, 0, 0, 0)}


async def test_an_activity_that_is_seen_to_have_once_needs_no_guard(site, sqlite_url):
    paid = []

    async def find(order: str) -> list[str]:
        return [order] * paid.count(order)

    @activity.defn
    @once("pay", identity=["order"], scope="acme", probe=find, cutover=None)
    async def pay(order: str) -> None:
        paid.append(order)
        await asyncio.Future()

    @activity.defn
    @once("post", identity=["order"], scope="acme", probe=None, cutover=None)
    async def post(order: str) -> None:
        raise BROKEN

    plugin = Onceward(sqlite_url, reconcile_every=None)  # Its workflow would be listed too.
    client = await Client.connect(site.address, plugins=[plugin])
    async with site.worker(pay, post, client=client):
        await site.run(("pay", {"arg": "1", "attempts": 1, "start_to_close_timeout": 4}))
        await at_attempt(await site.start(("post", {"arg": "1"})), 2)
    await site.listed(1, running=1)
    counts, text = await site.counts(), (await site.command()).stdout
    assert (counts.keys(), counts["post"]) == ({"pay", "post"}, (1, 1, 0, 0))
    assert "--needs-person`: pay, post" in text
    assert "To guard" not in text


async def test_oncewards_own_work_is_left_out(site):
    async with site.worker(scripted("onceward.perform", BROKEN), scripted("note")):
        await site.run("onceward.perform", "note")
    await site.client.start_workflow("onceward.Effect", id=site.queue, task_queue=site.queue)
    await site.listed(1, running=1)
    assert await site.counts() == {"note": (1, 0, 0, 0)}
    assert "in 1 workflow runs" in (await site.command()).stdout


async def test_what_a_cancel_or_a_termination_cuts_short(site):
    began = asyncio.Event()

    @activity.defn
    async def under_way() -> None:
        began.set()
        await asyncio.Future()

    async with site.worker(under_way, scripted("waiting", BROKEN)):
        cancelled = await site.start(("waiting", {"pause": 3600}))
        terminated = await site.start("under_way")
        await asyncio.gather(at_attempt(cancelled, 2), began.wait())
        await asyncio.gather(cancelled.cancel(), terminated.terminate())
        await site.listed(2)
    assert await site.counts() == {"under_way": (1, 0, 0, 1)}
    assert "erased any earlier attempts: 1" in (await site.command()).stdout


async def test_an_activity_cancelled_between_attempts_in_a_workflow_that_goes_on(site):
    async with site.worker(scripted("waiting", BROKEN), scripted("next")):
        handle = await site.start(("waiting", {"pause": 3600}), "next")
        await at_attempt(handle, 2)
        await handle.cancel()
        await handle.result()
    await site.listed(1)
    assert await site.counts() == {"next": (1, 0, 0, 0)}
    assert "erased any earlier attempts: 1" in (await site.command()).stdout
