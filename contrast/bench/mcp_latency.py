"""What a passed MCP tool gains over a call straight to its server."""

import json
import sys
from contextlib import AsyncExitStack
from functools import partial
from statistics import median
from typing import Any

from onceward import OncewardError
from onceward.contrast.bench.costs import Costs
from onceward.contrast.bench.rig import timings
from onceward.contrast.stage import Stage
from onceward.core.errors import needs_extra
from onceward.core.model.principals import Principal
from onceward.local.processes import free_port
from onceward.operations import named_tokens

WARM_UP = 20
UPSTREAM = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("echo", log_level="WARNING")

@server.tool()
async def echo(text: str) -> str:
    return text

server.run()
"""


async def mcp(stage: Stage, quick: bool) -> Costs:
    """One call at a time, the three ways in turn. The upstream is on standard input and output."""
    with needs_extra("mcp"):
        import httpx2
        from mcp import Client, StdioServerParameters
        from mcp.client.streamable_http import streamable_http_client

    (script := stage.folder / "echo.py").write_text(UPSTREAM)
    config = (
        f'[upstreams.echo]\ncommand = {json.dumps([sys.executable, str(script)])}\npass = ["echo"]'
    )
    port, queue = free_port(), stage.queue("mcp")
    await stage.serve(config, stage.ledger_url, queue, port)
    env = stage.environment(stage.ledger_url, queue)

    def python(*arguments: str) -> StdioServerParameters:
        return StdioServerParameters(
            command=sys.executable, args=[*arguments], env=env, cwd=stage.folder
        )

    token, _ = await named_tokens.create(
        stage.operator(queue), Principal("bench", scopes=("bench",)), None
    )
    async with AsyncExitStack() as stack:
        http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60)
        await stack.enter_async_context(http)
        ways: dict[str, Any] = {
            "directly": python(str(script)),
            "on stdio": python("-m", "onceward.cli", "mcp", "--scope", "bench"),
            "through /mcp": streamable_http_client(
                f"http://127.0.0.1:{port}/mcp", http_client=http
            ),
        }
        clients = {way: await stack.enter_async_context(Client(it)) for way, it in ways.items()}

        async def echo(way: str) -> None:
            result = await clients[way].call_tool("echo", {"text": way})
            if result.structured_content != {"result": way}:
                raise OncewardError(f"a call {way} was answered with {result.content}")

        rounds = WARM_UP + (100 if quick else 500)
        times = await timings(rounds, {way: partial(echo, way) for way in ways})
    medians = {way: median(each[WARM_UP:]) for way, each in times.items()}
    direct = medians.pop("directly")
    return {"an MCP tool called directly, ms": round(direct, 1)} | {
        f"added to a passed tool {way}, ms": round(it - direct, 1) for way, it in medians.items()
    }
