"""What the operator's commands share."""

import getpass
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from onceward.cli import lazy
from onceward.cli.common import Json, err, plain, run, show
from onceward.core.errors import ConfigError, InvalidEffect
from onceward.core.model.callers import Signature, sign
from onceward.core.model.states import Attention, State

T = TypeVar("T")

EffectId = Annotated[str, typer.Argument(help="An effect id, its first 8 digits, or a reference.")]
LedgerUrl = Annotated[
    str | None, typer.Option("--ledger", help="The ledger's address, in place of ONCEWARD_LEDGER.")
]


def _set_codec_endpoint(url: str | None) -> None:
    if url:  # `Settings` reads it there, for whichever part of the command needs it.
        os.environ["TEMPORAL_CODEC_ENDPOINT"] = url


CodecEndpoint = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        callback=_set_codec_endpoint,
        help="Your codec server, in place of TEMPORAL_CODEC_ENDPOINT.",
    ),
]
By = Annotated[str | None, typer.Option(help="Your name. By default, your login.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=1, max=65535)]
Bind = Annotated[
    list[str] | None, typer.Option(help="FIELD=VALUE, hidden from the model. Repeatable.")
]
Detached = Annotated[
    bool, typer.Option("--detached", help="Send it although its workflow has gone on without it.")
]
WHY = "Why. It is kept in the ledger."
_DOWN = (
    "Temporal at {target_host} does not answer. Decisions are kept in the ledger all the same, and "
    "workflows hear of them once it is back. `onceward doctor` says more."
)
_UNNAMED = "TEMPORAL_ADDRESS is not set, so a waiting workflow may take five minutes to notice."


@dataclass(frozen=True)
class Filters:
    text: Annotated[str | None, typer.Argument(help="A business, destination or effect id.")] = None
    state: Annotated[State | None, typer.Option(case_sensitive=False)] = None
    effect_type: Annotated[str | None, typer.Option("--type")] = None
    scope: str | None = None
    destination: str | None = None
    workflow_id: Annotated[
        str | None, typer.Option("--workflow", metavar="ID", help="Asked for by this workflow.")
    ] = None
    attention: Attention | None = None
    needs_person: Annotated[bool, typer.Option("--needs-person")] = False
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="First seen from, as 2026-03-01T14:30 (UTC).")
    ] = None
    until: Annotated[str | None, typer.Option(metavar="TIME", help="First seen before.")] = None

    @property
    def wanted(self) -> "lazy.search.Filter":
        given = dict(vars(self))
        for name in ("since", "until"):
            given[name] = lazy.search.instant(name, given[name])
        if self.workflow_id == "":  # An unset variable in a script must not select every effect.
            raise InvalidEffect("workflow", "must not be empty")
        return lazy.search.Filter(**given)

    @property
    def searched(self) -> "lazy.search.Filter":
        """Not for `bulk`: a workflow that is named after an order may have others' effects too."""
        return replace(self.wanted, or_workflow=True)


@dataclass(frozen=True)
class DecisionOptions:
    """The options of every decision."""

    reason: Annotated[str, typer.Option(help=WHY)]
    by: By = None
    ledger: LedgerUrl = None
    json: Json = False
    codec_endpoint: CodecEndpoint = None

    @property
    def signature(self) -> Signature:
        return sign(getpass.getuser() if self.by is None else self.by, self.reason)


@dataclass(frozen=True)
class DryRunOptions:
    """The options of a command that is a dry run until it is told otherwise."""

    execute: Annotated[bool, typer.Option("--execute", help="Do it. Needs --reason.")] = False
    reason: Annotated[str | None, typer.Option(help=WHY)] = None
    by: By = None
    ledger: LedgerUrl = None
    json: Json = False
    codec_endpoint: CodecEndpoint = None

    @property
    def signature(self) -> Signature | None:
        if self.execute and self.reason is None:
            raise InvalidEffect("reason", "--execute needs --reason")
        return DecisionOptions(self.reason or "", self.by).signature if self.execute else None

    def report(self, document: dict[str, object], *lines: str) -> None:
        if not self.execute:
            lines += ("Nothing was changed. To do it, add --execute --reason TEXT.",)
        show(self.json, {"executed": self.execute, **document}, *lines)


def bound(pairs: list[str] | None) -> dict[str, str]:
    found = {}
    for pair in pairs or ():
        field, equals, value = pair.partition("=")
        if not equals:
            raise ConfigError(f"--bind: write {pair!r} as FIELD=VALUE")
        found[field.strip()] = value
    return found


def operate(
    ledger: str | None,
    action: Callable[["lazy.Operator"], Awaitable[T]],
    config: Path | None = None,
) -> T:
    """Act on the ledger directly, so that it works with the service and Temporal down."""
    settings = lazy.Settings.from_environment(ledger, config)
    routes = lazy.Routes(lazy.config.load(config).routes) if config else None
    client: lazy.Client | None = None
    retry_at = 0.0

    async def temporal() -> "lazy.Client | None":
        nonlocal client, retry_at
        if client is None and time.monotonic() >= retry_at:  # A bulk action asks for each effect.
            options = lazy.cluster.existing(settings.home)
            client = await lazy.cluster.connect(options, quiet=True)
            if client is None:
                said = _DOWN.format_map(options) if options else _UNNAMED
                err.print(plain(said, "yellow"), soft_wrap=True)
            retry_at = time.monotonic() + 30
        return client

    async def main() -> T:
        async with lazy.ledger_of(settings).existing() as opened:
            return await action(lazy.Operator(opened, temporal, settings.task_queue, routes))

    return run(main())
