import asyncio
import json
import uuid
from contextlib import asynccontextmanager
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import FailureError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from tests.support.command import onceward
from tests.support.waiting import eventually


@workflow.defn(name="Steps")
class Steps:
    """Each step is a name and its options, with durations in seconds. It outlives any failure."""

    @workflow.run
    async def run(self, steps: list[tuple[str, dict]]) -> None:
        for name, given in steps:
            if name == "child":
                await workflow.execute_child_workflow(Steps.run, given["steps"])
            elif name == "continue":
                workflow.continue_as_new(given["steps"])
            else:
                await self._call(name, {"start_to_close_timeout": 60, **given})

    async def _call(self, name, given):
        local = given.pop("local", False)
        execute = workflow.execute_local_activity if local else workflow.execute_activity
        pause, attempts = timedelta(seconds=given.pop("pause", 0.05)), given.pop("attempts", 0)
        options = {
            key: it if isinstance(it, str) else timedelta(seconds=it) for key, it in given.items()
        }
        try:
            await execute(name, retry_policy=RetryPolicy(pause, 1, None, attempts), **options)
        except FailureError:
            return


class Site:
    """A task queue of its own on the shared server, and scans of only that."""

    def __init__(self, client, address, folder):
        self.client, self.address, self.folder = client, address, folder
        self.queue = uuid.uuid4().hex
        self.query = f"TaskQueue = '{self.queue}'"

    @asynccontextmanager
    async def worker(self, *activities, client=None, **options):
        async with Worker(
            client or self.client,
            task_queue=self.queue,
            workflows=[Steps],
            activities=activities,
            workflow_runner=UnsandboxedWorkflowRunner(),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            **options,
        ):
            yield

    async def start(self, *steps, id=None, client=None, **options):
        steps = [(it, {}) if isinstance(it, str) else it for it in steps]
        return await (client or self.client).start_workflow(
            Steps.run, steps, id=id or uuid.uuid4().hex, task_queue=self.queue, **options
        )

    async def run(self, *steps, **options):
        await (handle := await self.start(*steps, **options)).result()
        return handle

    async def listed(self, closed, running=0):
        async def there():
            found = [it.close_time async for it in self.client.list_workflows(self.query)]
            return (len(found), found.count(None)) == (closed + running, running)

        await eventually(there)

    async def command(self, *arguments, env=None, **options):
        env = {"TEMPORAL_ADDRESS": self.address, **(env or {})}
        arguments = ("scan", "--query", self.query, *arguments)
        return await asyncio.to_thread(onceward, *arguments, cwd=self.folder, env=env, **options)

    async def scan(self, *arguments):
        return json.loads((await self.command("--json", *arguments)).stdout)

    async def counts(self, *arguments):
        """Runs, retried, suspect, and failed in doubt."""
        found = await self.scan(*arguments)
        failed = {it["type"]: it["runs"] for it in found.get("failed_in_doubt", ())}
        return {
            it["type"]: (it["runs"], it["retried"], it["suspect"], failed.get(it["type"], 0))
            for it in found["activities"]
        }


@pytest.fixture
async def site(temporal_address, tmp_path):
    (folder := tmp_path / "empty").mkdir()
    return Site(await Client.connect(temporal_address), temporal_address, folder)
