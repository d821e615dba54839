"""Sagas are cancelled, and their worker killed, at each point of each charge and each refund."""

import asyncio
import itertools
import random
import uuid
from contextlib import AsyncExitStack
from datetime import timedelta
from signal import SIGKILL

import pytest
from temporalio.client import Client

from onceward import effect_id
from onceward.contrast import worker
from onceward.core.model.record import Ending
from onceward.ledger import Ledger
from tests.sagas.provider import Point, Provider
from tests.sagas.trips import STEPS, Charge, Trip, setup
from tests.support.waiting import eventually

# The step that is struck, where, and whether the cancel comes before the kill.
CASES = list(itertools.product(STEPS, Point, (True, False))) * 4


@pytest.mark.slow
async def test_each_charge_that_landed_is_refunded_once(tmp_path, temporal_address, ledger_url):
    seeded = random.Random(ledger_url.partition(":")[0])
    plans = {f"o{n}": case for n, case in enumerate(seeded.sample(CASES, len(CASES)))}
    refund_points = {(o, step): seeded.choice(list(Point)) for o in plans for step in STEPS}
    begun = {
        ("charge", order, step)
        for order, (struck, _, _) in plans.items()
        for step in STEPS[: STEPS.index(struck) + 1]
    }
    provider, queue = Provider(), uuid.uuid4().hex
    client = await Client.connect(temporal_address)

    async with AsyncExitStack() as stack:
        port = await stack.enter_async_context(provider.serving())

        async def new_worker():
            given = {"ledger": ledger_url, "port": port}
            child = worker.spawn(tmp_path / "workers.log", temporal_address, queue, setup, **given)
            stack.push_async_callback(child.kill)
            return await child.ready(worker.READY)

        async def let_go(kind, traps):
            provider.traps = traps
            await asyncio.gather(*(each.signal(Trip.allow, kind) for each in sagas.values()))
            await eventually(lambda: traps.keys() <= provider.reached)

        async def cancel(early):
            await asyncio.gather(*(sagas[o].cancel() for o in plans if plans[o][2] is early))

        victim = await new_worker()
        sagas = {
            order: await client.start_workflow(
                Trip.run,
                args=[order, struck],
                id=f"{queue}-{order}",
                task_queue=queue,
                task_timeout=timedelta(seconds=5),
            )
            for order, (struck, _, _) in plans.items()
        }
        traps = {("charge", order, step): point for order, (step, point, _) in plans.items()}
        await eventually(lambda: begun - traps.keys() <= provider.reached)
        await let_go("charge", traps)
        await cancel(early=True)
        assert await victim.kill() == -SIGKILL
        await cancel(early=False)
        # On a slow machine every retry can outrun its cancel, so some stay throttled.
        provider.traps = {
            key: point
            for key, point in traps.items()
            if plans[key[1]][1:] == (Point.THROTTLED, True)
        }

        victim = await new_worker()
        await eventually(lambda: begun <= provider.withdrawn)
        await let_go(
            "refund", {("refund", *key): refund_points[key] for key in provider.landed("charge")}
        )
        assert await victim.kill() == -SIGKILL
        provider.traps = {}

        await new_worker()
        told = {order: await saga.result() for order, saga in sagas.items()}

    charges, refunds = provider.landed("charge"), provider.landed("refund")
    assert provider.too_late == []
    assert refunds.keys() == charges.keys()
    assert {len(made) for made in (*charges.values(), *refunds.values())} == {1}
    receipts = {(order, step): id_ for order in told for step, id_ in told[order].items()}
    assert receipts == {key: made["id"] for key, [made] in charges.items()}
    # Both answers were needed, and every point of a refund was met.
    assert {(o, plan[0]) in charges for o, plan in plans.items()} == {True, False}
    assert {refund_points[key] for key in charges} == set(Point)
    async with Ledger(ledger_url) as ledger:
        for order, step in charges:
            found = await ledger.history(effect_id(Charge(order=order, step=step), scope="acme"))
            assert found.record.failure.ending is Ending.REVERSED
