"""The embedded Temporal server, which every process that uses one home folder shares."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from filelock import AsyncFileLock, BaseFileLock, FileLock, Timeout

from onceward.core.errors import OncewardError
from onceward.local.processes import Child, accepts, free_port
from onceward.local.temporal import start_dev_server

log = logging.getLogger("onceward.temporal")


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
                ui_port = free_port()
                server = await start_dev_server(home, port, ui_port)
                (home / "temporal.ui").write_text(f"http://127.0.0.1:{ui_port}")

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
