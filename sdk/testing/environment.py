"""Running your workflows against a real Temporal server and a throwaway ledger."""

import tempfile
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from temporalio.client import Client, WorkflowHandle
from temporalio.converter import DataConverter
from temporalio.worker import Worker

from onceward.core.effects import Effect
from onceward.destinations.base import Destination
from onceward.local.temporal import dev_server
from onceward.plugin import Onceward


@dataclass(frozen=True)
class Environment:
    client: Client
    task_queue: str
    plugin: Onceward

    async def start(self, workflow: Any, *args: Any) -> WorkflowHandle[Any, Any]:
        """Start a workflow, given as `MyWorkflow.run`, under a new id."""
        return await self.client.start_workflow(
            workflow, args=args, id=uuid.uuid4().hex, task_queue=self.task_queue
        )

    async def run(self, workflow: Any, *args: Any) -> Any:
        return await (await self.start(workflow, *args)).result()


@asynccontextmanager
async def environment(
    routes: Mapping[type[Effect], Destination],
    *,
    workflows: Sequence[type] = (),
    activities: Sequence[Callable[..., Any]] = (),
    data_converter: DataConverter = DataConverter.default,
    address: str | None = None,
) -> AsyncIterator[Environment]:
    """A worker with the plugin. Without an address, it starts a Temporal dev server of its own."""
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onceward-")))
        address = address or await stack.enter_async_context(dev_server(folder))
        plugin = Onceward(f"sqlite:///{folder}/ledger.db", routes, reconcile_every=None)
        stack.push_async_callback(plugin.engine.close)
        await plugin.engine.open()
        client = await Client.connect(address, plugins=[plugin], data_converter=data_converter)
        queue = uuid.uuid4().hex
        async with Worker(client, task_queue=queue, workflows=workflows, activities=activities):
            yield Environment(client, queue, plugin)
