"""The proxy that injects faults."""

import asyncio

import httpx

from onceward.testing.proxy import Action, Fault, FaultProxy


async def test_a_request_that_is_held_for_a_dead_sender_ends_with_the_proxy(reference):
    before = asyncio.all_tasks()
    async with FaultProxy(reference.url, [held := Fault(Action.HOLD)]) as proxy:
        async with httpx.AsyncClient() as client:
            send = asyncio.create_task(client.post(f"{proxy.url}/c3/orders", json={}))
            await proxy.struck(held)
            send.cancel()
            await asyncio.wait([send])
        async with httpx.AsyncClient() as client:  # By its answer, the hang-up has been seen.
            await client.get(proxy.url)
    if left := asyncio.all_tasks() - before:
        assert not (await asyncio.wait(left, timeout=5))[1]
    assert await reference.committed() == []
