"""A tool's call from outside a workflow, which must give the model an answer in good time."""

import asyncio
import uuid
from contextlib import suppress
from datetime import timedelta

from temporalio.client import Client, WorkflowFailureError
from temporalio.service import RPCError, RPCStatusCode

from onceward import remote
from onceward.agents import results
from onceward.client import ServiceError
from onceward.core import values
from onceward.core.errors import InvalidEffect
from onceward.core.messages import Inquiry, Request
from onceward.workflows.perform import Options, caller_for

WAIT = 20
TROUBLES = (InvalidEffect, ServiceError, RPCError, WorkflowFailureError)
_MISCONFIGURED = (
    RPCStatusCode.UNAUTHENTICATED,
    RPCStatusCode.PERMISSION_DENIED,
    RPCStatusCode.NOT_FOUND,
    RPCStatusCode.INVALID_ARGUMENT,
)


async def through(
    client: Client, asked: tuple[str, str, str], request_id: str | None, options: Options
) -> results.ToolResult:
    """`asked` is a type, a scope and a payload. The workflow that sends it outlasts the wait."""
    request_id, wait = request_id or uuid.uuid4().hex, options.get("wait")
    seconds = wait.total_seconds() if isinstance(wait, timedelta) else wait
    name = values.digest(ascii([request_id, *asked]))[:32]
    request = Request(*asked, caller_for(options, request_id, f"onceward-tool-{name}"))
    handle = await remote.start(client, request, {**options, "wait": None})
    with suppress(TimeoutError):
        async with asyncio.timeout(WAIT if seconds is None else seconds):
            return results.result_of(await remote.outcome_from(handle))
    told = await remote.inquire(client, Inquiry("", None, request), options.get("task_queue"))
    return results.result_of(told) if told else results.unreachable()


def troubled(error: Exception) -> results.ToolResult:
    """An outage is for the model to wait out. A wrong token or address is for the host to mend."""
    if isinstance(error, InvalidEffect):
        return results.invalid(error)
    if isinstance(error, ServiceError) and error.status in (401, 403, 404, 405):
        raise error
    if isinstance(error, RPCError) and error.status in _MISCONFIGURED:
        raise error
    return results.unreachable()
