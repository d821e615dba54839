"""The options of an upstream and of its tools. Unlike those, they load without the mcp extra."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, TypedDict

from onceward.core.model.declaration import DestinationOptions, Seconds
from onceward.core.options import Expanded, Url, list_of, option
from onceward.destinations._http.auth import Auth
from onceward.destinations._http.conditions import Rules
from onceward.destinations._http.templates import Body
from onceward.destinations.tool_probes import ToolProbe


class UpstreamOptions(TypedDict, total=False):
    command: Annotated[
        Sequence[str],
        list_of(Url, 'a list such as ["mcp-server-git"]'),
        option((), "Starts a server that speaks on standard input and output."),
    ]
    env: Annotated[Mapping[str, Expanded], option({}, "Variables for that command.")]
    url: Annotated[Url | None, option(None, "The address of a server that speaks streamable HTTP.")]
    headers: Annotated[Mapping[str, Expanded], option({}, "Sent with every request to it.")]
    auth: Annotated[Auth | None, option(None, "Credentials for it that are not a fixed header.")]
    timeout: Annotated[Seconds, option("60s", "The longest that a passed call may take.")]


class McpOptions(DestinationOptions, total=False):
    arguments: Annotated[
        Body | None, option(None, "A template for the tool's arguments, in place of the fields.")
    ]
    decimals: Annotated[
        Literal["string", "number"], option("string", "How a decimal field is given.")
    ]
    id_field: Annotated[str | None, option(None, "The path of the new object's id in the result.")]
    replies: Annotated[Rules, option((), "What results prove.")]
    probe: Annotated[ToolProbe | None, option(None, "A tool with which to look for the reference.")]
