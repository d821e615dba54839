"""The configured effects as MCP tools. A model can ask and look; it can't approve or resend."""

import json
import uuid
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import mcp.types as types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from onceward.agents import EffectTool, effect_tool, results
from onceward.core import values
from onceward.core.callers import caller_of
from onceward.core.errors import ConfigError, InvalidEffect, LedgerUnavailable
from onceward.service.node import Node

_LEDGER_DOWN = {
    "status": results.Status.UNKNOWN.value,
    "message": "The ledger is unavailable. Repeat exactly this call later, and do nothing else.",
}


def tools_of(node: Node, scope: str, bind: Mapping[str, str]) -> dict[str, EffectTool]:
    unused = set(bind)
    tools: dict[str, EffectTool] = {}
    for route in node.routes:
        own = {name: value for name, value in bind.items() if name in route.rules.effect_type.roles}
        unused -= own.keys()
        tool = effect_tool(route.model, scope=scope, bind=own)
        if tool.name in (*tools, results.STATUS_TOOL):
            raise ConfigError(f"two tools would be named {tool.name}; rename {tool.effect_type}")
        tools[tool.name] = tool
    if unused:
        raise ConfigError(f"--bind: no effect type has a field named {min(unused)}")
    return tools


async def serve(node: Node, tools: dict[str, EffectTool], wait: float) -> None:
    listed = [
        types.Tool(
            name=tool.name,
            description=tool.description,
            input_schema=tool.parameters,
            annotations=types.ToolAnnotations(destructive_hint=True, idempotent_hint=True),
        )
        for tool in tools.values()
    ]
    status = types.Tool(
        name=results.STATUS_TOOL,
        description=results.STATUS_DESCRIPTION,
        input_schema=results.STATUS_PARAMETERS,
        annotations=types.ToolAnnotations(read_only_hint=True),
    )

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[*listed, status])

    async def use(name: str, arguments: dict[str, Any], call_id: str) -> results.ToolResult:
        if name == results.STATUS_TOOL:
            effect_id = values.brief(str(arguments.get("effect_id")), 80)
            reach = [tool.reach for tool in tools.values()]
            return results.status_result(await node.engine.look_up(effect_id, reach))
        if name not in tools:
            raise InvalidEffect(name, "is not a tool")
        tool = tools[name]
        fields, rationale = tool.read(arguments)
        intent = node.routes.intent(tool.effect_type, tool.scope, fields)
        caller = caller_of(uuid.uuid4().hex, rationale=rationale, call_id=call_id)
        return results.result_of(await node.intake.submit(intent, caller, wait))

    async def call_tool(
        context: ServerRequestContext[Any], call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            told = await use(call.name, call.arguments or {}, f"mcp-{context.request_id}"[:200])
        except InvalidEffect as error:
            told = results.invalid(error)
        except LedgerUnavailable:
            told = _LEDGER_DOWN
        return types.CallToolResult(
            content=[types.TextContent(type="text", text=json.dumps(told))],
            structured_content=told,
            # Only this invites another try. A client that saw `unknown` as an error might retry.
            is_error=told["status"] == results.Status.INVALID,
        )

    server = Server(
        "onceward", version=version("onceward"), on_list_tools=list_tools, on_call_tool=call_tool
    )
    async with node.running(), stdio_server() as (reading, writing):
        await server.run(reading, writing, server.create_initialization_options())
