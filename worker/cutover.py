"""Whether code without Onceward may have run this activity before, although its attempt is 1."""

from collections.abc import Callable

from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType, TimeoutType
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from onceward.core.errors import SendsHeld
from onceward.core.messages import Origin
from onceward.worker.workflow_calls import RPC_TIMEOUT

_FIRST_TASK = 3
"""The id of the event that starts a workflow's first task, if nothing came before it."""


async def began_before(end: float, origin: Origin, client: Callable[[], Client]) -> bool:
    """Whether an earlier attempt may have begun before that time."""
    info = activity.info()
    scheduled = info.scheduled_time.timestamp()
    if origin.repeats is not None and origin.repeats < end:
        return True
    # `temporal activity reset` counts the attempts from 1 again, and keeps the first time.
    was_reset = info.current_attempt_scheduled_time.timestamp() > scheduled + 0.1
    if info.attempt > 1 or was_reset:
        return scheduled < end
    # A local activity that died with its worker leaves only a failed workflow task behind.
    if origin.event > _FIRST_TASK and scheduled < end:
        return await _follows_a_failed_task(origin.event, info, client())
    return False


async def _follows_a_failed_task(started: int, info: activity.Info, client: Client) -> bool:
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace,
        execution=WorkflowExecution(
            workflow_id=info.workflow_id or "", run_id=info.workflow_run_id or ""
        ),
        maximum_page_size=10,
    )
    while True:
        try:
            page = await client.workflow_service.get_workflow_execution_history_reverse(
                request, retry=True, timeout=RPC_TIMEOUT
            )
        except RPCError as error:
            if error.status is RPCStatusCode.UNIMPLEMENTED:  # The time-skipping test server.
                return False
            raise SendsHeld(f"Temporal did not say whether this ran before: {error}") from None
        for event in (each for each in page.history.events if each.event_id < started):
            timeout = event.workflow_task_timed_out_event_attributes.timeout_type
            failed = event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED
            if failed or timeout == TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE:
                return True
            if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED:
                return False
        if not page.next_page_token:
            return False
        request.next_page_token = page.next_page_token
