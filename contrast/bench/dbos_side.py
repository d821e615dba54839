"""DBOS, with one workflow of one step for each effect."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from dbos import DBOS

from onceward.contrast.bench.flows import Unprotected


@asynccontextmanager
async def launched(database: str, base_url: str) -> AsyncIterator[Callable[[str], Awaitable[str]]]:
    plain = Unprotected(base_url)
    DBOS(config={"name": "bench", "system_database_url": database, "log_level": "ERROR"})

    @DBOS.step()
    async def send(order_id: str) -> str:
        return await plain.send(order_id)

    @DBOS.workflow()
    async def place(order_id: str) -> str:
        return await send(order_id)

    DBOS.launch()
    try:
        yield place
    finally:
        await plain.wire.close()
        DBOS.destroy(destroy_registry=True)
        # DBOS made its own pool the loop's default, and has just shut that down.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())
