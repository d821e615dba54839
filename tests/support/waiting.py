import asyncio
import inspect


async def eventually(condition, patience=60):
    """Poll something that gives no signal of its own, and return its first true value."""
    async with asyncio.timeout(patience):
        while True:
            value = condition()
            if inspect.isawaitable(value):
                value = await value
            if value:
                return value
            await asyncio.sleep(0.03)
