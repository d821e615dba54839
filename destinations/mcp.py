"""A tool of somebody else's MCP server, as a destination."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Unpack

from onceward.core import values
from onceward.core.errors import needs_extra
from onceward.core.model.answers import (
    Ambiguous,
    Answer,
    Indeterminate,
    NotSent,
    Ok,
    Present,
    ProbeResult,
    Rejected,
)
from onceward.core.model.declaration import common_options
from onceward.core.model.effects import Effect, type_of
from onceward.core.options import Mistake, checked
from onceward.core.values import brief
from onceward.destinations._http import templates
from onceward.destinations._http.replies import Reader
from onceward.destinations._http.transport import Stop
from onceward.destinations.base import Destination, Outbound
from onceward.destinations.mcp_options import McpOptions
from onceward.destinations.tool_results import ToolResult
from onceward.destinations.upstream import Upstream, UpstreamDown

with needs_extra("mcp"):
    from jsonschema import Draft202012Validator, validators
    from mcp import MCPError, types
    from referencing import Registry


class McpDestination(Destination):
    """The options are in docs/reference/destinations.md."""

    watched = False

    def __init__(
        self, name: str, upstream: Upstream, tool: str, **options: Unpack[McpOptions]
    ) -> None:
        options = checked(McpOptions, options)
        arguments, probe = options["arguments"], options["probe"]
        super().__init__(name, probes=probe is not None, **common_options(options))
        declared = self.declaration
        self.upstream, self.tool, self._known_secrets = upstream, tool, upstream.secrets
        self.reader = Reader(options["replies"], options["id_field"], declared.progress)
        self.id_field, self.declares_id = self.reader.id_field, self.reader.needs_id
        self._arguments, self._probe = arguments, probe
        self._decimals_as_text = options["decimals"] == "string"
        self._sent = set(arguments or ())
        if tool in upstream.passed:
            raise Mistake("tool", f"{tool} is also in its upstream's pass, where nothing guards it")
        if probe and probe.tool == tool:
            raise Mistake("probe", f"{tool} is the tool that acts, so each look would repeat it")
        if any(rule.status or rule.headers for rule in self.reader.rules):
            raise Mistake("replies", "a tool's result has no status; use where, has or contains")
        if (probe or declared.key_window) and "reference" not in templates.placeholders(arguments):
            raise Mistake("arguments", "a probe or a key needs {reference} in one of them")
        if probe and not probe.proves_absence and (declared.settle_within or declared.probe_first):
            raise Mistake(
                "probe",
                "settle_within and probe_first need one that can prove absence; give it "
                'items, and has_more or next_page = "none"',
            )

    def check(self, model: type[Effect]) -> None:
        declared = type_of(model)
        used = templates.placeholders([self._arguments, self._probe and self._probe.arguments])
        templates.check_placeholders(used, declared)
        self._sent = set(declared.roles if self._arguments is None else self._arguments)

    def calls(self) -> list[tuple[str, set[str]]]:
        """Each tool that it uses, with the names of its arguments."""
        probing = [(probe.tool, set(probe.arguments or ()))] if (probe := self._probe) else []
        return [(self.tool, self._sent), *probing]

    async def send(self, outbound: Outbound) -> Answer:
        begun, arguments = False, self._filled(self._arguments, outbound)
        try:
            async with (
                # A call that began at the last moment would only end in doubt.
                asyncio.timeout(outbound.remaining / 2) as limit,
                self.upstream.connected(checked=True) as client,
            ):
                if outbound.remaining <= 0:
                    raise UpstreamDown("the claim expired")
                limit.reschedule(asyncio.get_running_loop().time() + outbound.remaining)
                begun = True
                # The session's own call, since the client's would repeat some refused ones.
                result = await client.session.call_tool(
                    self.tool, arguments, allow_input_required=True
                )
        except UpstreamDown as error:
            return NotSent(str(error), error.retry_after)
        except Exception as error:
            if begun and isinstance(error, MCPError):
                return await self._after_error(error, arguments, outbound.remaining / 2)
            reason = self.upstream.explain(error)
            return Ambiguous(reason) if begun else NotSent(reason)
        if isinstance(result, types.CallToolResult):
            try:
                return self._classify(ToolResult(result, self.upstream.secrets), arguments)
            except Stop as error:
                return Ambiguous(str(error))
        # With no state to carry, it would begin anew when answered, so it can't have acted yet.
        why = f"{self.tool} asks for input, which nobody here can give"
        return Rejected(why) if result.request_state is None else Ambiguous(why)

    async def _after_error(
        self, error: MCPError, arguments: dict[str, Any], allowed: float
    ) -> Answer:
        why = self.upstream.explain(error)
        if error.code == types.URL_ELICITATION_REQUIRED:  # The older way to ask for input.
            return Rejected(why)
        # The SDK also gives this code when a handler fails after it has acted, so the server's
        # own list of tools must bear it out.
        if error.code == types.INVALID_PARAMS:
            with suppress(Exception):
                tools = await asyncio.wait_for(self.upstream.tools(), allowed)
                if self.tool not in tools:
                    return NotSent(why)
                if _forbids(tools[self.tool], arguments):
                    return Rejected(why)
        return Ambiguous(why)

    def _classify(self, result: ToolResult, arguments: dict[str, Any]) -> Answer:
        parts, progress = result.parts(self.reader.rules), self.declaration.progress
        for rule in self.reader.rules:  # A tool may quote its arguments, and a model wrote those.
            if rule.contains and _quotes(arguments, rule.contains) and any(map(rule.holds, parts)):
                return Ambiguous(brief(f"{self.tool} may only be quoting its arguments: {result}"))
        kept = result.kept(progress.field if progress else None)
        answer = self.reader.answer(parts, kept, lambda: f"{self.tool} said: {result}")
        return self.without_secrets(answer) if isinstance(answer, Ok) else answer

    async def probe(self, outbound: Outbound) -> ProbeResult:
        if (probe := self._probe) is None:
            return await super().probe(outbound)
        arguments = self._filled(probe.arguments or {}, outbound)
        try:
            async with self.upstream.connected() as client:
                result = await client.session.call_tool(probe.tool, arguments)
            read = ToolResult(result, self.upstream.secrets)
        except Stop as error:
            return Indeterminate(str(error))
        except Exception as error:
            return Indeterminate(self.upstream.explain(error))
        seen = probe.probe_result(read, arguments, outbound.reference, self.reader)
        if isinstance(seen, Present):
            return Present(tuple(map(self.without_secrets, seen.matches)), seen.complete)
        return seen

    async def close(self) -> None:
        await self.upstream.close()

    def _filled(self, template: Mapping[str, Any] | None, outbound: Outbound) -> dict[str, Any]:
        fields = templates.fields_of(outbound, decimals_as_text=self._decimals_as_text)
        known = fields | templates.built_in(outbound)
        filled = fields if template is None else templates.fill_body(template, known)
        # The SDK writes no decimals. A number that a float would round goes as text.
        return dict(values.plain(values.dumps(filled)))


def _forbids(tool: types.Tool, arguments: dict[str, Any]) -> bool:
    """A server must validate its input. It may convert a type, though, and then go on."""
    kind = validators.validator_for(tool.input_schema, Draft202012Validator)
    # The registry is empty, so that no $ref is fetched.
    errors = kind(tool.input_schema, registry=Registry()).iter_errors(arguments)
    return any(it.validator not in ("type", "anyOf", "oneOf") for it in errors)


def _quotes(arguments: dict[str, Any], text: str) -> bool:
    return values.dumps(text)[1:-1].casefold() in values.dumps([*arguments.values()]).casefold()
