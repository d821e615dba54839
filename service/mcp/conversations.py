"""The tools of one conversation: its scope, its types and what is bound for it."""

from collections.abc import Collection, Mapping
from typing import Any

from mcp import types
from msgspec.structs import replace

from onceward.agents import EffectTool, effect_tool, results
from onceward.agents.tools import StatusTool
from onceward.core import values
from onceward.core.errors import ConfigError, InvalidEffect, LedgerUnavailable
from onceward.core.model.callers import Caller
from onceward.core.model.effects import EffectType
from onceward.service.mcp.binding import Binding
from onceward.service.runtime.node import Node


class Conversation:
    def __init__(
        self, node: Node, scope: str, bind: Mapping[str, str], named: Collection[str]
    ) -> None:
        self._node, self.tools = node, dict[str, EffectTool]()
        self.binding = Binding(bind)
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

    def listed(self) -> list[types.Tool]:
        acting = types.ToolAnnotations(destructive_hint=True, idempotent_hint=True)
        hinted: list[tuple[EffectTool | StatusTool, types.ToolAnnotations]] = [
            *((tool, acting) for tool in self.tools.values()),
            (StatusTool([]), types.ToolAnnotations(read_only_hint=True)),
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
        self, name: str, arguments: dict[str, Any], asker: Caller, wait: float
    ) -> results.ToolResult:
        node = self._node
        try:
            if name == results.STATUS_TOOL:
                asked = StatusTool([*self.tools.values()]).read(arguments)
                return results.status_result(
                    await node.engine.look_up(asked.effect_id, asked.reach)
                )
            if (tool := self.tools.get(name)) is None:
                raise InvalidEffect(name, "is not a tool")
            fields, rationale = tool.read(arguments)
            intent = node.routes.intent(tool.effect_type, tool.scope, fields)
            caller = replace(asker, rationale=rationale)
            return results.result_of(await node.intake.submit(intent, caller, wait))
        except InvalidEffect as error:
            return results.invalid(error)
        except LedgerUnavailable:
            return results.unreachable()


def _typed(declared: EffectType, field: str, text: str) -> object:
    """A binding is given as text, whatever its field is."""
    textual = field in declared.identity or not declared.kinds[field] <= {int, bool, dict, list}
    return text if textual else values.parse_input(field, text)
