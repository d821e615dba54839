"""Commands that set a deployment up, and check it."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import to_builtins
from rich.table import Table
from rich.text import Text

from onceward.cli import lazy
from onceward.cli.common import DEFAULT_CONFIG, ConfigFile, Json, app, err, out, plain, run, show
from onceward.cli.operator import WHY, CodecEndpoint, DecisionOptions, Host, LedgerUrl, Port
from onceward.core.errors import ConfigError
from onceward.core.model.effects import payload_of
from onceward.core.values import parse_object


@app.command()
def init(
    command: Annotated[list[str] | None, typer.Argument(help="With --mcp, after --.")] = None,
    mcp: Annotated[
        bool, typer.Option("--mcp", help="Draft it for this MCP server's command or URL.")
    ] = False,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Create the ledger, and a starter configuration for the reference destination."""
    if mcp != bool(command):
        raise ConfigError("write it as `onceward init --mcp -- COMMAND [ARGUMENT]...`")
    settings = lazy.Settings.from_environment(config=config, beside=mcp)

    async def create() -> None:
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        await (await lazy.Ledger(settings.ledger).open()).close()

    run(create())
    lazy.config.write_new(config, run(lazy.scaffold.starter_config(command)) if command else None)
    then = "run `onceward reference` and `onceward serve`"
    if command:
        then = "choose what to guard in it, and have your client run `onceward mcp --scope NAME`"
    out.print(plain(f"Wrote {config}. Now {then}."))


@app.command()
def switch_ledger(
    reason: Annotated[str, typer.Option(help=WHY)] = "it has replaced another ledger",
    task_queue: Annotated[str | None, typer.Option(help="In place of ONCEWARD_TASK_QUEUE.")] = None,
    ledger: LedgerUrl = None,
    json: Json = False,
) -> None:
    """Make this the ledger that serves the task queue, in place of another."""
    settings = lazy.Settings.from_environment(ledger)
    by = DecisionOptions(reason).signature

    async def switch() -> tuple[str, dict[str, Any], dict[str, Any] | None]:
        async with (
            lazy.Ledger(settings.ledger).existing() as opened,
            lazy.cluster.provided(settings.home, lazy.health.Health(opened)) as options,
        ):
            if (client := await lazy.cluster.connect(options)) is None:
                raise ConfigError("Temporal keeps the ledger's id, and does not answer")
            queue, *more = [task_queue] if task_queue else await _queues(opened, settings)
            if more:
                raise ConfigError(f"give --task-queue: one of {', '.join([queue, *more])}")
            binding = lazy.binding.Binding(opened, lambda: client, queue)
            return queue, to_builtins(await binding.ours()), to_builtins(await binding.switch(by))

    queue, ours, before = run(switch())
    lines = [f"The ledger {ours['id']} serves {queue}."]
    if before:
        lines.append(
            f"It knows nothing of what {before['id']} ({before['at']}) has sent, so a restore is "
            "declared. Run `onceward end-restore` once no caller can repeat one of those requests."
        )
    else:
        lines.append("It replaced no other. If you meant another queue, give --task-queue.")
    show(json, {"ledger": ours, "replaced": before, "reason": reason}, *lines)


async def _queues(ledger: "lazy.Ledger", settings: "lazy.Settings") -> list[str]:
    """A worker notes its queue in the ledger even if it is then refused."""
    served = [] if settings.queue_named else [*await ledger.read(lazy.queues.served)]
    return served or [settings.task_queue]


@app.command()
def schema() -> None:
    """Print the configuration's JSON Schema, for your editor."""
    show(True, lazy.config.schema())


class Tier(StrEnum):
    C1 = "C1"
    C2 = "C2"
    C3 = "C3"


@app.command()
def reference(
    profile: Annotated[Tier, typer.Option(case_sensitive=False)] = Tier.C2,
    port: Port = 9000,
    host: Host = "127.0.0.1",
) -> None:
    """Run the reference destination, an imitation of a provider."""
    from onceward.contrast import reference

    out.print(plain(f"A {profile} destination at http://{host}:{port}/orders"))
    run(reference.serve(reference.Profile(profile), host, port), temporal=False)


@app.command()
def token(
    operator: Annotated[bool, typer.Option("--operator", help="The operator's token.")] = False,
) -> None:
    """Print the callers' bearer token."""
    tokens = lazy.tokens.Tokens.load(lazy.Settings.from_environment().home)
    print(tokens.operator if operator else tokens.caller)


@app.command()
def verify(
    destination: str,
    fields: Annotated[str, typer.Option(help="The samples' fields, as a JSON object.")] = "{}",
    effect_type: Annotated[str | None, typer.Option("--type", help="The samples' type.")] = None,
    scope: Annotated[str | None, typer.Option(help="To choose a `scopes` entry.")] = None,
    samples: Annotated[int, typer.Option(min=1, max=10)] = 2,
    patience: Annotated[float, typer.Option(min=0, help="Seconds to wait for a probe.")] = 30,
    yes: Annotated[bool, typer.Option("--yes", help="Send without asking.")] = False,
    config: ConfigFile = DEFAULT_CONFIG,
    ledger: LedgerUrl = None,
    json: Json = False,
) -> None:
    """Send a few real, marked effects, and check a destination's declaration against them."""
    loaded = lazy.config.load(config)
    model = loaded.model(effect_type, destination)
    target, given = loaded.routes[model], parse_object("fields", fields)
    effects = [lazy.verification.sample(model, given) for _ in range(samples)]
    err.print(plain(f"These are sent to {destination} for real, the first one twice:"))
    for effect in effects:
        err.print(plain(f"  {payload_of(effect)}"), soft_wrap=True)
    if not yes:
        typer.confirm("Send them?", abort=True, err=True)

    async def observe() -> list["lazy.verification.Observation"]:
        witnessed = lazy.Ledger(lazy.Settings.from_environment(ledger, config).ledger)
        try:
            return await lazy.verification.verify(target, effects, patience, scope, witnessed)
        finally:
            await target.close()

    found, tier = run(observe()), target.declaration.tier
    holds = lazy.verification.passed(found)
    verdict = "agrees with what was seen" if holds else "claims more than was seen"
    overall = lazy.verification.observed(tier, holds, f"the declaration {verdict}")
    show(json, {"holds": holds, "tier": tier, "checks": found}, _checks([*found, overall]))
    raise typer.Exit(0 if holds else 1)


@app.command()
def doctor(
    config: Annotated[
        Path | None, typer.Option(help=f"By default {DEFAULT_CONFIG}, if there is one.")
    ] = None,
    ledger: LedgerUrl = None,
    every: Annotated[
        bool, typer.Option("--all", help="Compare every effect, not the newest 10,000.")
    ] = False,
    json: Json = False,
    codec_endpoint: CodecEndpoint = None,
) -> None:
    """Check the configuration, the ledger, Temporal and the workers."""

    async def collect() -> list["lazy.verification.Observation"]:
        file = config or (DEFAULT_CONFIG if os.path.lexists(DEFAULT_CONFIG) else None)
        settings = lazy.Settings.from_environment(ledger, file)
        checks = lazy.doctor.examine(file, settings, None if every else 10_000)
        return [each async for each in checks]

    found = run(collect())
    healthy = lazy.verification.passed(found)
    checks = [{"check": it.check, "health": it.grade, "detail": it.detail} for it in found]
    show(json, {"healthy": healthy, "checks": checks}, _checks(found))
    raise typer.Exit(0 if healthy else 1)


def _checks(found: list["lazy.verification.Observation"]) -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    for each in found:
        colour = {"ok": "green", "failed": "red"}.get(each.grade, "yellow")
        table.add_row(
            plain(each.grade, colour),
            plain(each.check, "bold"),
            Text("\n").join(map(plain, each.detail.splitlines())),
        )
    table.columns[2].overflow = "fold"
    return table
