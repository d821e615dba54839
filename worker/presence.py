"""Saying in the ledger that this process uses it, so that `onceward move` refuses."""

import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from onceward.core.errors import LedgerUnavailable
from onceward.ledger import Ledger, presence
from onceward.worker.supervisor import Job


@asynccontextmanager
async def present(ledger: Ledger) -> AsyncIterator[Job]:
    """Yields the job that keeps saying so. It stops a process that was frozen through a move."""
    key = secrets.token_hex(8)
    renew = partial(ledger.run, presence.renew, key, f"{os.getpid()}@{socket.gethostname()}")
    await renew()
    try:
        yield Job("presence", renew, presence.FRESH / 3)
    finally:
        with suppress(LedgerUnavailable):  # Then it expires.
            await ledger.run(presence.release, key)
