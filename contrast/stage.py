"""What every demonstration needs: Temporal, the reference destination, a ledger and a narrator."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from temporalio.client import Client

from onceward.contrast import worker
from onceward.contrast.reference import ReferenceProcess
from onceward.core.events import Entry
from onceward.ledger import Ledger
from onceward.local.processes import Child
from onceward.local.temporal import dev_server

T = TypeVar("T")


@dataclass(frozen=True)
class Beat:
    arm: str
    number: int
    title: str
    evidence: str
    source: str
    """Where the evidence was read."""


@dataclass
class Stage:
    folder: Path
    address: str
    client: Client
    reference: ReferenceProcess
    ledger_url: str
    ledger: Ledger
    stack: AsyncExitStack
    show: Callable[[Beat], None]
    beats: list[Beat] = field(default_factory=list)

    def say(self, arm: str, title: str, evidence: object, source: str) -> None:
        number = 1 + sum(beat.arm == arm for beat in self.beats)
        self.beats.append(Beat(arm, number, title, str(evidence), source))
        self.show(self.beats[-1])

    @property
    def temporal_settings(self) -> dict[str, str]:
        """An environment that points a command at this server, whatever the user's own says."""
        return {
            "TEMPORAL_ADDRESS": self.address,
            "TEMPORAL_NAMESPACE": "default",
            "TEMPORAL_TLS": "false",
            "TEMPORAL_API_KEY": "",
        }

    def queue(self, name: str) -> str:
        return f"{name}-{uuid.uuid4().hex[:8]}"

    def spawn(self, queue: str, setup: Callable[..., Mapping[str, Any]], **given: Any) -> Child:
        """A worker process, which ends with the stage at the latest."""
        log = self.folder / f"{self.queue(queue)}.log"
        child = worker.spawn(log, self.address, queue, setup, **given)
        self.stack.push_async_callback(child.stop, 3)
        return child

    async def recorded(
        self, effect_id: str, kind: type[T], where: Callable[[T], object] = bool
    ) -> tuple[Entry, T]:
        """Wait for an event to appear in the ledger."""
        while True:
            history = await self.ledger.history(effect_id)
            for entry in history.entries if history else ():
                if isinstance(entry.event, kind) and where(entry.event):
                    return entry, entry.event
            await asyncio.sleep(0.02)


@asynccontextmanager
async def staged(
    folder: Path, show: Callable[[Beat], None] = lambda _: None, address: str | None = None
) -> AsyncIterator[Stage]:
    """Starts a private Temporal server unless it is given the address of one."""
    async with AsyncExitStack() as stack:
        address = address or await stack.enter_async_context(dev_server(folder))
        reference = await ReferenceProcess.start(folder)
        stack.push_async_callback(reference.child.kill)
        ledger_url = f"sqlite:///{folder.resolve() / 'ledger.db'}"
        ledger = await stack.enter_async_context(Ledger(ledger_url))
        client = await Client.connect(address)
        yield Stage(folder, address, client, reference, ledger_url, ledger, stack, show)
