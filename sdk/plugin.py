"""The one line that a Temporal user adds."""

import asyncio
import dataclasses
import uuid
from collections.abc import Awaitable, Callable, Mapping
from typing import Unpack

from temporalio.client import Client, WorkflowFailureError
from temporalio.exceptions import ApplicationError
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from onceward.activities.dispatch import keep_scheduled
from onceward.activities.engine import Engine
from onceward.activities.reconciler import Reconciler
from onceward.activities.routes import Routes
from onceward.activities.temporal import Activities
from onceward.core import messages
from onceward.core.declaration import Duration, seconds
from onceward.core.effects import Effect, effect_id
from onceward.core.errors import InvalidEffect, OncewardError
from onceward.core.messages import Performed, Single, pack, unpack
from onceward.core.outcome import Outcome
from onceward.destinations.base import Destination
from onceward.ledger import Ledger
from onceward.workflows.drivers import AcceptedWorkflow, EffectWorkflow, ReconcileWorkflow
from onceward.workflows.perform import Options, request_of


class Onceward(SimplePlugin):
    """Pass this to `Client.connect(plugins=[...])`. Every worker on that client inherits it.

    It leaves the data converter and the payload codec as they are.
    """

    def __init__(
        self,
        ledger: str,
        routes: Mapping[type[Effect], Destination],
        *,
        reconcile_every: Duration | None = "10s",
        sweep_every: Duration = "5m",
    ) -> None:
        """With `reconcile_every=None` these workers add no Schedule, and leave that to others."""
        self._every = (
            None if reconcile_every is None else seconds("reconcile_every", reconcile_every)
        )
        self.engine = Engine(Ledger(ledger), Routes(routes))
        self._users = 0
        activities = Activities(self.engine)
        reconciler = Reconciler(self.engine, seconds("sweep_every", sweep_every))
        super().__init__(
            "onceward.Onceward",
            activities=[
                activities.perform,
                activities.resume,
                activities.status,
                reconciler.reconcile,
            ],
            workflows=[EffectWorkflow, AcceptedWorkflow, ReconcileWorkflow],
            workflow_runner=_pass_through,
            # Otherwise an invalid effect would fail its workflow task, which repeats for ever.
            workflow_failure_exception_types=[OncewardError],
        )

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        # Not `run_context`, which would make replay tests need a database.
        self._users += 1
        keeper = None
        try:
            await self.engine.open()
            if self._every is not None:
                schedule = keep_scheduled(worker.client, worker.task_queue, self._every)
                keeper = asyncio.create_task(schedule)
            await next(worker)
        finally:
            if keeper:
                keeper.cancel()
            self._users -= 1
            if not self._users:
                await asyncio.shield(self.engine.close())


def _pass_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    restrictions = runner.restrictions.with_passthrough_modules("onceward", "msgspec")
    return dataclasses.replace(runner, restrictions=restrictions)


async def execute_effect(
    client: Client, effect: Effect, *, scope: str, **options: Unpack[Options]
) -> Outcome:
    """`try_perform` for code outside a workflow: runs a workflow that drives this one effect."""
    request_id, wait = uuid.uuid4().hex, options.get("wait")
    # Each request gets its own workflow: only the ledger can tell a duplicate from a conflict.
    workflow_id = f"onceward-{effect_id(effect, scope=scope)[:32]}-{request_id[:12]}"
    request = request_of(effect, scope, options, request_id, workflow_id)
    limit = None if wait is None else wait.total_seconds()
    try:
        done = await client.execute_workflow(
            messages.EFFECT_WORKFLOW,
            pack(Single(request, limit, options.get("until_parked", False))),
            id=workflow_id,
            task_queue=options.get("task_queue") or messages.DEFAULT_TASK_QUEUE,
        )
    except WorkflowFailureError as error:
        cause = error.cause
        if isinstance(cause, ApplicationError) and cause.type == InvalidEffect.__name__:
            field, _, problem = cause.message.partition(": ")
            raise InvalidEffect(field, problem) from None
        raise
    return unpack(done, Performed).outcomes[0]
