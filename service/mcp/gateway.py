"""The MCP server: one conversation on standard input and output, or many over HTTP."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from functools import lru_cache
from importlib.metadata import version
from typing import Any, cast

from onceward.agents import results
from onceward.agents.backends import WAIT
from onceward.agents.tools import tool_name
from onceward.core import values
from onceward.core.errors import ConfigError, LedgerUnavailable, OncewardError, needs_extra
from onceward.core.model.callers import Caller
from onceward.service.runtime.node import Node
from onceward.service.runtime.tokens import SLOW_BODY, Tokens

with needs_extra("mcp"):
    from mcp import types
    from mcp.server import Server, ServerRequestContext
    from mcp.server.stdio import stdio_server
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
    from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
    from starlette.requests import Request
    from starlette.responses import JSONResponse
    from starlette.types import Message, Receive, Scope, Send

    from onceward.service.mcp.conversations import Conversation
    from onceward.service.mcp.proxy import UpstreamProxy

Context = ServerRequestContext[Any]
# Agreement with Host would prove nothing: a page that has rebound its name to us sets both.
_ORIGINS = TransportSecurityMiddleware(
    TransportSecuritySettings(
        validate_host=False,
        allowed_origins=[
            f"{scheme}://{host}{port}"
            for scheme in ("http", "https")
            for host in ("localhost", "127.0.0.1", "[::1]")
            for port in ("", ":*")
        ],
    )
)


async def serve_stdio(
    node: Node, scope: str, bind: Mapping[str, str], named: Collection[str], wait: float
) -> None:
    conversation = Conversation(node, scope, bind, named)
    async with (
        _open_proxy(node, patient=False) as proxy,
        node.running(),
        stdio_server() as (reading, writing),
    ):
        server = _server(proxy, lambda _: (conversation, None), wait, shared=False)
        await server.run(reading, writing, server.create_initialization_options())


class _TokenEnded(Exception):
    pass


class HttpGateway:
    """It keeps no session, so any process can answer, and each request's token says all."""

    def __init__(self, node: Node, tokens: Tokens) -> None:
        self._node, self._tokens = node, tokens
        self._conversation = lru_cache(maxsize=1024)(self._new_conversation)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # The service has other work, which an upstream that is down must not stop.
        async with _open_proxy(self._node, patient=True) as proxy:
            server = _server(proxy, _admitted, WAIT, shared=True)
            self._manager = StreamableHTTPSessionManager(server, json_response=True, stateless=True)
            ready = asyncio.Event()

            async def manage() -> None:
                async with self._manager.run():
                    ready.set()
                    await asyncio.Future()

            # In a task of its own, or its task group would wrap the errors of the whole service.
            managing = asyncio.create_task(manage())
            await ready.wait()
            try:
                yield
            finally:
                managing.cancel()
                await asyncio.wait([managing])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        status = 401
        problem = "send a valid token as 'Authorization: Bearer TOKEN'"
        if foreign := await _ORIGINS.validate_request(request):
            return await foreign(scope, receive, send)
        try:
            header = request.headers.get("authorization", "")
            if principal := await self._tokens.bearer(self._node.ledger, header):
                limits = (principal.sole_scope, (*principal.bind.items(),), principal.types)
                request.state.admitted = (self._conversation(*limits), principal.name)
                receiving = self._while_valid(header, receive)
                return await self._manager.handle_request(scope, receiving, send)
        except _TokenEnded:
            pass
        except LedgerUnavailable:
            status, problem = 503, "The ledger is unavailable. Ask again."
        except OncewardError as error:
            status, problem = 403, f"this token can't be used here: {error}"
        return await JSONResponse({"message": problem}, status)(scope, receive, send)

    def _while_valid(self, header: str, receive: Receive) -> Receive:
        """The manager reads the whole body before it answers, so a refusal can still be sent."""
        began = time.monotonic()

        async def checked() -> Message:
            message = await receive()
            whole = message["type"] == "http.request" and not message.get("more_body")
            late = whole and time.monotonic() - began > SLOW_BODY
            if late and not await self._tokens.bearer(self._node.ledger, header):
                raise _TokenEnded
            return message

        return checked

    def _new_conversation(
        self, scope: str | None, bind: tuple[tuple[str, str], ...], named: tuple[str, ...]
    ) -> Conversation:
        if scope is None:
            raise ConfigError("it must have exactly one scope; see `onceward tokens create`")
        return Conversation(self._node, scope, dict(bind), named)


def _admitted(context: Context) -> tuple[Conversation, str | None]:
    admitted: tuple[Conversation, str | None] = cast(Request, context.request).state.admitted
    return admitted


@asynccontextmanager
async def _open_proxy(node: Node, *, patient: bool) -> AsyncIterator[UpstreamProxy]:
    ours = [*(tool_name(route.effect_type.name) for route in node.routes), results.STATUS_TOOL]
    proxy = UpstreamProxy(node.config, ours)
    try:
        await proxy.open(patient=patient)
        yield proxy
    finally:
        await proxy.close()


def _server(
    proxy: UpstreamProxy,
    admitted: Callable[[Context], tuple[Conversation, str | None]],
    wait: float,
    *,
    shared: bool,
) -> Server[Any]:
    async def list_tools(context: Context, _: object) -> types.ListToolsResult:
        await proxy.catch_up()
        conversation, _ = admitted(context)
        passed = [conversation.bound.shown(tool) for _, tool in proxy.tools.values()]
        return types.ListToolsResult(tools=[*conversation.listed(), *passed])

    async def call_tool(
        context: Context, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        conversation, token = admitted(context)
        if call.name in proxy.tools or proxy.awaits(call.name):
            return await proxy.call(call.name, call.arguments, conversation.bound)
        asker = Caller(
            uuid.uuid4().hex, call_id=values.brief(f"mcp-{context.request_id}", 200), token=token
        )
        outcome = await conversation.use(call.name, call.arguments or {}, asker, wait)
        return types.CallToolResult(
            content=[types.TextContent(type="text", text=json.dumps(outcome))],
            structured_content=outcome,
            # Only this invites another try. A client that saw `unknown` as an error might retry.
            is_error=outcome["status"] == results.Status.INVALID,
        )

    handlers: dict[str, Any] = {"on_list_tools": list_tools, "on_call_tool": call_tool}
    handlers |= proxy.handlers(lambda context: admitted(context)[0].bound, shared)
    return Server("onceward", version=version("onceward"), **handlers)
