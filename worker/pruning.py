"""Going through the ledger, oldest first, and pruning what has been at rest for long enough."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable

from onceward.core.model.callers import Signature
from onceward.core.model.record import Record
from onceward.ledger import Ledger, pruning

log = logging.getLogger("onceward.pruning")
PAGE = 200


async def pages(
    ledger: Ledger,
    age: float,
    by: Signature | None,
    first: Callable[[dict[int, Record]], Awaitable[None]] | None = None,
) -> AsyncGenerator[tuple[int, int], None]:
    """Yields how many of each page were pruned, and kept. With no signature it is a dry run."""
    now, total = await ledger.now(), 0
    after: int | None = 0
    try:
        while after is not None:
            found = await ledger.read(pruning.find, now - age, now, after, PAGE)
            after, done = found.after, len(found.ready)
            if by and found.ready:
                if first:
                    await first(found.ready)
                total += (done := await ledger.run(pruning.prune, found.ready))
                await asyncio.sleep(0.01)  # SQLite has no queue for its lock, so others need a gap.
            yield done, found.kept + len(found.ready) - done
    finally:
        if by and total:
            log.info("%s pruned %d effect(s): %s", by.by, total, by.reason)
