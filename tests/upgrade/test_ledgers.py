"""Ledgers that an earlier release wrote, that a later one wrote, and that nobody has yet."""

import asyncio
import json
import sqlite3
import sys
from asyncio.subprocess import PIPE
from contextlib import closing

import psycopg
import pytest
from sqlalchemy.exc import DBAPIError

from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.actions import Verb
from onceward.core.callers import Caller, Signature
from onceward.core.effects import intent_of
from onceward.core.errors import ConfigError
from onceward.core.states import State
from onceward.ledger import Ledger, history, schema
from onceward.service.operator import Operator
from tests.support.command import onceward
from tests.upgrade.declared import SCOPE, Notice, Refund, fixtures, routes

MIGRATE = """
import sys
import alembic.command  # Loaded ahead, so that all reach the schema at the same moment.
from onceward.ledger import database, schema
ledger = database.database_at(sys.argv[1])
print(flush=True)
sys.stdin.read()
print(schema.migrate(ledger))
"""


def execute(url, script):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(script)
    else:
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(script)


@pytest.fixture(params=sorted(path.parent.name for path in fixtures().glob("*/sqlite.sql")))
def recorded(request, ledger_url):
    """Loads a release's dump, and gives what that release said of each effect in it."""
    folder, kind = fixtures() / request.param, ledger_url.partition(":")[0]
    execute(ledger_url, (folder / f"{kind}.sql").read_text(encoding="utf-8"))
    return json.loads((folder / f"{kind}.json").read_text(encoding="utf-8"))


@pytest.fixture
async def engine(recorded, ledger_url, reference):
    opened = Engine(Ledger(ledger_url), Routes(routes(reference.url)))
    await opened.open()
    yield opened
    await opened.close()


async def test_it_opens_whole(engine, recorded):
    assert {each["state"] for each in recorded.values()} == set(State)
    for expected in recorded.values():
        found = await engine.ledger.history(expected["effect_id"])
        assert {field: getattr(found.record, field) for field in expected} == expected
        assert found.record.binding.digest in found.payloads
    assert await engine.ledger.read(history.drifted, None) == (len(recorded), [])
    with pytest.raises(DBAPIError), engine.ledger.database.writing() as (connection, _):
        connection.exec_driver_sql("DELETE FROM onceward_events")


async def test_what_it_settled_or_forbade_is_not_sent(engine, reference):
    for effect, scope, told in [
        (Refund(order_id="committed"), SCOPE, "duplicate"),
        (Refund(order_id="committed", amount=999), SCOPE, "conflict"),
        (Refund(order_id="cancelled"), SCOPE, "denied"),
        (Refund(order_id="rejected"), SCOPE, "failed"),
        (Notice(order_id="parked"), SCOPE, "unknown"),
        (Refund(order_id="new"), "acme/blocked", "denied"),
    ]:
        assert (await engine.perform(intent_of(effect, scope), Caller("new"))).outcome.kind == told
    assert await reference.committed() == []


async def test_what_it_left_open_resumes_under_the_same_reference(engine, recorded, reference):
    operator = Operator(engine.ledger, lambda: asyncio.sleep(0), "unused")
    parked, ana = recorded["parked"], Signature("ana", "it is not there")
    await operator.act(Verb.RESEND, parked["effect_id"], ana, parked["version"])
    names = ("parked", "accepted", "approved", "reopened", "resend")
    for name in names:
        subject = (await engine.ledger.history(recorded[name]["effect_id"])).record.subject
        rest = await engine.resume(subject.effect_id, subject.effect_type)
        assert rest.outcome.state is State.SETTLED_COMMITTED, name
    made = [(m.item["order_id"], m.item["client_ref"]) for m in await reference.committed()]
    assert made == [(name, recorded[name]["reference"]) for name in names]


async def test_a_ledger_from_a_newer_release_is_refused(ledger_url, tmp_path):
    async with Ledger(ledger_url) as ledger:
        execute(ledger_url, "UPDATE onceward_version SET version_num = '9999'")
        with pytest.raises(ConfigError, match=r"schema 9999, from a newer release.*Upgrade"):
            await ledger.open()
        refused = onceward("list", cwd=tmp_path, env={"ONCEWARD_LEDGER": ledger_url}, status=2)
        assert "from a newer release" in " ".join(refused.stderr.split())
        assert await ledger.read(schema.revision) == "9999"


async def test_processes_that_start_together_migrate_once(ledger_url):
    command = [sys.executable, "-c", MIGRATE, ledger_url]
    racers = [
        await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE) for _ in range(4)
    ]
    for racer in racers:
        await racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    said = [(await racer.stdout.read()).strip() for racer in racers]
    assert [await racer.wait() for racer in racers] == [0] * 4
    assert sorted(said) == [b"False", b"False", b"False", b"True"]
    async with Ledger(ledger_url) as ledger:
        assert await ledger.read(schema.revision) == schema.HEAD
