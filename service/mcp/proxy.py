"""What goes through to upstreams unguarded: the passed tools, resources and prompts."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from pydantic import BaseModel

from onceward.core.errors import ConfigError
from onceward.destinations.mcp import McpDestination
from onceward.destinations.secrets import Secrets
from onceward.destinations.tables import suggest
from onceward.destinations.upstream import MAX_REPLY, Upstream, UpstreamDown, listed
from onceward.service.config import Config
from onceward.service.mcp.bound_arguments import BoundArguments

log = logging.getLogger("onceward.upstream")
T = TypeVar("T")
MEET_WITHIN = 5.0


class UpstreamProxy:
    def __init__(self, config: Config, taken: Collection[str]) -> None:
        self._config, self._taken = config, taken
        self.upstreams = [*config.upstreams.values()]
        self.tools: dict[str, tuple[Upstream, types.Tool]] = {}
        self._offering: dict[str, list[Upstream]] = {"resources": [], "prompts": []}
        self._unmet = [*self.upstreams]

    async def open(self, *, patient: bool) -> None:
        """Refuse a file that its upstreams no longer fit. If `patient`, one may be met later."""
        for upstream in [*self._unmet]:
            try:
                await self._meet(upstream)
            except UpstreamDown as error:
                if not patient:
                    raise
                log.warning("%s", error)

    async def catch_up(self) -> None:
        """Meet those that were down at the start. Their troubles must not hide the other tools."""
        for upstream in [*self._unmet]:
            try:
                async with asyncio.timeout(MEET_WITHIN):
                    await self._meet(upstream)
            except (UpstreamDown, ConfigError, TimeoutError) as error:
                log.warning("%s", str(error) or f"{upstream.name} is still starting")

    def awaits(self, name: str) -> bool:
        return name not in self._taken and any(name in it.passed for it in self._unmet)

    async def _meet(self, upstream: Upstream) -> None:
        offered, where = await upstream.tools(), f"upstreams.{upstream.name}.pass"
        async with upstream.connected() as client:
            capabilities = client.server_capabilities
        if upstream not in self._unmet:  # Another request has met it meanwhile.
            return
        for name in upstream.passed:
            _check(where, offered, name, None)
            if name in (*self.tools, *self._taken):
                raise ConfigError(f"{where}: two tools would be named {name}")
        for to in dict.fromkeys(self._config.routes.values()):
            if isinstance(to, McpDestination) and to.upstream is upstream:
                for name, arguments in to.calls():
                    _check(f"destinations.{to.name}", offered, name, arguments)
        self._unmet.remove(upstream)
        self.tools |= {name: (upstream, offered[name]) for name in upstream.passed}
        for kind, offering in self._offering.items():
            if getattr(capabilities, kind):
                offering.append(upstream)

    async def close(self) -> None:
        for upstream in self.upstreams:
            await upstream.close()

    async def call(
        self, name: str, arguments: dict[str, Any] | None, bound: BoundArguments
    ) -> types.CallToolResult:
        try:
            if name not in self.tools:
                await self.catch_up()
            if name not in self.tools:
                raise _Unanswered(f"Nothing was done: the server of {name} can't be used now.")
            upstream, tool = self.tools[name]
            filled = bound.filled(arguments, tool.input_schema)
            return await _ask(upstream, lambda it: it.session.call_tool(name, filled))
        except _Unanswered as error:
            return types.CallToolResult(
                content=[types.TextContent(type="text", text=error.message)], is_error=True
            )

    def handlers(self, bound_of: Callable[[Any], BoundArguments], shared: bool) -> dict[str, Any]:
        """Only for what some upstream offers. Each page of a list is fetched, and given as one.

        Where conversations share the process, a bound one gets no resources: nothing says whose
        data a URI reaches.
        """

        def offering(kind: str, context: object) -> list[Upstream]:
            hidden = shared and kind == "resources" and bound_of(context)
            return [] if hidden else self._offering[kind]

        def listing(kind: str, what: str, result: Any) -> Any:
            async def handle(context: object, *_: object) -> Any:
                found = []
                for upstream in offering(kind, context):
                    found += await _ask(upstream, partial(listed, what=what))
                return result(**{what: found})

            return handle

        def fetching(
            kind: str, fetch: Callable[[Client, Any, BoundArguments], Awaitable[Any]]
        ) -> Any:
            async def handle(context: object, asked: Any) -> Any:
                if not (upstreams := offering(kind, context)):
                    raise MCPError(types.INVALID_PARAMS, f"This token has no {kind}.")
                (*others, last), bound = upstreams, bound_of(context)
                for upstream in others:
                    with suppress(MCPError):
                        return await _ask(upstream, lambda it: fetch(it, asked, bound))
                return await _ask(last, lambda it: fetch(it, asked, bound))

            return handle

        offered = {
            "resources": {
                "on_list_resources": listing("resources", "resources", types.ListResourcesResult),
                "on_list_resource_templates": listing(
                    "resources", "resource_templates", types.ListResourceTemplatesResult
                ),
                "on_read_resource": fetching(
                    "resources", lambda it, asked, _: it.read_resource(asked.uri)
                ),
            },
            "prompts": {
                "on_list_prompts": listing("prompts", "prompts", types.ListPromptsResult),
                "on_get_prompt": fetching("prompts", _prompt),
            },
        }
        return {
            name: it
            for kind in offered
            if self._offering[kind]
            for name, it in offered[kind].items()
        }


async def _prompt(
    client: Client, asked: types.GetPromptRequestParams, bound: BoundArguments
) -> types.GetPromptResult:
    prompts = await listed(client, "prompts") if bound else []
    names = [each.name for it in prompts if it.name == asked.name for each in it.arguments or ()]
    return await client.get_prompt(asked.name, bound.filled(asked.arguments, {"required": names}))


class _Unanswered(MCPError):
    def __init__(self, message: str) -> None:
        super().__init__(types.INTERNAL_ERROR, message)


async def _ask(upstream: Upstream, ask: Callable[[Client], Awaitable[T]]) -> T:
    """The upstream's own errors are raised as they came, but for its secrets."""
    try:
        async with asyncio.timeout(upstream.timeout), upstream.connected() as client:
            answer = await ask(client)
    except UpstreamDown as error:
        raise _Unanswered(f"Nothing was done: {error}") from None
    except Exception as error:
        # Not by its code, which servers also use for errors of their own.
        lost = isinstance(error, ConnectionClosedError | SessionNotFoundError)
        if isinstance(error, MCPError) and not lost:
            said, data = upstream.secrets.scrub_json([error.error.message, error.error.data])
            raise MCPError(error.error.code, said, data) from None
        raise _Unanswered(f"{upstream.name} gave no answer ({upstream.explain(error)}).") from None
    if isinstance(answer, BaseModel) and len(answer.model_dump_json()) > MAX_REPLY:
        raise _Unanswered(f"The answer is larger than {MAX_REPLY >> 20} MiB. Ask for less.")
    await asyncio.to_thread(_scrub, answer, upstream.secrets)  # Megabytes take seconds.
    return answer


def _scrub(part: object, secrets: Secrets) -> None:
    """Only what is there to be read. A name or a URI must work when it comes back."""
    if isinstance(part, list):
        for each in part:
            _scrub(each, secrets)
    elif isinstance(part, BaseModel):
        for name, value in part:
            if value and name in ("text", "description", "structured_content", "meta"):
                setattr(part, name, secrets.scrub_json(value))
            else:
                _scrub(value, secrets)


def _check(
    where: str, offered: Mapping[str, types.Tool], name: str, given: set[str] | None
) -> None:
    if name not in offered:
        raise ConfigError(f"{where}: the upstream has no tool {name}; {suggest(name, offered)}")
    schema = offered[name].input_schema
    if given is None:
        return
    if missing := set(schema.get("required", ())) - given:
        raise ConfigError(f"{where}: the tool {name} needs the argument {min(missing)}")
    unknown = given - schema.get("properties", {}).keys()
    if unknown and "properties" in schema and not schema.get("additionalProperties"):
        raise ConfigError(f"{where}: the tool {name} takes no argument {min(unknown)}")
