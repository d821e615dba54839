"""Tools. They are plain data, so a workflow's input can carry them."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Unpack, cast

from temporalio import activity, workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.service import RPCError, RPCStatusCode

from onceward.agents import results
from onceward.agents.backends import (
    Backend,
    ServiceBackend,
    TemporalBackend,
    ToolRequest,
    WorkflowBackend,
    id_for,
)
from onceward.agents.results import ToolResult
from onceward.client import AsyncOncewardClient, OncewardClient, RequestOptions, ServiceError
from onceward.core import values
from onceward.core.errors import ConfigError, InvalidEffect, LedgerUnavailable
from onceward.core.messages import Inquiry, Reach
from onceward.core.model.callers import MAX_NOTE
from onceward.core.model.constraints import Constraint, invisible
from onceward.workflows.perform import Options

RATIONALE = "rationale"

Arguments = Mapping[str, Any] | str

_MISCONFIGURED = (
    RPCStatusCode.UNAUTHENTICATED,
    RPCStatusCode.PERMISSION_DENIED,
    RPCStatusCode.NOT_FOUND,
    RPCStatusCode.INVALID_ARGUMENT,
)


@dataclass(frozen=True)
class ActivityTool:
    """A tool that runs one of your activities, which takes a `ToolCall`. It is not protected."""

    name: str
    description: str
    parameters: dict[str, Any]
    activity: str
    attempts: int = 0
    """0 retries without limit."""


class Tool(ABC):
    """Each way of calling it takes the model's arguments as they came, and picks a backend."""

    name: str
    description: str
    parameters: dict[str, Any]

    def call(
        self, client: OncewardClient, arguments: Arguments, **options: Unpack[RequestOptions]
    ) -> ToolResult:
        """Through the service."""
        # Nothing suspends, so this needs no event loop, and works in a thread that has one.
        try:
            self.run(ServiceBackend(client, options), arguments).send(None)
        except StopIteration as finished:
            return cast(ToolResult, finished.value)
        raise TypeError("call needs a OncewardClient; use acall with an async client")

    async def acall(
        self,
        client: AsyncOncewardClient | Client,
        arguments: Arguments,
        task_queue: str | None = None,
        **options: Unpack[RequestOptions],
    ) -> ToolResult:
        """Through the service from asyncio, or through a Temporal client and its `task_queue`."""
        if not isinstance(client, Client):
            return await self.run(ServiceBackend(client, options), arguments)
        request_id = options.pop("request_id", None)
        on_queue = cast(Options, {**options, "task_queue": task_queue})
        return await self.run(TemporalBackend(client, on_queue, request_id), arguments)

    async def perform(self, arguments: Arguments, **options: Unpack[Options]) -> ToolResult:
        """In a workflow, it waits out an approval or a pause, but answers `unknown` once parked.

        In an activity, as some frameworks run their tools, it answers within `wait` (20 s).
        """
        if not activity.in_activity():
            return await self.run(WorkflowBackend(options), arguments)
        info = activity.info()
        options["task_queue"] = options.get("task_queue") or info.task_queue
        # The same on a retry of the activity, which is then told `done` as the first would be.
        call = [info.workflow_run_id, info.activity_id, options.get("call_id"), arguments]
        request_id = id_for(activity.client(), self.name, *call)
        return await self.run(TemporalBackend(activity.client(), options, request_id), arguments)

    async def run(self, backend: Backend, arguments: Arguments) -> ToolResult:
        """An outage is for the model to wait out. A wrong token or address is for the host."""
        try:
            return await self._run(backend, arguments)
        except InvalidEffect as error:
            return results.invalid(error)
        except (ServiceError, RPCError, WorkflowFailureError, LedgerUnavailable) as error:
            if _is_misconfiguration(error):
                raise
            return results.unreachable()

    @abstractmethod
    async def _run(self, backend: Backend, arguments: Arguments) -> ToolResult: ...


@dataclass(frozen=True)
class EffectTool(Tool):
    """Made by `effect_tool`."""

    name: str
    description: str
    parameters: dict[str, Any]
    effect_type: str
    scope: str
    bound: str
    """The host's fields as JSON text, which no converter can round."""
    identity: list[str]
    takes_rationale: bool
    fixed: dict[str, str] = field(default_factory=dict)
    """The bound part of the identity, as the ledger spells it."""
    constraints: dict[str, Constraint] = field(default_factory=dict)
    omissible: list[str] = field(default_factory=list)
    """Arguments for which null means that they were left out."""
    chosen: list[str] = field(default_factory=list)
    """Arguments that must be one of the host's choices, which a default or null could get round."""

    @property
    def reach(self) -> Reach:
        """The effects whose status a model that holds this tool may read."""
        bound = values.loads(self.bound)
        fixed = {field: bound[field] for field in self.identity if field in bound}
        return Reach(self.effect_type, self.scope, fixed | self.fixed)

    def read(self, arguments: Arguments) -> tuple[dict[str, Any], str | None]:
        """The effect's fields and the model's rationale."""
        given = {
            name: value
            for name, value in _parsed(arguments).items()
            if value is not None or name not in self.omissible
        }
        for name, value in (dict.fromkeys(self.chosen) | given).items():
            # A bound field is refused like any stranger, and the refusal does not give it away.
            if name not in self.parameters["properties"]:
                known = ", ".join(self.parameters["properties"])
                raise InvalidEffect(name, f"is not an argument of {self.name} ({known})")
            values.check_value(name, value)
            # A run that began before tools had constraints has already let such a value through.
            problem = self._problem(name, value)
            if problem and (not workflow.in_workflow() or workflow.patched("onceward-fence")):
                raise InvalidEffect(name, problem)
        fields = {**given, **values.loads(self.bound)}
        rationale = fields.pop(RATIONALE, None) if self.takes_rationale else None
        return fields, str(rationale)[:MAX_NOTE] if rationale else None

    def _problem(self, name: str, value: object) -> str | None:
        hidden = None
        if name in self.identity and isinstance(value, str):
            value = unicodedata.normalize("NFC", value).strip()
            hidden = invisible(value)
        constrained = name in self.constraints and (value is not None or name in self.chosen)
        wanted = self.constraints[name].problem(value) if constrained else None
        problems = [hidden and f"holds the invisible character {hidden}", wanted]
        return ", and ".join(filter(None, problems)) or None

    async def _run(self, backend: Backend, arguments: Arguments) -> ToolResult:
        fields, rationale = self.read(arguments)
        request = ToolRequest(self.effect_type, self.scope, fields, rationale)
        return results.result_of(await backend.submit(request))


@dataclass(frozen=True)
class StatusTool(Tool):
    """Made by `status_tool`, and called like the tools that it speaks for, with their options."""

    tools: list[EffectTool]
    name: str = results.STATUS_TOOL
    description: str = results.STATUS_DESCRIPTION
    parameters: dict[str, Any] = field(default_factory=lambda: deepcopy(results.STATUS_PARAMETERS))

    def read(self, arguments: Arguments) -> Inquiry:
        asked = values.brief(str(_parsed(arguments).get("effect_id")), 80)
        return Inquiry(asked, [tool.reach for tool in self.tools])

    async def _run(self, backend: Backend, arguments: Arguments) -> ToolResult:
        return results.status_result(await backend.status(self.read(arguments)))


def status_tool(*tools: EffectTool | Iterable[EffectTool]) -> StatusTool:
    """The tool that results tell a model to call. It shows only what these tools could ask for."""
    listed = [it for each in tools for it in ([each] if isinstance(each, EffectTool) else each)]
    if not listed:
        raise ConfigError("status_tool: give it the tools whose effects it may show")
    return StatusTool(listed)


def _is_misconfiguration(error: Exception) -> bool:
    if isinstance(error, ServiceError):
        return error.status in (401, 403, 404, 405)
    return isinstance(error, RPCError) and error.status in _MISCONFIGURED


def _parsed(arguments: Arguments) -> Mapping[str, Any]:
    given = values.parse_input("arguments", arguments) if isinstance(arguments, str) else arguments
    if not isinstance(given, Mapping):
        raise InvalidEffect("arguments", "must be a JSON object")
    return given


def tool_name(effect_type: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", effect_type)[:64]
