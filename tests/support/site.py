"""A user's worker, with the plugin, in front of the fault proxy and the reference destination."""

import uuid
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import Worker

from onceward import Onceward, effect_id
from onceward.contrast.shop import SCOPE, Order
from onceward.worker.schedule import schedule_id
from tests.support import flows


@dataclass
class Site:
    client: Client
    plugin: Onceward
    queue: str

    async def start(self, flow, *args):
        return await self.client.start_workflow(
            flow.run, args=args, id=uuid.uuid4().hex, task_queue=self.queue
        )

    async def run(self, flow, *args):
        return await (await self.start(flow, *args)).result()

    async def history(self, **changes):
        id_ = effect_id(Order(**flows.order(**changes)), scope=SCOPE)
        return await self.plugin.engine.ledger.history(id_)


@asynccontextmanager
async def site(address, ledger_url, routes, workflows=(), reconcile=None, **client_options):
    plugin = Onceward(ledger_url, routes, reconcile_every=reconcile)
    client = await Client.connect(address, plugins=[plugin], **client_options)
    queue = uuid.uuid4().hex
    known = [flows.Place, flows.TryPlace, flows.PlainActivity, *workflows]
    await plugin.engine.open()
    async with Worker(
        client,
        task_queue=queue,
        workflows=known,
        activities=[flows.nothing],
        # The SDK warns if it cancels a reconciler's pass just as that ends.
        graceful_shutdown_timeout=timedelta(seconds=5 if reconcile else 0),
    ):
        yield Site(client, plugin, queue)
    if reconcile:
        with suppress(RPCError):
            await client.get_schedule_handle(schedule_id(queue)).delete()
