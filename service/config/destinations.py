"""`[destinations.NAME]`: a model for each kind. Each key goes to the argument of the same name."""

import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, PlainValidator, Strict, create_model

from onceward import Destination, HttpDestination, Idempotency, InvalidEffect, Listing
from onceward.core import values
from onceward.destinations import forge
from onceward.destinations._http.accounts import ScopeTable
from onceward.destinations._http.auth import Auth
from onceward.destinations._http.conditions import Condition, Rule
from onceward.destinations._http.templates import BUILT_IN
from onceward.destinations.http import PAGING_FORMS, Decimals, Encoding
from onceward.destinations.smtp import Smtp, Tls
from onceward.destinations.stripe import StripeRefunds
from onceward.destinations.tables import (
    Expanded,
    Mistake,
    Statuses,
    Table,
    Templated,
    Url,
    optional,
    required,
    shaped,
    suggest,
    within,
)
from onceward.destinations.tool_probes import ToolProbe
from onceward.service.config import tables
from onceward.service.config.tables import Duration
from onceward.service.config.webhooks import Webhook, WebhookTable

if TYPE_CHECKING:
    from onceward.destinations.upstream import Upstream


def _storable(body: dict[str, Any]) -> dict[str, Any]:
    try:
        values.check_value("body", body)
    except InvalidEffect as error:
        raise ValueError(f"a value in it {error.problem}") from None
    return body


def _window(value: object) -> float | None:
    return None if value is False else tables.duration(value)  # TOML has no null.


def _key_life(value: object) -> float:
    return math.inf if str(value).strip().lower() == "forever" else tables.duration(value)


KeyLife = Annotated[float, PlainValidator(_key_life, json_schema_input_type=str | float)]
Body = Annotated[dict[str, Any], AfterValidator(_storable), Templated]
Text = Annotated[str, Templated]
Labels = Annotated[list[str | int], shaped("a list of labels")]
Secrets = Annotated[list[Expanded], shaped('a list such as ["${TOKEN}"]')]
Window = Annotated[
    float | None, PlainValidator(_window, json_schema_input_type=str | float | Literal[False])
]


class ProgressTable(Table):
    field: str = required("The path of the object's status in the reply.")
    succeeded: list[str | int | bool] = required("The statuses of an object that is complete.")
    failed: list[str | int | bool] = optional("The statuses of one that has failed for good.")
    follow_for: Duration = optional("How long it is probed for a failure.")
    probe_field: str = optional("The path of the status in a probe's item, if it differs.")
    url: Url = optional("For http: where one object is read, by its {destination_id}.")


class KindTable(Table):
    webhook: WebhookTable = optional("Takes the provider's events at /v1/webhooks/NAME.")


class OptionsTable(KindTable):
    """The keys that every built-in kind takes."""

    send_timeout: Duration = optional("The longest that a send may take.")
    key_window: Duration = optional("How long the destination honours an idempotency key.")
    settle_within: Duration = optional("A request shows this long after its deadline, or never.")
    max_resends: int = optional("Resends after a confirmed absence, before a person is asked.")
    watch_for: Duration = optional("How long a resent or lost effect is watched for a late copy.")
    probe_first: bool = optional("Look before the first send, and adopt what is there.")
    probe_timeout: Duration = optional("The longest that a scan may take, for each reference.")
    concurrency: int = optional("Sends in flight for each process.")
    reference_style: str = optional('A hash to send in place of the reference: "uuid" or "hex:N".')
    sight_check: bool = optional("False where objects soon vanish.")
    breaker: bool = optional("False to go on sending however many sends fail.")
    progress: ProgressTable = optional("For objects that the provider finishes later.")


class IdempotencyTable(Table):
    window: KeyLife = required('How long a key is honoured, such as "24h" or "forever".')
    field: str = optional("The path in the body at which the key goes.")
    header: str = optional("The header that carries the key.")
    conflicts: Statuses = optional("Statuses for a key in use, which leave the send in doubt.")


class ListingTable(Table):
    url: Url = required("The address of the list's first page.")
    next_page: str = optional(f"How the list is paged: {PAGING_FORMS}.")
    items: str = optional("The path of the list in the reply.")
    reference_field: str = optional("The path of the reference in an item.")
    id_field: str = optional("The path of the id in an item.")
    has_more: str = optional("The path of a flag that is false on the last page.")
    max_pages: int = optional("A longer list proves no absence.")
    method: str = optional("GET or POST.")
    body: Body = optional("A template for a POST's body.")
    one: bool = optional("What stands at `items` is the object, and not a list.")
    absent: list[Condition] = optional("Answers that prove absence.")
    contains: bool = optional("The reference is a whole word of the text at `reference_field`.")
    match: Body = optional("A template for each of some paths, to find an object by its facts.")
    ignore: list[Condition] = optional("Items that are void, and so no match.")
    total: str = optional('The path, or "header:NAME", of the number of items on all pages.')


class HttpTable(OptionsTable):
    kind: Literal["http"] = required("Any HTTP API.")
    url: Url = required("Where the request goes. Its path and query may hold {placeholders}.")
    method: str = optional("POST, PUT, PATCH or DELETE.")
    headers: dict[str, Expanded] = optional("Sent with every send, probe and sweep.")
    auth: Auth = optional("Credentials that are not a fixed header.")
    ca_file: Expanded = optional("PEM certificates to trust in place of the system's.")
    scopes: dict[str, ScopeTable] = optional("Other credentials, by a pattern of scopes.")
    encoding: Annotated[Encoding, Strict(False)] = optional("How the body is written.")
    decimals: Annotated[Decimals, Strict(False)] = optional("How JSON holds a decimal field.")
    body: Body = optional("A template for the body, in place of the fields.")
    wrap: str = optional("A path under which the body is put.")
    reference_field: str = optional("The path at which the reference is added, after wrapping.")
    reference_header: str = optional("A header that carries the reference.")
    secrets: Secrets = optional(
        "More credentials to hide, such as one that is written in the file."
    )
    replies: list[Rule] = optional("What replies prove, tried in order before the statuses.")
    ok: Statuses = optional("It happened.")
    rejected: Statuses = optional("Nothing happened, and trying again is useless.")
    not_sent: Statuses = optional("Nothing happened; try again.")
    id_field: str = optional("""The path of the new object's id in the reply, or "header:NAME".""")
    idempotency: IdempotencyTable = optional("Says that the provider honours idempotency keys.")
    probe: ListingTable = optional("Where to look for one reference.")
    sweep: ListingTable = optional("How to list every object.")

    def written(self) -> dict[str, Any]:
        if self.idempotency and self.key_window:
            raise Mistake("key_window", "idempotency.window already says this; remove it")
        options = super().written()
        for key, build in (("idempotency", Idempotency), ("probe", Listing), ("sweep", Listing)):
            if key in options:
                with within(key):
                    options[key] = build(**options[key].written())
        return options


class StripeTable(OptionsTable):
    kind: Literal["stripe"] = required("Refunds at Stripe.")
    api_key: Expanded = required("A key that may create and list refunds.")
    account: Expanded = optional("A connected account, or a {field} or the {scope} that names one.")
    api_version: Expanded = optional("Sent as Stripe-Version.")
    base_url: Expanded = optional("The API's address, without /v1.")
    full_refunds: bool = optional("Lets `amount` be absent, which refunds all that is left.")
    key_window: Window = optional("False for a server that ignores keys.")  # type: ignore[assignment]


class SmtpTable(OptionsTable):
    kind: Literal["smtp"] = required("Mail.")
    host: Expanded = required("The mail server's name.")
    sender: Expanded = required('One address, such as "Shop <shop@example.com>".')
    tls: Annotated[Tls, Strict(False)] = optional("How the connection is secured.")
    port: int = optional("By default it follows `tls`.")
    ca_file: Expanded = optional("PEM certificates to trust in place of the system's.")
    username: Expanded = optional("The login, with `password`.")
    password: Expanded = optional("The password, with `username`.")
    allow_plaintext_auth: bool = optional('Allows a login with tls = "none".')
    reply_timeout: Duration = optional("How long to wait for the reply to the final dot.")


class ForgeTable(OptionsTable):
    repository: str = required('The repository, as "owner/name".')
    token: Expanded = required("A token that may read and write issues.")
    url: Url = optional("The API's root. Gitea needs it.")
    author: str = optional("The login that the token writes as.")
    body: Text = optional("A template over the effect's fields.")


class IssuesTable(ForgeTable):
    kind: Literal["github-issues", "gitea-issues"] = required("Issues on GitHub or Gitea.")
    title: Text = optional("A template over the effect's fields.")
    labels: Labels = optional("Names on GitHub, and ids on Gitea.")


class CommentsTable(ForgeTable):
    kind: Literal["github-comments", "gitea-comments"] = required("Comments on GitHub or Gitea.")
    issue: str = optional("A template that gives the issue's number.")


class _Reached(Table):
    command: Annotated[list[Url], shaped('a list such as ["mcp-server-git"]')] = optional(
        "Starts a server that speaks on standard input and output."
    )
    env: dict[str, Expanded] = optional("Variables for that command.")
    url: Url = optional("The address of a server that speaks streamable HTTP.")
    headers: dict[str, Expanded] = optional("Sent with every request to it.")
    auth: Auth = optional("Credentials for it that are not a fixed header.")
    timeout: Duration = optional("The longest that a passed call may take.")


# `pass` is a keyword, so it can't be written in a class.
_PASS: dict[str, Any] = {"pass": (list[str], optional("The tools that are served as they are."))}
UpstreamTable = create_model("UpstreamTable", __base__=_Reached, **_PASS)


class McpTable(OptionsTable):
    kind: Literal["mcp"] = required("A tool of an MCP server.")
    upstream: str = required("The name of an upstream's table.")
    tool: str = required("The tool's name there.")
    arguments: Body = optional("A template for its arguments, in place of the fields.")
    decimals: Literal["string", "number"] = optional("How a decimal field is given.")
    id_field: str = optional("The path of the new object's id in the result.")
    replies: list[Rule] = optional("What results prove.")
    probe: ToolProbe = optional("A tool with which to look for the reference.")


class PythonTable(KindTable):
    kind: Literal["python"] = required("A destination that is written in Python.")
    object: tables.Imported = required('A Destination instance, as "module:name".')


def _named(name: str, object: object) -> Destination:
    if not isinstance(object, Destination):
        raise Mistake("object", "must name a Destination instance, like a FunctionDestination")
    object.name = name
    return object


def _mcp(name: str, **options: Any) -> Destination:
    from onceward.destinations.mcp import McpDestination  # Needs the mcp extra.

    return McpDestination(name, **options)


AnyKind = HttpTable | PythonTable | IssuesTable | CommentsTable | StripeTable | SmtpTable | McpTable
_KINDS: dict[str, tuple[type[AnyKind], Callable[..., Destination]]] = {
    "http": (HttpTable, HttpDestination),
    "python": (PythonTable, _named),
    "github-issues": (IssuesTable, forge.GitHubIssues),
    "github-comments": (CommentsTable, forge.GitHubComments),
    "gitea-issues": (IssuesTable, forge.GiteaIssues),
    "gitea-comments": (CommentsTable, forge.GiteaComments),
    "stripe": (StripeTable, StripeRefunds),
    "smtp": (SmtpTable, Smtp),
    "mcp": (McpTable, _mcp),
}


def upstream_of(name: str, table: dict[str, Any], folder: Path) -> "Upstream":
    from onceward.destinations.upstream import Upstream  # Needs the mcp extra.

    with within("upstreams", name):
        options = UpstreamTable.model_validate(table, context=()).written()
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
        model, build = _KINDS[kind]
        options = model.model_validate(table, context={*fields, *BUILT_IN}).written()
        if model is McpTable:
            if (wanted := options["upstream"]) not in upstreams:
                raise Mistake(
                    "upstream", f"there is no upstream {wanted}; {suggest(wanted, upstreams)}"
                )
            options["upstream"] = upstreams[wanted]
        if "progress" in options:
            options["progress"] = options["progress"].written()
        hook = options.pop("webhook", None)
        made = build(name, **{key: value for key, value in options.items() if key != "kind"})
        return made, hook and Webhook(hook, made)
