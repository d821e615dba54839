"""A running application gains the decorator and the plugin, between two real processes."""

import importlib
import subprocess
import sys
import uuid
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetActivityRequest, ResetWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.worker import Replayer

from onceward import Onceward
from onceward.local.processes import Child
from tests.support.command import ROOT
from tests.support.waiting import eventually

OLD = Path(__file__).with_name("legacy.py")
CHANGES = {
    "import Worker\n": "import Worker\nfrom onceward import Onceward, once\n",
    "@activity.defn\n": '@activity.defn\n@once("refund", identity=["order_id"], scope="s", probe=find)\n',  # noqa: E501
    "connect(address)": 'connect(address, plugins=[Onceward(os.environ["LEDGER"])])',
}


@pytest.fixture
def payments(tmp_path):
    (file := tmp_path / "payments").touch()
    return file


@pytest.fixture
def queue():
    return uuid.uuid4().hex


@pytest.fixture
def new(tmp_path):
    source = OLD.read_text()
    for before, after in CHANGES.items():
        source = source.replace(before, after)
    (file := tmp_path / "upgraded.py").write_text(source)
    return file


@pytest.fixture
def worker(tmp_path, temporal_address, sqlite_url, payments, queue):
    env, log = {"PAYMENTS": str(payments), "LEDGER": sqlite_url}, tmp_path / "log"
    return lambda program: Child([sys.executable, program, temporal_address, queue], log, env)


async def test_runs_cross_the_deploy(
    tmp_path, temporal_address, sqlite_url, monkeypatch, payments, queue, new, worker
):
    client = await Client.connect(temporal_address)
    orders = [[f"before{n}", f"slow{n}", f"after{n}"] for n in range(3)]
    async with worker(OLD) as old:
        runs = [
            await client.start_workflow("Returns", each, id=uuid.uuid4().hex, task_queue=queue)
            for each in orders
        ]
        await eventually(lambda: payments.read_text().count("slow") == 3)
        await old.kill()
    histories = [await run.fetch_history() for run in runs]
    async with worker(new) as upgraded:
        for run, each in zip(runs, orders, strict=True):
            assert await run.result() == [f"re_{order}" for order in each]
        await upgraded.kill()
    assert sorted(payments.read_text().split()) == sorted(it for each in orders for it in each)

    monkeypatch.syspath_prepend(tmp_path)
    flow = importlib.import_module("upgraded").Returns
    replayer = Replayer(workflows=[flow], plugins=[Onceward(sqlite_url)])
    for history in [*histories, *[await run.fetch_history() for run in runs]]:
        await replayer.replay_workflow(history)


@pytest.mark.slow
async def test_an_attempt_of_old_code_that_temporal_does_not_count(
    temporal_address, payments, queue, new, worker
):
    """Each of these is attempt 1 again on the new worker."""
    client = await Client.connect(temporal_address)
    service, named = client.workflow_service, {"namespace": client.namespace}
    orders = {
        "a local activity that outlasts its task": (["slow-local-1", "second"], 1),
        "a local activity that dies in its task": (["first", "slow-local-3", "fourth"], 6),
        "an activity that is reset": (["slow-5", "last"], 10),
        "a workflow that is reset": (["done"], 10),
    }

    async def start(name):
        given, patience = orders[name]
        return await client.start_workflow(
            "Returns", given, id=queue + name, task_queue=queue, task_timeout=timedelta(0, patience)
        )

    async def events(run):
        return (await run.fetch_history()).events

    async def has_heartbeat():
        return len(await events(lasting)) > 4

    async def is_retried():
        [pending] = (await reset.describe()).raw_description.pending_activities
        return pending.attempt > 1

    lasting, dying, reset, done = orders
    async with worker(OLD) as old:
        await (done := await start(done)).result()
        lasting = await start(lasting)
        await eventually(has_heartbeat)
        reset, dying = await start(reset), await start(dying)
        await eventually(lambda: payments.read_text().count("slow") == 3)
        await old.kill()
    await eventually(is_retried)
    execution = WorkflowExecution(workflow_id=reset.id)
    await service.reset_activity(ResetActivityRequest(**named, execution=execution, id="1"))
    await service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            **named,
            workflow_execution=WorkflowExecution(workflow_id=done.id),
            workflow_task_finish_event_id=4,
            request_id=queue,
        )
    )
    async with worker(new) as upgraded:
        for name, (given, _) in orders.items():
            returned = await client.get_workflow_handle(queue + name).result()
            assert returned == [f"re_{order}" for order in given]
        await upgraded.kill()
    assert sorted(payments.read_text().split()) == sorted(
        it for g, _ in orders.values() for it in g
    )


def test_the_example_pays_once(tmp_path):
    command = [sys.executable, ROOT / "examples/existing.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["re_1", "re_1", "refunds paid: 1"], done.stderr
