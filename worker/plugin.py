"""The one line that a Temporal user adds."""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from temporalio.common import VersioningBehavior
from temporalio.converter import DataConverter
from temporalio.plugin import SimplePlugin
from temporalio.service import RPCError
from temporalio.worker import ReplayerConfig, Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.activities.temporal import Activities
from onceward.core import messages
from onceward.core.errors import OncewardError
from onceward.core.model.declaration import Duration, seconds
from onceward.core.model.effects import Effect
from onceward.core.protocol.lookalikes import hold_renamed
from onceward.destinations.base import Destination
from onceward.guarded.decorator import spec_of
from onceward.ledger import Ledger, facts, renames, schema
from onceward.ledger.codec import Codec
from onceward.worker import meter, notices
from onceward.worker.alerts import Alerter, OnAttention
from onceward.worker.binding import Binding
from onceward.worker.dispatcher import Dispatcher
from onceward.worker.encoding import Encoder
from onceward.worker.failures import FailureLookup
from onceward.worker.guard import Guard
from onceward.worker.guard_task import name_of, rerun_of
from onceward.worker.outbox import OutboxRelay
from onceward.worker.presence import present
from onceward.worker.reconciler import Reconciler
from onceward.worker.restores import RestoreDetector
from onceward.worker.schedule import ReconcileScheduler
from onceward.worker.shutdown import Shutdown, intercepted
from onceward.worker.supervisor import Job, supervise
from onceward.worker.temporal_store import TemporalStore
from onceward.workflows.drivers import (
    AcceptedWorkflow,
    EffectWorkflow,
    ReconcileWorkflow,
    StatusWorkflow,
    WhichWorkflow,
)
from onceward.workflows.guarded import FailureInterceptor
from onceward.workflows.routing import Routing

_WORKFLOWS = (EffectWorkflow, AcceptedWorkflow, ReconcileWorkflow, StatusWorkflow, WhichWorkflow)


class Onceward(SimplePlugin):
    """Pass this to `Client.connect(plugins=[...])`. Every worker on that client inherits it.

    It leaves the data converter as it is, and stores fields and results by its payload codec. It
    never makes a worker take a kind of task that it would not take anyway. A second worker serves
    a queue of our own.
    """

    _lasting = True
    """False for a throwaway ledger, of which Temporal need keep nothing."""

    def __init__(
        self,
        ledger: str,
        routes: Mapping[type[Effect], Destination] | None = None,
        *,
        schema: str | None = None,
        reconcile_every: Duration | None = "10s",
        sweep_every: Duration = "5m",
        prune_after: Duration | None = None,
        on_attention: OnAttention | None = None,
    ) -> None:
        """With `reconcile_every=None` these workers leave the reconciler to others.

        `on_attention`, sync or async, is given an `Alert` when an effect comes to need a person.
        """
        self._every = (
            None if reconcile_every is None else seconds("reconcile_every", reconcile_every)
        )
        self.engine = Engine(Ledger(ledger, schema), Routes(routes or {}))
        self._guard = Guard(self.engine)
        self._meter, self._alerter = meter.Meter(self.engine), Alerter(self.engine, on_attention)
        self._users, self._helpers = 0, WeakSet[Worker]()
        self._queue_locks = defaultdict[object, asyncio.Lock](asyncio.Lock)
        ours = Activities(self.engine)
        age = None if prune_after is None else seconds("prune_after", prune_after)
        reconciler = Reconciler(self.engine, seconds("sweep_every", sweep_every), age)
        self._due = reconciler.due
        self._guarded = FailureLookup(self.engine.ledger, self._guard.activities).guarded
        self._activities = (
            self._guarded,
            ours.check,
            ours.perform,
            ours.first_try,
            ours.resume,
            ours.status,
            ours.withdraw,
            reconciler.reconcile,
        )
        super().__init__(
            "onceward.Onceward",
            workflow_runner=pass_through,
            # Otherwise an invalid effect would fail its workflow task, which repeats for ever.
            workflow_failure_exception_types=[OncewardError],
        )

    async def notify(self, reference: str) -> bool:
        """Probe an effect now, as your webhook handler asks. False if the reference is not ours."""
        if found := await notices.record(self.engine, reference):
            await self.engine.observe(found.effect_id, found.subject.effect_type)
        return found is not None

    async def open_for(self, task_queue: str) -> None:
        """Tell the ledger what this queue sends, before any request comes. A worker does this."""
        home = task_queue.removesuffix(messages.SYSTEM_QUEUE_SUFFIX)
        await self.engine.open()
        await self._guard.open()
        ledger = self.engine.ledger
        await ledger.run(renames.note_names, home, self._guard.names(home))
        open_under_old_names = await ledger.read(renames.open_under_old_names)
        await asyncio.gather(
            *(ledger.apply(effect_id, hold_renamed) for effect_id in open_under_old_names)
        )

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        workflows, activities = config.get("workflows", ()), config.get("activities", ())
        deployment = config.get("deployment_config")
        # Ours name no versioning behaviour, since an unversioned worker would refuse that.
        strict = (
            deployment
            and deployment.use_worker_versioning
            and not deployment.default_versioning_behavior
        )
        if (workflows or not activities) and not strict:
            config["workflows"] = _joined(workflows, _WORKFLOWS)
        if activities or not workflows:
            reruns = [rerun_of(each) for each in activities if spec_of(each)]
            config["activities"] = _joined([*activities, *reruns], self._activities)
        else:  # Only as a local activity, so that it polls for none.
            config["activities"], config["no_remote_activities"] = [self._guarded], True
        unguarded = frozenset(name_of(each) for each in activities if not spec_of(each))
        config["interceptors"] = [
            self._guard,  # Outermost, since it has the last word on a guarded activity's failure.
            *config.get("interceptors", ()),
            Routing(_takes_activities(config)),
            FailureInterceptor(_takes_activities(config), unguarded),
        ]
        queue = config["task_queue"].removesuffix(messages.SYSTEM_QUEUE_SUFFIX)
        client = config["client"]
        self._guard.adopt(queue, activities, client.data_converter)
        self.use_codec(client.data_converter, client.namespace)
        return super().configure_worker(config)

    def use_codec(self, converter: DataConverter, namespace: str) -> None:
        """The first that it is given covers the ledger. A worker gives its client's."""
        if converter.payload_codec and not self.engine.ledger.codec.present:
            self.engine.ledger.codec = Codec.of_client(converter, namespace)

    def configure_replayer(self, config: ReplayerConfig) -> ReplayerConfig:
        config["workflows"] = _joined(config.get("workflows", ()), _WORKFLOWS)
        config["interceptors"] = [*config.get("interceptors", ()), FailureInterceptor(at_home=True)]
        return super().configure_replayer(config)

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        # Not `run_context`, which would make replay tests need a database.
        remote = not worker.config().get("no_remote_activities")
        if worker not in self._helpers:
            self._guard.clients[worker.client.namespace] = lambda: worker.client
        if worker in self._helpers or not (remote or self._guard.guards):
            return await next(worker)
        with intercepted(worker) as shutdown:
            self._users += 1
            try:
                await self.open_for(worker.task_queue)
                jobs = self._jobs(worker)
                if await self._meter.attach(worker.client):
                    jobs.append(Job("gauges", self._meter.read_gauges, meter.READ_EVERY))
                async with present(self.engine.ledger) as presence, self._checks(worker) as checks:
                    await self._run(next(worker), [presence, *checks, *jobs], shutdown)
            finally:
                self._users -= 1
                if not self._users:
                    await asyncio.shield(self._close())

    async def _close(self) -> None:
        await self._alerter.close()
        if self._users:  # Another worker has started meanwhile.
            return
        await self.engine.close()
        if not self._users:
            self._meter.detach()

    async def _run(self, work: Awaitable[None], jobs: list[Job], shutdown: Shutdown) -> None:
        """Until the worker fails, a job says that it must stop, or the program does."""
        running = asyncio.ensure_future(work)
        supervising = asyncio.create_task(supervise(jobs, self.engine.health))
        requested = asyncio.create_task(shutdown.requested.wait())
        try:
            await asyncio.wait([running, supervising, requested], return_when="FIRST_COMPLETED")
        finally:
            requested.cancel()
            supervising.cancel()
            ending = asyncio.create_task(shutdown.of_worker())
            await asyncio.wait([running, supervising])
            ending.cancel()
        for task in (running, supervising):
            if not task.cancelled():
                task.result()

    @asynccontextmanager
    async def _checks(self, worker: Worker) -> AsyncIterator[list[Job]]:
        """Hold the ledger to what Temporal knows of it. Yields the jobs that keep doing so."""
        if not self._lasting:
            yield []
            return
        engine, queue = self.engine, worker.task_queue.removesuffix(messages.SYSTEM_QUEUE_SUFFIX)
        binding = Binding(engine.ledger, lambda: worker.client, queue)
        engine.require_binding[queue] = binding.require
        with suppress(RPCError):  # The job asks again, and so does the first effect.
            await binding.check()
        ledger_id = await engine.ledger.read(facts.ledger_id)
        restores = RestoreDetector(engine.ledger, TemporalStore(lambda: worker.client), ledger_id)
        with restores.guarding():
            try:
                yield [
                    Job(f"{queue}: binding", binding.recheck, 1),
                    Job("watermarks", restores.sync, 1),
                ]
            finally:
                with engine.health.watching("watermarks"):
                    await restores.sync(at_once=True)

    def _jobs(self, worker: Worker) -> list[Job]:
        config, home = worker.config(active_config=True), worker.task_queue
        queue = (
            home if EffectWorkflow in config.get("workflows", ()) else messages.system_queue(home)
        )
        ledger = self.engine.ledger
        outbox = OutboxRelay(Dispatcher(self.engine, lambda: worker.client, queue))
        jobs = [
            Job(f"{home}: second worker", partial(self._serve_system_queue, worker)),
            Job(f"{home}: accepted requests", outbox.drain, 1),
            Job("schema", partial(ledger.read, schema.is_current, ledger.database), 5),
            Job("health report", self.engine.health.publish, 1),
            Job("alerts", self._alerter.deliver, 1),
            *Encoder(ledger, self.engine.routes).jobs,
        ]
        if self._every is not None:
            scheduler = ReconcileScheduler(lambda: worker.client, queue, self._every)
            used = self.engine.queues
            jobs += [
                Job(f"{home}: passes", partial(scheduler.start_pass_if, self._due), self._every),
                Job(f"{home}: Schedule", lambda: scheduler.keep_schedule(home in used), 1),
            ]
        return jobs

    def _helper(self, worker: Worker, task_queue: str, identity: str) -> Worker:
        """A worker with the user's settings, and only our own work."""
        config = worker.config()
        config["client"], config["task_queue"] = worker.client, task_queue
        config["identity"], config["workflows"] = identity, _WORKFLOWS
        # A guarded activity that can otherwise run only locally is run again here.
        local = config.get("no_remote_activities") and task_queue != worker.task_queue
        theirs = [*filter(spec_of, config.get("activities", ()))] if local else []
        config["activities"] = [*theirs, *self._activities]
        config["nexus_service_handlers"], config["no_remote_activities"] = (), False
        if (deployment := config.get("deployment_config")) and deployment.use_worker_versioning:
            # Every release replays the histories of those before it, so none needs pinning.
            upgrading = VersioningBehavior.AUTO_UPGRADE
            config["deployment_config"] = dataclasses.replace(
                deployment, default_versioning_behavior=upgrading
            )
        self._helpers.add(helper := Worker(**config))
        return helper

    async def _serve_system_queue(self, worker: Worker) -> None:
        queue, config = messages.system_queue(worker.task_queue), worker.config()
        binding = Binding(self.engine.ledger, lambda: worker.client, queue)
        name = await binding.worker_identity(config.get("identity") or worker.client.identity)
        # The SDK allows a client one worker for each queue and version, so these take turns.
        lock = self._queue_locks[worker.client, queue, str(config.get("deployment_config"))]
        async with lock, self._helper(worker, queue, name) as helper:
            while True:
                await asyncio.sleep(1)
                # A program rotates its certificates by giving its worker a new client.
                if helper.client is not worker.client:
                    helper.client = worker.client


def _joined(theirs: Sequence[Any], ours: Sequence[Any]) -> list[Any]:
    return [*theirs, *(each for each in ours if each not in theirs)]


def _takes_activities(config: WorkerConfig) -> bool:
    return bool(config.get("activities")) and not config.get("no_remote_activities")


def pass_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    restrictions = runner.restrictions.with_passthrough_modules("onceward", "msgspec")
    return dataclasses.replace(runner, restrictions=restrictions)
