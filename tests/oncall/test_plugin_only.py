"""On call with the plugin alone: no TOML file, no service, and no setting for the task queue."""

import asyncio
import csv
import io
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
from temporalio.client import Client
from temporalio.worker import Worker

from onceward import Onceward
from onceward.contrast import shop
from onceward.core.protocol.operator_actions import Verb
from onceward.ledger import waiters
from onceward.local.processes import free_port
from onceward.testing import MemoryDestination
from tests.oncall.rig import Exporter
from tests.once.bank import Bank, Transfer, activities, outlasts_its_attempts
from tests.once.provider import DROP, LOSE
from tests.once.test_transfer import DEPOSITED
from tests.support.command import onceward
from tests.support.pad import Refund
from tests.support.service import fresh
from tests.support.waiting import eventually


@pytest.fixture
def env(sqlite_url, temporal_address):
    return {"ONCEWARD_LEDGER": sqlite_url, "TEMPORAL_ADDRESS": temporal_address}


@pytest.fixture
def cli(tmp_path, env):
    async def run(*arguments, status=0, **changed):
        options = {"cwd": tmp_path, "env": env | changed, "status": status}
        return await asyncio.to_thread(onceward, *arguments, **options)

    return run


@pytest.fixture
def open_bank(sqlite_url, temporal_address, provider):
    @asynccontextmanager
    async def opened(runtime=None, **options):
        plugin, queue = Onceward(sqlite_url, **options), fresh()
        client = await Client.connect(temporal_address, plugins=[plugin], runtime=runtime)
        work = {"workflows": [Transfer], "activities": activities(provider)}
        async with Worker(
            client, task_queue=queue, activity_executor=ThreadPoolExecutor(8), **work
        ):
            yield Bank(client, queue, plugin)

    return opened


async def checks(cli, *arguments, **options):
    report = json.loads((await cli("doctor", "--json", *arguments, **options)).stdout)
    return [(it["check"], it["health"], it["detail"]) for it in report["checks"]]


async def test_a_parked_effect_is_noticed_found_and_settled(open_bank, provider, cli, caplog):
    exporter, told, name = Exporter(), asyncio.Queue(), f"Transfer/Zoë {fresh()}"
    provider.script["/deposit"] = [LOSE]
    async with open_bank(exporter.runtime, on_attention=told.put, reconcile_every="1s") as bank:
        run = await bank.transfer(name)
        alert = await asyncio.wait_for(told.get(), 60)
        origin = (name, run.result_run_id)
        assert (alert.effect_type, alert.scope, alert.reason) == ("deposit", "bank", "parked")
        assert (alert.identity, (alert.workflow_id, alert.run_id)) == ({"order": "T-1"}, origin)
        await eventually(lambda: exporter.value("needs_person", reason="parked") == 1)

        parked, withdrawn = json.loads((await cli("list", name, "--json")).stdout)["effects"]
        assert (parked["effect_id"], withdrawn["type"]) == (alert.effect_id, "withdraw")
        assert {(it["workflow_id"], it["run_id"]) for it in (parked, withdrawn)} == {origin}
        shown = json.loads((await cli(*alert.command.split()[1:], "--json")).stdout)
        result = ("--result", '{"id": "by hand"}', "--reason", "seen")
        await cli("mark-done", alert.effect_id, "--version", shown["version"], *result)
        assert await run.result() == ["deposited", "by hand", 0]
        await eventually(lambda: exporter.value("needs_person", reason="parked") == 0)

        found = await checks(cli)
        assert {health for _, health, _ in found} == {"ok"}
        assert {check for check, _, said in found if bank.queue in said} == {"workers", "ledger id"}
        assert exporter.value("outcomes_total", type="withdraw", outcome="committed") == 1
    assert provider.counts() == DEPOSITED
    lines = [(it.levelname, it.message) for it in caplog.records if it.name == "onceward.attention"]
    assert (told.empty(), lines) == (True, [("WARNING", str(alert))])
    assert math.isnan(exporter.value("ledger_up"))


@pytest.mark.parametrize("fault", ["raises", "blocks", "hangs"])
async def test_a_bad_callback_harms_nothing(open_bank, provider, fault):
    called, never = threading.Event(), threading.Event()

    def sync(alert):
        called.set()
        if fault == "raises":
            raise SystemExit
        never.wait()

    async def hangs(alert):
        called.set()
        await asyncio.Event().wait()

    provider.script["/deposit"] = [DROP]
    async with open_bank(on_attention=hangs if fault == "hangs" else sync) as bank:
        run = await bank.transfer()
        await eventually(called.is_set)
        await bank.act(Verb.RESEND, await bank.deposit(attention="parked"))
        assert (await run.result())[0] == "deposited"
    assert provider.counts() == DEPOSITED
    never.set()


@pytest.mark.slow
async def test_the_commands_work_and_wake_the_workflow(open_bank, provider, cli, tmp_path):
    """With no reconciler of the worker's own, only a command can start a pass."""
    provider.script["/deposit"], why = [DROP], ("--reason", "checked")
    async with open_bank(reconcile_every=None) as bank:
        run = await bank.transfer()
        await outlasts_its_attempts(run)
        parked = await bank.deposit(attention="parked")
        for shown in (("list", run.id), ("inspect", parked.effect_id)):
            text = (await cli(*shown, COLUMNS="80")).stdout
            assert (run.id in text, run.result_run_id in text) == (True, True)
        rows = csv.DictReader(io.StringIO((await cli("export", run.id, "--format", "csv")).stdout))
        assert [(it["workflow_id"], it["run_id"]) for it in rows] == [
            (run.id, run.result_run_id)
        ] * 2
        assert "`onceward list ID`" in (await cli("inspect", "T-1", status=2)).stderr
        seen = (parked.effect_id, "--version", parked.version, "--fields", "{}", *why)
        for needs_types in (("reopen",), ("compensate", "--type", "refund", "--scope", "bank")):
            said = (await cli(*needs_types, *seen, status=2)).stderr
            assert ("With only the plugin" in said, "onceward init" in said) == (True, False)

        await cli("probe", parked.effect_id, *why)
        await bank.client.get_workflow_handle(f"onceward-reconcile-{bank.queue}").result()

        await cli("pause", "--destination", "deposit", *why)
        assert json.loads((await cli("bulk", "resend", run.id, "--json")).stdout)["matched"] == 0
        await cli("bulk", "resend", "--workflow", "", status=2)
        await cli("bulk", "resend", "--workflow", run.id)
        await cli("bulk", "resend", "--workflow", run.id, "--execute", *why)
        await bank.deposit(hold="paused")
        await cli("resume", "--destination", "deposit", *why)
        assert (await run.result())[0] == "deposited"
    assert provider.counts() == DEPOSITED
    assert not [*tmp_path.rglob("*.toml")]


@pytest.mark.parametrize("said", ["does not answer", "TEMPORAL_ADDRESS is not set"])
async def test_mark_done_says_in_one_line_that_temporal_was_not_told(books, cli, said):
    record = await books.send("1")
    await books.ledger.run(waiters.add_waiter, [record.effect_id], "waits", True)
    address = f"127.0.0.1:{free_port()}" * ("answer" in said)
    seen = (record.effect_id, "--version", record.version, "--reason", "seen")
    [line] = (await cli("mark-done", *seen, TEMPORAL_ADDRESS=address)).stderr.splitlines()
    assert (said in line, "transport" in line) == (True, False)
    assert (await books.now(record)).state == "SETTLED_COMMITTED"


async def test_switch_ledger_takes_the_queue_from_the_ledger(cli, sqlite_url):
    async def start_on(queue):
        plugin = Onceward(sqlite_url, {Refund: MemoryDestination()})
        await plugin.open_for(queue)
        await plugin.engine.close()

    await start_on(first := fresh())
    assert f"serves {first}." in (await cli("switch-ledger")).stdout
    await start_on(second := fresh())
    refused = (await cli("switch-ledger", status=2)).stderr
    assert all(word in refused for word in ("--task-queue", first, second))
    assert f"serves {second}." in (await cli("switch-ledger", ONCEWARD_TASK_QUEUE=second)).stdout


@pytest.mark.slow
async def test_doctor_judges_each_queue_that_the_ledger_knows(
    books, cli, sqlite_url, temporal_address
):
    async def failed(*arguments, **changed):
        found = await checks(cli, *arguments, status=1, **changed)
        assert "onceward serve" not in str(found)
        [(check, said)] = [(check, said) for check, health, said in found if health == "failed"]
        return f"{check}: {said}"

    assert "no worker with a `once` activity or a route" in await failed()
    assert "set TEMPORAL_ADDRESS" in await failed(TEMPORAL_ADDRESS="")
    live, retired = fresh(), fresh()
    old = Onceward(sqlite_url, {Refund: MemoryDestination()})
    await old.open_for(retired)
    await old.engine.close()
    assert f"workers: 0 polled {retired}" in await failed()

    plugin = Onceward(sqlite_url, shop.routes("http://127.0.0.1"))
    async with Worker(await Client.connect(temporal_address, plugins=[plugin]), task_queue=live):
        await eventually(lambda: plugin.engine.health.jobs)
        workers = {
            said.split()[2]: health
            for check, health, said in await checks(cli)
            if check == "workers"
        }
        assert workers == {live: "ok", retired: "warning"}
        assert "no such file" in await failed("--config", "onceward.toml", ONCEWARD_TASK_QUEUE=live)
        await books.send("1")
        assert f"workers: 0 polled {retired}" in await failed()
        await checks(cli, ONCEWARD_TASK_QUEUE=live)
