"""Run the plans on real servers and workers, and judge each run by the bank's record."""

import asyncio
import sys
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from temporalio.client import Client, WorkflowFailureError

from examples.transfer.workflow import MoveMoney
from onceward.contrast import worker
from onceward.ledger import Ledger
from onceward.local.temporal import dev_server
from onceward.operations.operator import Operator
from tests.transfers.faults import LaggingBank, Post, Script
from tests.transfers.on_call import OnCall
from tests.transfers.plans import STEPS
from tests.transfers.workers import setup

# A declaration belongs to a worker, so the runs with no probe have a queue and ledger of their own.
QUEUES = {True: "probed", False: "unprobed"}
AT_ONCE, GAP = 40, 0.5
PATIENCE = 400

TWICE, BOTH, STRANDED = "made a movement twice", "deposited and refunded", "stranded the money"
UNFUNDED = "paid with no withdrawal"
BREACHES = (TWICE, BOTH, STRANDED, UNFUNDED)


@dataclass
class Run:
    plan: object
    answer: str | None
    """None if the workflow did not end."""
    made: dict[str, list[str]]
    """The ids of the bank's movements, by step."""

    @property
    def breaches(self):
        """Empty if there is no movement, or a withdrawal and exactly one of deposit and refund."""
        withdrawn, deposited, refunded = (len(self.made[step]) for step in STEPS)
        found = {
            TWICE: max(withdrawn, deposited, refunded) > 1,
            BOTH: deposited and refunded,
            STRANDED: withdrawn and not (deposited or refunded),
            UNFUNDED: not withdrawn and (deposited or refunded),
        }
        return [name for name, holds in found.items() if holds]

    @property
    def truthful(self):
        """Whether the workflow's answer says where the money went, and by which movement."""
        deposits, refunds = self.made["deposit"], self.made["refund"]
        if self.answer == "not withdrawn":
            return not any(self.made.values())
        true = [f"deposited as {it}" for it in deposits] + [f"refunded as {it}" for it in refunds]
        return self.answer in true and not (deposits and refunds)


@dataclass
class Report:
    runs: list[Run]
    tally: Counter
    complaints: list[str]
    """What is wrong besides the money."""


async def transfer(client, plan, on_call, patience):
    paused = on_call and plan.paused and await on_call.pause(plan)
    handle = await client.start_workflow(
        MoveMoney.run,
        plan.transfer,
        id=plan.transfer.transfer_id,
        task_queue=QUEUES[plan.probe],
        # A workflow task that dies with its worker would otherwise wait for ten seconds.
        task_timeout=timedelta(seconds=4),
    )
    ended = asyncio.create_task(asyncio.wait_for(handle.result(), patience))
    if paused:
        await on_call.resume_later(paused, ended)
    try:
        return await ended
    except TimeoutError:
        return None
    except WorkflowFailureError as error:
        return f"failed: {error.cause!r}"


async def transfer_all(client, planned, on_call, patience):
    room, answers = asyncio.Semaphore(AT_ONCE), {}

    async def one(plan):
        answer = await transfer(client, plan, on_call.get(plan.probe), patience)
        answers[plan.transfer.transfer_id] = answer
        room.release()
        if len(answers) % 50 == 0:
            print(f"{len(answers)} runs are over", file=sys.stderr, flush=True)

    async with asyncio.TaskGroup() as group:
        for plan in planned:
            await room.acquire()
            group.create_task(one(plan))
            # Spread out, or the first kill would strike most runs before their own faults do.
            await asyncio.sleep(GAP)
    return answers


async def run_all(folder, planned, postgres, workers=2, patience=PATIENCE):
    """With no `postgres` there is no ledger, and this is the unguarded arm."""
    script, on_call, posts = Script(planned), {}, []
    async with AsyncExitStack() as stack:
        address = await stack.enter_async_context(dev_server(folder))
        client = await Client.connect(address)
        bank = await stack.enter_async_context(LaggingBank(script))
        group, chores = await stack.enter_async_context(asyncio.TaskGroup()), []
        for probe, queue in QUEUES.items():
            if url := postgres and postgres.new_database():
                ledger = await stack.enter_async_context(Ledger(url))
                operator = Operator(ledger, lambda: asyncio.sleep(0, client), queue)
                on_call[probe] = OnCall(operator, bank, script)
                chores.append(group.create_task(on_call[probe].attend()))
            for number in range(workers):
                posts.append(post := await stack.enter_async_context(Post(bank.url, script)))
                spawn = partial(
                    worker.spawn,
                    *(folder / f"worker-{queue}-{number}.log", address, queue, setup),
                    bank=post.url,
                    ledger=url,
                    probe=probe,
                )
                chores.append(group.create_task(post.keep_manned(spawn, client)))
        for post in posts:
            await post.manned.wait()
        answers = await transfer_all(client, planned, on_call, patience)
        complaints = []
        for probe, each in on_call.items():
            lines = [line async for line in each.timelines()]
            (folder / f"ledger-{QUEUES[probe]}.log").write_text("".join(lines))
            # What is still open could move money after the judge has looked.
            complaints += [f"{it} is left open" for it in sorted(await each.unfinished())]
            complaints += sorted(each.surprises)
        for chore in chores:
            chore.cancel()
        await asyncio.wait(chores)
    logs = sorted(folder.glob("worker-*.log"))
    complaints += [f"{it} holds a traceback" for it in logs if "Traceback" in it.read_text()]
    runs = [
        Run(plan, answers[name], {it: [m.id for m in bank.made(name, it)] for it in STEPS})
        for name, plan in script.plans.items()
    ]
    return Report(runs, script.tally, complaints)
