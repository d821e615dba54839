"""The workflows that are timed, and the unprotected sender that every baseline uses."""

import asyncio
from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Any

from temporalio import activity, workflow

from onceward import Destination, Effect, Onceward, Outbound, once, perform, perform_many
from onceward.contrast.reference import Profile
from onceward.contrast.shop import SCOPE, Order, shop
from onceward.core import values
from onceward.core.model.identity import Subject
from onceward.destinations._http.wire import Reply, Wire

IN_FLIGHT = 64
JSON = {"Content-Type": "application/json"}
_NO_DEADLINE = Outbound(Subject("", "", "", {}), "", Order, "", 1e9)


def fields(order_id: str) -> dict[str, Any]:
    return {"order_id": order_id, "customer_ref": "C-0007", "amount": Decimal("180.00"), "note": ""}


def routes(base_url: str) -> dict[type[Effect], Destination]:
    return {Order: shop(base_url, Profile.C2, concurrency=IN_FLIGHT)}


async def post(wire: Wire, url: str, body: object, headers: Mapping[str, str] = JSON) -> Any:
    reply = await wire.send(_NO_DEADLINE, "POST", url, headers, values.dumps(body).encode())
    if not isinstance(reply, Reply) or reply.status != 201:
        raise RuntimeError(f"the request was not committed: {reply}")
    return reply.json()


class Unprotected:
    """The same HTTP client as Onceward's, with no ledger."""

    def __init__(self, base_url: str) -> None:
        self.wire, self._url = Wire({}), f"{base_url}/c2/orders"

    @activity.defn(name="bench.send")
    async def send(self, order_id: str) -> str:
        body = {**fields(order_id), "amount": "180.00", "client_ref": order_id}
        made = await post(self.wire, self._url, body, {**JSON, "Idempotency-Key": order_id})
        return str(made["id"])


class Decorated(Unprotected):
    """The same activity, with `once` and the watch."""

    async def find(self, order_id: str) -> list[str]:
        page = await self.wire.get(f"{self._url}?client_ref={order_id}")
        return [each["id"] for each in page.json()["data"]]

    @activity.defn(name="bench.once")
    @once("order.once", identity=["order_id"], scope=SCOPE, probe=find)
    async def send(self, order_id: str) -> str:
        return await super().send(order_id)


@workflow.defn(name="bench.Plain")
class Plain:
    @workflow.run
    async def run(self, order_ids: list[str]) -> None:
        limit = timedelta(seconds=60)
        await asyncio.gather(
            *(
                workflow.execute_activity("bench.send", each, start_to_close_timeout=limit)
                for each in order_ids
            )
        )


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
