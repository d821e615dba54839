"""A first configuration for an MCP server, from its own list of tools."""

import json
import re
from collections.abc import Sequence
from typing import Any

from onceward.core.errors import needs_extra

with needs_extra("mcp"):
    from mcp import types

    from onceward.destinations.upstream import Upstream
    from onceward.service.mcp.bound_arguments import kinds_of

_KINDS = {"number": "decimal"} | {
    it: it for it in ("string", "integer", "boolean", "object", "array")
}
_HEAD = """\
# A tool in `pass` is served as it is. Those that the server calls read-only are listed: check them.
# A tool that is named nowhere is hidden. To guard one, uncomment the four lines of its effect, and
# fill in `identity` with the fields that name one such action, in whatever words it is asked for.
# A field that only names it, such as a ticket, can be added to `fields` alone.

[upstreams.server]
"""


async def starter_config(command: Sequence[str]) -> str:
    url = command[0] if command[0].startswith(("http://", "https://")) else None
    upstream = Upstream(command[0], url=url) if url else Upstream(command[0], command=command)
    try:
        tools = [*(await upstream.tools()).values()]
    finally:
        await upstream.close()
    reading = [tool.name for tool in tools if tool.annotations and tool.annotations.read_only_hint]
    reach = f"url = {_toml(url)}" if url else f"command = {_toml([*command])}"
    guarded = (_guarded(tool) for tool in tools if tool.name not in reading)
    return f"{_HEAD}{reach}\npass = {_toml(reading)}\n{''.join(guarded)}"


def _guarded(tool: types.Tool) -> str:
    schema, name = tool.input_schema, _key(tool.name)
    fields = {
        field: _kind(part) + "?" * (field not in schema.get("required", ()))
        for field, part in schema.get("properties", {}).items()
    }
    return (
        f"""
# [effects.{name}]
# destination = {_toml(tool.name)}
# fields = {_toml(fields)}
# identity = []

[destinations.{name}]
kind = "mcp"
upstream = "server"
tool = {_toml(tool.name)}
arguments = {_toml({field: f"{{{field}}}" for field in fields})}
"""
        + 'decimals = "number"\n' * any(kind.startswith("decimal") for kind in fields.values())
    )


def _kind(schema: Any) -> str:
    return next((_KINDS[kind] for kind in kinds_of(schema) if kind in _KINDS), "string")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_key(key)} = {_toml(it)}' for key, it in value.items())} }}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
