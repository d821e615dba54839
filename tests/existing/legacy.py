"""An application that has never heard of Onceward. Its provider is a file of payments."""

import asyncio
import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.worker import Worker


@dataclass
class Refund:
    order_id: str


@dataclass
class Paid:
    id: str


async def find(request: Refund) -> list[Paid]:
    paid = Path(os.environ["PAYMENTS"]).read_text().split()
    return [Paid(f"re_{order}") for order in paid if order == request.order_id]


@activity.defn
async def refund(request: Refund) -> Paid:
    with open(os.environ["PAYMENTS"], "a") as payments:
        print(request.order_id, file=payments)
    while request.order_id.startswith("slow"):  # The reply is on its way.
        activity.heartbeat()
        await asyncio.sleep(0.2)
    return Paid(f"re_{request.order_id}")


@workflow.defn
class Returns:
    @workflow.run
    async def run(self, orders: list[str]) -> list[str]:
        options = {
            "start_to_close_timeout": timedelta(seconds=60),
            "heartbeat_timeout": timedelta(seconds=3),
            "retry_policy": RetryPolicy(timedelta(seconds=0.1)),
        }
        return [(await self.pay(it, options)).id for it in orders]

    async def pay(self, order, options):
        if "local" not in order:
            return await workflow.execute_activity(refund, Refund(order), **options)
        return await workflow.execute_local_activity(
            refund, Refund(order), start_to_close_timeout=options["start_to_close_timeout"]
        )


async def main(address, queue):
    client = await Client.connect(address)
    await Worker(
        client,
        task_queue=queue,
        workflows=[Returns],
        activities=[refund],
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    ).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
