"""One running process: the ledger, a Temporal worker that outlasts outages, and the intake."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from temporalio.client import Client

from onceward.plugin import Onceward
from onceward.service import cluster
from onceward.service.config import Config
from onceward.service.intake import Intake
from onceward.service.metrics import Metrics
from onceward.service.operator import Operator
from onceward.service.settings import Settings
from onceward.service.workers import worker_for

log = logging.getLogger("onceward.node")


class Node:
    def __init__(self, config: Config, settings: Settings) -> None:
        self.config, self.settings = config, settings
        self.plugin = Onceward(
            settings.ledger,
            config.routes,
            reconcile_every=config.reconcile_every,
            sweep_every=config.sweep_every,
        )
        self.engine = self.plugin.engine
        self.ledger, self.routes = self.engine.ledger, self.engine.routes
        self.client: Client | None = None
        """None until Temporal has been reached."""
        self.intake = Intake(self.engine, self._temporal, settings.task_queue)
        self.metrics = Metrics(self.ledger, self.routes)
        self.operator = Operator(self.ledger, self._temporal, settings.task_queue, self.routes)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leaving the block drains: no new send starts, and those in flight are recorded."""
        self.settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        await self.engine.open()
        async with cluster.provided(self.settings.home) as options:
            self.client = await cluster.connect(options, [self.plugin])
            stop = asyncio.Event()
            intake = asyncio.create_task(self.intake.run())
            working = asyncio.create_task(self._work(options, stop))
            try:
                yield
            finally:
                log.info("draining")
                intake.cancel()
                stop.set()
                # With Temporal down a worker can't say goodbye, and its sends don't need it to.
                await asyncio.wait([working], timeout=self.engine.drain_time)
                working.cancel()
                await self.engine.close()

    async def _temporal(self) -> Client | None:
        return self.client

    async def _work(self, options: dict[str, Any], stop: asyncio.Event) -> None:
        while not stop.is_set():
            self.client = self.client or await cluster.connect(options, [self.plugin])
            if self.client:
                try:
                    await self._run_worker(self.client, stop)
                except Exception as error:
                    log.error("the worker stopped, and will be started again: %s", error)
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), 1)

    async def _run_worker(self, client: Client, stop: asyncio.Event) -> None:
        worker = worker_for(client, self.settings.task_queue)
        running, stopping = asyncio.create_task(worker.run()), asyncio.create_task(stop.wait())
        log.info("worker started", extra={"task_queue": self.settings.task_queue})
        await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        # Not awaited: it never returns for a worker that failed to start.
        shutdown = asyncio.create_task(worker.shutdown())
        try:
            await running
        finally:
            shutdown.cancel()
