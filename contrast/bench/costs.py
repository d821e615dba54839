"""What safety costs, apart from throughput, and how quickly the console answers."""

import secrets
import subprocess
import sys
import time
from functools import partial
from statistics import median, quantiles
from typing import Any

import httpx

from onceward import effect_id
from onceward.contrast.bench import plain
from onceward.contrast.bench.flows import Many, One
from onceward.contrast.bench.plain import Plain, fields
from onceward.contrast.bench.ratios import engine_side
from onceward.contrast.bench.rig import (
    AGED,
    AGED_QUICK,
    BenchWorker,
    fill,
    order_ids,
    rate,
    start_worker,
    timings,
)
from onceward.contrast.shop import SCOPE, Order
from onceward.contrast.stage import Stage, require_service
from onceward.core.model import events
from onceward.core.model.callers import Signature
from onceward.ledger import Ledger, ageing, search
from onceward.local.processes import Child, free_port
from onceward.testing.proxy import Action, Fault
from onceward.worker import pruning

Costs = dict[str, Any]

WARM_UP = 5
_BILLED = [
    f"{kind}_event_attributes"
    for kind in ("workflow_execution_started", "activity_task_scheduled", "timer_started")
]


async def latency(stage: Stage, quick: bool) -> Costs:
    """One workflow at a time, the two sides in turn."""
    worker = await start_worker(stage, stage.ledger_url)
    calls = {
        "ours": lambda: worker.run(One, order_ids(1)),
        "plain": lambda: worker.run(Plain, order_ids(1)),
    }
    times = await timings(WARM_UP + (40 if quick else 300), calls)
    ours, bare = (quantiles(times[side][WARM_UP:], n=100, method="inclusive") for side in calls)
    return {
        f"{what} latency at p{rank}, ms": round(value, 1)
        for rank in (50, 99)
        for what, value in (("plain", bare[rank - 1]), ("added", ours[rank - 1] - bare[rank - 1]))
    }


async def recovery(stage: Stage, quick: bool) -> Costs:
    """A worker is killed in mid-send, and the clock includes starting its replacement."""
    found = []
    proxy = await stage.proxy()
    worker = await start_worker(stage, stage.ledger_url, proxy.url)
    for order_id in order_ids(1 if quick else 3):
        proxy.add(kill_point := Fault(Action.HOLD_REPLY, marker=order_id))
        run = await stage.client.start_workflow(
            One.run, [order_id], id=order_id, task_queue=worker.queue
        )
        await proxy.struck(kill_point)
        killed_at = time.time()
        await worker.child.kill()
        worker = await start_worker(stage, stage.ledger_url, proxy.url, worker.queue)
        id_ = effect_id(Order(**fields(order_id)), scope=SCOPE)
        settled, _ = await stage.recorded(id_, events.Found)
        found.append(settled.at - killed_at)
        await run.result()
    return {"from a kill to settled, s": round(median(found), 1)}


async def footprint(stage: Stage, quick: bool) -> Costs:
    costs: Costs = {}
    worker = await start_worker(stage, stage.ledger_url)
    for name, flow, count in (("perform", One, 1), ("perform_many", Many, 1000)):
        handle = stage.client.get_workflow_handle(await worker.run(flow, order_ids(count)))
        history = (await handle.fetch_history()).events
        billed = sum(event.WhichOneof("attributes") in _BILLED for event in history)
        costs[f"Temporal actions for each effect, {name}"] = billed / count
    url, count = f"sqlite:///{stage.folder}/sized.db", 5000
    async with Ledger(url) as ledger:
        empty = await ledger.run(ageing.bytes_in_use)
        async with engine_side(stage, url) as side:
            await rate(stage, side, count)
        whole = await ledger.run(ageing.bytes_in_use)
        async for _ in pruning.pages(ledger, 1e-6, Signature("bench", "to measure")):
            pass
        pruned = await ledger.run(ageing.bytes_in_use)
    costs["ledger bytes for each effect"] = (whole - empty) // count
    costs["ledger bytes for each pruned effect"] = (pruned - empty) // count
    return costs


async def memory(stage: Stage, quick: bool) -> Costs:
    """Both with 20 effects to a workflow, eight at a time. Then ours in batches of 1,000."""

    async def resident(worker: BenchWorker, flow: type, *shape: int) -> int:
        await rate(stage, worker.side(flow, *shape))
        kib = subprocess.check_output(["ps", "-o", "rss=", "-p", str(worker.child.pid)])
        return int(kib) * 1024 // 10**6

    queue, code = stage.queue("plain"), f"from {plain.__name__} import main; main()"
    command = [sys.executable, "-c", code, stage.address, queue, stage.reference.url]
    async with Child(command, stage.folder / "plain.log") as child:
        await child.ready(plain.READY)
        theirs = await resident(BenchWorker(stage, queue, child), Plain, 10_000, 20, 8)
    worker = await start_worker(stage, stage.ledger_url)
    ours = await resident(worker, Many, 10_000, 20, 8)
    await worker.child.stop()
    worker = await start_worker(stage, f"sqlite:///{stage.folder}/memory.db")
    return {
        "a plain worker's memory after 10,000 effects, MB": theirs,
        "a worker's memory on the same load, MB": ours,
        "after 10,000 in large batches, MB": await resident(worker, Many, 10_000, 1000, 3),
        "after 100,000 in large batches, MB": await resident(worker, Many, 90_000, 1000, 3),
    }


async def console(stage: Stage, quick: bool) -> Costs:
    """Each page over HTTP from a real process, on a large SQLite ledger."""
    require_service()
    effects = AGED_QUICK if quick else AGED
    url, port, token = f"sqlite:///{stage.folder}/aged.db", free_port(), secrets.token_hex()
    await fill(url, effects)
    middle = f"aged-{effects // 2}"
    async with Ledger(url) as ledger:
        [record] = (await ledger.read(search.find, search.Filter(middle))).records
    pages = {
        "overview": "/",
        "search by business id": f"/effects?q={middle}",
        "search with filters": f"/effects?q={middle}&type=order.create&state={record.state}",
        "search by reference": f"/effects?q={record.reference}",
        "newest": "/effects",
        "parked, by type": "/effects?attention=parked&type=order.create",
        "none in a state, by scope": f"/effects?state=CANCELLED&scope={record.subject.scope}",
        "approvals": "/approvals",
        "an effect": f"/effects/{record.effect_id}",
    }
    env = stage.environment(url, stage.queue("console")) | {"ONCEWARD_OPERATOR_TOKEN": token}
    command = [sys.executable, "-m", "onceward.cli", "console", "--port", port]
    async with (
        Child(command, stage.folder / "console.log", env) as server,
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}/console", timeout=60) as http,
    ):

        async def get(path: str) -> None:
            (await http.get(path)).raise_for_status()

        await server.ready(port)
        await http.post("/sign-in", data={"name": "bench", "token": token})
        times = await timings(15, {name: partial(get, path) for name, path in pages.items()})
    costs = {}
    for name, each in times.items():
        costs[f"the console's page {name!r}, median ms"] = round(median(each), 1)
        costs[f"the console's page {name!r}, slowest ms"] = round(max(each), 1)
    return costs
