"""Workflows as a user would write them."""

from datetime import timedelta

from temporalio import activity, workflow

from onceward import Outcome, Receipt, perform, try_perform
from onceward.contrast.shop import SCOPE, Order


def order(**changes):
    return {"order_id": "9410", "customer_ref": "C-0007", "amount": "180.00", **changes}


@workflow.defn
class Place:
    @workflow.run
    async def run(self, fields: dict) -> Receipt:
        return await perform(Order(**fields), scope=SCOPE)


@workflow.defn
class TryPlace:
    @workflow.run
    async def run(self, fields: dict, wait: float) -> Outcome:
        return await try_perform(Order(**fields), scope=SCOPE, wait=timedelta(seconds=wait))


@activity.defn
async def nothing() -> None:
    pass


@workflow.defn
class PlainActivity:
    @workflow.run
    async def run(self) -> None:
        await workflow.execute_activity(nothing, start_to_close_timeout=timedelta(seconds=30))
