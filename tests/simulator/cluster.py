"""An imitation of Temporal around the real activities: it retries, times out and leaves zombies."""

import asyncio
import contextvars
import dataclasses
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace

from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.testing import ActivityEnvironment

from onceward.core.errors import LedgerUnavailable
from onceward.worker.temporal_store import Log
from onceward.worker.workflow_calls import RUNNING
from tests.simulator.plan import CHAOS

HEARTBEAT_TIMEOUT = 3.0
INFO = ActivityEnvironment.default_info()


class Run:
    """One workflow. It is its own handle, as far as production code uses one."""

    def __init__(self, cluster, name):
        self.cluster, self.world, self.name = cluster, cluster.world, name
        self.woken, self.task = asyncio.Event(), None

    async def activity(self, name, message):
        """Run it to its end, starting afresh at each signal. None if it refuses the request."""
        while True:
            self.woken.clear()
            running = asyncio.ensure_future(self._retrying(name, message))
            woken = asyncio.ensure_future(self.woken.wait())
            try:
                await asyncio.wait([running, woken], return_when=asyncio.FIRST_COMPLETED)
            finally:
                woken.cancel()
                finished = not running.cancel()
            if finished:
                return running.result()

    async def _retrying(self, name, message):
        for attempt in range(1, 10_000):
            environment, delay = ActivityEnvironment(), min(0.1 * 2**attempt, 5)
            started = datetime.fromtimestamp(self.world.clock(), UTC)
            environment.info = dataclasses.replace(
                INFO, attempt=attempt, workflow_id=self.name, started_time=started
            )
            try:
                reply = await self.cluster.attempt(
                    lambda worker: getattr(worker.activities, name)(message), environment
                )
                if reply is not None:
                    return reply
            except ApplicationError as error:
                if error.non_retryable:
                    return None
                delay = error.next_retry_delay.total_seconds() if error.next_retry_delay else delay
            await asyncio.sleep(delay)
        raise AssertionError("the activity spins")

    def describe(self):
        ended = self.task.done()
        status = WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_COMPLETED if ended else RUNNING
        ours = SimpleNamespace(activity_type=SimpleNamespace(name="onceward.perform"))
        return SimpleNamespace(
            workflow_execution_info=SimpleNamespace(status=status),
            pending_activities=[ours] * (not ended),
            HasField=bool,
        )

    async def signal(self, *_, **options):
        if self.task.done():
            raise RPCError("it has ended", RPCStatusCode.NOT_FOUND, b"")
        if not self.world.strikes("lose_signal"):
            self.world.loop.outside(0, self.woken.set)

    async def cancel(self, **options):
        if not self.task.cancel():
            raise RPCError("it has ended", RPCStatusCode.NOT_FOUND, b"")


class Store:
    """`TemporalStore`, as one worker reaches it."""

    def __init__(self, cluster, ledger):
        self.cluster, self.world, self.ledger = cluster, cluster.world, ledger

    async def read(self, *_):
        entries = [*self.cluster.log]
        await asyncio.sleep(0.02)
        return Log(entries, open=bool(entries))

    async def append(self, _, value):
        await asyncio.sleep(0.02)
        self.ledger.refused = self.world.plan.uncopied and self.world.loop.now < CHAOS / 2
        if self.ledger.refused:
            raise RPCError("no", RPCStatusCode.PERMISSION_DENIED, b"")
        self.cluster.log.append(dict(value))
        return True

    create = append


class Cluster:
    def __init__(self, world):
        self.world, self.loop, self.runs = world, world.loop, {}
        self.log = []
        self.namespace, self.workflow_service = "default", self

    async def attempt(self, work, environment=None):
        """Run `work(worker)` once on some worker. None if it failed or was given up for dead."""
        worker = self.world.random.choice(self.world.workers)

        async def activity():
            with suppress(LedgerUnavailable):
                return await work(worker)

        # A copy, since a dead worker's coroutine never leaves the environment as it entered it.
        context = worker.context.copy()
        if environment:
            context = context.run(environment.run, contextvars.copy_context)
        task = self.loop.create_task(activity(), context=context)
        try:
            while not task.done():
                await asyncio.wait([task], timeout=HEARTBEAT_TIMEOUT)
                if not task.done() and not worker.responsive:
                    return None
        finally:
            # It hears of a timeout or a cancel only through a heartbeat, if at all.
            if not task.done() and self.world.random.random() < 0.5:
                task.cancel()
        return None if task.cancelled() else task.result()

    def start(self, name, work):
        run = self.runs[name] = Run(self, name)
        run.task = self.world.background(work(run))
        return run.task

    def running(self):
        return [run for run in self.runs.values() if not run.task.done()]

    def wake(self):
        for run in self.running():
            run.woken.set()

    # What production code calls on a Temporal client.

    async def start_workflow(self, _, message, *, id, **options):
        self.start(id, lambda run: run.activity("resume", message))

    def get_workflow_handle(self, name):
        return self.runs[name]

    async def describe_workflow_execution(self, request, **options):
        return self.runs[request.execution.workflow_id].describe()
