"""One running process: the ledger, a Temporal worker that outlasts outages, and the intake."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.service import RPCError

from onceward.core.errors import WrongLedger
from onceward.operations.operator import Operator
from onceward.service.config import Config
from onceward.service.config.settings import Settings
from onceward.service.runtime import cluster, codec_server
from onceward.service.runtime.metrics import Metrics
from onceward.worker.binding import Binding
from onceward.worker.dispatcher import Dispatcher
from onceward.worker.intake import Intake
from onceward.worker.plugin import Onceward
from onceward.worker.presence import present
from onceward.worker.supervisor import Job, supervise

log = logging.getLogger("onceward.node")


class Node:
    def __init__(self, config: Config, settings: Settings) -> None:
        self.config, self.settings = config, settings
        self.plugin = Onceward(
            settings.ledger,
            config.routes,
            reconcile_every=config.reconcile_every,
            sweep_every=config.sweep_every,
            prune_after=config.prune_after,
        )
        self._converter = DataConverter.default
        if settings.codec_endpoint:  # Now, since it accepts effects before Temporal is reached.
            self._converter, namespace = codec_server.converter(settings.codec_endpoint)
            self.plugin.use_codec(self._converter, namespace)
        self.engine = self.plugin.engine
        self.ledger, self.routes = self.engine.ledger, self.engine.routes
        self.client: Client | None = None
        """None until Temporal has been reached."""
        self.intake = Intake(Dispatcher(self.engine, lambda: self.client, settings.task_queue))
        self.metrics = Metrics(self.engine)
        self.operator = Operator(self.ledger, self._temporal, settings.task_queue, self.routes)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leaving the block drains: no new send starts, and those in flight are recorded."""
        self.settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        await self.plugin.open_for(self.settings.task_queue)
        async with (
            self.ledger,  # Closed last, since ending the presence connects again.
            present(self.ledger) as presence,  # It accepts requests even with Temporal down.
            cluster.provided(self.settings.home, self.engine.health) as options,
        ):
            await self._connect(options)
            worker = Job("worker", partial(self._work, options))
            jobs = asyncio.create_task(self._supervise([worker, presence, *self.intake.jobs]))
            try:
                yield
            finally:
                log.info("draining")
                jobs.cancel()
                # With Temporal down a worker can't say goodbye, and its sends don't need it to.
                await asyncio.wait([jobs], timeout=self.engine.drain_time)
                await self.engine.close()
                if jobs.done() and not jobs.cancelled():
                    jobs.result()

    async def _temporal(self) -> Client | None:
        return self.client

    async def _supervise(self, jobs: list[Job]) -> None:
        try:
            await supervise(jobs, self.engine.health)
        except WrongLedger:
            signal.raise_signal(signal.SIGTERM)  # It must stop accepting requests too.
            raise

    async def _connect(self, options: dict[str, Any]) -> None:
        """This binds the ledger at once, since the service accepts effects before they are sent."""
        options = options | {"data_converter": self._converter}
        self.client = await cluster.connect(options, [self.plugin])
        if client := self.client:
            with suppress(RPCError):  # The first effect asks again.
                await Binding(self.ledger, lambda: client, self.settings.task_queue).check(
                    bind=True
                )

    async def _work(self, options: dict[str, Any]) -> None:
        if self.client is None:
            await self._connect(options)
        if self.client is None:
            raise ConnectionError("Temporal can't be reached")
        async with cluster.worker_for(self.client, self.settings.task_queue):
            log.info("worker started", extra={"task_queue": self.settings.task_queue})
            await asyncio.Event().wait()
