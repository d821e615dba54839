"""Tools. They are plain data, so a workflow's input can carry them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from temporalio import workflow

from onceward.agents.results import ToolResult, invalid, result_of
from onceward.client import AsyncOncewardClient, OncewardClient, RequestOptions
from onceward.core import values
from onceward.core.callers import MAX_NOTE
from onceward.core.effects import Effect, Role, type_of
from onceward.core.errors import ConfigError, InvalidEffect
from onceward.core.identity import clean_name
from onceward.core.messages import Reach, Request
from onceward.workflows.perform import Options, caller_for, send_requests

RATIONALE = "rationale"
_ROLES = {
    Role.IDENTITY: "Names the action. Use the real value, and never make one up.",
    Role.MATERIAL: "",
    Role.WORDING: "Free text.",
}
_ONCE = "This can't be undone. It happens at most once, however often you call it."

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

    @property
    def reach(self) -> Reach:
        """The effects whose status a model that holds this tool may read."""
        bound = values.loads(self.bound)
        fixed = {field: bound[field] for field in self.identity if field in bound}
        return Reach(self.effect_type, self.scope, fixed)

    def read(self, arguments: Arguments) -> tuple[dict[str, Any], str | None]:
        """The effect's fields and the model's rationale."""
        given = (
            values.parse_input("arguments", arguments) if isinstance(arguments, str) else arguments
        )
        if not isinstance(given, Mapping):
            raise InvalidEffect("arguments", "must be a JSON object")
        for name, value in given.items():
            # A bound field is refused like any stranger, and the refusal does not give it away.
            if name not in self.parameters["properties"]:
                known = ", ".join(self.parameters["properties"])
                raise InvalidEffect(name, f"is not an argument of {self.name} ({known})")
            values.check_value(name, value)
        fields = {**given, **values.loads(self.bound)}
        rationale = fields.pop(RATIONALE, None) if self.takes_rationale else None
        return fields, str(rationale)[:MAX_NOTE] if rationale else None

    def call(
        self,
        client: OncewardClient,
        arguments: Arguments,
        *,
        wait: float = 20,
        **options: Unpack[RequestOptions],
    ) -> ToolResult:
        """Through the service."""
        try:
            fields, options = self._for_service(arguments, options)
            return result_of(
                client.submit(self.effect_type, fields, scope=self.scope, wait=wait, **options)
            )
        except InvalidEffect as error:
            return invalid(error)

    async def acall(
        self,
        client: AsyncOncewardClient,
        arguments: Arguments,
        *,
        wait: float = 20,
        **options: Unpack[RequestOptions],
    ) -> ToolResult:
        """Through the service, from asyncio."""
        try:
            fields, options = self._for_service(arguments, options)
            asking = client.submit(self.effect_type, fields, scope=self.scope, wait=wait, **options)
            return result_of(await asking)
        except InvalidEffect as error:
            return invalid(error)

    async def perform(self, arguments: Arguments, **options: Unpack[Options]) -> ToolResult:
        """In a workflow. Waits out an approval or a pause, but answers `unknown` once parked."""
        try:
            fields, rationale = self.read(arguments)
            options = {"rationale": rationale, "until_parked": True, **options}
            caller = caller_for(options, workflow.uuid4().hex, workflow.info().workflow_id)
            request = Request(self.effect_type, self.scope, values.encode_fields(fields), caller)
            [outcome] = await send_requests([request], options)
        except InvalidEffect as error:
            return invalid(error)
        return result_of(outcome)

    def _for_service(
        self, arguments: Arguments, options: RequestOptions
    ) -> tuple[dict[str, Any], RequestOptions]:
        fields, rationale = self.read(arguments)
        return fields, {"rationale": rationale, **options} if rationale else options


def effect_tool(
    model: type[Effect],
    *,
    scope: str,
    bind: Mapping[str, Any] | None = None,
    name: str | None = None,
    description: str | None = None,
) -> EffectTool:
    """A tool for one effect type. The model neither sees nor sets the scope or a bound field."""
    declared, bound = type_of(model), dict(bind or {})
    if unknown := bound.keys() - declared.roles.keys():
        raise ConfigError(f"bind: {min(unknown)} is not a field of {declared.name}")
    for field in bound.keys() & set(declared.identity):
        bound[field] = clean_name(field, bound[field])
    schema = model.model_json_schema()
    properties = {
        field: _described(part, declared.roles[field], field in declared.decimals)
        for field, part in schema["properties"].items()
        if field not in bound
    }
    if takes_rationale := RATIONALE not in declared.roles:
        properties[RATIONALE] = {"type": "string", "description": "Why, for the audit record."}
    return EffectTool(
        name=name or re.sub(r"[^A-Za-z0-9_-]", "_", declared.name)[:64],
        description=f"{description or schema.get('description') or declared.name}\n{_ONCE}",
        parameters={
            "type": "object",
            "properties": properties,
            "required": [field for field in schema.get("required", []) if field not in bound],
            "additionalProperties": False,
            **({"$defs": schema["$defs"]} if "$defs" in schema else {}),
        },
        effect_type=declared.name,
        scope=clean_name("scope", scope),
        bound=values.encode_fields(bound),
        identity=list(declared.identity),
        takes_rationale=takes_rationale,
    )


def _described(schema: dict[str, Any], role: Role, decimal: bool) -> dict[str, Any]:
    hints = [schema.get("description", ""), _ROLES[role]]
    if decimal and schema.get("type") != "array":
        # Asked for as text, since tool frameworks read numbers as floats.
        schema, hints = {"type": "string"}, [*hints, 'A decimal number, such as "180.00".']
    kept = {key: value for key, value in schema.items() if key not in ("title", "description")}
    return {**kept, "description": " ".join(filter(None, hints))} if any(hints) else kept
