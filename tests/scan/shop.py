"""Workflows of ten activity types, whose activities write down what each attempt did.

Run as a module, it is a worker that acts and then hangs, until it is killed.
"""

import asyncio
import json
import random
import sys
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from onceward.local.processes import Child
from tests.support.command import ROOT
from tests.support.waiting import eventually

TYPES = [f"step_{number}" for number in range(10)]
FATES = {"ok": 14, "refused": 2, "refused twice": 1, "slow": 1, "silent": 1, "killed": 1}
REFUSALS = {"refused": 1, "refused twice": 2}


def activities(journal, doomed=False):
    async def step(fate):
        info = activity.info()
        refused = info.attempt <= REFUSALS.get(fate, 0)
        line = [info.activity_type, info.workflow_id, info.activity_id, info.attempt, not refused]
        with journal.open("a") as file:
            file.write(json.dumps([*line, doomed]) + "\n")
        if refused:
            raise ApplicationError("The card was declined")
        while doomed:
            activity.heartbeat()
            await asyncio.sleep(0.3)
        if fate in ("slow", "silent") and info.attempt == 1:
            await asyncio.Future()

    def named(name):
        async def call(fate: str) -> None:
            await step(fate)

        return activity.defn(name=name)(call)

    return [named(name) for name in TYPES]


@workflow.defn(name="Order")
class Order:
    @workflow.run
    async def run(self, steps: list[list[str]]) -> None:
        await asyncio.gather(*(self._step(*each) for each in steps))

    async def _step(self, name, fate):
        await workflow.execute_activity(
            name,
            fate,
            task_queue=workflow.info().task_queue + ("-doomed" if fate == "killed" else ""),
            start_to_close_timeout=timedelta(seconds=2 if fate == "slow" else 600),
            heartbeat_timeout=timedelta(seconds=2) if fate in ("silent", "killed") else None,
            retry_policy=RetryPolicy(timedelta(milliseconds=100), 1),
        )


def attempts(journal):
    return [json.loads(line) for line in journal.read_text().split("\n")[:-1]]


async def run_orders(address, queue, folder, numbers):
    """Run these workflows to their end, through one SIGKILL of a worker."""
    journal, plans = folder / "journal", {}
    journal.touch()
    for number in numbers:
        chance = random.Random(number)
        fates = chance.choices([*FATES], FATES.values(), k=3)
        plans[f"{queue}-{number}"] = [*zip(chance.choices(TYPES, k=3), fates, strict=True)]
    to_kill = sum(fate == "killed" for plan in plans.values() for _, fate in plan)
    assert to_kill

    def all_hang():
        hanging = {(it[1], it[2]) for it in attempts(journal) if it[5] and it[1] in plans}
        return len(hanging) == to_kill

    client, doomed = await Client.connect(address), f"{queue}-doomed"
    options = {"activities": activities(journal), "max_concurrent_activities": 1000}
    command = [sys.executable, "-m", "tests.scan.shop", address, doomed, journal]
    runner = UnsandboxedWorkflowRunner()
    async with (
        Child(command, folder / "doomed.log", {"PYTHONPATH": str(ROOT)}) as victim,
        Worker(client, task_queue=queue, workflows=[Order], workflow_runner=runner, **options),
    ):
        handles = [
            await client.start_workflow(Order.run, plan, id=name, task_queue=queue)
            for name, plan in plans.items()
        ]
        await eventually(all_hang, patience=170)
        await victim.kill()
        async with Worker(client, task_queue=doomed, **options):
            for handle in handles:
                await handle.result()


def truth(folder):
    """What `scan --json` should say, from the journal alone."""
    runs = defaultdict(dict)
    for name, workflow_id, activity_id, attempt, acted, _ in attempts(folder / "journal"):
        runs[name, workflow_id, activity_id][attempt] = acted
    rows = {}
    for (name, workflow_id, _), acted in runs.items():
        empty = {"type": name, "runs": 0, "retried": 0, "suspect": 0, "workflows": []}
        row = rows.setdefault(name, empty)
        row["runs"] += 1
        row["retried"] += len(acted) > 1
        if sum(acted.values()) > 1:
            row["suspect"] += 1
            row["workflows"] = sorted({*row["workflows"], workflow_id})
    return sorted(
        rows.values(), key=lambda it: (-it["suspect"], -it["retried"], -it["runs"], it["type"])
    )


async def _serve(address, queue, journal):
    hanging = activities(Path(journal), doomed=True)
    client = await Client.connect(address)
    await Worker(client, task_queue=queue, activities=hanging, max_concurrent_activities=1000).run()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
