"""What an agent is told when it wakes from a crash in mid-send."""

from typing import Any

from onceward import Effect, effect_id
from onceward.agents import effect_tool, results
from onceward.contrast.demos.agent_runs import SCOPE, AgentRuns, BlindRefund, Refund, path_of
from onceward.contrast.stage import Stage
from onceward.ledger import Ledger, search
from onceward.ledger.database import copy_sqlite
from onceward.testing.proxy import Action, Fault

ARM = "A scripted agent's worker dies after its refund posts"
CASES: dict[str, tuple[type[Effect], str, str]] = {
    "no probe": (BlindRefund, "ORD-1", "unknown"),
    "a probe": (Refund, "ORD-2", "done"),
    "a probe, and a ledger that lost the claim": (Refund, "ORD-3", "already_done"),
}


async def run(stage: Stage) -> dict[str, Any]:
    proxy = await stage.proxy()
    agent, tasks = AgentRuns(stage, proxy), {}
    for case, (model, order, _) in CASES.items():
        fields = {"order_id": order, "amount": "180.00"}
        check = {"effect_id": effect_id(model.from_fields(fields), scope=SCOPE)}
        checks = [(results.STATUS_TOOL, check)] if model is BlindRefund else []
        tasks[case] = agent.task(case, (effect_tool(model, scope=SCOPE), fields), *checks)
    await agent.start_worker()
    runs, file, backup = {}, stage.folder / "ledger.db", stage.folder / "backup.db"
    for case, (_, order, _) in CASES.items():
        copy_sqlite(file, backup)  # The last copy is from just before the last claim.
        proxy.add(kill_point := Fault(Action.HOLD_REPLY, marker=order))
        runs[case] = await agent.start(tasks[case])
        await proxy.struck(kill_point)
    await agent.kill(ARM, "with three sends in flight")
    copy_sqlite(backup, file)
    async with Ledger(f"sqlite:///{file}") as ledger:
        count = await ledger.read(search.count, search.Filter())
    stage.say(ARM, "The ledger loses its newest commits", f"{count} of 3 effects left", "ledger")
    await agent.start_worker()
    rows = []
    for case, (model, order, _) in CASES.items():
        outcome = await agent.told(runs[case])
        advice = " ".join(filter(None, [outcome["message"], outcome.get("next")]))
        stage.say(ARM, f"With {case}, it is told {outcome['status']}", advice, "history")
        made = await agent.made(path_of(model), order_id=order)
        rows.append({"destination has": case, "told": outcome["status"], "effects": len(made)})
    expected = [(status, 1) for _, _, status in CASES.values()]
    return {"rows": rows, "contrast_holds": [(r["told"], r["effects"]) for r in rows] == expected}
