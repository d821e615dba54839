"""Running the service, or a worker alone, until told to stop."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path

from onceward.core.errors import ConfigError, needs_extra
from onceward.operations.operator import Operator
from onceward.service.runtime.cluster import stop_signal
from onceward.service.runtime.tokens import Tokens

with needs_extra("service"):
    import uvicorn
    from fastapi import FastAPI

    from onceward.service.api import build_app
    from onceward.service.api.common import Json
    from onceward.service.api.reports import metrics_app
    from onceward.service.console import mount_console
    from onceward.service.runtime.node import Node

log = logging.getLogger("onceward.server")


async def serve(node: Node, host: str, port: int) -> None:
    tokens = Tokens.load(node.settings.home)
    app = build_app(node, tokens)
    mount_console(app, node.operator, tokens, node.settings.home)
    await _serve(node, app, host, port, _mount_mcp(app, node, tokens))


def _mount_mcp(app: FastAPI, node: Node, tokens: Tokens) -> AbstractAsyncContextManager[None]:
    """Returns what must run beside the app. Only a configured upstream needs the `mcp` extra."""
    try:
        from onceward.service.mcp.gateway import HttpGateway
    except ConfigError as missing_extra:
        if node.config.upstreams:
            raise
        refusal = {"message": str(missing_extra)}
        app.api_route("/mcp", methods=["GET", "POST"], include_in_schema=False)(
            lambda: Json(refusal, 501)
        )
        return nullcontext()
    gateway = HttpGateway(node, tokens)
    app.add_route("/mcp", gateway, include_in_schema=False)  # type: ignore[arg-type]
    return gateway.running()


async def console_only(operator: Operator, home: Path, host: str, port: int) -> None:
    """The console with no worker, so that opening a ledger sends nothing."""
    app = FastAPI(openapi_url=None)
    mount_console(app, operator, Tokens.load(home), home)
    with _bound(host, port) as listener:
        await _listen(app, listener, stop_signal(), lambda: None)


async def work(node: Node, host: str, metrics_port: int | None) -> None:
    if metrics_port:
        await _serve(node, metrics_app(node), host, metrics_port, nullcontext())
        return
    stop = stop_signal()
    async with node.running():
        await stop.wait()


async def _serve(
    node: Node, app: FastAPI, host: str, port: int, beside: AbstractAsyncContextManager[None]
) -> None:
    stop = stop_signal()
    with _bound(host, port) as listener:
        async with beside, node.running():
            await _listen(app, listener, stop, node.intake.close)


async def _listen(
    app: FastAPI, listener: socket.socket, stop: asyncio.Event, on_stop: Callable[[], None]
) -> None:
    options = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=5
    )
    server = uvicorn.Server(options)
    # The order of shutdown is ours to decide.
    server.capture_signals = nullcontext  # type: ignore[assignment]
    serving = asyncio.create_task(server.serve([listener]))
    log.info("serving", extra={"url": "http://{}:{}".format(*listener.getsockname())})
    stopping = asyncio.create_task(stop.wait())
    await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
    on_stop()
    server.should_exit = True
    await serving


def _bound(host: str, port: int) -> socket.socket:
    """Bound early, so that a port in use is reported before anything else has started."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise ConfigError(f"can't listen on {host}:{port}: {error.strerror}") from None
    return listener
