"""Workers that race for one budget on PostgreSQL, and are killed at it."""

from datetime import timedelta
from decimal import Decimal
from random import Random

import pytest
from temporalio import workflow

from onceward import Budget, Effect, Identity, Onceward, perform_many
from onceward.contrast.reference import Profile
from onceward.contrast.shop import SCOPE, shop
from tests.processes.fleet import results
from tests.support.waiting import eventually

LIMIT = 2000


class Refund(
    Effect,
    name="budgeted",
    budgets=[Budget(sum="amount", limit=LIMIT, per="24h", by=["customer_ref"])],
):
    order_id: Identity[str]
    customer_ref: str
    amount: Decimal


@workflow.defn(sandboxed=False)
class Refunds:
    @workflow.run
    async def run(self, customer: str, first: int, count: int, wait: float | None) -> None:
        refunds = [
            Refund(order_id=f"{customer}-{it}", customer_ref=customer, amount=1 + it % 9)
            for it in range(first, first + count)
        ]
        await perform_many(refunds, scope=SCOPE, wait=wait and timedelta(seconds=wait))


def setup(ledger, base_url):
    bounded = shop(base_url, Profile.C2, send_timeout=3, settle_within=1, max_resends=9)
    return {
        "plugins": [Onceward(ledger, {Refund: bounded}, reconcile_every=None)],
        "workflows": [Refunds],
    }


@pytest.mark.slow
@pytest.mark.slow
async def test_the_providers_total_never_passes_the_limit(fleet):
    async def ask(*given):
        return await fleet.client.start_workflow(
            Refunds.run,
            args=given,
            id=f"{fleet.queue}-{given}",
            task_queue=fleet.queue,
            task_timeout=timedelta(seconds=3),
        )

    async def paid(customer):
        made = [each.item for each in await fleet.reference.committed()]
        return [Decimal(each["amount"]) for each in made if each["customer_ref"] == customer]

    random, racers = Random(1), await fleet.workers(3, setup=setup)
    racing = [await ask("greedy", first, 50, None) for first in range(0, 1000, 50)]
    for sends in (40, 150, 280):
        await eventually(lambda sends=sends: len(fleet.proxy.sends()) >= sends)
        await racers[victim := random.randrange(3)].kill()
        racers[victim] = await fleet.worker(setup=setup)
    await results([await ask("other", 0, 50, None)])
    assert len(await paid("other")) == 50

    async def spent():
        return sum(await paid("greedy")) > LIMIT - 9

    await eventually(spent, 120)
    for handle in racing:
        await handle.terminate() if (await handle.describe()).close_time is None else None
    assert sum(await paid("greedy")) <= LIMIT
    assert set((await fleet.made()).values()) == {1}
