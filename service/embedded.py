"""Temporal's own dev server, on loopback, with its state on disk."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from filelock import AsyncFileLock, BaseFileLock, FileLock, Timeout
from temporalio.client import Client
from temporalio.service import RPCError

from onceward.core.errors import OncewardError
from onceward.service.processes import Child, accepts, free_port
from onceward.service.programs import program

log = logging.getLogger("onceward.temporal")

# With its defaults the server commits slowly and polls its own queues seldom.
_TUNING = (
    "--sqlite-pragma=journal_mode=WAL",
    "--sqlite-pragma=synchronous=FULL",
    "--dynamic-config-value=history.transferProcessorMaxPollRPS=1000",
    "--dynamic-config-value=history.timerProcessorMaxPollRPS=1000",
)


async def start_dev_server(folder: Path, port: int, ui_port: int | None = None) -> Child:
    """Returns once the default namespace answers. The caller stops it."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [
        await program("temporal", "temporalio-cli"),
        *("server", "start-dev", "--ip=127.0.0.1", f"--port={port}", "--log-level=error"),
        f"--db-filename={folder / 'temporal.db'}",
        f"--ui-port={ui_port}" if ui_port else "--headless",
        *_TUNING,
    ]
    server = Child(command, folder / "temporal.log")
    try:
        await server.ready(port)
        await _namespace_ready(server, port)
    except BaseException:
        await server.kill()
        raise
    return server


async def _namespace_ready(server: Child, port: int) -> None:
    for _ in range(1200):
        try:
            await (await Client.connect(f"127.0.0.1:{port}")).count_workflows()
            return
        except (RPCError, RuntimeError):
            if server.status is not None:
                break
            await asyncio.sleep(0.05)
    raise OncewardError(f"Temporal did not start: {server.output()[-2000:]}")


@asynccontextmanager
async def dev_server(folder: Path) -> AsyncIterator[str]:
    """A private server for the length of the block. Yields its address."""
    port = free_port()
    server = await start_dev_server(folder, port)
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(patience=2)


def shared_address(home: Path) -> str | None:
    """Where the server of this folder listens, or last listened."""
    port = home / "temporal.port"
    return f"127.0.0.1:{port.read_text()}" if port.exists() else None


@asynccontextmanager
async def shared_server(home: Path) -> AsyncIterator[str]:
    """One server for all processes that share a folder. If its owner ends, another starts it."""
    owner = FileLock(home / "temporal.lock", thread_local=False)
    server: Child | None = None

    async def take_over() -> None:
        nonlocal server
        with suppress(Timeout):
            if not owner.is_locked:
                owner.acquire(blocking=False)
            if server is None or server.status is not None:
                server = await start_dev_server(home, port)

    async def keep_up() -> None:
        while True:
            await asyncio.sleep(1)
            try:
                await take_over()
            except OncewardError as error:
                log.error("%s", error)

    try:
        async with AsyncFileLock(home / "temporal.port.lock"):
            port = await _shared_port(home / "temporal.port", owner)
            await take_over()
        keeper = asyncio.create_task(keep_up())
        try:
            yield f"127.0.0.1:{port}"
        finally:
            keeper.cancel()
            await asyncio.wait([keeper])
    finally:
        if server:
            await server.stop(patience=3)
        owner.release(force=True)


async def _shared_port(file: Path, owner: BaseFileLock) -> int:
    """The port stays the same, so that clients outlive a restart, unless a stranger took it."""
    with suppress(Timeout):
        owner.acquire(blocking=False)
    if not file.exists() or (owner.is_locked and await accepts(int(file.read_text()))):
        file.write_text(str(free_port()))
    return int(file.read_text())
