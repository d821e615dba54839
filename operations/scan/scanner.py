"""Reading a namespace's workflows, a few at a time, into counts."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.service import RPCError, RPCStatusCode

from onceward.core.errors import ConfigError, OncewardError
from onceward.operations.scan.counts import OURS, Counts
from onceward.operations.scan.history import History, reset_from
from onceward.operations.scan.namespace import Namespace

AT_ONCE = 8
_ONE_HISTORY = (RPCStatusCode.DATA_LOSS, RPCStatusCode.INTERNAL, RPCStatusCode.INVALID_ARGUMENT)
"""Errors after which the other histories may still be readable."""


class Scanner:
    """A workflow goes into `counts` whole or not at all, so they hold wherever the scan stops."""

    def __init__(self, namespace: Namespace, since: datetime, query: str, counts: Counts) -> None:
        self._namespace, self._since, self._counts = namespace, since, counts
        self._theirs = query.strip()
        # Not by its start, since a workflow that began last year may have paid today.
        self._query = f"(CloseTime IS NULL OR CloseTime >= '{since.isoformat()}')"
        if self._theirs:
            self._query += f" AND ({self._theirs})"
        self._copied = set[str]()

    async def total(self) -> int:
        with self._explained():
            if self._theirs:
                await self._check_query()
            return await self._namespace.count(self._query)

    async def run(self, advance: Callable[[], None]) -> None:
        workflows, turn = self._namespace.workflows(self._query), asyncio.Lock()

        async def read_on() -> None:
            while True:
                async with turn:
                    workflow = await anext(workflows, None)
                if workflow is None:
                    return
                if not workflow.type.name.startswith(OURS):
                    await self._read_or_skip(workflow)
                advance()

        readers = [asyncio.create_task(read_on()) for _ in range(AT_ONCE)]
        try:
            with self._explained():
                await asyncio.gather(*readers)
        finally:
            for reader in readers:
                reader.cancel()
            await asyncio.wait(readers)

    async def _check_query(self) -> None:
        """Alone, so that the server's complaint is about what was typed."""
        try:
            await anext(self._namespace.workflows(self._theirs), None)
        except RPCError as error:
            if error.status is not RPCStatusCode.INVALID_ARGUMENT:
                raise
            example = "\"WorkflowType = 'Order'\""
            raise ConfigError(f"--query: {error.message}. Write a filter like {example}.") from None

    async def _read_or_skip(self, workflow: WorkflowExecutionInfo) -> None:
        try:
            self._counts.merge(await self._read(workflow))
        except RPCError as error:
            if error.status is RPCStatusCode.NOT_FOUND:
                self._counts.gone += 1
            elif error.status in _ONE_HISTORY:
                self._counts.unreadable += 1
            else:
                raise

    async def _read(self, workflow: WorkflowExecutionInfo) -> Counts:
        execution, running = workflow.execution, not workflow.HasField("close_time")
        # First, or an activity that ends between the two reads would be in neither.
        pending = await self._namespace.pending(execution) if running else ()
        counts, history = Counts(read=1), History()
        async for event in self._namespace.events(execution):
            if (run := history.ended(event)) and event.event_time.ToDatetime(UTC) >= self._since:
                counts.add(run, execution.workflow_id)
            if base := reset_from(event):
                counts.reset = 1
                if await self._counted_elsewhere(base):
                    counts.activities.clear()
                    history.unnamed_local = history.cancelled_waiting = 0
        if history.has_open and not running:
            pending = await self._namespace.pending(execution)
        for run in history.unfinished(pending, running):
            counts.add(run, execution.workflow_id)
        counts.unnamed_local = history.unnamed_local
        counts.cancelled_waiting = history.cancelled_waiting
        return counts

    async def _counted_elsewhere(self, base_run_id: str) -> bool:
        """Events that a reset copied count in the run that they came from, or else in one copy."""
        if await self._namespace.count(f"{self._query} AND RunId = '{base_run_id}'"):
            return True
        first = base_run_id not in self._copied
        self._copied.add(base_run_id)
        return not first

    @contextmanager
    def _explained(self) -> Iterator[None]:
        name = self._namespace.name
        try:
            yield
        except RPCError as error:
            match error.status:
                case RPCStatusCode.NOT_FOUND:
                    problem = f"Temporal has no namespace {name}; set TEMPORAL_NAMESPACE"
                case RPCStatusCode.PERMISSION_DENIED | RPCStatusCode.UNAUTHENTICATED:
                    problem = (
                        f"these credentials may not read the workflows of the namespace {name}; "
                        "check TEMPORAL_NAMESPACE, and TEMPORAL_API_KEY or the client certificate"
                    )
                case RPCStatusCode.RESOURCE_EXHAUSTED:
                    problem = "Temporal has refused for minutes, as over its rate limit"
                case _:
                    problem = f"Temporal failed with {error.status.name}"
            raise OncewardError(f"{problem} ({error.message})") from None
