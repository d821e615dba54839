"""A run is parked for a person and loses its worker. So does a request that was acknowledged."""

from functools import partial
from typing import Any

from onceward import AsyncOncewardClient, effect_id
from onceward.agents import AgentWorkflow, effect_tool
from onceward.contrast.demos.agent_runs import SCOPE, AgentRuns, LargeRefund, path_of
from onceward.contrast.stage import Stage, killed
from onceward.core.model import events
from onceward.core.model.callers import Signature
from onceward.core.model.controls import ControlKind, Target
from onceward.core.protocol.operator_actions import Verb
from onceward.local.processes import free_port
from onceward.operations.operator import Operator

RUN = "A scripted agent waits for approval"
REQUEST = "A request is acknowledged just before a crash"
REFUND = {"order_id": "ORD-3300", "amount": "1800.00"}
BY = Signature("demo", "scripted approval")
_CONFIG = """
reconciler.every = "1s"
effects.note = {{ destination = "notes", fields = {{ key = "string" }}, identity = ["key"] }}
destinations.notes = {{ kind = "http", url = "{url}/c3/notes" }}
"""


async def run(stage: Stage) -> dict[str, Any]:
    operator = stage.operator(stage.queue("service"))
    rows = [await _parked_run(stage, operator), await _acknowledged(stage, operator)]
    holds = all(row["effects"] == 1 and row["as promised"] for row in rows)
    return {"rows": rows, "contrast_holds": holds}


async def _parked_run(stage: Stage, operator: Operator) -> dict[str, Any]:
    proxy = await stage.proxy()
    agent, tool = AgentRuns(stage, proxy), effect_tool(LargeRefund, scope=SCOPE)
    task = agent.task("Refund ORD-3300.", (tool, REFUND))
    greedy = agent.task("Refund more.", (tool, {**REFUND, "amount": "9000.00"}))
    id_ = effect_id(LargeRefund.from_fields(REFUND), scope=SCOPE)
    await agent.start_worker()
    run = await agent.start(task)
    _, held = await stage.recorded(id_, events.Held)
    before = (await agent.state(run)).decisions
    stage.say(RUN, "The run parks", f"{held.hold.why} Sends: {len(proxy.sends())}", "ledger")
    await agent.kill(RUN, "while it waits")
    await agent.start_worker()
    call = await run.query(AgentWorkflow.waiting_for)
    asked = (await agent.state(run)).decisions - before
    restored = f"at {call and call.name}, with {asked} new model calls"
    stage.say(RUN, "A new worker restores it", restored, "history")
    seen = await stage.ledger.history(id_)
    if not (seen and seen.record.binding):
        raise RuntimeError("the parked effect is not in the ledger")
    payload = seen.payloads[seen.record.binding.digest]
    stage.say(RUN, "An operator reads what it waits for, and approves", payload, "ledger")
    await operator.act(Verb.APPROVE, id_, BY, seen.record.version)
    done, more = await agent.told(run), await agent.told(await agent.start(greedy))
    made = await agent.made(path_of(LargeRefund))
    stage.say(
        RUN, "One effect follows", f"{len(made)} effect; told {done['status']}", "destination"
    )
    stage.say(RUN, "The approval covers that payload only", f"9000.00: {more['status']}", "history")
    promised = (asked, done["status"], more["status"]) == (0, "done", "conflict")
    return {"case": "parked run", "effects": len(made), "as promised": promised}


async def _acknowledged(stage: Stage, operator: Operator) -> dict[str, Any]:
    config, port = _CONFIG.format(url=stage.reference.url), free_port()
    serve = partial(stage.serve, config, stage.ledger_url, operator.task_queue, port)
    # The pause only makes sure that the crash comes before the send.
    await operator.place(ControlKind.PAUSE, Target.SCOPE, SCOPE, BY)
    async with AsyncOncewardClient(f"http://127.0.0.1:{port}", stage.token) as client:
        first = await serve()
        outcome = await client.submit("note", {"key": "1"}, scope=SCOPE, wait=0)
        death = f"told {outcome.kind}; {await killed(first)}"
        stage.say(REQUEST, "The service acknowledges, and is killed", death, "process")
        async with await serve():
            kept, never = await client.status(outcome.effect_id), await client.status("0" * 64)
            answers = f"ours: {kept and kept.state}; another id: {never or 'not found'}"
            stage.say(REQUEST, "A caller can tell accepted from never arrived", answers, "ledger")
            await operator.lift(ControlKind.PAUSE, Target.SCOPE, SCOPE, BY)
            await stage.recorded(outcome.effect_id, events.Answered)
    made = await stage.reference.committed(key="1")
    stage.say(REQUEST, "It is sent, with no caller left", f"{len(made)} effect", "destination")
    promised = bool(kept and not never)
    return {"case": "acknowledged request", "effects": len(made), "as promised": promised}
