"""Starting, waking and scheduling workflows. The ledger stays right if any of this is lost."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import TaskQueueType, WorkflowExecutionStatus
from temporalio.api.taskqueue.v1 import PollerInfo, TaskQueue
from temporalio.api.workflowservice.v1 import (
    DescribeTaskQueueRequest,
    DescribeWorkflowExecutionRequest,
    DescribeWorkflowExecutionResponse,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from onceward.core import messages
from onceward.core.errors import LedgerUnavailable
from onceward.core.messages import Resume, Ticket, pack
from onceward.ledger import Ledger, waiters

log = logging.getLogger("onceward.dispatch")

RPC_TIMEOUT = timedelta(seconds=5)
_AT_ONCE = 16
REFUSED = (RPCStatusCode.UNIMPLEMENTED, RPCStatusCode.PERMISSION_DENIED)
"""The server lacks the feature, or does not let us use it."""
ACCEPTED = "-accepted"
"""Ends the id of a workflow that drives accepted requests, and not a request of its own."""
RUNNING = WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING
PAUSED = WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_PAUSED


async def start_accepted(
    client: Client, ledger: Ledger, task_queue: str, tickets: Sequence[Ticket]
) -> str:
    workflow_id = f"onceward-{tickets[0].effect_id[:32]}-{uuid.uuid4().hex[:12]}{ACCEPTED}"
    await client.start_workflow(
        messages.ACCEPTED_WORKFLOW,
        pack(Resume(list(tickets))),
        id=workflow_id,
        task_queue=task_queue,
        rpc_timeout=RPC_TIMEOUT,
    )
    await ledger.run(waiters.add_waiter, [each.effect_id for each in tickets], workflow_id, False)
    return workflow_id


async def cancel(client: Client, ledger: Ledger, workflow_id: str) -> None:
    """For a driver whose effects another has. A send in flight finishes and is recorded."""
    try:
        await client.get_workflow_handle(workflow_id).cancel(rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
    with suppress(LedgerUnavailable):  # The reconciler removes them too.
        await ledger.run(waiters.remove_waiters, [workflow_id])


async def describe(client: Client, workflow_id: str) -> DescribeWorkflowExecutionResponse:
    """Not a handle's `describe`, which raises on a status that its SDK lacks, such as paused."""
    request = DescribeWorkflowExecutionRequest(
        namespace=client.namespace, execution=WorkflowExecution(workflow_id=workflow_id)
    )
    return await client.workflow_service.describe_workflow_execution(
        request, retry=True, timeout=RPC_TIMEOUT
    )


async def gone(
    client: Client,
    workflow_ids: Iterable[str],
    guarded: Collection[str | None] = (),
    errors: list[Exception] | None = None,
) -> set[str]:
    """The workflows that have ended, or wait for no activity of ours. A paused one stays."""

    async def waits(workflow_id: str) -> bool:
        found = await describe(client, workflow_id)
        names = [each.activity_type.name for each in found.pending_activities]
        ours = any(name.startswith("onceward.") or name in guarded for name in names)
        busy = ours or found.HasField("pending_workflow_task")
        status = found.workflow_execution_info.status
        return status == PAUSED or (status == RUNNING and bool(busy))

    return await _failing(workflow_ids, waits, errors)


async def wake(client: Client, ledger: Ledger, workflow_ids: Iterable[str]) -> None:
    errors: list[Exception] = []

    async def signal(workflow_id: str) -> bool:
        handle = client.get_workflow_handle(workflow_id)
        try:
            await handle.signal(messages.WAKE, rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if error.status is not RPCStatusCode.INVALID_ARGUMENT:  # Too many signals.
                raise
        return True

    ended = list(await _failing(workflow_ids, signal, errors))
    for start in range(0, len(ended), 1000):
        await ledger.run(waiters.remove_waiters, ended[start : start + 1000])
    if errors:
        raise errors[0]


async def _failing(
    workflow_ids: Iterable[str],
    call: Callable[[str], Awaitable[bool]],
    errors: list[Exception] | None,
) -> set[str]:
    """Call each workflow, a few at a time. Returns those that say False or are not found.

    With a list of `errors`, others are added to it, so that one bad workflow hides no other.
    """
    pending, failed = sorted(workflow_ids), set()

    async def call_each() -> None:
        while pending:
            workflow_id = pending.pop()
            try:
                if await call(workflow_id):
                    continue
            except RPCError as error:
                if error.status is not RPCStatusCode.NOT_FOUND:
                    if errors is None:
                        pending.clear()
                        raise
                    errors.append(error)
                    if len(errors) > _AT_ONCE:  # It is Temporal that is failing.
                        pending.clear()
                    continue
            failed.add(workflow_id)

    await asyncio.gather(*(call_each() for _ in range(min(len(pending), _AT_ONCE))))
    return failed


async def pollers(
    client: Client, task_queue: str, kind: TaskQueueType.ValueType
) -> list[PollerInfo]:
    """The workers that have asked for tasks of this kind in the last few minutes."""
    request = DescribeTaskQueueRequest(
        namespace=client.namespace, task_queue=TaskQueue(name=task_queue), task_queue_type=kind
    )
    found = await client.workflow_service.describe_task_queue(request, timeout=RPC_TIMEOUT)
    return list(found.pollers)
