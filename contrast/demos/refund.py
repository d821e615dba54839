"""A crash in the middle of a refund, under each way of recovering from it."""

from decimal import Decimal
from typing import Any

import httpx

from onceward.agents import ActivityTool, EffectTool, effect_tool, export_journal
from onceward.contrast.demos.agent_runs import (
    LOOK_UP,
    SCOPE,
    AgentRuns,
    Key,
    KeyedRefund,
    Refund,
    path_of,
)
from onceward.contrast.stage import Stage
from onceward.testing.proxy import Action, Fault

ARM = "A scripted agent looks up ORD-3300, then refunds 180.00"
REFUND = {"order_id": "ORD-3300", "amount": "180.00"}
NAIVE, JOURNALLED = "Restart from the top, no key", "Killed after the result is journalled, no key"
OURS = ("Onceward, keys honoured", "Onceward, keys ignored")


async def run(stage: Stage) -> dict[str, Any]:
    async with httpx.AsyncClient() as http:
        await http.post(f"{stage.reference.url}/c2/catalogue", json=REFUND)
    proxy = await stage.proxy()
    agent = AgentRuns(stage, proxy)

    def plain(path: str, key: Key) -> tuple[str, ActivityTool]:
        return path, agent.plain_tool(path, key)

    ways: dict[str, tuple[str, ActivityTool | EffectTool]] = {
        NAIVE: plain("/c1/naive", Key.NONE),
        "Durable resume, keys honoured": plain("/c1/resumed", Key.BUSINESS),
        "Durable resume, keys ignored": plain("/c2/resumed", Key.BUSINESS),
        OURS[0]: (path_of(KeyedRefund), effect_tool(KeyedRefund, scope=SCOPE)),
        OURS[1]: (path_of(Refund), effect_tool(Refund, scope=SCOPE)),
        JOURNALLED: plain("/c2/journalled", Key.NONE),
    }
    tasks, kill_points = {}, []
    for number, (way, (path, tool)) in enumerate(ways.items()):
        steps = [
            (LOOK_UP, {"order_id": "ORD-3300", "offset": "0", "limit": f"10{number}"}),
            (tool, REFUND),
        ]
        if way == JOURNALLED:  # One more step, in which to be killed.
            steps.append((LOOK_UP, {"order_id": "ORD-3300", "limit": "99"}))
            kill_points.append(Fault(Action.HOLD, "GET", "limit=99"))
        else:
            kill_points.append(Fault(Action.HOLD_REPLY, marker=path))
        tasks[way] = agent.task(way, *steps)
    proxy.add(*kill_points)
    await agent.start_worker()
    runs = {way: await agent.start(task) for way, task in tasks.items()}
    for kill_point in kill_points:
        await proxy.struck(kill_point)
    await agent.kill(ARM, "once each refund has posted")
    state = await agent.state(runs[OURS[1]])
    folded = f"{state.decisions} decisions, {len(state.results)} result; in {state.waiting_on}"
    stage.say(ARM, "The journal outlives it, and the run's state is its fold", folded, "history")

    await runs[NAIVE].terminate()
    runs[NAIVE] = await agent.start(tasks[NAIVE])
    await agent.start_worker()
    rows = []
    for number, (way, handle) in enumerate(runs.items()):
        await handle.result()
        paid = sum(Decimal(each["amount"]) for each in await agent.made(ways[way][0]))
        looks = sum(each.mentions(f"limit=10{number}") for each in proxy.log)
        rows.append({"recovery": way, "paid out": str(paid), "runs of step 0": looks})
    journal = await export_journal(stage.client, runs[OURS[1]].id)
    keys = await stage.reference.replayed_keys()
    stage.say(ARM, "So do the keys that the provider honoured", ", ".join(keys), "destination")
    refunds = sum("catalogue" not in each.collection for each in await stage.reference.committed())
    moved = f"{refunds} refunds for {len(ways)} runs"
    stage.say(ARM, "And its record of money moved", moved, "destination")
    paid_out = [row["paid out"] for row in rows]
    holds = paid_out == ["360.00", "180.00", "360.00", "180.00", "180.00", "180.00"]
    return {"rows": rows, "journal": journal, "contrast_holds": holds}
