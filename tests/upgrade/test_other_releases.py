"""A ledger serves one schema at a time. A process of any other sends nothing, and says so."""

import asyncio
import json
import time

import pytest
from sqlalchemy.exc import DBAPIError
from temporalio.client import Client
from temporalio.worker import Worker

from onceward import LedgerUnavailable, Onceward
from onceward.core.errors import NewerRelease, WrongLedger
from onceward.core.model.callers import Caller
from onceward.ledger import Ledger, rows, schema
from tests.support.command import onceward
from tests.support.counter import Till, counter_in
from tests.support.waiting import eventually
from tests.upgrade.declared import fixtures
from tests.upgrade.test_ledgers import execute

OVERTAKE = "UPDATE onceward_version SET version_num = '9999'"
UNKNOWN_RECORDS = {
    "field": """replace(record, '"subject":', '"novelty":1,"subject":')""",
    "format": """replace(record, '{"format":', '{"format":9')""",
}


@pytest.mark.parametrize("change", UNKNOWN_RECORDS)
async def test_a_record_that_cant_be_read_is_folded_again(tmp_path, change, monkeypatch):
    monkeypatch.setattr(rows, "SHORT_HISTORY", 0)
    async with counter_in(tmp_path, till := Till(probes=False)) as counter:
        await counter.engine.perform(counter.intent, Caller("first"))
        url = f"sqlite:///{counter.database.path}"
        execute(url, f"UPDATE onceward_effects SET record = {UNKNOWN_RECORDS[change]}")
        again = await counter.engine.perform(counter.intent, Caller("again"))
    assert (again.outcome.kind, len(till.made)) == ("duplicate", 1)


async def test_a_newer_event_is_named_and_not_skipped(tmp_path):
    async with counter_in(tmp_path, till := Till(probes=False)) as counter:
        await counter.engine.perform(counter.intent, Caller("first"))
        execute(
            f"sqlite:///{counter.database.path}",
            """INSERT INTO onceward_events (effect, version, at, body)
            VALUES (1, 99, 0, '{"kind":"novelty"}');"""
            f"UPDATE onceward_effects SET record = {UNKNOWN_RECORDS['format']}",
        )
        with pytest.raises(NewerRelease, match="novelty"):
            await counter.record()
        repeat, other = await asyncio.gather(
            counter.engine.perform(counter.intent, Caller("again")),
            counter.other("other"),
            return_exceptions=True,
        )
    assert (type(repeat), other.kind, len(till.made)) == (NewerRelease, "committed", 2)


async def test_nothing_is_sent_once_a_newer_release_has_migrated(tmp_path):
    async with counter_in(tmp_path, till := Till(probes=False)) as counter:
        execute(f"sqlite:///{counter.database.path}", OVERTAKE)
        with pytest.raises(LedgerUnavailable, match="schema 9999, from a newer release"):
            await counter.engine.perform(counter.intent, Caller("first"))
    assert till.made == []


async def test_an_idle_worker_stops_once_a_newer_release_has_migrated(sqlite_url, temporal_address):
    plugin = Onceward(sqlite_url, reconcile_every=None)
    client = await Client.connect(temporal_address, plugins=[plugin])
    worker = Worker(client, task_queue="overtaken")
    running = asyncio.create_task(worker.run())
    await eventually(lambda: worker.is_running)
    execute(sqlite_url, OVERTAKE)
    with pytest.raises(WrongLedger, match=r"schema 9999, from a newer release.*Upgrade"):
        await running


@pytest.fixture
def released(ledger_url):
    dump = fixtures() / "format-1" / f"{ledger_url.partition(':')[0]}.sql"
    execute(ledger_url, dump.read_text(encoding="utf-8"))
    return ledger_url


@pytest.mark.parametrize(
    "in_every_commit",
    [
        pytest.param("UPDATE onceward_effects SET check_at = NULL", id="format 1"),
        pytest.param(
            "INSERT INTO onceward_events (effect, version, at, body, format) "
            "VALUES (1, 1000, 0, '{}', 2)",
            id="format 2",
        ),
    ],
)
async def test_an_older_process_can_commit_nothing(released, in_every_commit):
    async with Ledger(released) as ledger:
        with (
            pytest.raises(DBAPIError, match=r"check_at|format"),
            ledger.database.writing() as (connection, _),
        ):
            connection.exec_driver_sql(in_every_commit)


async def test_a_command_does_not_migrate_a_ledger_under_its_workers(released, tmp_path):
    def last_used(at):
        execute(
            released,
            f"DELETE FROM onceward_marks; INSERT INTO onceward_marks VALUES ('reconciler', {at})",
        )

    last_used(time.time() + 60)
    refused = onceward("list", "--ledger", released, cwd=tmp_path, status=2)
    assert "workers of an older release" in " ".join(refused.stderr.split())
    ledger = Ledger(released)
    assert await ledger.read(schema.revision) == "0001"
    await ledger.close()
    last_used(time.time() - 61)
    assert json.loads(onceward("list", "--json", "--ledger", released, cwd=tmp_path).stdout)[
        "effects"
    ]
