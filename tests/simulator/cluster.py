"""An imitation of Temporal: it retries, times attempts out, and leaves them running."""

import asyncio
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

from temporalio.client import WorkflowExecutionStatus

from onceward.core.errors import LedgerUnavailable
from onceward.core.messages import Resume, unpack
from onceward.ledger import waiters

HEARTBEAT_TIMEOUT = 3.0


class Cluster:
    def __init__(self, world):
        self.world, self.loop = world, world.loop
        self.workflows, self.alarm = {}, asyncio.Event()

    async def attempt(self, work):
        """Run `work(worker)` once on some worker. None if it failed or was given up for dead."""
        worker = self.world.random.choice(self.world.workers)

        async def activity():
            with suppress(LedgerUnavailable):
                return await work(worker)

        task = self.loop.create_task(activity(), context=worker.context.copy())
        while not task.done():
            await asyncio.wait([task], timeout=HEARTBEAT_TIMEOUT)
            if not task.done() and not worker.responsive:
                if self.world.random.random() < 0.5:
                    task.cancel()
                return None
        return None if task.cancelled() else task.result()

    async def drive(self, steps, patience=float("inf")):
        """A workflow: one activity takes every step at once, and is retried until all are final."""
        give_up_at, retried = self.loop.now + patience, False

        async def batch(worker, retried):
            running = (step(worker.engine, retried=retried) for step in steps)
            rests = await asyncio.gather(*running, return_exceptions=True)
            for error in (rest for rest in rests if isinstance(rest, BaseException)):
                raise error
            return rests

        while True:
            alarm = self.alarm
            rests = await self.attempt(partial(batch, retried=retried))
            retried = True
            waiting = [rest.delay or 300 for rest in rests or () if not rest.outcome.kind.final]
            if rests and (not waiting or self.loop.now >= give_up_at):
                return [rest.outcome for rest in rests]
            with suppress(TimeoutError):
                async with asyncio.timeout(max(min(waiting, default=0), 0.3)):
                    await alarm.wait()

    def start(self, name, work, effect_ids):
        waiters.enlist(self.world.store, effect_ids, name, asleep=True)
        self.workflows[name] = self.world.background(work)

    def wake(self):
        self.alarm.set()
        self.alarm = asyncio.Event()

    # What the production reconciler calls on a Temporal client.

    async def start_workflow(self, _, message, *, id, **options):
        tickets = unpack(message, Resume).tickets
        steps = [
            lambda engine, retried, t=t: engine.resume(t.effect_id, t.effect_type, retried=retried)
            for t in tickets
        ]
        self.start(id, self.drive(steps), [ticket.effect_id for ticket in tickets])

    def get_workflow_handle(self, name):
        async def describe(**_):
            ended = self.workflows[name].done()
            status = WorkflowExecutionStatus.COMPLETED if ended else WorkflowExecutionStatus.RUNNING
            return SimpleNamespace(status=status)

        async def signal(*_, **options):
            if not self.workflows[name].done():
                self.wake()

        return SimpleNamespace(describe=describe, signal=signal)
