"""Asking for an effect from a Temporal client, with no workflow of one's own."""

import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any, Unpack

from temporalio.api.enums.v1 import TaskQueueType, WorkerVersioningMode
from temporalio.client import Client, WorkflowFailureError, WorkflowHandle
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from onceward.core import messages
from onceward.core.errors import InvalidEffect
from onceward.core.messages import Inquiry, Request, Single, outcomes_of, pack
from onceward.core.model.effects import Effect, effect_id
from onceward.core.model.outcomes import Outcome
from onceward.worker import workflow_calls
from onceward.workflows.perform import Options, request_of


async def execute_effect(
    client: Client, effect: Effect, *, scope: str, **options: Unpack[Options]
) -> Outcome:
    """`try_perform` for code outside a workflow: runs a workflow that drives this one effect."""
    request_id = uuid.uuid4().hex
    # Each request gets its own workflow: only the ledger can tell a duplicate from a conflict.
    workflow_id = f"onceward-{effect_id(effect, scope=scope)[:32]}-{request_id[:12]}"
    request = request_of(effect, scope, options, request_id, workflow_id)
    return await outcome_from(await start(client, request, options))


async def start(client: Client, request: Request, options: Options) -> WorkflowHandle[Any, Any]:
    wait = options.get("wait")
    limit = None if wait is None else wait.total_seconds()
    until = options.get("until_parked", False), options.get("until_final", False)
    return await client.start_workflow(
        messages.EFFECT_WORKFLOW,
        pack(Single(request, limit, *until)),
        id=request.caller.workflow_id or "",
        task_queue=await _served(client, options.get("task_queue")),
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
    )


async def outcome_from(handle: WorkflowHandle[Any, Any]) -> Outcome:
    try:
        return outcomes_of(await handle.result())[0]
    except WorkflowFailureError as error:
        cause = error.cause
        if isinstance(cause, ApplicationError) and cause.type == InvalidEffect.__name__:
            raise InvalidEffect(*(cause.details or ("request", cause.message))) from None
        raise


async def inquire(client: Client, inquiry: Inquiry, task_queue: str | None) -> Outcome | None:
    done = await client.execute_workflow(
        messages.STATUS_WORKFLOW,
        pack(inquiry),
        id=f"onceward-status-{uuid.uuid4().hex}",
        task_queue=await _served(client, task_queue),
        execution_timeout=timedelta(seconds=10),
    )
    return next(iter(outcomes_of(done)), None)


async def _served(client: Client, task_queue: str | None) -> str:
    queue = task_queue or messages.DEFAULT_TASK_QUEUE
    with suppress(RPCError):  # Its workers may be versioned, or run only activities.
        found = await workflow_calls.pollers(client, queue, TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW)
        versioned = WorkerVersioningMode.WORKER_VERSIONING_MODE_VERSIONED
        if all(each.deployment_options.worker_versioning_mode == versioned for each in found):
            return messages.system_queue(queue)
    return queue
