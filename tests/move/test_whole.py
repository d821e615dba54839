"""From SQLite to PostgreSQL through a kill, with workflows running. `MOVE_EFFECTS` is the size."""

import asyncio
import hashlib
import os
import signal
import subprocess
import time
import uuid
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import httpx
import psutil
import psycopg
import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError
from temporalio.worker import Worker

from onceward import Onceward, OncewardError, once
from onceward.contrast import worker
from onceward.core.model.controls import ControlKind, Target
from onceward.ledger import Ledger, controls, facts, presence
from onceward.ledger.database import copy_sqlite
from onceward.local.processes import Child
from onceward.testing.proxy import Action, Fault
from onceward.worker.restores import RestoreDetector
from onceward.worker.temporal_store import TemporalStore
from tests.move.rig import ask, fill, moved, opens, sql
from tests.support.command import ONCEWARD, onceward
from tests.support.pad import ANA
from tests.support.waiting import eventually

EFFECTS = int(os.environ.get("MOVE_EFFECTS", "400"))
# However fast the copy is, it can't be unfenced while the test holds this lock.
BRAKE = """
    CREATE FUNCTION brake() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_advisory_xact_lock(1) WHERE current_query() LIKE '%onceward_moved%';
    END $$;
    CREATE EVENT TRIGGER brake ON ddl_command_start WHEN TAG IN ('DROP FUNCTION')
    EXECUTE FUNCTION brake();
    SELECT pg_advisory_lock(1)
"""
COPYING = "SELECT 1 WHERE pg_relation_size(to_regclass('onceward_events')) > 0"


@workflow.defn(sandboxed=False)
class Pay:
    @workflow.run
    async def run(self, order: str) -> str:
        try:
            return await workflow.execute_activity(
                "pay",
                order,
                start_to_close_timeout=timedelta(seconds=10),
                retry_policy=RetryPolicy(maximum_attempts=1),
            )
        except ActivityError:
            return "it did not happen"


def setup(ledger, base_url, **options):
    url = f"{base_url}/c2/payments"

    async def find(order: str) -> list[str]:
        async with httpx.AsyncClient(verify=False) as http:
            reply = (await http.get(url, params={"order": order})).raise_for_status()
        return [it["id"] for it in reply.json()["data"]]

    @activity.defn
    @once("pay", identity=["order"], scope="bank", probe=find, settle_within="1h", **options)
    async def pay(order: str) -> str:
        async with httpx.AsyncClient(verify=False) as http:
            return (await http.post(url, json={"order": order})).raise_for_status().json()["id"]

    plugin = Onceward(ledger, reconcile_every=1)
    return {"plugins": [plugin], "workflows": [Pay], "activities": [pay]}


def exported(url):
    digest, lines = hashlib.sha256(), 0
    with subprocess.Popen([*ONCEWARD, "export", "--ledger", url], stdout=subprocess.PIPE) as export:
        for line in export.stdout:
            digest.update(line)
            lines += 1
    assert export.returncode == 0
    return lines, digest.hexdigest()


async def measured(child):
    began, peak = time.monotonic(), 0
    while child.status is None:
        with suppress(psutil.Error):
            peak = max(peak, psutil.Process(child.pid).memory_info().rss)
        await asyncio.sleep(0.05)
    return f"{time.monotonic() - began:.1f} s, at most {peak / 1e6:.0f} MB resident"


async def restore_is_due(url, client):
    async with Ledger(url) as ledger:
        ledger_id = await ledger.read(facts.ledger_id)
        return await RestoreDetector(
            ledger, TemporalStore(lambda: client), ledger_id
        ).would_declare()


@pytest.mark.slow
@pytest.mark.timeout(180 + EFFECTS / 50)
async def test_a_ledger_in_use_moves_through_a_kill(
    tmp_path, sqlite_url, postgres, temporal_address, proxy, reference, request
):
    old, new, queue = sqlite_url, postgres.new_database(), uuid.uuid4().hex
    client, orders = await Client.connect(temporal_address), await fill(old, EFFECTS)
    assert sql(old, "SELECT count(*) FROM onceward_stubs")[0][0] > EFFECTS / 3
    assert sql(old, "SELECT count(*) FROM onceward_effects WHERE state = 'AMBIGUOUS'") == [
        (EFFECTS // 10,)
    ]
    command = [*ONCEWARD, "move", "--ledger", old, "--to", new]

    async def start_worker(ledger):
        log = tmp_path / f"{uuid.uuid4().hex}.log"
        child = worker.spawn(log, temporal_address, queue, setup, ledger=ledger, base_url=proxy.url)
        request.addfinalizer(lambda: child.signal(signal.SIGKILL))
        return await child.ready(worker.READY)

    async def pay(order):
        return await client.start_workflow(Pay.run, order, id=order + queue, task_queue=queue)

    def reached(state):
        query = f"SELECT 1 FROM onceward_effects WHERE state = '{state}' AND effect_type = 'pay'"
        return eventually(lambda: sql(old, query))

    first = await start_worker(old)
    runs = [await pay("done")]
    await runs[0].result()
    # One payment is made, its reply is lost, and no probe gets through before the move.
    choose = proxy.choose
    proxy.choose = lambda it: Fault(Action.REFUSE if it.method == "GET" else Action.LOSE_REPLY)
    runs.append(await pay("in doubt"))
    await reached("AMBIGUOUS")
    onceward("pause", "--type", "pay", "--reason", "moving", "--ledger", old, cwd=tmp_path)
    runs.append(await pay("held"))
    await reached("PERSISTED")
    assert "workers are using" in onceward(*command[3:], cwd=tmp_path, status=2).stderr
    assert await first.stop() == 0
    proxy.choose = choose
    runs.append(await pay("during"))
    copy_sqlite(Path(old.removeprefix("sqlite:///")), tmp_path / "backup.db")

    with psycopg.connect(new, autocommit=True) as braking:
        braking.execute(BRAKE)
        async with Child(command, tmp_path / "killed.log") as killed:
            await eventually(
                lambda: killed.status is not None or sql(new, COPYING), 60 + EFFECTS / 500
            )
            assert await killed.kill() == -signal.SIGKILL, killed.output()
    for url, why in ((old, "is being moved to"), (new, "into it has not finished")):
        with pytest.raises(OncewardError, match=why):
            await start_worker(url)
    async with Child(command, tmp_path / "move.log") as again:
        print(f"{EFFECTS:,} effects: {await measured(again)}. {again.output()}")
        assert again.status == 0
    lines, digest = exported(old)
    assert (lines, digest) == exported(new)
    assert lines == EFFECTS + 3

    await start_worker(new)
    async with Ledger(new) as ledger:
        await ledger.run(controls.lift, ControlKind.PAUSE, Target.TYPE, "pay", ANA)
        results = await asyncio.gather(*(run.result() for run in runs))
        assert await ledger.read(controls.in_force) == []
    made = await reference.committed()
    assert Counter(it.item["order"] for it in made) == dict.fromkeys(
        ("done", "in doubt", "held", "during"), 1
    )
    assert sorted(results) == sorted(it.item["id"] for it in made)
    assert (await ask(new, *orders[:: EFFECTS // 40 + 1]))[1] == []
    assert not await opens(old)
    with pytest.raises(OncewardError, match="was moved to"):
        await start_worker(old)
    assert not await restore_is_due(new, client)
    await eventually(lambda: restore_is_due(f"sqlite:///{tmp_path}/backup.db", client))


@pytest.mark.slow
async def test_a_workflow_waits_while_only_the_old_ledger_has_a_worker(
    tmp_path, sqlite_url, temporal_address, reference, monkeypatch
):
    monkeypatch.setattr(presence, "renew", lambda *_: None)  # It is neither seen, nor stopped.
    new, queue = f"sqlite:///{tmp_path}/new.db", uuid.uuid4().hex

    async def worker_on(ledger):
        options = setup(ledger, reference.url, cutover=None)  # It would hold so early a retry.
        client = await Client.connect(temporal_address, plugins=options.pop("plugins"))
        return Worker(client, task_queue=queue, **options)

    async def retried():
        described = await run.describe()
        assert described.close_time is None, await run.result()
        task = described.raw_description.pending_workflow_task
        return task.ByteSize() == 0 and described.history_length > 10

    async with await worker_on(sqlite_url) as stale:
        await eventually(lambda: stale.is_running)
        moved(sqlite_url, new)
        run = await stale.client.start_workflow(Pay.run, "1", id=queue, task_queue=queue)
        await eventually(retried)
    assert await reference.committed() == []
    async with await worker_on(new):
        result = await run.result()
    assert [it.item["id"] for it in await reference.committed()] == [result]
