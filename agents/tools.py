"""Tools. They are plain data, so a workflow's input can carry them."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Unpack, cast

from temporalio import activity, workflow
from temporalio.client import Client

from onceward import remote
from onceward.agents import calling, results
from onceward.agents.results import ToolResult, invalid, result_of
from onceward.client import AsyncOncewardClient, EffectStatus, OncewardClient, RequestOptions
from onceward.core import values
from onceward.core.errors import ConfigError, InvalidEffect
from onceward.core.messages import Inquiry, Reach, Request
from onceward.core.model.callers import MAX_NOTE
from onceward.core.model.fences import Fence, invisible
from onceward.core.model.identity import Subject
from onceward.workflows.perform import Options, caller_for, order_of, send, status_of

RATIONALE = "rationale"

Arguments = Mapping[str, Any] | str


@dataclass(frozen=True)
class ActivityTool:
    """A tool that runs one of your activities, which takes a `ToolCall`. It is not protected."""

    name: str
    description: str
    parameters: dict[str, Any]
    activity: str
    attempts: int = 0
    """0 retries without limit."""


@dataclass(frozen=True)
class EffectTool:
    """Made by `effect_tool`. Each way of calling it takes the model's arguments as they came."""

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
    fences: dict[str, Fence] = field(default_factory=dict)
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
            # A run that began before tools had fences has already let such a value through.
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
        fenced = name in self.fences and (value is not None or name in self.chosen)
        wanted = self.fences[name].problem(value) if fenced else None
        problems = [hidden and f"holds the invisible character {hidden}", wanted]
        return ", and ".join(filter(None, problems)) or None

    def call(
        self, client: OncewardClient, arguments: Arguments, **options: Unpack[RequestOptions]
    ) -> ToolResult:
        """Through the service."""
        try:
            fields, options = self._for_service(arguments, options)
            return result_of(client.submit(self.effect_type, fields, scope=self.scope, **options))
        except calling.TROUBLES as error:
            return calling.troubled(error)

    async def acall(
        self,
        client: AsyncOncewardClient | Client,
        arguments: Arguments,
        task_queue: str | None = None,
        **options: Unpack[RequestOptions],
    ) -> ToolResult:
        """Through the service from asyncio, or through a Temporal client and its `task_queue`."""
        if isinstance(client, Client):
            request_id = options.pop("request_id", None)
            said = cast(Options, {**options, "task_queue": task_queue})
            return await self._through(client, arguments, request_id, said)
        try:
            fields, options = self._for_service(arguments, options)
            outcome = await client.submit(self.effect_type, fields, scope=self.scope, **options)
            return result_of(outcome)
        except calling.TROUBLES as error:
            return calling.troubled(error)

    async def perform(self, arguments: Arguments, **options: Unpack[Options]) -> ToolResult:
        """In a workflow, it waits out an approval or a pause, but answers `unknown` once parked.

        In an activity, as some frameworks run their tools, it answers within `wait` (20 s).
        """
        if activity.in_activity():
            info = activity.info()
            options["task_queue"] = options.get("task_queue") or info.task_queue
            # The same on a retry of the activity, which is then told `done` as the first would be.
            asker = [info.workflow_run_id, info.activity_id, options.get("call_id"), arguments]
            request_id = values.digest(ascii([self.name, *asker]))[:32]
            return await self._through(activity.client(), arguments, request_id, options)
        try:
            fields, rationale = self.read(arguments)
            options = {"rationale": rationale, "until_parked": True, **options}
            caller = caller_for(options, workflow.uuid4().hex, workflow.info().workflow_id)
            request = Request(self.effect_type, self.scope, values.encode_fields(fields), caller)
            [outcome] = await send(order_of([request], options), options)
        except InvalidEffect as error:
            return invalid(error)
        return result_of(outcome)

    async def _through(
        self, client: Client, arguments: Arguments, request_id: str | None, options: Options
    ) -> ToolResult:
        try:
            fields, rationale = self.read(arguments)
            options = {"rationale": rationale, "until_parked": True, **options}
            asked = (self.effect_type, self.scope, values.encode_fields(fields))
            return await calling.through(client, asked, request_id, options)
        except calling.TROUBLES as error:
            return calling.troubled(error)

    def _for_service(
        self, arguments: Arguments, options: RequestOptions
    ) -> tuple[dict[str, Any], RequestOptions]:
        fields, rationale = self.read(arguments)
        values.encode_fields(fields)  # A body that is refused unread would look like an outage.
        return fields, {"rationale": rationale, "wait": calling.WAIT, **options}


@dataclass(frozen=True)
class StatusTool:
    """Made by `status_tool`, and called like the tools that it speaks for, with their options."""

    tools: list[EffectTool]
    name: str = results.STATUS_TOOL
    description: str = results.STATUS_DESCRIPTION
    parameters: dict[str, Any] = field(default_factory=lambda: deepcopy(results.STATUS_PARAMETERS))

    def read(self, arguments: Arguments) -> Inquiry:
        asked = values.brief(str(_parsed(arguments).get("effect_id")), 80)
        return Inquiry(asked, [tool.reach for tool in self.tools])

    def call(
        self, client: OncewardClient, arguments: Arguments, **_: Unpack[RequestOptions]
    ) -> ToolResult:
        try:
            asked = self.read(arguments)
            return _within(asked, client.status(_whole(asked)))
        except calling.TROUBLES as error:
            return calling.troubled(error)

    async def acall(
        self,
        client: AsyncOncewardClient | Client,
        arguments: Arguments,
        task_queue: str | None = None,
        **_: Unpack[RequestOptions],
    ) -> ToolResult:
        try:
            asked = self.read(arguments)
            if isinstance(client, Client):
                return results.status_result(await remote.inquire(client, asked, task_queue))
            return _within(asked, await client.status(_whole(asked)))
        except calling.TROUBLES as error:
            return calling.troubled(error)

    async def perform(self, arguments: Arguments, **options: Unpack[Options]) -> ToolResult:
        task_queue = options.get("task_queue")
        if activity.in_activity():
            return await self.acall(
                activity.client(), arguments, task_queue or activity.info().task_queue
            )
        try:
            asked = self.read(arguments)
        except InvalidEffect as error:
            return invalid(error)
        return results.status_result(await status_of(asked.effect_id, asked.reach, task_queue))


def status_tool(*tools: EffectTool | Iterable[EffectTool]) -> StatusTool:
    """The tool that results tell a model to call. It shows only what these tools could ask for."""
    listed = [it for each in tools for it in ([each] if isinstance(each, EffectTool) else each)]
    if not listed:
        raise ConfigError("status_tool: give it the tools whose effects it may show")
    return StatusTool(listed)


def _whole(asked: Inquiry) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", effect_id := asked.effect_id.strip().lower()):
        raise InvalidEffect("effect_id", "names no action of yours")
    return effect_id


def _within(asked: Inquiry, found: EffectStatus | None) -> ToolResult:
    subject = found and Subject(found.effect_id, found.type, found.scope, found.identity)
    allowed = subject and any(each.covers(subject) for each in asked.reach or ())
    return results.status_result(found.outcome if found and allowed else None)


def _parsed(arguments: Arguments) -> Mapping[str, Any]:
    given = values.parse_input("arguments", arguments) if isinstance(arguments, str) else arguments
    if not isinstance(given, Mapping):
        raise InvalidEffect("arguments", "must be a JSON object")
    return given


def tool_name(effect_type: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", effect_type)[:64]
