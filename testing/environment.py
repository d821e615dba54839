"""Running your workflows against a real Temporal server and a throwaway ledger."""

import tempfile
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from temporalio.client import Client, WorkflowHandle
from temporalio.converter import DataConverter
from temporalio.worker import Worker

from onceward import Destination, Effect, Onceward
from onceward.local.temporal import dev_server
from onceward.testing.skipping import Skipper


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


class _Throwaway(Onceward):
    _lasting = False


@asynccontextmanager
async def environment(
    routes: Mapping[type[Effect], Destination] | None = None,
    *,
    workflows: Sequence[type] = (),
    activities: Sequence[Callable[..., Any]] = (),
    data_converter: DataConverter = DataConverter.default,
    address: str | None = None,
    client: Client | None = None,
    skip_time: bool = False,
) -> AsyncIterator[Environment]:
    """A worker with the plugin. Given no address or client, it starts a Temporal dev server.

    With `skip_time`, an effect's clock jumps over each wait that time alone would end.
    """
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onceward-")))
        plugin = _Throwaway(f"sqlite:///{folder}/ledger.db", routes, reconcile_every=None)
        if skip_time:
            stack.enter_context(Skipper(plugin.engine.ledger).skipping())
        stack.push_async_callback(plugin.engine.close)
        await plugin.engine.open()
        if client:
            settings = client.config()
            settings["plugins"] = [*settings["plugins"], plugin]
            client = Client(**settings)
        else:
            address = address or await stack.enter_async_context(dev_server(folder))
            client = await Client.connect(address, plugins=[plugin], data_converter=data_converter)
        threads = stack.enter_context(ThreadPoolExecutor(100))
        queue = uuid.uuid4().hex
        async with Worker(
            client,
            task_queue=queue,
            workflows=workflows,
            activities=activities,
            activity_executor=threads,
        ):
            yield Environment(client, queue, plugin)
