"""What Temporal keeps for us, because it fails apart from the ledger.

Each name is a workflow that no worker runs. Its input and its signals are a log of JSON objects,
which any client reads from the history. They bypass the data converter, so that the command line
can read them whatever codec the workers have. They hold nothing of any effect.
"""

import json
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec
from temporalio.api.common.v1 import Payload, Payloads, WorkflowExecution, WorkflowType
from temporalio.api.enums.v1 import WorkflowIdConflictPolicy
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from onceward.worker.workflow_calls import PAUSED, REFUSED, RPC_TIMEOUT, RUNNING, describe

T = TypeVar("T")

WORKFLOW, SIGNAL, UNSERVED = "onceward.Store", "onceward.append", "onceward-store"
_CALL: dict[str, Any] = {"retry": True, "timeout": RPC_TIMEOUT}


@dataclass(frozen=True)
class Log(Generic[T]):
    entries: list[T]
    unreadable: bool = False
    """Some entry is left out, since it is not what we write."""
    run_id: str = ""
    open: bool = False
    """False if there is no workflow, or somebody has terminated it."""


class TemporalStore:
    def __init__(self, client: Callable[[], Client]) -> None:
        self._client = client

    async def read(self, name: str, kind: type[T]) -> Log[T]:
        client = self._client()
        try:
            found = (await describe(client, name)).workflow_execution_info
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            return _decoded(await self._schedule_note(name), kind)
        texts, run = [], client.get_workflow_handle(name, run_id=found.execution.run_id)
        async for event in run.fetch_history_events(rpc_timeout=RPC_TIMEOUT):
            started = event.workflow_execution_started_event_attributes
            signalled = event.workflow_execution_signaled_event_attributes
            if event.event_id == 1 or signalled.signal_name == SIGNAL:
                payloads = started.input.payloads or signalled.input.payloads
                texts.append(payloads[0].data if payloads else b"")
        return _decoded(texts, kind, found.execution.run_id, found.status in (RUNNING, PAUSED))

    async def create(self, name: str, value: Mapping[str, object]) -> bool:
        """False if there is one already. Of several who try at once, one succeeds."""
        try:
            await self._start(
                name, value, WorkflowIdConflictPolicy.WORKFLOW_ID_CONFLICT_POLICY_FAIL
            )
        except RPCError as error:
            if error.status is not RPCStatusCode.ALREADY_EXISTS:
                raise
            return False
        return True

    async def append(self, name: str, value: Mapping[str, object]) -> None:
        client = self._client()
        request = api.SignalWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=name),
            signal_name=SIGNAL,
            input=_payloads(value),
            identity=client.identity,
        )
        await client.workflow_service.signal_workflow_execution(request, **_CALL)

    async def replace(self, name: str, old: Log[Any], value: Mapping[str, object]) -> None:
        policy = WorkflowIdConflictPolicy.WORKFLOW_ID_CONFLICT_POLICY_TERMINATE_EXISTING
        await self._start(name, value, policy)
        if old.run_id:
            client = self._client()
            request = api.DeleteWorkflowExecutionRequest(
                namespace=client.namespace,
                workflow_execution=WorkflowExecution(workflow_id=name, run_id=old.run_id),
            )
            with suppress(RPCError):  # It only keeps the user's list of workflows short.
                await client.workflow_service.delete_workflow_execution(request, **_CALL)

    async def _start(
        self, name: str, value: Mapping[str, object], policy: WorkflowIdConflictPolicy.ValueType
    ) -> None:
        client = self._client()
        request = api.StartWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_id=name,
            workflow_type=WorkflowType(name=WORKFLOW),
            task_queue=TaskQueue(name=UNSERVED),
            input=_payloads(value),
            identity=client.identity,
            request_id=str(uuid.uuid4()),
            workflow_id_conflict_policy=policy,
        )
        await client.workflow_service.start_workflow_execution(request, **_CALL)

    async def _schedule_note(self, name: str) -> list[bytes]:
        """Format 2 kept each value as the note of a Schedule."""
        try:
            found = await self._client().get_schedule_handle(name).describe(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if error.status not in (RPCStatusCode.NOT_FOUND, *REFUSED):
                raise
            return []
        return [(found.schedule.state.note or "").encode()]


def _decoded(texts: list[bytes], kind: type[T], run_id: str = "", open: bool = False) -> Log[T]:
    entries = []
    for text in texts:
        with suppress(msgspec.DecodeError):
            entries.append(msgspec.json.decode(text, type=kind))
    return Log(entries, len(entries) < len(texts), run_id, open)


def _payloads(value: Mapping[str, object]) -> Payloads:
    data = json.dumps(value).encode()
    return Payloads(payloads=[Payload(metadata={"encoding": b"json/plain"}, data=data)])
