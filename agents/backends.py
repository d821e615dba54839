"""Where a tool's requests go: to the service, to Temporal, or into the workflow that calls it."""

import asyncio
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

from temporalio import workflow
from temporalio.client import Client

from onceward import remote
from onceward.client import AsyncOncewardClient, OncewardClient, RequestOptions, ServiceError
from onceward.core import values
from onceward.core.messages import Inquiry, Request
from onceward.core.model.identity import Subject
from onceward.core.model.outcomes import Outcome
from onceward.workflows.perform import Options, caller_for, message_of, send, status_of

WAIT = 20
"""Seconds. Outside a workflow, the model must have an answer in good time."""


@dataclass(frozen=True)
class ToolRequest:
    effect_type: str
    scope: str
    fields: dict[str, Any]
    rationale: str | None


class Backend(Protocol):
    async def submit(self, request: ToolRequest) -> Outcome:
        """The request goes on after any wait for its outcome has ended."""

    async def status(self, inquiry: Inquiry) -> Outcome | None:
        """None if the effect was never accepted, or is out of the inquiry's reach."""


@dataclass(frozen=True)
class ServiceBackend:
    """With the sync client, its coroutines block and never suspend."""

    client: OncewardClient | AsyncOncewardClient
    options: RequestOptions

    async def submit(self, request: ToolRequest) -> Outcome:
        # A body that is refused unread would look like an outage.
        values.encode_fields(request.fields)
        options: RequestOptions = {"rationale": request.rationale, "wait": WAIT, **self.options}
        reply = self.client.submit(
            request.effect_type, request.fields, scope=request.scope, **options
        )
        return reply if isinstance(reply, Outcome) else await reply

    async def status(self, inquiry: Inquiry) -> Outcome | None:
        # The service would also take the start of an id, or a reference.
        if not re.fullmatch(r"[0-9a-f]{64}", effect_id := inquiry.effect_id.strip().lower()):
            return None
        if isinstance(self.client, OncewardClient):
            found = self.client.status(effect_id)
        else:
            found = await self.client.status(effect_id)
        if found is None:
            return None
        subject = Subject(found.effect_id, found.type, found.scope, found.identity)
        return found.outcome if any(each.covers(subject) for each in inquiry.reach or ()) else None


@dataclass(frozen=True)
class TemporalBackend:
    """Each request starts a workflow, or joins the one that the same request has started."""

    client: Client
    options: Options
    request_id: str | None

    async def submit(self, request: ToolRequest) -> Outcome:
        options = _with_defaults(self.options, request)
        request_id = self.request_id or uuid.uuid4().hex
        effect = (request.effect_type, request.scope, values.encode_fields(request.fields))
        workflow_id = f"onceward-tool-{id_for(self.client, request_id, *effect)}"
        message = Request(*effect, caller_for(options, request_id, workflow_id))
        handle = await remote.start(self.client, message, {**options, "wait": None})
        wait = options.get("wait")
        seconds = wait.total_seconds() if isinstance(wait, timedelta) else wait
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT if seconds is None else seconds):
                return await remote.outcome_from(handle)
        if outcome := await self.status(Inquiry("", None, message)):
            return outcome
        raise ServiceError("no worker has accepted the request yet")

    async def status(self, inquiry: Inquiry) -> Outcome | None:
        return await remote.inquire(self.client, inquiry, self.options.get("task_queue"))


@dataclass(frozen=True)
class WorkflowBackend:
    options: Options

    async def submit(self, request: ToolRequest) -> Outcome:
        options = _with_defaults(self.options, request)
        caller = caller_for(options, workflow.uuid4().hex, workflow.info().workflow_id)
        payload = values.encode_fields(request.fields)
        message = Request(request.effect_type, request.scope, payload, caller)
        [outcome] = await send(message_of([message], options), options)
        return outcome

    async def status(self, inquiry: Inquiry) -> Outcome | None:
        return await status_of(inquiry.effect_id, inquiry.reach, self.options.get("task_queue"))


def _with_defaults(options: Options, request: ToolRequest) -> Options:
    return {"rationale": request.rationale, "until_parked": True, **options}


def id_for(client: Client, *call: object) -> str:
    """The same for the same call, unless a codec hides fields that their hash would give away."""
    if client.data_converter.payload_codec:
        return uuid.uuid4().hex
    return values.digest(ascii([*call]))[:32]
