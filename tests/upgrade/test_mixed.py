"""Processes of different releases on one ledger."""

import json

import pytest
from sqlalchemy.exc import DBAPIError

from onceward.core.errors import NewerRelease
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.core.protocol import actions, turns
from onceward.ledger import Ledger, rows, schema, search
from onceward.worker.reconciler import Reconciler
from tests.support.command import onceward
from tests.support.counter import Till, counter_in
from tests.support.pad import ANA, Pad, Refund
from tests.upgrade.declared import fixtures
from tests.upgrade.test_ledgers import execute

NEWER = {
    "field": """replace(record, '"subject":', '"novelty":1,"subject":')""",
    "hold": """replace(record, '"owner":', '"hold":"novelty","owner":')""",
    "format": """replace(record, '{"format":', '{"format":9')""",
}


@pytest.mark.parametrize("change", NEWER)
async def test_a_newer_record_is_left_alone_and_the_others_go_on(tmp_path, change, caplog):
    till, other = Till(probes=True), intent_of(Refund(order_id="other"), "acme")
    async with counter_in(tmp_path, till) as counter:
        till.failing = {f"ow_{each.subject.effect_id[:32]}" for each in (counter.intent, other)}
        for intent in (counter.intent, other):
            till.lose_next_reply()
            await counter.engine.perform(intent, Caller("gone"))
        till.failing, counter.now = set(), counter.now + 60
        url = f"sqlite:///{counter.database.path}"
        execute(url, f"UPDATE onceward_effects SET record = {NEWER[change]} WHERE number = 1")

        def stored(connection):
            return connection.exec_driver_sql(
                "SELECT * FROM onceward_effects WHERE number = 1"
            ).one()

        before = await counter.ledger.read(stored)
        await Reconciler(counter.engine, 300).run_once(client=None, task_queue="unused")
        with pytest.raises(NewerRelease):
            await counter.engine.perform(counter.intent, Caller("again"))
        assert await counter.ledger.read(stored) == before
        page = await counter.ledger.read(search.find, search.Filter())
    assert ([each.state for each in page.records], page.newer) == (["SETTLED_COMMITTED"], 1)
    assert "newer release" in caplog.text
    assert len(till.made) == 2


async def test_a_newer_event_is_named_and_not_skipped(tmp_path):
    async with counter_in(tmp_path, Till(probes=False)) as counter:
        await counter.engine.perform(counter.intent, Caller("first"))
        row = """1, 99, 0, '{"kind":"novelty"}', 9"""
        columns = "effect, version, at, body, format"
        execute(
            f"sqlite:///{counter.database.path}",
            f"INSERT INTO onceward_events ({columns}) VALUES ({row})",
        )
        with pytest.raises(NewerRelease):
            await counter.record()


@pytest.fixture
def released(ledger_url):
    dump = fixtures() / "format-1" / f"{ledger_url.partition(':')[0]}.sql"
    execute(ledger_url, dump.read_text(encoding="utf-8"))
    return ledger_url


async def test_a_process_of_format_1_may_record_an_answer_and_nothing_else(released):
    def append(connection, version, kind):
        body = json.dumps({"kind": kind}, separators=(",", ":"))
        columns = "effect, version, at, body"  # All that such a process writes.
        connection.exec_driver_sql(
            f"INSERT INTO onceward_events ({columns}) VALUES (1, {version}, 0, '{body}')"
        )

    async with Ledger(released) as ledger:
        with ledger.database.writing() as (connection, _):
            append(connection, 1000, "answered")
        with (
            pytest.raises(DBAPIError, match="upgrade this process"),
            ledger.database.writing() as (connection, _),
        ):
            append(connection, 1001, "claimed")


async def test_looking_does_not_upgrade_a_ledger_under_its_workers(released, tmp_path):
    listed = json.loads(onceward("list", "--json", "--ledger", released, cwd=tmp_path).stdout)
    onceward("inspect", listed["effects"][0]["effect_id"], "--ledger", released, cwd=tmp_path)
    onceward("inspect", listed["effects"][0]["effect_id"][:8], "--ledger", released, cwd=tmp_path)
    onceward("list", "near", "--scope", "s", "--ledger", released, cwd=tmp_path)
    onceward("export", "--ledger", released, cwd=tmp_path)
    async with Ledger(released).existing(upgrade=False) as ledger:
        assert await ledger.read(schema.revision) == "0001"


def test_a_record_still_tells_a_process_of_format_1_what_it_answers_from():
    pad, caller = Pad(), Caller("first")
    pad.apply(turns.accept, pad.route, pad.intent(), caller)
    assert json.loads(rows.encode(pad.record))["accepted"] == [{"request_id": "first"}]
    pad.apply(actions.cancel, pad.record.subject, ANA)
    assert json.loads(rows.encode(pad.record))["round"]["cancelled"] == "ana: checked"
