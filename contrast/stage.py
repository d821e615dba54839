"""What every demonstration needs: Temporal, the reference destination, a ledger and its steps."""

import asyncio
import secrets
import sys
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client, WorkflowHandle

from onceward.contrast import worker
from onceward.contrast.reference import ReferenceProcess
from onceward.core.errors import needs_extra
from onceward.core.model.events import Entry
from onceward.ledger import Ledger
from onceward.local.processes import Child
from onceward.local.temporal import dev_server
from onceward.operations.operator import Operator
from onceward.testing.proxy import Fault, FaultProxy

T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    arm: str
    number: int
    title: str
    evidence: str
    source: str
    """Where the evidence was read."""


@dataclass
class Stage:
    """The servers of one demonstration. Whatever is started on it ends with it at the latest."""

    folder: Path
    address: str
    client: Client
    reference: ReferenceProcess
    ledger_url: str
    ledger: Ledger
    stack: AsyncExitStack
    show: Callable[[Step], None]
    beats: list[Step] = field(default_factory=list)
    token: str = field(default_factory=secrets.token_hex)

    def say(self, arm: str, title: str, evidence: object, source: str) -> None:
        number = 1 + sum(beat.arm == arm for beat in self.beats)
        self.beats.append(Step(arm, number, title, str(evidence), source))
        self.show(self.beats[-1])

    def queue(self, name: str) -> str:
        return f"{name}-{uuid.uuid4().hex[:8]}"

    def operator(self, queue: str) -> Operator:
        return Operator(self.ledger, lambda: asyncio.sleep(0, self.client), queue)

    def start_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self.stack.callback(task.cancel)
        return task

    async def proxy(self, upstream: str | None = None, faults: Iterable[Fault] = ()) -> FaultProxy:
        proxy = FaultProxy(upstream or self.reference.url, faults)
        return await self.stack.enter_async_context(proxy)

    async def start_worker(self, queue: str, setup: Callable[..., object], **given: Any) -> Child:
        """A worker process, once it is ready."""
        log = self.folder / f"{self.queue(queue)}.log"
        child = worker.spawn(log, self.address, queue, setup, **given)
        self.stack.push_async_callback(child.stop, 3)
        return await child.ready(worker.READY)

    def environment(self, ledger: str, queue: str) -> dict[str, str]:
        """Keeps a command on this stage's server, whatever the user's own environment says."""
        return {
            "ONCEWARD_HOME": str(self.folder),
            "ONCEWARD_LEDGER": ledger,
            "ONCEWARD_TASK_QUEUE": queue,
            "ONCEWARD_TOKEN": self.token,
            "TEMPORAL_ADDRESS": self.address,
            "TEMPORAL_NAMESPACE": "default",
            "TEMPORAL_TLS": "false",
            "TEMPORAL_API_KEY": "",
        }

    async def serve(self, config: str, ledger: str, queue: str, port: int) -> Child:
        require_service()
        file, env = self.folder / "onceward.toml", self.environment(ledger, queue)
        file.write_text(config)
        command = [sys.executable, "-m", "onceward.cli", "serve", "--config", file, "--port", port]
        child = await self.stack.enter_async_context(Child(command, self.folder / "serve.log", env))
        return await child.ready(port)

    async def recorded(
        self, effect_id: str, kind: type[T], where: Callable[[T], object] = bool
    ) -> tuple[Entry, T]:
        """Wait for an event to appear in the ledger."""
        while True:
            history = await self.ledger.history(effect_id)
            for entry in history.entries if history else ():
                if isinstance(entry.event, kind) and where(entry.event):
                    return entry, entry.event
            await asyncio.sleep(0.05)


def require_service() -> None:
    """Before a child process needs it, whose failure would be a page of its log."""
    with needs_extra("service"):
        import fastapi  # noqa: F401


async def killed(child: Child) -> str:
    """Kill a process, and give the evidence."""
    return f"pid {child.pid}, exit status {await child.kill()}"


@asynccontextmanager
async def staged(
    folder: Path | None = None,
    show: Callable[[Step], None] = lambda _: None,
    address: str | None = None,
) -> AsyncIterator[Stage]:
    """Starts a private Temporal server unless it is given the address of one."""
    async with AsyncExitStack() as stack:
        folder = folder or Path(stack.enter_context(TemporaryDirectory(prefix="onceward-")))
        address = address or await stack.enter_async_context(dev_server(folder))
        reference = await ReferenceProcess.start(folder)
        stack.push_async_callback(reference.child.kill)
        ledger_url = f"sqlite:///{folder.resolve() / 'ledger.db'}"
        ledger = await stack.enter_async_context(Ledger(ledger_url))
        client = await Client.connect(address)
        yield Stage(folder, address, client, reference, ledger_url, ledger, stack, show)


async def reset(client: Client, handle: WorkflowHandle[Any, Any]) -> WorkflowHandle[Any, Any]:
    """Send a workflow back to its first task, and return the new run's handle."""
    history = await handle.fetch_history()
    completed = EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED
    first = next(event for event in history.events if event.event_type == completed)
    reply = await client.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            reason="contrast",
            workflow_task_finish_event_id=first.event_id,
            request_id=uuid.uuid4().hex,
        )
    )
    return client.get_workflow_handle(handle.id, run_id=reply.run_id)
