"""The baseline: Temporal and Onceward's HTTP client, with no ledger.

Run as a program it is a worker that imports no more than that, whose memory can be compared.
"""

import asyncio
import sys
from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Any

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from onceward.core import values
from onceward.core.model.effects import Effect
from onceward.core.model.identity import Subject
from onceward.destinations._http.wire import Reply, Wire
from onceward.destinations.base import Outbound

READY = "plain worker ready"
JSON = {"Content-Type": "application/json"}
_NO_DEADLINE = Outbound(Subject("", "", "", {}), "", Effect, "", 1e9)


def fields(order_id: str) -> dict[str, Any]:
    return {"order_id": order_id, "customer_ref": "C-0007", "amount": Decimal("180.00"), "note": ""}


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


async def serve(address: str, task_queue: str, base_url: str) -> None:
    client, send = await Client.connect(address), Unprotected(base_url).send
    # As the plugin has it, so that no run imports this module again.
    sandbox = SandboxedWorkflowRunner(
        SandboxRestrictions.default.with_passthrough_modules("onceward")
    )
    worker = Worker(
        client, task_queue=task_queue, workflows=[Plain], activities=[send], workflow_runner=sandbox
    )
    print(READY, flush=True)
    await worker.run()


def main() -> None:
    asyncio.run(serve(*sys.argv[1:]))
