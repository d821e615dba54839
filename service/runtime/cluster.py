"""Reaching Temporal, the cluster that the environment names or else the embedded server."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from filelock import AsyncFileLock, BaseFileLock, FileLock, Timeout
from temporalio.client import Client, Plugin
from temporalio.envconfig import ClientConfig
from temporalio.worker import Worker

from onceward.activities.health import Health
from onceward.core.errors import ConfigError
from onceward.local.processes import Child, accepts, free_port
from onceward.local.temporal import start_dev_server
from onceward.service.config.settings import variable
from onceward.worker.supervisor import Job, supervise

log = logging.getLogger("onceward.temporal")

CONNECT_TIMEOUT = 5.0


def configured() -> dict[str, Any]:
    """The SDK's standard settings. They hold the API key in clear, so they are never logged."""
    try:
        return dict(ClientConfig.load_client_connect_config())
    except (RuntimeError, ValueError, OSError) as error:
        raise ConfigError(f"the TEMPORAL_* settings can't be used: {error}") from None


@asynccontextmanager
async def provided(home: Path, health: Health) -> AsyncIterator[dict[str, Any]]:
    """The options to connect with, starting the embedded server if no cluster is named."""
    options = configured()
    if options.get("target_host"):
        yield options
    else:
        async with shared_server(home, health) as address:
            yield {"target_host": address}


def existing(home: Path) -> dict[str, Any] | None:
    """The options to connect with, for a command that starts nothing."""
    options = configured()
    if options.get("target_host"):
        return options
    address = shared_address(home)
    return {"target_host": address} if address else None


def ui_url(home: Path) -> str | None:
    """The namespace's page in Temporal's UI."""
    options, base, embedded = configured(), variable("ONCEWARD_TEMPORAL_UI"), home / "temporal.ui"
    if not (base or options.get("target_host")) and embedded.exists():
        base = embedded.read_text()
    return base and f"{base.rstrip('/')}/namespaces/{options.get('namespace', 'default')}"


async def connect(
    options: dict[str, Any] | None, plugins: Sequence[Plugin] = (), *, quiet: bool = False
) -> Client | None:
    """None if Temporal is down, which stops nothing that only needs the ledger."""
    if options is None:
        return None
    try:
        return await reach(options, plugins)
    except ConfigError as error:
        if not quiet:
            log.warning("%s", error)
        return None


async def reach(options: dict[str, Any], plugins: Sequence[Plugin] = ()) -> Client:
    try:
        return await asyncio.wait_for(Client.connect(**options, plugins=plugins), CONNECT_TIMEOUT)
    except (RuntimeError, TimeoutError, OSError, ValueError) as error:
        why = str(error) or f"no answer in {CONNECT_TIMEOUT:.0f} s"
        login, _, host = options["target_host"].rpartition("@")  # It may hold a password.
        why = why.replace(login, "") if login else why
        raise ConfigError(f"Temporal at {host} can't be reached: {why}") from None


def worker_for(client: Client, task_queue: str, **options: Any) -> Worker:
    return Worker(
        client,
        task_queue=task_queue,
        # By default a dead worker keeps its workflows to itself for ten seconds.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        # Leaves room for a late heartbeat on a busy machine.
        max_heartbeat_throttle_interval=timedelta(seconds=1),
        **options,
    )


def stop_signal() -> asyncio.Event:
    """Set on SIGTERM or Ctrl-C."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def shared_address(home: Path) -> str | None:
    """Where the server of this folder listens, or last listened."""
    port = home / "temporal.port"
    return f"127.0.0.1:{port.read_text()}" if port.exists() else None


@asynccontextmanager
async def shared_server(home: Path, health: Health) -> AsyncIterator[str]:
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

    try:
        async with AsyncFileLock(home / "temporal.port.lock"):
            port = await _shared_port(home / "temporal.port", owner)
            await take_over()
        keeper = asyncio.create_task(supervise([Job("embedded Temporal", take_over, 1)], health))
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
