"""Starting, waking and scheduling workflows. The ledger stays right if any of this is lost."""

import asyncio
import logging
import uuid
from collections.abc import Iterable, Sequence
from datetime import timedelta

from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleSpec,
    ScheduleUpdate,
    WorkflowExecutionStatus,
)
from temporalio.service import RPCError, RPCStatusCode

from onceward.core import messages
from onceward.core.messages import Resume, Ticket, pack
from onceward.ledger import Ledger, waiters

log = logging.getLogger("onceward.dispatch")

RPC_TIMEOUT = timedelta(seconds=5)
ACCEPTED = "-accepted"
"""Ends the id of a workflow that drives accepted requests, and not a request of its own."""


async def start_accepted(
    client: Client, ledger: Ledger, task_queue: str, tickets: Sequence[Ticket]
) -> None:
    workflow_id = f"onceward-{tickets[0].effect_id[:32]}-{uuid.uuid4().hex[:12]}{ACCEPTED}"
    await client.start_workflow(
        messages.ACCEPTED_WORKFLOW,
        pack(Resume(list(tickets))),
        id=workflow_id,
        task_queue=task_queue,
        rpc_timeout=RPC_TIMEOUT,
    )
    await ledger.run(waiters.enlist, [each.effect_id for each in tickets], workflow_id, False)


async def is_running(client: Client, workflow_id: str) -> bool:
    try:
        found = await client.get_workflow_handle(workflow_id).describe(rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        if error.status is RPCStatusCode.NOT_FOUND:
            return False
        raise
    return found.status is WorkflowExecutionStatus.RUNNING


async def wake(client: Client, ledger: Ledger, workflow_ids: Iterable[str]) -> None:
    pending, gone = list(workflow_ids), []

    async def signal() -> None:
        while pending:
            handle = client.get_workflow_handle(pending.pop())
            try:
                await handle.signal(messages.WAKE, rpc_timeout=RPC_TIMEOUT)
            except RPCError as error:
                if error.status is RPCStatusCode.NOT_FOUND:
                    gone.append(handle.id)
                elif error.status is not RPCStatusCode.INVALID_ARGUMENT:  # Too many signals.
                    pending.clear()
                    raise

    await asyncio.gather(*(signal() for _ in range(min(len(pending), 16))))
    for start in range(0, len(gone), 1000):
        await ledger.run(waiters.dismiss, gone[start : start + 1000])


def schedule_id(task_queue: str) -> str:
    return f"onceward-reconcile-{task_queue}"


async def reconcile_now(client: Client, task_queue: str) -> None:
    try:
        await client.get_schedule_handle(schedule_id(task_queue)).trigger(
            overlap=ScheduleOverlapPolicy.ALLOW_ALL, rpc_timeout=RPC_TIMEOUT
        )
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise


async def keep_scheduled(client: Client, task_queue: str, every: float) -> None:
    """Create the reconciler's Schedule, and again if the cluster should ever lose it."""
    name = schedule_id(task_queue)
    intervals = [ScheduleIntervalSpec(timedelta(seconds=max(round(every), 1)))]
    schedule = Schedule(
        ScheduleActionStartWorkflow(
            messages.RECONCILE_WORKFLOW,
            id=name,
            task_queue=task_queue,
            execution_timeout=timedelta(minutes=30),
            task_timeout=timedelta(seconds=3),
        ),
        ScheduleSpec(intervals=intervals),
        # After an outage one pass does the work of all that were missed.
        SchedulePolicy(catchup_window=timedelta(seconds=10)),
    )
    updated = False
    while True:
        try:
            try:
                await client.create_schedule(name, schedule, trigger_immediately=True)
            except ScheduleAlreadyRunningError:
                handle = client.get_schedule_handle(name)
                if (
                    not updated
                    and (await handle.describe()).schedule.spec.intervals[:1] != intervals
                ):
                    await handle.update(lambda _: ScheduleUpdate(schedule))
            updated = True
            await asyncio.sleep(60)
        except RPCError as error:
            log.warning("the reconciler's Schedule could not be created: %s", error)
            await asyncio.sleep(5)
