"""What Temporal keeps for the plugin: a queue's ledger, and the marks that show a restore."""

import asyncio
import json
import types
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio import client as temporal
from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from onceward import Effect, Identity, Onceward, execute_effect
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.errors import WrongLedger
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.core.protocol.watermarks import STORED
from onceward.ledger import Ledger, controls, facts, watermarks
from onceward.ledger.database import copy_sqlite
from onceward.local.processes import Child, free_port
from onceward.local.programs import program
from onceward.testing import MemoryDestination
from onceward.worker import binding, restores, temporal_store
from onceward.worker.temporal_store import TemporalStore
from tests.support.codec import Reversing
from tests.support.command import onceward
from tests.support.pad import Refund
from tests.support.service import fresh
from tests.support.waiting import eventually


@dataclass
class Site:
    """Workers that follow one another on one queue, in front of a destination with no probe."""

    address: str
    folder: Path
    queue: str
    bank: MemoryDestination
    models: tuple = (Refund,)
    converter: DataConverter = DataConverter.default

    def url(self, name="ledger"):
        return f"sqlite:///{self.folder}/{name}.db"

    async def worker(self, ledger="ledger", every=None):
        routes = dict.fromkeys(self.models, self.bank)
        self.plugin = Onceward(self.url(ledger), routes, reconcile_every=every)
        self.client = await Client.connect(
            self.address, plugins=[self.plugin], data_converter=self.converter
        )
        return Worker(self.client, task_queue=self.queue)

    @asynccontextmanager
    async def running(self, **options):
        async with await self.worker(**options):
            yield self.plugin.engine

    async def ask(self, order, wait=30):
        effect, patience = self.models[0](order_id=order), timedelta(seconds=wait)
        return await execute_effect(
            self.client, effect, scope="s", task_queue=self.queue, wait=patience
        )

    async def send_without_temporal(self, *effects):
        """As a process of its own, which leaves its mark in the ledger alone."""
        engine = Engine(Ledger(self.url()), Routes(dict.fromkeys(self.models, self.bank)))
        await engine.open()
        await asyncio.gather(*(engine.perform(intent_of(it, "s"), Caller("c")) for it in effects))
        await engine.close()

    async def read(self, query):
        async with Ledger(self.url()) as ledger:
            return await ledger.read(query)

    async def marks_name(self):
        return f"onceward-marks-{await self.read(facts.ledger_id)}"

    async def copy(self):
        store = TemporalStore(lambda: self.client)
        return await store.read(await self.marks_name(), dict[str, float])

    async def back_up(self):
        await self.read(facts.ledger_id)
        copy_sqlite(self.folder / "ledger.db", self.folder / "backup.db")

    def put_back(self):
        copy_sqlite(self.folder / "backup.db", self.folder / "ledger.db")

    async def is_noticed(self, order):
        made = len(self.bank.effects)
        async with self.running():
            told = await self.ask(order, wait=1)
        assert (told.kind, len(self.bank.effects)) == ("unknown", made)
        [restore] = await self.read(controls.in_force)
        return restore.kind == "restore"


@pytest.fixture
def site(temporal_address, tmp_path):
    return Site(temporal_address, tmp_path, fresh(), MemoryDestination(probes=False))


def model(number):
    body = {"__annotations__": {"order_id": Identity[str]}, "__module__": __name__}
    named = {"name": f"billing.partial-refund.kind-{number}"}
    return types.new_class("Kind", (Effect,), named, lambda it: it.update(body))


@pytest.mark.slow
async def test_a_restore_is_noticed_with_200_types_and_20_workers(site):
    site.models = [*map(model, range(200))]
    for first in range(0, 200, 10):
        await site.send_without_temporal(*(it(order_id="1") for it in site.models[first:][:10]))
    async with site.running():
        await site.ask("2")
    await site.back_up()
    async with site.running():
        assert (await site.ask("3")).kind == "committed"
    assert len(await site.read(watermarks.held)) >= 20
    assert len(json.dumps((await site.copy()).entries)) > 10_000
    site.put_back()
    assert await site.is_noticed("3")


@pytest.mark.parametrize("meddling", ["pause", "terminate"])
async def test_a_restore_is_noticed_whatever_is_done_to_all_schedules_or_workflows(site, meddling):
    async with site.running(every="1s"):
        await site.ask("1")
        schedule = site.client.get_schedule_handle(f"onceward-reconcile-{site.queue}")
        await eventually(lambda: exists(schedule))
    await site.back_up()
    async with site.running(every="1s"):
        await schedule.pause()
        for name in (await site.marks_name(), f"onceward-ledger-{site.queue}"):
            assert not await exists(site.client.get_schedule_handle(name))
            if meddling == "terminate":
                await site.client.get_workflow_handle(name).terminate()
        await site.ask("2")
    await schedule.delete()
    site.put_back()
    assert await site.is_noticed("2")
    with pytest.raises(WrongLedger):
        await (await site.worker("empty")).run()


async def exists(handle):
    try:
        return await handle.describe()
    except RPCError:
        return None


async def note(site, name, text):
    """As format 2 kept a value."""
    never = temporal.ScheduleActionStartWorkflow("onceward.Which", id="never", task_queue="never")
    state = temporal.ScheduleState(text, paused=True)
    client = await Client.connect(site.address)
    return await client.create_schedule(
        name, temporal.Schedule(never, temporal.ScheduleSpec(), state=state)
    )


@pytest.mark.parametrize("overwritten", [False, True])
@pytest.mark.parametrize("restored", [False, True])
async def test_the_first_start_after_format_2(site, restored, overwritten):
    await site.send_without_temporal(Refund(order_id="1"))
    await site.back_up()
    await site.send_without_temporal(Refund(order_id="2"))
    kept = {
        await site.marks_name(): await site.read(watermarks.newest),
        f"onceward-ledger-{site.queue}": {"id": await site.read(facts.ledger_id), "at": "a file"},
    }
    notes = [await note(site, name, json.dumps(value)) for name, value in kept.items()]
    for each in notes * overwritten:
        await each.pause()
    with pytest.raises(WrongLedger):
        await (await site.worker("empty")).run()
    if restored:
        site.put_back()
        assert await site.is_noticed("2")
    elif overwritten:
        assert await site.is_noticed("3")
    for each in notes:
        await each.delete()
    if restored or overwritten:
        onceward("end-restore", "--reason", "checked", "--ledger", site.url(), cwd=site.folder)
    async with site.running():
        assert (await site.ask("4")).kind == "committed"
    with pytest.raises(WrongLedger):
        await (await site.worker("empty")).run()


@pytest.mark.parametrize("setting", ["frontend.enableSchedules", "worker.enableScheduler"])
async def test_a_worker_restarts_without_the_scheduler(site, setting, caplog):
    port, binary = free_port(), await program("temporal", "temporalio-cli")
    command = [binary, "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}"]
    command += ["--dynamic-config-value", f"{setting}=false"]
    async with Child(command, site.folder / "temporal.log") as server:
        await server.ready("Metrics:")
        site.address = f"127.0.0.1:{port}"
        for order in "12":
            await site.back_up()
            async with site.running(every="1s"):
                assert (await site.ask(order)).kind == "committed"
        site.put_back()
        assert await site.is_noticed("2")
        await server.kill()


@pytest.mark.parametrize(
    ("call", "why"), [("read", "can't be read"), ("append", "can't be brought up to date")]
)
async def test_sends_wait_and_say_why_while_the_copy_is_out_of_reach(site, monkeypatch, call, why):
    monkeypatch.setattr(restores, "WRITE_EVERY", 0)
    async with site.running():
        await site.ask("1")
    original = getattr(TemporalStore, call)

    async def refusing(store, name, *given):
        if "marks" in name:
            raise RPCError("not allowed", RPCStatusCode.PERMISSION_DENIED, b"")
        return await original(store, name, *given)

    with monkeypatch.context() as patch:
        patch.setattr(TemporalStore, call, refusing)
        await site.send_without_temporal(Refund(order_id="2"))
        async with site.running() as engine:
            [failure] = await eventually(lambda: engine.health.failing)
            assert (failure.job, failure.outage) == ("watermarks", False)
            held = await site.ask("3", wait=0)
            assert (held.kind, why in held.message, len(site.bank.effects)) == ("unknown", True, 2)
            patch.undo()
            assert (await site.ask("3")).kind == "committed"
            await eventually(lambda: not engine.health.failing)


async def test_the_copy_costs_one_write_in_a_period_and_none_when_idle(site, monkeypatch):
    passes, sync = [], restores.RestoreDetector.sync

    async def counted(detector, **options):
        await sync(detector, **options)
        passes.append(detector)

    async def after_two_passes():
        passes.clear()
        await eventually(lambda: len(passes) >= 2)
        return len((await site.copy()).entries)

    monkeypatch.setattr(restores.RestoreDetector, "sync", counted)
    monkeypatch.setattr(restores, "WRITE_EVERY", 3600)
    async with site.running():
        assert await after_two_passes() == 0
        for order in "123":
            await site.ask(order)
            assert await after_two_passes() == 1
        monkeypatch.setattr(restores, "WRITE_EVERY", 0)
        assert [await after_two_passes() for _ in range(2)] == [2, 2]
    assert len((await site.copy()).entries) == 2


async def test_a_long_or_spoilt_copy_is_replaced(site, monkeypatch):
    monkeypatch.setattr(restores, "LONGEST_LOG", 1)
    runs = set()
    for order in "12":
        await site.back_up()
        async with site.running():
            await site.ask(order)
        runs.add((await site.copy()).run_id)
    assert (len(runs), len((await site.copy()).entries)) == (2, 1)
    handle = site.client.get_workflow_handle(await site.marks_name())
    await handle.signal("somebody else's", "text")
    assert not (await site.copy()).unreadable
    await handle.signal(temporal_store.SIGNAL, "text")
    assert await site.is_noticed("3")
    assert not (await site.copy()).unreadable


async def test_the_marks_of_past_processes_are_bounded_and_not_missed(site):
    async with site.running() as engine:
        await site.ask("first")
        for order in range(STORED + 10):
            await site.send_without_temporal(Refund(order_id=order))
        await engine.ledger.run(watermarks.trim)
        assert engine.ledger.watermarks.name not in await site.read(watermarks.held)
        assert (await site.ask("last")).kind == "committed"
    assert len(await site.read(watermarks.held)) == STORED + 1
    assert await site.read(controls.in_force) == []


async def test_workers_that_come_back_with_another_ledger_refuse_to_start(site):
    site.converter = replace(DataConverter.default, payload_codec=Reversing())
    async with site.running(ledger="never used"):
        await site.plugin.engine.open()
    async with site.running():
        await site.ask("1")
    with pytest.raises(WrongLedger, match=await site.read(facts.ledger_id)):
        await (await site.worker("empty")).run()

    options = ["--task-queue", site.queue, "--ledger", site.url("empty")]
    where = {"cwd": site.folder, "env": {"TEMPORAL_ADDRESS": site.address}}
    assert "end-restore" in onceward("switch-ledger", *options, **where).stdout
    async with site.running(ledger="empty"):
        assert (await site.ask("1", wait=1)).kind == "unknown"
    assert len(site.bank.effects) == 1


async def test_of_two_ledgers_that_race_for_a_new_queue_one_sends(site, monkeypatch):
    monkeypatch.setattr(binding, "RECHECK_EVERY", 1)
    workers = [await site.worker(name) for name in ("one", "other")]
    running = [asyncio.create_task(each.run()) for each in workers]
    await eventually(lambda: all(each.is_running for each in workers))
    told = await asyncio.gather(*(site.ask("1") for _ in range(8)))
    assert sorted(each.kind for each in told) == ["committed", *["duplicate"] * 7]
    [loser], _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    assert isinstance(loser.exception(), WrongLedger)
    assert len(site.bank.effects) == 1
    await asyncio.gather(*(each.shutdown() for each in workers))
