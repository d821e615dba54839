"""`[destinations.NAME]` and `[upstreams.NAME]`.

A table has its constructor's options, and a key for each of its positional arguments.
"""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict

from onceward.core.options import Mistake, Table, Url, model_of, option, required, suggest, within
from onceward.destinations import forge
from onceward.destinations._http.templates import BUILT_IN
from onceward.destinations.base import Destination
from onceward.destinations.http import HttpDestination, HttpOptions
from onceward.destinations.mcp_options import McpOptions, UpstreamOptions
from onceward.destinations.smtp import Smtp, SmtpOptions
from onceward.destinations.stripe import StripeOptions, StripeRefunds
from onceward.service.config.tables import Imported
from onceward.service.config.variables import Environment
from onceward.service.config.webhooks import Webhook, WebhookTable

if TYPE_CHECKING:
    from onceward.destinations.upstream import Upstream

# Only the user's own code is watched, and that sets its options in Python.
_PYTHON_ONLY = ("watch", "harmless")


class _AnyTable(TypedDict, total=False):
    webhook: Annotated[
        WebhookTable | None, option(None, "Takes the provider's events at /v1/webhooks/NAME.")
    ]


class HttpTable(HttpOptions, _AnyTable):
    kind: Annotated[Literal["http"], required("Any HTTP API.")]
    url: Annotated[
        Url, required("Where the request goes. Its path and query may hold {placeholders}.")
    ]


class StripeTable(StripeOptions, _AnyTable):
    kind: Annotated[Literal["stripe"], required("Refunds at Stripe.")]


class SmtpTable(SmtpOptions, _AnyTable):
    kind: Annotated[Literal["smtp"], required("Mail.")]


class _ForgeTable(_AnyTable):
    repository: Annotated[str, required('The repository, as "owner/name".')]


class IssuesTable(forge.IssueOptions, _ForgeTable):
    kind: Annotated[
        Literal["github-issues", "gitea-issues"], required("Issues on GitHub or Gitea.")
    ]


class CommentsTable(forge.CommentOptions, _ForgeTable):
    kind: Annotated[
        Literal["github-comments", "gitea-comments"], required("Comments on GitHub or Gitea.")
    ]


class McpTable(McpOptions, _AnyTable):
    kind: Annotated[Literal["mcp"], required("A tool of an MCP server.")]
    upstream: Annotated[str, required("The name of an upstream's table.")]
    tool: Annotated[str, required("The tool's name there.")]


class PythonTable(_AnyTable):
    kind: Annotated[Literal["python"], required("A destination that is written in Python.")]
    object: Annotated[Imported, required('A Destination instance, as "module:name".')]


# `pass` is a keyword, so it can't be written in a class.
_Passed = TypedDict(
    "_Passed", {"pass": Annotated[list[str], option([], "The tools that are served as they are.")]}
)


class UpstreamTable(UpstreamOptions, _Passed):
    pass


def _renamed(name: str, object: object) -> Destination:
    if not isinstance(object, Destination):
        raise Mistake("object", "must name a Destination instance, like a FunctionDestination")
    object.name = name
    return object


def _mcp_destination(name: str, **options: Any) -> Destination:
    from onceward.destinations.mcp import McpDestination  # Needs the mcp extra.

    return McpDestination(name, **options)


_KINDS: dict[str, tuple[type, Callable[..., Destination]]] = {
    "http": (HttpTable, HttpDestination),
    "python": (PythonTable, _renamed),
    "github-issues": (IssuesTable, forge.GitHubIssues),
    "github-comments": (CommentsTable, forge.GitHubComments),
    "gitea-issues": (IssuesTable, forge.GiteaIssues),
    "gitea-comments": (CommentsTable, forge.GiteaComments),
    "stripe": (StripeTable, StripeRefunds),
    "smtp": (SmtpTable, Smtp),
    "mcp": (McpTable, _mcp_destination),
}
DESTINATION_MODELS: dict[str, type[Table]] = {
    kind: model_of(table, without=_PYTHON_ONLY) for kind, (table, _) in _KINDS.items()
}
UPSTREAM_MODEL = model_of(UpstreamTable)


def upstream_of(name: str, table: dict[str, Any], folder: Path) -> "Upstream":
    from onceward.destinations.upstream import Upstream  # Needs the mcp extra.

    with within("upstreams", name):
        options = UPSTREAM_MODEL.model_validate(table, context=Environment()).written()
        return Upstream(name, cwd=folder, passed=options.pop("pass", ()), **options)


def destination_of(
    name: str,
    table: dict[str, Any],
    upstreams: Mapping[str, "Upstream"],
    fields: Collection[str] = (),
) -> tuple[Destination, Webhook | None]:
    """`fields` are those of the effects that go there."""
    with within("destinations", name):
        if (kind := str(table.get("kind"))) not in _KINDS:
            problem = "must be" if "kind" in table else "is missing; add it as"
            raise Mistake("kind", problem + " or".join(f' "{kind}"' for kind in _KINDS))
        environment = Environment(placeholders={*fields, *BUILT_IN})
        options = DESTINATION_MODELS[kind].model_validate(table, context=environment).written()
        del options["kind"]
        webhook = options.pop("webhook", None)
        if kind == "mcp":
            options["upstream"] = _upstream_named(options["upstream"], upstreams)
        _, build = _KINDS[kind]
        destination = build(name, **options)
        return destination, Webhook(webhook, destination) if webhook else None


def _upstream_named(name: str, upstreams: Mapping[str, "Upstream"]) -> "Upstream":
    if name not in upstreams:
        raise Mistake("upstream", f"there is no upstream {name}; {suggest(name, upstreams)}")
    return upstreams[name]
