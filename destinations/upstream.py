"""Somebody else's MCP server: started or connected once, and again when it has died."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Unpack

from onceward.core.errors import OncewardError, needs_extra
from onceward.core.model.declaration import to_seconds
from onceward.core.options import Mistake, checked
from onceward.core.values import brief
from onceward.destinations import upstream_logs
from onceward.destinations._http.auth import credentials
from onceward.destinations._http.transport import MAX_REPLY_BYTES
from onceward.destinations._http.wire import NoCredentials, Reply
from onceward.destinations.mcp_options import UpstreamOptions
from onceward.destinations.secrets import Secrets
from onceward.destinations.tls import trusting

with needs_extra("mcp"):
    import anyio
    import httpx2
    from mcp import Client, StdioServerParameters, stdio_client, types
    from mcp.client.streamable_http import streamable_http_client

log = logging.getLogger("onceward.upstream")
MAX_REPLY = MAX_REPLY_BYTES
START_WITHIN = 60.0
# Over HTTP nothing says that a server has gone, so a connection this idle is tried before use.
IDLE = 1.0
CHECK_WITHIN = 5.0
# These come from what stands before a tool. The SDK gives a tool's own errors 200, 400 or 404.
_ACCESS_REFUSED = (401, 403, 429)


class UpstreamDown(OncewardError):
    """No call reached a tool."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


@dataclass
class _Connection:
    client: asyncio.Future[Client]
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    calls: int = 0
    used_at: float = 0
    suspect: bool = False
    check: asyncio.Task[None] | None = None


class Upstream:
    def __init__(
        self,
        name: str,
        *,
        cwd: Path | None = None,
        passed: Sequence[str] = (),
        **options: Unpack[UpstreamOptions],
    ) -> None:
        options = checked(UpstreamOptions, options)
        self.name, self.passed, self.timeout = name, tuple(passed), to_seconds(options["timeout"])
        self._command, self._env, self._cwd = options["command"], dict(options["env"]), cwd
        self._url, self._headers = options["url"], dict(options["headers"])
        if bool(self._command) == bool(self._url):
            raise Mistake("command", "give either a command or a url")
        if (self._url and self._env) or (self._command and (self._headers or options["auth"])):
            raise Mistake("env goes with a command, and headers and auth with a url")
        self._auth = credentials(options["auth"], None)
        self.secrets = Secrets()
        self.secrets.keep(self._auth.secrets if self._auth else (), self._headers | self._env)
        self._current: _Connection | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def connected(self, *, checked: bool = False) -> AsyncIterator[Client]:
        """With `checked`, it has just answered, so a death between calls puts nothing in doubt."""
        clock, connection = asyncio.get_running_loop().time, await self._connect()
        idle = self._url and clock() > connection.used_at + IDLE
        if (checked or idle or connection.suspect) and not await self._answers(connection):
            connection = await self._connect()
        connection.calls += 1
        try:
            yield connection.client.result()
        except BaseException as error:  # A caller's timeout arrives as a cancellation.
            if down := _down_cause(error):
                raise down from None
            connection.suspect = True
            raise
        else:
            connection.used_at = clock()
        finally:
            connection.calls -= 1

    async def tools(self) -> dict[str, types.Tool]:
        try:
            async with asyncio.timeout(START_WITHIN), self.connected() as client:
                found = await listed(client, "tools") if client.server_capabilities.tools else []
        except UpstreamDown:
            raise
        except Exception as error:
            raise UpstreamDown(
                f"{self.name} did not list its tools: {self.explain(error)}"
            ) from None
        return {tool.name: tool for tool in found}

    async def close(self) -> None:
        if self._current:
            self._current.ended.set()
            if not self._current.client.done():
                for task in self._tasks:
                    task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        if self._auth:
            await self._auth.close()

    def explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return brief(self.secrets.scrub(f"{type(error).__name__} {error}".strip()), 300)

    async def _answers(self, connection: _Connection) -> bool:
        # The check outlasts its caller, or callers with little time would never find a hang.
        if connection.check is None or connection.check.done():
            connection.check = asyncio.create_task(self._check(connection), context=Context())
            connection.check.add_done_callback(lambda it: it.cancelled() or it.exception())
        await asyncio.shield(connection.check)
        return not connection.ended.is_set()

    async def _check(self, connection: _Connection) -> None:
        client = connection.client.result()
        offered = client.server_capabilities
        other = client.list_resources if offered.resources else client.list_prompts
        try:
            async with asyncio.timeout(CHECK_WITHIN):
                await (client.list_tools if offered.tools else other)()
            connection.suspect = False
        except Exception as error:
            if down := _down_cause(error):
                raise down from None
            # To stop one that is only busy would put its other calls in doubt.
            if connection.calls and not connection.ended.is_set():
                raise UpstreamDown(f"{self.name} is busy") from None
            connection.ended.set()

    async def _connect(self) -> _Connection:
        if self._current is None or self._current.ended.is_set():
            self._current = _Connection(asyncio.get_running_loop().create_future())
            self._current.client.add_done_callback(lambda it: it.exception())
            # In a task of its own: the SDK's connection must end in the task that began it.
            task = asyncio.create_task(self._keep_open(self._current), context=Context())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        connection = self._current
        await asyncio.shield(connection.client)
        return connection

    async def _keep_open(self, connection: _Connection) -> None:
        why, down = "it was stopped", None
        try:
            transport = self._streams_until_closed(connection.ended)
            async with (
                asyncio.timeout(START_WITHIN) as starting,
                Client(transport, cache=None, validate_tool_results=False) as client,
            ):
                if self._url and client.server_capabilities.tools:
                    await listed(client, "tools")  # The SDK learns which arguments go in headers.
                starting.reschedule(None)
                connection.used_at = asyncio.get_running_loop().time()
                connection.client.set_result(client)
                await connection.ended.wait()
        except Exception as error:
            down = _down_cause(error)
            why = self.explain(down or error)
            log.warning("the upstream %s failed: %s", self.name, why)
        finally:
            connection.ended.set()
            if not connection.client.done():
                connection.client.set_exception(
                    down or UpstreamDown(f"{self.name} can't be reached: {why}")
                )

    @asynccontextmanager
    async def _streams_until_closed(self, ended: asyncio.Event) -> AsyncIterator[Any]:
        """The SDK's streams, with word of their end."""
        async with self._streams() as (incoming, outgoing), anyio.create_task_group() as tasks:
            passing, passed = anyio.create_memory_object_stream[Any](0)

            async def relay() -> None:
                with passing, suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                    async for message in incoming:
                        await passing.send(message)
                ended.set()

            tasks.start_soon(relay)
            yield passed, outgoing
            tasks.cancel_scope.cancel()

    @asynccontextmanager
    async def _streams(self) -> AsyncIterator[Any]:
        upstream_logs.filter_sdk()
        if self._url:
            hooks: dict[str, Any] = {"request": [self._authorize], "response": [self._check_status]}
            async with (
                # The SDK would follow a 307 by posting the call a second time.
                httpx2.AsyncClient(
                    headers=self._headers,
                    timeout=None,
                    max_redirects=0,
                    event_hooks=hooks,
                    verify=trusting(),
                ) as http,
                streamable_http_client(
                    self._url,
                    http_client=http,
                    max_sse_event_size=MAX_REPLY,
                    # One call's broken socket must not put the others in doubt.
                    keep_open_on_network_error=True,
                ) as streams,
            ):
                yield streams
        else:
            program, *arguments = self._command
            server = StdioServerParameters(
                command=program, args=arguments, env=self._env, cwd=self._cwd
            )
            with upstream_logs.standard_error(self.secrets) as errors:
                async with stdio_client(server, errors) as streams:
                    yield streams

    async def _authorize(self, request: httpx2.Request) -> None:
        if self._auth is None:
            return
        try:
            headers = await self._auth.headers()
        except NoCredentials as error:
            _fail_request(request, UpstreamDown(f"{self.name} has {error}"))
        self.secrets.note(headers)
        request.headers.update(headers)

    async def _check_status(self, response: httpx2.Response) -> None:
        """The SDK would report a refusal as an internal error, with no status or headers."""
        status, request = response.status_code, response.request
        if status == 401 and self._auth:
            self._auth.refused()
        # An older server may refuse that method in any way, and the SDK then tries another.
        if status in _ACCESS_REFUSED and request.headers.get("mcp-method") != "server/discover":
            reply = Reply(status, dict(response.headers), b"")
            challenge = self.secrets.scrub(reply.headers.get("www-authenticate", ""))
            why = brief(f"{self.name} answered HTTP {status} {challenge}".strip())
            _fail_request(request, UpstreamDown(why, reply.retry_after))


async def listed(client: Client, what: str) -> list[Any]:
    """Every page. An empty cursor is a cursor too, though to older servers it means the first."""
    found: dict[str, Any] = {}
    cursor, asked = None, set[str | None]()
    while cursor not in asked:
        asked.add(cursor)
        page = await getattr(client, f"list_{what}")(cursor=cursor)
        found |= {it.model_dump_json(): it for it in getattr(page, what)}
        cursor = page.next_cursor
    return [*found.values()]


def _fail_request(request: httpx2.Request, down: UpstreamDown) -> NoReturn:
    """The SDK fails this one request, and its caller finds the cause with `_down_cause`."""
    # A GET may be resuming the answer of a call that has acted.
    cause = down if request.method == "POST" else None
    raise httpx2.RequestError(str(down)) from cause


def _down_cause(error: BaseException | None) -> UpstreamDown | None:
    while error is not None and not isinstance(error, UpstreamDown):
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    return error
