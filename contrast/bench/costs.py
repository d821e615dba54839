"""What safety costs, apart from throughput."""

import subprocess
import time
from statistics import median, quantiles
from typing import Any

from onceward.contrast.bench import flows
from onceward.contrast.bench.flows import Many, One, Plain
from onceward.contrast.bench.ratios import QUICK, Size, engine_side
from onceward.contrast.bench.rig import Crew, order_ids, rate
from onceward.contrast.shop import SCOPE, Order
from onceward.contrast.stage import Stage
from onceward.core import events
from onceward.core.effects import effect_id
from onceward.testing.proxy import Action, Fault, FaultProxy

Costs = dict[str, Any]

_BILLED = [
    f"{kind}_event_attributes"
    for kind in ("workflow_execution_started", "activity_task_scheduled", "timer_started")
]


async def latency(stage: Stage, size: Size) -> Costs:
    """One workflow at a time, the two sides in turn."""
    times: dict[type, list[float]] = {One: [], Plain: []}
    async with Crew(stage, stage.ledger_url) as crew:
        for _ in range(5 + (40 if size is QUICK else 300)):
            for flow, found in times.items():
                began = time.perf_counter()
                await crew.run(flow, order_ids(1))
                found.append(1000 * (time.perf_counter() - began))
    ours, plain = (quantiles(found[5:], n=100, method="inclusive") for found in times.values())
    return {
        f"{what} latency at p{rank}, ms": round(value, 1)
        for rank in (50, 99)
        for what, value in (("plain", plain[rank - 1]), ("added", ours[rank - 1] - plain[rank - 1]))
    }


async def recovery(stage: Stage, size: Size) -> Costs:
    """A worker is killed in mid-send, and the clock includes starting its replacement."""
    found = []
    async with (
        FaultProxy(stage.reference.url) as proxy,
        Crew(stage, stage.ledger_url, proxy.url) as crew,
    ):
        for order_id in order_ids(1 if size is QUICK else 3):
            proxy.add(cue := Fault(Action.HOLD_REPLY, marker=order_id))
            run = await stage.client.start_workflow(
                One.run, [order_id], id=order_id, task_queue=crew.queue
            )
            await proxy.struck(cue)
            killed_at = time.time()
            await crew.child.kill()
            await crew.hire()
            id_ = effect_id(Order(**flows.fields(order_id)), scope=SCOPE)
            settled, _ = await stage.recorded(id_, events.Found)
            found.append(settled.at - killed_at)
            await run.result()
    return {"from a kill to settled, s": round(median(found), 1)}


async def footprint(stage: Stage, size: Size) -> Costs:
    costs: Costs = {}
    async with Crew(stage, stage.ledger_url) as crew:
        for name, flow, count in (("perform", One, 1), ("perform_many", Many, 1000)):
            handle = stage.client.get_workflow_handle(await crew.run(flow, order_ids(count)))
            history = (await handle.fetch_history()).events
            billed = sum(event.WhichOneof("attributes") in _BILLED for event in history)
            costs[f"Temporal actions for each effect, {name}"] = billed / count
    async with engine_side(stage, "sized") as side:
        await rate(stage, side)
    costs["ledger bytes for each effect"] = (
        stage.folder / "sized.db"
    ).stat().st_size // side.effects
    return costs


async def memory(stage: Stage, size: Size) -> Costs:
    costs, done = {}, 0
    async with Crew(stage, f"sqlite:///{stage.folder}/memory.db") as crew:
        for total in (10_000, 100_000):
            await rate(stage, crew.side(Many, total - done, 1000, 3))
            resident = subprocess.check_output(["ps", "-o", "rss=", "-p", str(crew.child.pid)])
            costs[f"a worker's memory after {total:,} effects, MB"] = int(resident) * 1024 // 10**6
            done = total
    return costs
