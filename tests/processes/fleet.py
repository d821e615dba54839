"""Worker processes that share a ledger and a task queue, seen from outside."""

import asyncio
import uuid
from collections import Counter
from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio.client import Client

from onceward import effect_id
from onceward.contrast import worker
from onceward.contrast.shop import SCOPE
from onceward.core.model.callers import Signature
from onceward.ledger import Ledger
from onceward.operations.operator import Operator
from tests.processes.workers import KINDS, STRUCK, Ask, setup
from tests.support.waiting import eventually

ON_CALL = Signature("on-call", "checked the provider's dashboard")


class Fleet:
    def __init__(self, folder, client, address, url, proxy, reference):
        self.folder, self.client, self.address, self.url = folder, client, address, url
        self.proxy, self.reference = proxy, reference
        self.queue, self.ledger, self.children = uuid.uuid4().hex, Ledger(url), []
        self.operator = Operator(self.ledger, lambda: asyncio.sleep(0, client), self.queue)

    async def worker(self, setup=setup, **given):
        log = self.folder / f"worker-{uuid.uuid4().hex[:8]}.log"
        given |= {"ledger": self.url, "base_url": self.proxy.url}
        child = worker.spawn(log, self.address, self.queue, setup, **given)
        self.children.append(child)
        await child.ready(worker.READY)
        return child

    async def workers(self, count, **given):
        return await asyncio.gather(*(self.worker(**given) for _ in range(count)))

    async def ask(self, kind, order_id="1"):
        return await self.client.start_workflow(
            Ask.run,
            args=[kind, order_id],
            id=uuid.uuid4().hex,
            task_queue=self.queue,
            # A workflow task that dies with its worker would otherwise wait for ten seconds.
            task_timeout=timedelta(seconds=3),
        )

    async def strike(self, point, signal):
        """Ask for one effect of each kind, and return once their worker has struck itself."""
        victim = await self.worker(trap=[point, signal])
        handles = {kind: await self.ask(kind, kind) for kind in KINDS}
        await eventually(lambda: STRUCK in victim.output())
        return victim, handles

    async def history(self, kind, order_id):
        return await self.ledger.history(effect_id(KINDS[kind](order_id=order_id), scope=SCOPE))

    async def until(self, kind, order_id, **wanted):
        async def reached():
            found = await self.history(kind, order_id)
            matches = found and all(getattr(found.record, k) == v for k, v in wanted.items())
            return matches and found.record

        return await eventually(reached)

    async def decide(self, verb, record):
        await self.operator.act(verb, record.effect_id, ON_CALL, record.version)

    async def made(self):
        """How many objects the destination holds for each order."""
        return Counter(each.item["order_id"] for each in await self.reference.committed())


@asynccontextmanager
async def fleet_on(folder, address, url, proxy, reference):
    fleet = Fleet(folder, await Client.connect(address), address, url, proxy, reference)
    try:
        async with fleet.ledger:
            yield fleet
    finally:
        for child in fleet.children:
            await child.kill()


async def results(handles):
    async with asyncio.timeout(120):
        return await asyncio.gather(*(handle.result() for handle in handles))
