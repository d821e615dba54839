"""Reaching Temporal: the cluster that the environment names, or else the embedded server."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from temporalio.client import Client, Plugin
from temporalio.envconfig import ClientConfig

from onceward.core.errors import ConfigError
from onceward.service.embedded import shared_address, shared_server
from onceward.service.settings import variable

log = logging.getLogger("onceward.temporal")

CONNECT_TIMEOUT = 5.0


def configured() -> dict[str, Any]:
    """The SDK's standard settings. They hold the API key in clear, so they are never logged."""
    try:
        return dict(ClientConfig.load_client_connect_config())
    except (RuntimeError, ValueError, OSError) as error:
        raise ConfigError(f"the TEMPORAL_* settings can't be used: {error}") from None


@asynccontextmanager
async def provided(home: Path) -> AsyncIterator[dict[str, Any]]:
    """The options to connect with, starting the embedded server if no cluster is named."""
    options = configured()
    if options.get("target_host"):
        yield options
    else:
        async with shared_server(home) as address:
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


async def connect(options: dict[str, Any] | None, plugins: Sequence[Plugin] = ()) -> Client | None:
    """None if Temporal is down, which stops nothing that only needs the ledger."""
    if options is None:
        return None
    try:
        return await asyncio.wait_for(Client.connect(**options, plugins=plugins), CONNECT_TIMEOUT)
    except (RuntimeError, TimeoutError, OSError, ValueError) as error:
        log.warning("Temporal at %s can't be reached: %s", options["target_host"], error)
        return None
