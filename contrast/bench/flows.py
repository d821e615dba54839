"""The workflows that are timed."""

from datetime import timedelta
from typing import Any

from temporalio import activity, workflow

from onceward import Destination, Effect, Onceward, once, perform, perform_many
from onceward.contrast.bench.plain import Plain, Unprotected, fields
from onceward.contrast.reference import Profile
from onceward.contrast.shop import SCOPE, Order, shop

IN_FLIGHT = 64


def routes(base_url: str) -> dict[type[Effect], Destination]:
    return {Order: shop(base_url, Profile.C2, concurrency=IN_FLIGHT)}


class Decorated(Unprotected):
    """The same activity, with `once` and the watch."""

    async def find(self, order_id: str) -> list[str]:
        page = await self.wire.get(f"{self._url}?client_ref={order_id}")
        return [each["id"] for each in page.json()["data"]]

    @activity.defn(name="bench.once")
    @once("order.once", identity=["order_id"], scope=SCOPE, probe=find)
    async def send(self, order_id: str) -> str:
        return await super().send(order_id)


@workflow.defn(name="bench.Once")
class Once:
    @workflow.run
    async def run(self, order_ids: list[str]) -> None:
        limit = timedelta(seconds=60)
        await workflow.execute_activity("bench.once", order_ids[0], start_to_close_timeout=limit)


@workflow.defn(name="bench.One")
class One:
    @workflow.run
    async def run(self, order_ids: list[str]) -> None:
        await perform(Order(**fields(order_ids[0])), scope=SCOPE)


@workflow.defn(name="bench.Local")
class Local:
    @workflow.run
    async def run(self, order_ids: list[str]) -> None:
        await perform(Order(**fields(order_ids[0])), scope=SCOPE, local=True)


@workflow.defn(name="bench.PlainLocal")
class PlainLocal:
    @workflow.run
    async def run(self, order_ids: list[str]) -> None:
        limit = timedelta(seconds=60)
        await workflow.execute_local_activity(
            "bench.send", order_ids[0], start_to_close_timeout=limit
        )


@workflow.defn(name="bench.Many")
class Many:
    @workflow.run
    async def run(self, order_ids: list[str]) -> None:
        await perform_many([Order(**fields(each)) for each in order_ids], scope=SCOPE)


def worker_options(ledger: str, base_url: str) -> dict[str, Any]:
    """One worker serves both sides, so that they differ only in what is being measured."""
    return {
        "plugins": [Onceward(ledger, routes(base_url))],
        "workflows": [Plain, One, Once, Local, PlainLocal, Many],
        "activities": [Unprotected(base_url).send, Decorated(base_url).send],
    }
