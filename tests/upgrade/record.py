"""Record this release's histories and ledgers: `python -m tests.upgrade.record NAME`.

Every later release must read them, so add a folder for each release and never record over one.
"""

import argparse
import asyncio
import json
import socket
import sqlite3
import subprocess
import tempfile
from contextlib import AsyncExitStack, closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from temporalio.client import Client
from temporalio.worker import Worker

from onceward import Onceward
from onceward.activities.dispatch import start_accepted
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.agents import (
    AgentWorkflow,
    Decision,
    ModelActivities,
    ScriptedModel,
    Task,
    ToolCall,
    effect_tool,
)
from onceward.contrast.reference import ReferenceProcess
from onceward.core import controls, messages, protocol
from onceward.core.actions import Verb
from onceward.core.callers import Authority, Caller, Signature
from onceward.core.effects import intent_of
from onceward.ledger import Ledger, waiters
from onceward.local.postgres import Postgres
from onceward.local.temporal import dev_server
from onceward.plugin import execute_effect
from onceward.service.operator import Operator
from onceward.testing.proxy import Action, Fault, FaultProxy
from tests.support.waiting import eventually
from tests.upgrade.declared import SCOPE, Notice, Payout, Refund, Refunding, fixtures, routes

ANA = Signature("ana", "checked the provider's dashboard")
QUEUE = "recording"
GRANT = Authority("support-desk", datetime(2100, 1, 1, tzinfo=UTC))
PAUSE_ALL = (controls.Order.PAUSE, controls.Target.ALL, "", ANA)


async def histories(address, url, base_url):
    plugin = Onceward(url, routes(base_url), reconcile_every=None)
    client = await Client.connect(address, plugins=[plugin], identity="recorder")
    engine, ledger = plugin.engine, plugin.engine.ledger
    operator = Operator(ledger, lambda: asyncio.sleep(0, client), QUEUE)
    await engine.open()
    tool = effect_tool(Payout, scope=SCOPE)
    call = ToolCall("call_1", tool.name, '{"order_id": "5"}')
    model = ModelActivities(ScriptedModel({"Pay it.": [Decision(calls=[call])]}))
    flows = [Refunding, AgentWorkflow]
    async with Worker(client, task_queue=QUEUE, workflows=flows, activities=[model.decide]):
        await client.execute_workflow(Refunding.run, "1", id="perform", task_queue=QUEUE)

        await operator.place(*PAUSE_ALL)
        woken = await client.start_workflow(Refunding.run, "2", id="woken", task_queue=QUEUE)

        await eventually(lambda: asleep(woken))
        await operator.lift(*PAUSE_ALL)
        await woken.result()

        options = {"authority": GRANT, "branch": "plan-7/b", "rationale": "damaged", "call_id": "c"}
        await execute_effect(client, Refund(order_id="3"), scope=SCOPE, task_queue=QUEUE, **options)

        intent = intent_of(Refund(order_id="4"), SCOPE)
        await engine.accept(intent, Caller("request-4"))
        ticket = messages.Ticket(intent.subject.effect_id, intent.subject.effect_type)
        await start_accepted(client, ledger, QUEUE, [ticket])
        [[accepted]] = (await ledger.read(waiters.workflows_of, [ticket.effect_id])).values()
        await client.get_workflow_handle(accepted).result()

        await client.execute_workflow(messages.RECONCILE_WORKFLOW, id="reconcile", task_queue=QUEUE)

        task = Task("Pay it.", [tool])
        parked = await client.start_workflow(AgentWorkflow.run, task, id="agent", task_queue=QUEUE)
        await eventually(lambda: asleep(parked))

    async def listed():
        found = [each async for each in client.list_workflows()]
        return len(found) == 6 and found

    for each in await eventually(listed):
        name = each.id if each.workflow_type == "Refunding" else each.workflow_type
        history = await client.get_workflow_handle(each.id).fetch_history()
        events = json.loads(history.to_json(), object_hook=without_trace)
        yield name, {"workflowId": each.id, **events}


async def asleep(handle):
    pending = (await handle.describe()).raw_description.pending_activities
    return any(each.HasField("next_attempt_schedule_time") for each in pending)


def without_trace(fields):
    return {name: value for name, value in fields.items() if name != "stackTrace"}


async def fill(url, reference):
    """Leave effects in every state, and return what a later release must find."""
    async with FaultProxy(reference.url) as proxy:
        engine = Engine(Ledger(url), Routes(routes(proxy.url)), name="recorder")
        await engine.open()
        ledger, ids = engine.ledger, {}
        operator = Operator(ledger, lambda: asyncio.sleep(0), QUEUE, engine.routes)

        async def story(effect, fault=None, *verbs, via=engine.perform):
            intent = intent_of(effect, SCOPE)
            ids[effect.order_id] = effect_id = intent.subject.effect_id
            proxy.add(*filter(None, [fault]))
            await via(intent, Caller(f"request-{effect.order_id}", GRANT, "plan-7/b"))
            for verb in verbs:
                record = (await ledger.history(effect_id)).record
                await operator.act(verb, effect_id, ANA, record.version)

        async def claim_only(intent, caller):
            rules = engine.routes[intent.subject.effect_type].rules
            given = {"rules": rules, "intent": intent, "caller": caller, "token": "recorder.0"}
            change = partial(protocol.request, **given, retried=False)
            await ledger.apply(intent.subject.effect_id, change, rules.effect_type)

        await story(Refund(order_id="committed", note="Zoë's first wording"))
        await story(Refund(order_id="committed", note="another wording"))
        await story(Refund(order_id="probed"), Fault(Action.LOSE_REPLY), Verb.PROBE)
        await story(Refund(order_id="rejected"), Fault(Action.REFUSE, status=401))
        await story(Refund(order_id="throttled"), Fault(Action.REFUSE, status=429))
        await story(Refund(order_id="reopened"), None, Verb.REVERSE, Verb.REOPEN)
        await story(Refund(order_id="accepted"), via=engine.accept)
        await story(Refund(order_id="cancelled"), None, Verb.CANCEL, via=engine.accept)
        await story(Refund(order_id="claimed"), via=claim_only)
        await story(Notice(order_id="parked"), Fault(Action.DROP))
        await story(Notice(order_id="marked"), Fault(Action.LOSE_REPLY), Verb.MARK_DONE)
        await story(Notice(order_id="abandoned"), Fault(Action.DROP), Verb.ABANDON)
        await story(Notice(order_id="resend"), Fault(Action.DROP), Verb.RESEND)
        await story(Payout(order_id="approved"), None, Verb.APPROVE, via=engine.accept)
        await story(Payout(order_id="unapproved"), via=engine.accept)
        await operator.place(controls.Order.BLOCK, controls.Target.SCOPE, "acme/blocked", ANA)
        expected = {}
        for name, effect_id in ids.items():
            record = (await ledger.history(effect_id)).record
            fields = ("effect_id", "reference", "state", "hold", "version")
            expected[name] = {field: getattr(record, field) for field in fields}
        await engine.close()
    await reference.clear()
    return expected


def dump_postgresql(postgres, url):
    command = [postgres.bin / "pg_dump", "--inserts", "--no-owner", "--no-privileges", url]
    lines = subprocess.check_output(command, text=True).splitlines()
    # Backslash commands are psql's own, and the tests load this through a driver.
    return [line for line in lines if line and not line.startswith(("--", "\\"))]


async def record(scratch):
    files = {}
    async with AsyncExitStack() as stack:
        postgres = await Postgres().start()
        stack.push_async_callback(postgres.remove)
        reference = await ReferenceProcess.start(scratch)
        stack.push_async_callback(reference.child.kill)
        address = await stack.enter_async_context(dev_server(scratch))
        async for name, history in histories(address, postgres.new_database(), reference.url):
            files[f"histories/{name}.json"] = json.dumps(history, indent=1)
        urls = {"sqlite": f"sqlite:///{scratch}/ledger.db", "postgresql": postgres.new_database()}
        for name, url in urls.items():
            files[f"{name}.json"] = json.dumps(await fill(url, reference), indent=1)
        files["postgresql.sql"] = "\n".join(dump_postgresql(postgres, urls["postgresql"]))
        with closing(sqlite3.connect(scratch / "ledger.db")) as connection:
            files["sqlite.sql"] = "\n".join(connection.iterdump())
    return files


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the release, as in 0.1.0")
    folder = fixtures() / parser.parse_args().name
    if folder.exists():
        parser.error(f"{folder} exists")
    with tempfile.TemporaryDirectory() as scratch:
        files = asyncio.run(record(Path(scratch)))
    private = (f"@{socket.gethostname()}", scratch, str(Path.cwd()), "site-packages")
    if leaks := [(name, each) for name, text in files.items() for each in private if each in text]:
        parser.error(f"nothing was written, since these describe this machine: {leaks}")
    (folder / "histories").mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
