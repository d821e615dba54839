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

from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.activities.temporal import Activities
from onceward.core import messages
from onceward.core.effects import Effect, effect_id
from onceward.core.errors import InvalidEffect, OncewardError
from onceward.core.messages import Performed, Single, pack, unpack
from onceward.core.outcome import Outcome
from onceward.destinations.base import Destination
from onceward.ledger import Ledger
from onceward.workflows.drivers import AcceptedWorkflow, EffectWorkflow
from onceward.workflows.perform import Options, request_of


class Onceward(SimplePlugin):
    """Pass this to `Client.connect(plugins=[...])`. Every worker on that client inherits it.

    It leaves the data converter and the payload codec as they are.
    """

    def __init__(self, ledger: str, routes: Mapping[type[Effect], Destination]) -> None:
        self.engine = Engine(Ledger(ledger), Routes(routes))
        self._users = 0
        activities = Activities(self.engine)
        super().__init__(
            "onceward.Onceward",
            activities=[activities.perform, activities.resume],
            workflows=[EffectWorkflow, AcceptedWorkflow],
            workflow_runner=_pass_through,
            # Otherwise an invalid effect would fail its workflow task, which repeats for ever.
            workflow_failure_exception_types=[OncewardError],
        )

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        # Not `run_context`, which would make replay tests need a database.
        self._users += 1
        try:
            await self.engine.open()
            await next(worker)
        finally:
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
    try:
        done = await client.execute_workflow(
            messages.EFFECT_WORKFLOW,
            pack(Single(request, None if wait is None else wait.total_seconds())),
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
