"""Commands that run until they are stopped."""

from pathlib import Path
from typing import Annotated

import typer

from onceward.cli import lazy
from onceward.cli.common import DEFAULT_CONFIG, ConfigFile, app, out, plain, run
from onceward.cli.operator import Bind, CodecEndpoint, Host, LedgerUrl, Port, bound, operate


@app.command()
def serve(
    config: ConfigFile = DEFAULT_CONFIG,
    port: Port = 8080,
    host: Host = "127.0.0.1",
    codec_endpoint: CodecEndpoint = None,
) -> None:
    """Run the API, the console and a worker."""
    run(lazy.server.serve(_node(config), host, port))


@app.command()
def worker(
    config: ConfigFile = DEFAULT_CONFIG,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve /metrics, with no token.")
    ] = None,
    metrics_host: Host = "127.0.0.1",
    codec_endpoint: CodecEndpoint = None,
) -> None:
    """Run a worker alone."""
    run(lazy.server.work(_node(config), metrics_host, metrics_port))


@app.command()
def console(
    ledger: LedgerUrl = None,
    config: Annotated[Path | None, typer.Option(help="To show each destination's promise.")] = None,
    port: Port = 8080,
    host: Host = "127.0.0.1",
    codec_endpoint: CodecEndpoint = None,
) -> None:
    """Open a ledger in the console, with no API and no worker."""
    serve_console = lazy.server.console_only  # A missing extra is reported before the address is.
    settings = lazy.Settings.from_environment(ledger, config)
    out.print(plain(f"http://{host}:{port}/console/  (`onceward token --operator` signs you in)"))
    operate(settings.ledger, lambda it: serve_console(it, settings.home, host, port), config)


@app.command()
def mcp(
    scope: Annotated[str, typer.Option(help="The scope of every effect. The model can't set it.")],
    bind: Bind = None,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", help="Serve these, even if they lack a bound field. Repeatable."),
    ] = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds before a call says `waiting`.")] = 20,
    config: ConfigFile = DEFAULT_CONFIG,
    codec_endpoint: CodecEndpoint = None,
) -> None:
    """Serve effects and passed tools over MCP, on standard input and output, with a worker."""
    # A client starts this in any folder that it likes.
    run(lazy.gateway.serve_stdio(_node(config, beside=True), scope, bound(bind), types or (), wait))


def _node(file: Path, *, beside: bool = False) -> "lazy.node.Node":
    lazy.logs.configure()
    loaded = lazy.config.load(file)
    return lazy.node.Node(loaded, lazy.Settings.from_environment(config=file, beside=beside))
