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
from contextlib import AsyncExitStack, asynccontextmanager, closing
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import httpx
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.worker import Worker

from onceward import Authority, Onceward, effect_id, execute_effect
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
from onceward.core.messages import Ticket
from onceward.core.model.callers import Caller, Signature
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.effects import intent_of
from onceward.core.protocol.operator_actions import Verb
from onceward.ledger import search
from onceward.local.postgres import Postgres
from onceward.local.temporal import dev_server
from onceward.operations.operator import Operator
from onceward.testing.proxy import Action, Fault, FaultProxy
from onceward.worker.workflow_calls import start_accepted
from tests.support.waiting import eventually
from tests.upgrade.declared import (
    SCOPE,
    Coupon,
    Notice,
    Payout,
    Refund,
    Refunding,
    RefundingMany,
    Transfer,
    fixtures,
    routes,
)

ANA = Signature("ana", "checked the provider's dashboard")
QUEUE = "recording"
GRANT = Authority("support-desk", datetime(2100, 1, 1, tzinfo=UTC))
PAUSE_ALL = (ControlKind.PAUSE, Target.ALL, "", ANA)
RECONCILE = "onceward.Reconcile"


async def histories(address, url, base_url):
    plugin = Onceward(url, routes(base_url), reconcile_every=None)
    client = await Client.connect(address, plugins=[plugin], identity="recorder")
    engine = plugin.engine
    operator = Operator(engine.ledger, lambda: asyncio.sleep(0, client), QUEUE)
    await engine.open()
    tool = effect_tool(Payout, scope=SCOPE)
    call = ToolCall("call_1", tool.name, '{"order_id": "5"}')
    model = ModelActivities(ScriptedModel({"Pay it.": [Decision(calls=[call])]}))
    start = partial(client.start_workflow, task_queue=QUEUE)

    async def accept(order_id):
        intent = intent_of(Refund(order_id=order_id), SCOPE)
        await engine.accept(intent, Caller(f"request-{order_id}"))
        ticket = Ticket(intent.subject.effect_id, intent.subject.effect_type)
        await start_accepted(client, engine.ledger, QUEUE, [ticket])

    async def listed(finished, waiting):
        """Every workflow, once that many have finished and the rest wait for a retry."""
        found = [each async for each in client.list_workflows()]
        running = [each for each in found if each.status is WorkflowExecutionStatus.RUNNING]
        idle = [await asleep(client.get_workflow_handle(each.id)) for each in running]
        return (len(found), len(running)) == (finished + waiting, waiting) and all(idle) and found

    flows = [Refunding, RefundingMany, AgentWorkflow]
    async with Worker(client, task_queue=QUEUE, workflows=flows, activities=[model.decide]):
        await (await start(Refunding.run, "1", id="perform")).result()

        await operator.place(*PAUSE_ALL)
        woken = await start(Refunding.run, "2", id="woken")
        await eventually(lambda: asleep(woken))
        await operator.lift(*PAUSE_ALL)
        await woken.result()

        options = {"authority": GRANT, "branch": "plan-7/b", "rationale": "damaged", "call_id": "c"}
        execute = partial(execute_effect, client, scope=SCOPE, task_queue=QUEUE, **options)
        await execute(Refund(order_id="3"))
        await accept("4")
        await (await start(RECONCILE, id="reconcile")).result()
        await eventually(lambda: listed(finished=5, waiting=0))

        await operator.place(*PAUSE_ALL)
        await start(AgentWorkflow.run, Task("Pay it.", [tool]), id="agent")
        await start(Refunding.run, "6", id="perform-waiting")
        await start(RefundingMany.run, 251, id="perform_many-waiting")
        await accept("7")
        executing = asyncio.create_task(execute(Refund(order_id="8")))
        found = await eventually(lambda: listed(finished=5, waiting=5))
        executing.cancel()

        async with Worker(client, task_queue="no-activities", no_remote_activities=True):
            pending = await start(RECONCILE, id="pending", task_queue="no-activities")
            await eventually(lambda: activities_of(pending))
        found.append(await pending.describe())

        for each in found:
            name = each.id
            if each.workflow_type.startswith("onceward."):
                running = each.status is WorkflowExecutionStatus.RUNNING
                name = each.workflow_type + ("-waiting" if running else "")
            history = await client.get_workflow_handle(each.id).fetch_history()
            events = json.loads(history.to_json(), object_hook=without_trace)
            yield name, {"workflowId": each.id, **events}


async def activities_of(handle):
    return (await handle.describe()).raw_description.pending_activities


async def asleep(handle):
    return any(each.HasField("next_attempt_schedule_time") for each in await activities_of(handle))


def without_trace(fields):
    return {name: value for name, value in fields.items() if name != "stackTrace"}


class Recording:
    """Tells stories to one ledger. Each is named by its order id."""

    def __init__(self, client, engine, proxy):
        self.client, self.engine, self.proxy, self.ids = client, engine, proxy, {}
        self.operator = Operator(engine.ledger, lambda: asyncio.sleep(0), QUEUE, engine.routes)

    async def story(self, effect, fault=None, *verbs, via=None, scope=SCOPE):
        self.ids[effect.order_id] = effect_id(effect, scope=scope)
        self.proxy.add(*filter(None, [fault]))
        caller = Caller(f"request-{effect.order_id}", GRANT, "plan-7/b")
        await (via or self.engine.perform)(intent_of(effect, scope), caller)
        for verb in verbs:
            await self.act(verb, effect.order_id)

    async def until(self, hold, effect):
        async def held():
            await self.story(effect)
            return (await self.record(effect.order_id)).hold == hold

        await eventually(held)

    async def act(self, verb, name):
        await self.operator.act(verb, self.ids[name], ANA, (await self.record(name)).version)

    async def plant(self, name, reference):
        """Make an object behind the ledger's back."""
        async with httpx.AsyncClient(trust_env=False) as http:
            fields = {"order_id": name, "client_ref": reference}
            await http.post(f"{self.proxy.url}/c2/transfers", json=fields)

    async def find_a_copy(self, name):
        await self.plant(name, (await self.record(name)).reference)
        await self.act(Verb.PROBE, name)
        await self.engine.observe(self.ids[name], "transfer.create")

    async def record(self, name):
        return (await self.engine.ledger.history(self.ids[name])).record

    async def expected(self):
        """What a later release must find."""
        expected = {}
        for name in self.ids:
            record = await self.record(name)
            fields = ("effect_id", "reference", "state", "hold", "version", "erased")
            expected[name] = {field: getattr(record, field) for field in fields}
            expected[name]["findings"] = [finding.kind for finding in record.findings]
        return expected


@asynccontextmanager
async def recording(address, url, reference):
    async with AsyncExitStack() as stack:
        proxy = await stack.enter_async_context(FaultProxy(reference.url))
        plugin = Onceward(url, routes(proxy.url), reconcile_every=None)
        client = await Client.connect(address, plugins=[plugin], identity="recorder")
        await plugin.engine.open()
        await stack.enter_async_context(Worker(client, task_queue="ledgers"))
        yield Recording(client, plugin.engine, proxy)
    await reference.clear()


async def fill(recorder):
    """Leave effects in every state, and under every hold that needs no restore."""
    story, engine, operator = recorder.story, recorder.engine, recorder.operator

    # First, since a later pass of the reconciler would send the accepted effects.
    await recorder.plant("orphaned", None)
    await recorder.client.execute_workflow(RECONCILE, id="sweep", task_queue="ledgers")
    [orphan] = (await engine.ledger.read(search.find, search.Filter())).records
    recorder.ids["orphaned"] = orphan.effect_id

    async def give_up(*_):
        options = {"wait": timedelta(seconds=1), "task_queue": "ledgers"}
        await execute_effect(recorder.client, Payout(order_id="left"), scope=SCOPE, **options)

    await story(Refund(order_id="committed", note="Zoë's first wording"))
    await story(Refund(order_id="committed", note="another wording"))
    await story(Refund(order_id="probed"), Fault(Action.LOSE_REPLY), Verb.PROBE)
    await story(Refund(order_id="rejected"), Fault(Action.REFUSE, status=401))
    await story(Refund(order_id="throttled"), Fault(Action.REFUSE, status=429))
    await story(Refund(order_id="reopened"), None, Verb.REVERSE, Verb.REOPEN)
    await story(Refund(order_id="erased"), None, Verb.ERASE)
    await story(Refund(order_id="accepted"), via=engine.accept)
    await story(Refund(order_id="cancelled"), None, Verb.CANCEL, via=engine.accept)
    await story(Notice(order_id="parked"), Fault(Action.DROP))
    await story(Notice(order_id="marked"), Fault(Action.LOSE_REPLY), Verb.MARK_DONE)
    await story(Notice(order_id="abandoned"), Fault(Action.DROP), Verb.ABANDON)
    await story(Notice(order_id="resend"), Fault(Action.DROP), Verb.RESEND)
    await story(Payout(order_id="approved"), None, Verb.APPROVE, via=engine.accept)
    await story(Payout(order_id="unapproved"), via=engine.accept)
    await story(Payout(order_id="left"), via=give_up)
    await story(Coupon(order_id="within-cap"))
    await story(Coupon(order_id="capped"))

    for name in ("spent", "contradicted"):
        await story(Transfer(order_id=name), Fault(Action.DROP))
        await recorder.until("resends_spent", Transfer(order_id=name))
    await recorder.find_a_copy("contradicted")
    await story(Transfer(order_id="duplicated"))
    await recorder.find_a_copy("duplicated")

    paused = Refund(order_id="paused")
    await operator.place(ControlKind.PAUSE, Target.EFFECT, effect_id(paused, scope=SCOPE), ANA)
    await story(paused)
    await operator.place(ControlKind.BLOCK, Target.SCOPE, "acme/blocked", ANA)
    await story(Refund(order_id="denied"), scope="acme/blocked")

    # Last, so that the dump is taken while this send is in flight.
    recorder.sending = asyncio.create_task(story(Refund(order_id="claimed"), Fault(Action.HOLD)))
    await eventually(lambda: recorder.proxy.log[-1].mentions("claimed"))


async def fill_restored(recorder):
    """A restore bears on every effect in a ledger, so its holds get a ledger of their own."""
    await recorder.story(Refund(order_id="committed"))
    await recorder.operator.place(ControlKind.RESTORE, Target.ALL, "", ANA)
    await recorder.story(Refund(order_id="restore"))
    await recorder.story(Refund(order_id="cancelled"), None, Verb.CANCEL)
    for name in ("release", "released"):
        await recorder.until("release", Notice(order_id=name))
    await recorder.act(Verb.RELEASE, "released")


def dump_sqlite(url):
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
        return list(connection.iterdump())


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
        for folder, stories in (("", fill), ("restored/", fill_restored)):
            for kind, url, dump in (
                ("sqlite", f"sqlite:///{scratch}/{stories.__name__}.db", dump_sqlite),
                ("postgresql", postgres.new_database(), partial(dump_postgresql, postgres)),
            ):
                async with recording(address, url, reference) as recorder:
                    await stories(recorder)
                    files[f"{folder}{kind}.json"] = json.dumps(await recorder.expected(), indent=1)
                    files[f"{folder}{kind}.sql"] = "\n".join(dump(url))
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
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
