"""The reads that a scan makes of Temporal, a page at a time and with backoff."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import PendingActivityInfo, WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

T = TypeVar("T")

PAGE = 200
TRIES = {
    RPCStatusCode.RESOURCE_EXHAUSTED: 16,
    RPCStatusCode.UNAVAILABLE: 6,
    RPCStatusCode.UNKNOWN: 6,  # As the SDK reports a connection that broke.
    RPCStatusCode.CANCELLED: 3,  # As it reports its own timeout.
    RPCStatusCode.DEADLINE_EXCEEDED: 3,
}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
# The SDK's own retries give up after ten seconds, and tell nobody that they wait.
_CALL: dict[str, Any] = {"retry": False, "timeout": timedelta(seconds=30)}


class Namespace:
    def __init__(self, client: Client, on_rate_limit: Callable[[], None]) -> None:
        self.name, self._service = client.namespace, client.workflow_service
        self._on_rate_limit = on_rate_limit

    async def count(self, query: str) -> int:
        request = api.CountWorkflowExecutionsRequest(namespace=self.name, query=query)
        call = partial(self._service.count_workflow_executions, request, **_CALL)
        return (await self._with_backoff(call)).count

    async def workflows(self, query: str) -> AsyncIterator[WorkflowExecutionInfo]:
        request = api.ListWorkflowExecutionsRequest(
            namespace=self.name, query=query, page_size=PAGE
        )
        call = partial(self._service.list_workflow_executions, request, **_CALL)
        # Running ones come first, and one that closes meanwhile is listed again as closed.
        running = set[str]()
        while True:
            page = await self._with_backoff(call)
            for each in page.executions:
                if each.execution.run_id not in running:
                    if not each.HasField("close_time"):
                        running.add(each.execution.run_id)
                    yield each
            if not page.next_page_token:
                return
            request.next_page_token = page.next_page_token

    async def events(self, execution: WorkflowExecution) -> AsyncIterator[HistoryEvent]:
        request = api.GetWorkflowExecutionHistoryRequest(
            namespace=self.name, execution=execution, maximum_page_size=PAGE, skip_archival=True
        )
        call = partial(self._service.get_workflow_execution_history, request, **_CALL)
        while True:
            page = await self._with_backoff(call)
            for event in page.history.events:
                yield event
            if not page.next_page_token:
                return
            request.next_page_token = page.next_page_token

    async def pending(self, execution: WorkflowExecution) -> Sequence[PendingActivityInfo]:
        request = api.DescribeWorkflowExecutionRequest(namespace=self.name, execution=execution)
        call = partial(self._service.describe_workflow_execution, request, **_CALL)
        return (await self._with_backoff(call)).pending_activities

    async def _with_backoff(self, call: Callable[[], Awaitable[T]]) -> T:
        tries = 0
        while True:
            try:
                return await call()
            except RPCError as error:
                tries += 1
                if tries >= TRIES.get(error.status, 1):
                    raise
                if error.status is RPCStatusCode.RESOURCE_EXHAUSTED:
                    self._on_rate_limit()
            pause = min(_FIRST_PAUSE * 2 ** (tries - 1), _LONGEST_PAUSE)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
