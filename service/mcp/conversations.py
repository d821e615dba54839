"""The tools of one conversation: its scope, its types and what is bound for it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from mcp import types
from msgspec.structs import replace

from onceward.agents import EffectTool, effect_tool, results
from onceward.agents.backends import ToolRequest
from onceward.agents.tools import StatusTool, Tool
from onceward.core import values
from onceward.core.errors import ConfigError, InvalidEffect
from onceward.core.messages import Inquiry
from onceward.core.model.callers import Caller
from onceward.core.model.effects import EffectType
from onceward.core.model.outcomes import Outcome
from onceward.service.mcp.bound_arguments import BoundArguments
from onceward.service.runtime.node import Node


@dataclass(frozen=True)
class _NodeBackend:
    """The tools' backend in a process that has the ledger itself."""

    node: Node
    caller: Caller
    wait: float

    async def submit(self, request: ToolRequest) -> Outcome:
        intent = self.node.routes.intent(request.effect_type, request.scope, request.fields)
        caller = replace(self.caller, rationale=request.rationale)
        return await self.node.intake.submit(intent, caller, self.wait)

    async def status(self, inquiry: Inquiry) -> Outcome | None:
        return await self.node.engine.look_up(inquiry.effect_id, inquiry.reach)


class Conversation:
    def __init__(
        self, node: Node, scope: str, bind: Mapping[str, str], named: Collection[str]
    ) -> None:
        self._node, self.tools = node, dict[str, EffectTool]()
        self.bound = BoundArguments(bind)
        declared = [node.routes[name].effect_type for name in named] or [
            # Unbound, it could act on what the binding is there to keep it from.
            route.effect_type
            for route in node.routes
            if bind.keys() <= route.effect_type.roles.keys()
        ]
        if unused := bind.keys() - {field for each in declared for field in each.roles}:
            raise ConfigError(
                f"--bind: no effect type has a field named {min(unused)}"
                + ", with the others that are bound" * (len(bind) > 1)
            )
        for each in declared:
            own = {name: _typed(each, name, it) for name, it in bind.items() if name in each.roles}
            tool = effect_tool(each.model, scope=scope, bind=own)
            if tool.name in (*self.tools, results.STATUS_TOOL):
                raise ConfigError(f"two tools would be named {tool.name}; rename {each.name}")
            self.tools[tool.name] = tool
        self._status = StatusTool([*self.tools.values()])

    def listed(self) -> list[types.Tool]:
        acting = types.ToolAnnotations(destructive_hint=True, idempotent_hint=True)
        hinted: list[tuple[Tool, types.ToolAnnotations]] = [
            *((tool, acting) for tool in self.tools.values()),
            (self._status, types.ToolAnnotations(read_only_hint=True)),
        ]
        return [
            types.Tool(
                name=it.name,
                description=it.description,
                input_schema=it.parameters,
                annotations=hints,
            )
            for it, hints in hinted
        ]

    async def use(
        self, name: str, arguments: dict[str, Any], caller: Caller, wait: float
    ) -> results.ToolResult:
        tool: Tool | None = self._status if name == self._status.name else self.tools.get(name)
        if tool is None:
            return results.invalid(InvalidEffect(name, "is not a tool"))
        return await tool.run(_NodeBackend(self._node, caller, wait), arguments)


def _typed(declared: EffectType, field: str, text: str) -> object:
    """A binding is given as text, whatever its field is."""
    textual = field in declared.identity or not declared.kinds[field] <= {int, bool, dict, list}
    return text if textual else values.parse_input(field, text)
