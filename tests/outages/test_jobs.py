"""Background work that fails is run again, and health tells the truth meanwhile."""

import asyncio
import os
import re
import resource
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from onceward import Indeterminate, Onceward
from onceward.activities.health import Health
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.ledger import spending, waiters
from onceward.service.api import build_app
from onceward.service.config import load
from onceward.service.config.settings import Settings
from onceward.service.runtime import doctor as checks
from onceward.service.runtime.node import Node
from onceward.service.runtime.tokens import Tokens
from onceward.worker import reconciler, supervisor, workflow_calls
from onceward.worker.dispatcher import Dispatcher
from onceward.worker.reconciler import Reconciler
from onceward.worker.supervisor import Job, supervise
from tests.outages.rig import fleet, metric
from tests.support import flows
from tests.support.command import ONCEWARD
from tests.support.counter import FIRST, Till, counter_in
from tests.support.pad import Refund
from tests.support.service import configuration, fresh
from tests.support.waiting import eventually

SERVICE_JOBS = {"worker", "intake", "outcomes", "embedded Temporal", "presence"}
PLUGIN_JOBS = {"watermarks", "health report", "schema", "alerts", "payload codec"} | {
    f"q: {job}" for job in ("binding", "second worker", "accepted requests", "passes", "Schedule")
}


@pytest.fixture
def jobs(monkeypatch):
    """Every supervised job raises until its name is in `mended`."""
    repeat, state = supervisor._repeat, SimpleNamespace(mended=set(), runs=Counter())

    def breaking(job, health):
        async def run():
            if job.name not in state.mended:
                raise KeyError("a defect")
            state.runs[job.name] += 1
            await job.run()

        return repeat(replace(job, run=run), health)

    monkeypatch.setattr(supervisor, "_repeat", breaking)
    monkeypatch.setattr(supervisor, "LONGEST_BACKOFF", 0.1)
    monkeypatch.setattr(supervisor, "PROBATION", 0.01)
    return state


@asynccontextmanager
async def service(folder, reference):
    (file := folder / "onceward.toml").write_text(configuration(reference.url, reference.url))
    node = Node(load(file), settings := Settings(folder, f"sqlite:///{folder}/ledger.db", "q"))
    transport = httpx.ASGITransport(build_app(node, Tokens("caller", "operator")))
    options = {"base_url": "http://service", "headers": {"Authorization": "Bearer caller"}}

    async def doctor():
        return [it.detail async for it in checks.examine(file, settings, 0) if it.check == "job"]

    async with node.running(), httpx.AsyncClient(transport=transport, **options) as http:
        yield http, doctor


@pytest.mark.slow
async def test_each_job_of_the_service_is_reported_and_run_again(tmp_path, reference, jobs, caplog):
    async with service(tmp_path, reference) as (http, doctor):

        async def reported(wanted):
            reply = await http.get("/healthz")
            if set(reply.json().get("jobs", ())) != wanted:
                return False
            assert reply.status_code == (503 if wanted else 200)
            metrics = (await http.get("/metrics")).text
            return set(re.findall(r'job_failures{job_name="(.+)"} [1-9]', metrics)) == wanted

        async def diagnosed(wanted):
            return {it.partition(" has failed")[0] for it in await doctor()} == wanted

        broken = set(SERVICE_JOBS)
        await eventually(lambda: reported(broken))
        jobs.mended.add("worker")
        broken = (broken | PLUGIN_JOBS) - {"worker"}
        await eventually(lambda: reported(broken))
        jobs.mended.add("health report")
        await eventually(lambda: diagnosed(broken - {"health report"}))
        assert all(f"{job} failed" in caplog.text for job in broken)

        jobs.mended |= broken
        body = {"type": "blind", "scope": "s", "fields": {"order_id": "1", "amount": "1"}}
        assert (await http.post("/v1/effects?wait=60", json=body)).status_code == 201
        await eventually(lambda: reported(set()))
        await eventually(lambda: diagnosed(set()))
    assert jobs.runs.keys() == SERVICE_JOBS | PLUGIN_JOBS
    assert len(await reference.committed()) == 1


async def test_the_job_of_a_worker_that_has_only_activities(temporal_address, sqlite_url, jobs):
    plugin, queue = Onceward(sqlite_url), fresh()
    client, job = (
        await Client.connect(temporal_address, plugins=[plugin]),
        f"{queue}: second worker",
    )

    def failing():
        return job in [each.job for each in plugin.engine.health.failing]

    async with Worker(client, task_queue=queue, activities=[flows.nothing]):
        await eventually(failing)
        jobs.mended.add(job)
        await eventually(lambda: jobs.runs[job] and not failing())


async def cancelled():
    raise asyncio.CancelledError


async def dies_after_a_while():
    await asyncio.sleep(1.1)
    raise KeyError("a defect")


@pytest.mark.parametrize(
    "job",
    [
        Job("cancelled from within", cancelled, 1),
        Job("hangs", lambda: asyncio.Event().wait(), 1),
        Job("starts well each time", dies_after_a_while),
    ],
    ids=lambda job: job.name,
)
async def test_other_ways_to_fail_are_reported(job, monkeypatch):
    monkeypatch.setattr(supervisor, "LONGEST_PASS", 0.1)
    running = asyncio.create_task(supervise([job], health := Health(None)))
    await eventually(lambda: health.failing)
    running.cancel()
    await asyncio.wait([running])


async def test_a_job_that_is_stopped_may_drain():
    began, drained = asyncio.Event(), []

    async def worker():
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            await eventually(lambda: drained.append(1) or len(drained) == 3)

    jobs = [Job("quick", asyncio.Event().wait), Job("worker", worker)]
    running = asyncio.create_task(supervise(jobs, Health(None)))
    await began.wait()
    running.cancel()
    await asyncio.wait([running])
    assert len(drained) == 3


async def test_a_destination_that_cannot_be_listed_is_reported(tmp_path):
    async def refused():
        return Indeterminate("HTTP 401")

    till = Till(probes=True)
    till.lists, till.list = True, refused
    async with counter_in(tmp_path, till) as counter:
        for _ in range(2):
            counter.now += 600
            await Reconciler(counter.engine, 300).run_once(None, "unused")
        [failure] = counter.engine.health.failing
        assert (failure.job, "HTTP 401" in failure.cause) == ("sweep:till", True)


async def test_an_observer_that_raises_stops_no_commit(tmp_path):
    def defective(*_):
        raise KeyError("a defect")

    async with counter_in(tmp_path, Till(probes=False)) as counter:
        counter.engine.on_commit("metrics", defective)
        for order in "12":
            assert (await counter.other(order)).kind == "committed"
        assert [each.job for each in counter.engine.health.failing] == ["metrics"]


async def in_doubt(counter, till, order, caller):
    intent = intent_of(Refund(order_id=order), "acme")
    till.failing.add(f"ow_{intent.subject.effect_id[:32]}")
    till.lose_next_reply()
    await counter.engine.perform(intent, caller)
    return intent.subject.effect_id


@pytest.mark.parametrize(
    ("job", "owner", "name"),
    [
        ("reconciler: drivers", Dispatcher, "restart"),
        ("reconciler: owners", workflow_calls, "gone"),
        ("reconciler: signals", Reconciler, "_wake_those_with_work"),
        ("reconciler: answers", waiters, "remove_settled_waiters"),
        ("reconciler: budgets", spending, "tidy"),
        ("sweep:till", reconciler, "sweep"),
        ("prune", Reconciler, "_prune"),
    ],
)
async def test_a_step_that_raises_ends_no_pass(tmp_path, monkeypatch, job, owner, name):
    def defective(*_):
        raise KeyError("a defect")

    async def nothing():
        return []

    till = Till(probes=True)
    till.lists, till.list = True, nothing
    async with counter_in(tmp_path, till) as counter:

        async def settles(order):
            effect_id = await in_doubt(counter, till, order, FIRST)
            till.failing.clear()
            counter.now += 600
            await Reconciler(counter.engine, 300, 86400).run_once(None, "unused")
            return (await counter.ledger.history(effect_id)).record.proof

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, defective)
            assert all([await settles(order) for order in "12"])
        assert [each.job for each in counter.engine.health.failing] == [job]
        assert await settles("3")
        assert counter.engine.health.failing == []


async def test_one_workflow_that_cannot_be_described_hides_no_other(tmp_path):
    async def describe(request, **_):
        spoilt = request.execution.workflow_id == "spoilt"
        status = RPCStatusCode.INTERNAL if spoilt else RPCStatusCode.NOT_FOUND
        raise RPCError("no", status, b"")

    client = SimpleNamespace(
        namespace="default", workflow_service=SimpleNamespace(describe_workflow_execution=describe)
    )
    async with counter_in(tmp_path, till := Till(probes=True)) as counter:
        names = ("spoilt", "ended", "settled")
        ids = [await in_doubt(counter, till, it, Caller(it, workflow_id=it)) for it in names]
        till.failing.remove(f"ow_{ids[2][:32]}")
        for _ in range(2):
            counter.now += 600
            await Reconciler(counter.engine, 300).run_once(client, "unused")
        spoilt, ended, settled = [(await counter.ledger.history(it)).record for it in ids]
        assert (bool(spoilt.waiter), bool(ended.waiter), bool(settled.proof)) == (True, False, True)
        assert [each.job for each in counter.engine.health.failing] == ["reconciler: owners"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's files")
async def test_a_full_disk_is_not_healthy(tmp_path, reference, temporal_address):
    """An imitation: no file of the service may grow past the size of the ledger's log."""
    async with fleet(tmp_path, reference, temporal_address, None) as [service]:
        assert (await service.post("blind", "first")).status_code == 201
        assert (await service.caller.get("/healthz")).status_code == 200
        size = (service.folder / "ledger.db-wal").stat().st_size
        full, files = (size + 20_000, resource.RLIM_INFINITY), resource.RLIMIT_FSIZE
        resource.prlimit(service.child.pid, files, full)
        assert (await service.post("blind", "second", wait=0)).status_code == 503
        assert (await service.caller.get("/healthz")).status_code == 503
        assert await metric(service, "ledger_up") == 0
        doctor = await asyncio.to_thread(
            subprocess.run,
            [*ONCEWARD, "doctor"],
            cwd=service.folder,
            env=os.environ | service.env,
            capture_output=True,
            preexec_fn=lambda: resource.setrlimit(files, full),
        )
        assert (doctor.returncode, b"unavailable" in doctor.stdout) == (1, True)

        resource.prlimit(service.child.pid, files, (resource.RLIM_INFINITY,) * 2)
        assert (await service.caller.get("/healthz")).status_code == 200
        assert (await service.post("blind", "second")).status_code == 201
