"""Running the service, or a worker alone, until told to stop."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from onceward.core.errors import ConfigError
from onceward.service import cluster
from onceward.service.api import build_app
from onceward.service.api.reports import metrics_app
from onceward.service.console import Desk, mount_console
from onceward.service.node import Node
from onceward.service.operator import Operator
from onceward.service.tokens import Tokens
from onceward.service.workers import stop_signal

log = logging.getLogger("onceward.server")


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The order of shutdown is ours to decide.


async def serve(node: Node, host: str, port: int) -> None:
    tokens = Tokens.load(node.settings.home)
    app = build_app(node, tokens)
    mount_console(app, Desk(node.operator, tokens, partial(cluster.ui_url, node.settings.home)))
    await _serve(node, app, host, port)


async def console_only(operator: Operator, home: Path, host: str, port: int) -> None:
    """The console with no worker, so that opening a ledger sends nothing."""
    app = FastAPI(openapi_url=None)
    mount_console(app, Desk(operator, Tokens.load(home), partial(cluster.ui_url, home)))
    with _bound(host, port) as listener:
        await _listen(app, listener, stop_signal(), lambda: None)


async def work_with_metrics(node: Node, host: str, port: int) -> None:
    await _serve(node, metrics_app(node), host, port)


async def _serve(node: Node, app: FastAPI, host: str, port: int) -> None:
    stop = stop_signal()
    with _bound(host, port) as listener:
        async with node.running():
            await _listen(app, listener, stop, node.intake.close)


async def _listen(
    app: FastAPI, listener: socket.socket, stop: asyncio.Event, on_stop: Callable[[], None]
) -> None:
    options = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=5
    )
    server = _Server(options)
    serving = asyncio.create_task(server.serve([listener]))
    log.info("serving", extra={"url": "http://{}:{}".format(*listener.getsockname())})
    stopping = asyncio.create_task(stop.wait())
    await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
    on_stop()
    server.should_exit = True
    await serving


async def work(node: Node) -> None:
    stop = stop_signal()
    async with node.running():
        await stop.wait()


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
