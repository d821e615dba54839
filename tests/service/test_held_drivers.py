"""Held effects share their drivers in a real service, and all go when their hold ends."""

import asyncio
from functools import partial

import pytest

from onceward.ledger import Ledger, waiters
from tests.support.service import fresh
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_paused_effects_that_come_one_by_one_have_one_driver(service):
    client, orders = await service.temporal(), []
    query = (
        f"TaskQueue='{service.queue}' AND WorkflowType='onceward.Accepted' "
        "AND ExecutionStatus='Running'"
    )

    async def one_driver():
        return (await client.count_workflows(query)).count == 1

    await service.control("pause")
    async with Ledger(service.env["ONCEWARD_LEDGER"]) as ledger:
        for _ in range(4):
            orders.append(fresh())
            effect_id = await service.accepted("blind", orders[-1])
            await eventually(partial(ledger.read, waiters.sleepers, [effect_id]))
    await eventually(one_driver)
    # This one is still being gathered when the pause ends, and its caller waits.
    late = await service.accepted("blind", last := fresh())
    waiting = asyncio.create_task(service.caller.get(f"/v1/effects/{late}?wait=30"))
    await service.control("resume")
    assert (await waiting).json()["state"] == "SETTLED_COMMITTED"
    repeats = [(await service.post("blind", it)).status_code for it in orders]
    assert (set(repeats), [await service.made(it) for it in (*orders, last)]) == ({200}, [1] * 5)


async def test_an_approval_that_comes_at_once_answers_the_caller(service, order):
    effect_id = await service.accepted("approved", order, request_id=order)
    waiting = asyncio.create_task(service.post("approved", order, request_id=order))
    await service.act(effect_id, "approve")
    assert ((await waiting).json()["outcome"], await service.made(order)) == ("committed", 1)
