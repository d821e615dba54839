"""Saying in the ledger that this process uses it, so that `onceward move` refuses."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from onceward.activities.health import process_name
from onceward.core.errors import LedgerUnavailable
from onceward.ledger import Ledger, presence
from onceward.worker.supervisor import Job


@asynccontextmanager
async def present(ledger: Ledger) -> AsyncIterator[Job]:
    """Yields the job that keeps saying so. It stops a process that was frozen through a move."""
    key = secrets.token_hex(8)
    renew = partial(ledger.run, presence.renew, key, process_name())
    await renew()
    try:
        yield Job("presence", renew, presence.FRESH / 3)
    finally:
        with suppress(LedgerUnavailable):  # Then it expires.
            await ledger.run(presence.release, key)
