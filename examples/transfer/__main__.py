"""A transfer whose deposit loses its reply. Run it with `python -m examples.transfer`."""

import asyncio
import os
import tempfile
from pathlib import Path

from temporalio.client import Client
from temporalio.worker import Worker

from onceward import Onceward
from onceward.local.temporal import dev_server
from onceward.testing.proxy import Action, Fault, FaultProxy

from .activities import deposit, refund, withdraw
from .bank import Bank
from .workflow import MoveMoney, Transfer


async def main(folder: Path) -> None:
    async with (
        Bank({"ada": 10000, "ben": 0}) as bank,
        FaultProxy(bank.url, [Fault(Action.LOSE_REPLY, marker="/deposit")]) as network,
        dev_server(folder) as address,
    ):
        os.environ["BANK_URL"] = network.url
        client = await Client.connect(address, plugins=[Onceward(f"sqlite:///{folder}/ledger.db")])
        print(f"before: {bank.balances}")
        async with Worker(
            client, task_queue="bank", workflows=[MoveMoney], activities=[withdraw, deposit, refund]
        ):
            answer = await client.execute_workflow(
                MoveMoney.run, Transfer("T-1", "ada", "ben", 2500), id="T-1", task_queue="bank"
            )
        for it in network.log:
            print(it.method, it.target, "reply lost" if it.fault else it.status)
        print(answer)
        print(f"after: {bank.balances}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
