"""A run is parked for a person and loses its worker. So does a request that was acknowledged."""

import secrets
import sys
from typing import Any

from temporalio.client import Client

from onceward.agents import AgentWorkflow, effect_tool
from onceward.client import AsyncOncewardClient
from onceward.contrast.stage import Stage
from onceward.contrast.stories.cast import SCOPE, Company, LargeRefund, path_of
from onceward.core import events
from onceward.core.actions import Verb
from onceward.core.callers import Signature
from onceward.core.controls import Order, Target
from onceward.core.effects import effect_id
from onceward.local.processes import Child, free_port
from onceward.service.operator import Operator
from onceward.testing.proxy import FaultProxy

RUN, REQUEST = (
    "A scripted agent waits for approval",
    "A request is acknowledged just before a crash",
)
REFUND = {"order_id": "ORD-3300", "amount": "1800.00"}
BY = Signature("demo", "scripted approval")
_CONFIG = """
reconciler.every = "1s"
effects.note = {{ destination = "notes", fields = {{ key = "string" }}, identity = ["key"] }}
destinations.notes = {{ kind = "http", url = "{url}/c3/notes" }}
"""


async def run(stage: Stage) -> dict[str, Any]:
    async def temporal() -> Client:
        return stage.client

    operator = Operator(stage.ledger, temporal, stage.queue("service"))
    rows = [await _parked_run(stage, operator), await _acknowledged(stage, operator)]
    return {
        "rows": rows,
        "contrast_holds": all(row["effects"] == 1 and row["as promised"] for row in rows),
    }


async def _parked_run(stage: Stage, operator: Operator) -> dict[str, Any]:
    async with FaultProxy(stage.reference.url) as proxy:
        company, tool = Company(stage, proxy), effect_tool(LargeRefund, scope=SCOPE)
        task = company.task("Refund ORD-3300.", (tool, REFUND))
        greedy = company.task("Refund more.", (tool, {**REFUND, "amount": "9000.00"}))
        id_ = effect_id(LargeRefund.from_fields(REFUND), scope=SCOPE)
        await company.hire()
        run = await company.start(task)
        _, held = await stage.recorded(id_, events.Held)
        before = (await company.state(run)).decisions
        stage.say(RUN, "The run parks", f"{held.hold.why} Sends: {len(proxy.sends())}", "ledger")
        await company.kill(RUN, "while it waits")
        await company.hire()
        call = await run.query(AgentWorkflow.waiting_for)
        asked = (await company.state(run)).decisions - before
        restored = f"at {call and call.name}, with {asked} new model calls"
        stage.say(RUN, "A new worker restores it", restored, "history")
        seen = await stage.ledger.history(id_)
        if not (seen and seen.record.binding):
            raise RuntimeError("the parked effect is not in the ledger")
        payload = seen.payloads[seen.record.binding.digest]
        stage.say(RUN, "An operator reads what it waits for, and approves", payload, "ledger")
        await operator.act(Verb.APPROVE, id_, BY, seen.record.version)
        done, more = await company.told(run), await company.told(await company.start(greedy))
        made = await company.made(path_of(LargeRefund))
    stage.say(
        RUN, "One effect follows", f"{len(made)} effect; told {done['status']}", "destination"
    )
    stage.say(RUN, "The approval covers that payload only", f"9000.00: {more['status']}", "history")
    promised = (asked, done["status"], more["status"]) == (0, "done", "conflict")
    return {"case": "parked run", "effects": len(made), "as promised": promised}


async def _acknowledged(stage: Stage, operator: Operator) -> dict[str, Any]:
    config, port, token = stage.folder / "onceward.toml", free_port(), secrets.token_hex()
    config.write_text(_CONFIG.format(url=stage.reference.url))
    command = [sys.executable, "-m", "onceward.cli", "serve", "--config", config, "--port", port]
    env = {
        "ONCEWARD_HOME": str(stage.folder),
        "ONCEWARD_LEDGER": stage.ledger_url,
        "ONCEWARD_TASK_QUEUE": operator.task_queue,
        "ONCEWARD_TOKEN": token,
        **stage.temporal_settings,
    }
    # The pause only makes sure that the crash comes before the send.
    await operator.place(Order.PAUSE, Target.SCOPE, SCOPE, BY)
    async with AsyncOncewardClient(f"http://127.0.0.1:{port}", token) as client:
        async with Child(command, stage.folder / "serve.log", env) as first:
            await first.ready(port)
            told = await client.submit("note", {"key": "1"}, scope=SCOPE, wait=0)
            killed = f"told {told.kind}; pid {first.pid}, exit status {await first.kill()}"
        stage.say(REQUEST, "The service acknowledges, and is killed", killed, "process")
        async with Child(command, stage.folder / "serve.log", env) as second:
            await second.ready(port)
            kept, never = await client.status(told.effect_id), await client.status("0" * 64)
            answers = f"ours: {kept and kept.state}; another id: {never or 'not found'}"
            stage.say(REQUEST, "A caller can tell accepted from never arrived", answers, "ledger")
            await operator.lift(Order.PAUSE, Target.SCOPE, SCOPE, BY)
            await stage.recorded(told.effect_id, events.Answered)
    made = await stage.reference.committed(key="1")
    stage.say(REQUEST, "It is sent, with no caller left", f"{len(made)} effect", "destination")
    return {
        "case": "acknowledged request",
        "effects": len(made),
        "as promised": bool(kept and not never),
    }
