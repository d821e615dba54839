"""Commands that set up, run and check a deployment."""

import dataclasses
from enum import StrEnum
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onceward.cli.common import (
    DEFAULT_CONFIG,
    ConfigFile,
    Json,
    LedgerUrl,
    out,
    plain,
    print_checks,
    print_json,
    run,
)
from onceward.cli.operating import operate
from onceward.core.errors import ConfigError

if TYPE_CHECKING:
    from onceward.service.doctor import Diagnosis
    from onceward.service.node import Node

app = typer.Typer()

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=1, max=65535)]


@app.command()
def init(config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Write a starter configuration that runs against the reference destination."""
    if config.exists():
        raise ConfigError(f"{config} exists already, and was left as it is")
    config.write_bytes((files("onceward.service") / "starter.toml").read_bytes())
    out.print(plain(f"Wrote {config}. Now run `onceward reference` and `onceward serve`."))


@app.command()
def serve(config: ConfigFile = DEFAULT_CONFIG, port: Port = 8080, host: Host = "127.0.0.1") -> None:
    """Run the API, the console and a worker."""
    from onceward.service import server

    run(server.serve(_node(config), host, port))


@app.command()
def worker(
    config: ConfigFile = DEFAULT_CONFIG,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve /metrics, with no token.")
    ] = None,
    metrics_host: Host = "127.0.0.1",
) -> None:
    """Run a worker alone."""
    from onceward.service import server

    if metrics_port is None:
        run(server.work(_node(config)))
    else:
        run(server.work_with_metrics(_node(config), metrics_host, metrics_port))


@app.command()
def console(
    ledger: LedgerUrl = None,
    config: Annotated[Path | None, typer.Option(help="To show each destination's promise.")] = None,
    port: Port = 8080,
    host: Host = "127.0.0.1",
) -> None:
    """Open a ledger in the console, with no API and no worker."""
    from onceward.service import server
    from onceward.service.settings import Settings

    home = Settings.from_environment().home
    out.print(plain(f"http://{host}:{port}/console/  (`onceward token --operator` signs you in)"))
    operate(ledger, lambda operator: server.console_only(operator, home, host, port), config)


@app.command()
def mcp(
    scope: Annotated[str, typer.Option(help="The scope of every effect. The model can't set it.")],
    bind: Annotated[
        list[str] | None, typer.Option(help="FIELD=VALUE, hidden from the model. Repeatable.")
    ] = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds before a call says `waiting`.")] = 20,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Serve the effects as MCP tools on standard input and output, with a worker."""
    from onceward.service import mcp

    bound = {}
    for pair in bind or ():
        field, equals, value = pair.partition("=")
        if not equals:
            raise ConfigError(f"--bind: write {pair!r} as FIELD=VALUE")
        bound[field.strip()] = value
    node = _node(config)
    run(mcp.serve(node, mcp.tools_of(node, scope, bound), wait))


def _node(file: Path) -> "Node":
    from onceward.service import config, logs
    from onceward.service.node import Node
    from onceward.service.settings import Settings

    logs.configure()
    return Node(config.load(file), Settings.from_environment())


@app.command()
def token(
    operator: Annotated[bool, typer.Option("--operator", help="The operator's token.")] = False,
) -> None:
    """Print the callers' bearer token."""
    from onceward.service.settings import Settings
    from onceward.service.tokens import Tokens

    tokens = Tokens.load(Settings.from_environment().home)
    print(tokens.operator if operator else tokens.caller)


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
    reference.serve(reference.Profile(profile), host, port)


@app.command()
def doctor(
    config: ConfigFile = DEFAULT_CONFIG,
    ledger: LedgerUrl = None,
    every: Annotated[
        bool, typer.Option("--all", help="Compare every effect, not the newest 10,000.")
    ] = False,
    json: Json = False,
) -> None:
    """Check the configuration, the ledger, Temporal and the workers."""
    from onceward.service.doctor import Health, examine
    from onceward.service.settings import Settings

    async def collect() -> list["Diagnosis"]:
        settings = Settings.from_environment(ledger)
        return [each async for each in examine(config, settings, None if every else 10_000)]

    found = run(collect())
    healthy = all(each.health is not Health.FAILED for each in found)
    if json:
        print_json({"healthy": healthy, "checks": [dataclasses.asdict(each) for each in found]})
    else:
        print_checks((each.health, each.check, each.detail) for each in found)
    raise typer.Exit(0 if healthy else 1)
