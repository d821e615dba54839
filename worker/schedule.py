"""When the reconciler runs. Workers watch the ledger, so an idle queue costs Temporal little."""

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import client as temporal
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from onceward.core import messages
from onceward.worker import workflow_calls
from onceward.worker.workflow_calls import RPC_TIMEOUT

log = logging.getLogger("onceward.schedule")
BACKSTOP = 300.0
"""The Schedule's interval, for what no worker was watching for."""
_LIMITS: dict[str, Any] = {
    "execution_timeout": timedelta(minutes=30),
    "task_timeout": timedelta(seconds=3),
}


def schedule_id(task_queue: str) -> str:
    return f"onceward-reconcile-{task_queue.removesuffix(messages.SYSTEM_QUEUE_SUFFIX)}"


async def start_pass(client: Client, task_queue: str) -> None:
    await client.start_workflow(
        messages.RECONCILE_WORKFLOW,
        id=schedule_id(task_queue),
        task_queue=task_queue,
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        rpc_timeout=RPC_TIMEOUT,
        **_LIMITS,
    )


async def reconcile_now(client: Client, task_queue: str) -> None:
    try:
        await client.get_schedule_handle(schedule_id(task_queue)).trigger(
            overlap=temporal.ScheduleOverlapPolicy.ALLOW_ALL, rpc_timeout=RPC_TIMEOUT
        )
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
        kind, side = TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW, messages.system_queue(task_queue)
        if await workflow_calls.pollers(client, side, kind):
            await start_pass(client, side)


class ReconcileScheduler:
    """The two jobs by which a worker has the reconciler run."""

    def __init__(self, client: Callable[[], Client], task_queue: str, every: float) -> None:
        self._client, self._queue, self._name = client, task_queue, schedule_id(task_queue)
        self._every = timedelta(seconds=round(max(every, BACKSTOP)))
        self._aligned, self._used, self._check_at = False, False, 0.0

    async def start_pass_if(self, due: Callable[[], Awaitable[bool]]) -> None:
        if await due():
            await start_pass(self._client(), self._queue)

    async def keep_schedule(self, used: bool) -> None:
        """Bring an existing Schedule into line. One is created only once the queue is `used`."""
        if used == self._used and time.monotonic() < self._check_at:
            return
        try:
            await self._align(used)
        except RPCError as error:
            if error.status not in workflow_calls.REFUSED:
                raise
            if not self._aligned:
                log.info("Temporal keeps no Schedule for us, so workers start each pass: %s", error)
        self._aligned, self._used, self._check_at = True, used, time.monotonic() + BACKSTOP

    async def _align(self, used: bool) -> None:
        intervals = [temporal.ScheduleIntervalSpec(self._every)]
        wanted = temporal.Schedule(
            temporal.ScheduleActionStartWorkflow(
                messages.RECONCILE_WORKFLOW, id=self._name, task_queue=self._queue, **_LIMITS
            ),
            temporal.ScheduleSpec(intervals=intervals),
            # After an outage one pass does the work of all that were missed.
            temporal.SchedulePolicy(catchup_window=timedelta(seconds=10)),
        )
        handle = self._client().get_schedule_handle(self._name)
        try:
            found = (await handle.describe(rpc_timeout=RPC_TIMEOUT)).schedule
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            if used:
                with suppress(temporal.ScheduleAlreadyRunningError):
                    await self._client().create_schedule(
                        self._name, wanted, rpc_timeout=RPC_TIMEOUT
                    )
            return
        theirs = (found.spec.intervals[:1], getattr(found.action, "task_queue", None))
        # Only at the start, or workers with different settings would take turns at it.
        if not self._aligned and theirs != (intervals, self._queue):
            update = temporal.ScheduleUpdate(replace(wanted, state=found.state))
            await handle.update(lambda _: update, rpc_timeout=RPC_TIMEOUT)
