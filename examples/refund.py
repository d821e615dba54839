"""Refund an order once, although the provider's reply is lost and the workflow runs twice."""

import asyncio
import tempfile
from decimal import Decimal
from pathlib import Path

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

from onceward import Effect, FunctionDestination, Identity, Onceward, Wording, perform
from onceward.local.temporal import dev_server


class Refund(Effect, name="refund.create"):
    order_id: Identity[str]
    return_id: Identity[str]  # an order can have two equal refunds
    amount: Decimal
    note: Wording[str] = ""


@workflow.defn
class RefundOrder:
    @workflow.run
    async def run(self, order_id: str) -> str:
        refund = Refund(order_id=order_id, return_id="R-1", amount=Decimal("180.00"))
        receipt = await perform(refund, scope="acme/prod")
        return f"{receipt.destination_id}, duplicate={receipt.duplicate}"


paid = []  # An imitation of a provider that ignores idempotency keys.


def send(refund: Refund, reference: str) -> dict:
    paid.append({"id": f"re_{len(paid) + 1}", "amount": refund.amount, "reference": reference})
    raise TimeoutError("the money moved, and the reply was lost")


def probe(refund: Refund, reference: str) -> list[dict]:
    return [payment for payment in paid if payment["reference"] == reference]


async def main(folder: Path) -> None:
    payments = FunctionDestination("payments", send, probe=probe)
    plugin = Onceward(f"sqlite:///{folder}/ledger.db", {Refund: payments})
    async with dev_server(folder) as address:  # or the address of your own cluster
        client = await Client.connect(address, plugins=[plugin])
        async with Worker(client, task_queue="shop", workflows=[RefundOrder]):
            for run in ("first", "second"):
                print(
                    await client.execute_workflow(
                        RefundOrder.run, "ORD-3300", id=run, task_queue="shop"
                    )
                )
    print(f"refunds paid: {len(paid)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
