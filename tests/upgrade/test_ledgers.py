"""Ledgers that an earlier release wrote, that a later one wrote, and that nobody has yet."""

import asyncio
import json
import re
import sqlite3
import sys
from asyncio.subprocess import PIPE
from contextlib import closing

import psycopg
import pytest
from sqlalchemy.exc import DBAPIError

from onceward import Effect, EffectConflict, Identity, accept
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.errors import ConfigError
from onceward.core.model.callers import Caller, Signature
from onceward.core.model.effects import intent_of
from onceward.core.model.lookalikes import Alias
from onceward.core.model.states import State
from onceward.core.model.timeline import describe
from onceward.core.protocol.operator_actions import Verb
from onceward.ledger import Ledger, facts, history, schema, search
from onceward.ledger.migrations.versions import r0004_lookalikes
from onceward.ledger.renames import note_names
from onceward.operations.operator import Operator
from onceward.worker import pruning
from tests.support import pad
from tests.support.command import onceward
from tests.support.counter import FIRST, Till, counter_in, migrate_again
from tests.upgrade.declared import SCOPE, Coupon, Notice, Payout, Refund, Transfer, fixtures, routes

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
            connection.execute(f"SET search_path = public, onceward; {script}")


def dumps(pattern):
    found = fixtures().glob(f"{pattern}/sqlite.sql")
    return sorted(path.parent.relative_to(fixtures()).as_posix() for path in found)


def using(*folders):
    return pytest.mark.parametrize("recorded", folders, indirect=True)


def said_of(folder, kind):
    return json.loads((fixtures() / folder / f"{kind}.json").read_text(encoding="utf-8"))


@pytest.fixture
def recorded(request, ledger_url):
    """Loads a release's dump, and gives what that release said of each effect in it."""
    folder, kind = request.param, ledger_url.partition(":")[0]
    execute(ledger_url, (fixtures() / folder / f"{kind}.sql").read_text(encoding="utf-8"))
    return said_of(folder, kind)


@pytest.fixture
async def engine(recorded, ledger_url, reference):
    opened = Engine(Ledger(ledger_url), Routes(routes(reference.url)))
    await opened.open()
    yield opened
    await opened.close()


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_the_dumps_hold_every_state_hold_and_finding(kind):
    for folder in dumps("*"):
        assert {each["state"] for each in said_of(folder, kind).values()} - {None} == set(State)
    effects = [each for folder in dumps("format-1/**") for each in said_of(folder, kind).values()]
    holds = {"paused", "rate_cap", "restore", "approval", "release", "parked", "resends_spent"}
    assert {each["hold"] for each in effects} == {None, *holds}
    findings = {finding for each in effects for finding in each["findings"]}
    assert findings >= {"LOST", "DUPLICATE", "CONTRADICTED", "ORPHANED"}
    named = said_of("format-1", kind)
    assert named["erased"]["erased"]
    assert named["denied"]["state"] is None
    assert named["left"]["hold"] == "approval"


@using(*dumps("*"))
async def test_accept_tells_a_repeat_of_a_stored_effect_from_a_conflict(engine):
    repeat = Refund(order_id="committed")
    with engine.ledger.database.engine.begin() as connection:
        assert await engine.ledger.history(accept(connection, repeat, scope=SCOPE))
        with pytest.raises(EffectConflict, match="amount"):
            accept(connection, Refund(order_id="committed", amount=1), scope=SCOPE)


@using(*dumps("**"))
async def test_it_opens_whole(engine, recorded):
    for expected in recorded.values():
        found = await engine.ledger.history(expected["effect_id"])
        record = found.record
        read = {field: getattr(record, field) for field in expected}
        if "findings" in read:
            read["findings"] = [finding.kind for finding in record.findings]
        assert read == expected
        if record.erased:
            assert not found.payloads
        elif record.state:
            assert record.binding.digest in found.payloads
    assert await engine.ledger.read(history.drifted, None) == (len(recorded), [])
    with pytest.raises(DBAPIError), engine.ledger.database.writing() as (connection, _):
        connection.exec_driver_sql("DELETE FROM onceward_events")


async def test_its_timelines_read_as_that_release_showed_them(tmp_path):
    url = f"sqlite:///{tmp_path}/ledger.db"
    execute(url, (fixtures() / "format-2/sqlite.sql").read_text(encoding="utf-8"))
    effects, shown = said_of("format-2", "sqlite"), {}
    async with Ledger(url) as ledger:
        for name, effect in effects.items():
            lines = map(describe, (await ledger.history(effect["effect_id"])).entries)
            shown[name] = [[line.title, *line.details] for line in lines]

    def words(timelines):
        return {name: re.findall(r"\w+", str(lines).lower()) for name, lines in timelines.items()}

    assert words(shown) == words(said_of("format-2", "sqlite-timelines"))


@using(*dumps("*"))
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


@using(*dumps("*"))
async def test_another_spelling_of_what_it_sent_is_held(engine, reference):
    told = await engine.perform(intent_of(Refund(order_id="COMMITTED"), SCOPE), Caller("new"))
    assert (told.outcome.hold, await reference.committed()) == ("lookalike", [])


@pytest.mark.parametrize(("place", "scope"), [("activity pay", "acme"), ("destination till", None)])
async def test_the_migration_covers_pruned_effects_and_renamed_types(
    tmp_path, place, scope, monkeypatch
):
    """Format 2 wrote the same rows, less those that are deleted here."""
    monkeypatch.setattr("onceward.ledger.rows.SHORT_HISTORY", 0)

    class Renamed(Effect, name="refund.v2"):
        order_id: Identity[str]

    async with counter_in(tmp_path, till := Till(probes=False)) as counter:
        for order in "ABCDEFG":
            intent = intent_of(pad.Refund(order_id=order), "acme")
            await counter.engine.perform(intent, Caller(order, activity="pay"))
            counter.now += 10
        assert [it async for it in pruning.pages(counter.ledger, 1, pad.ANA)] == [(2, 5)]
        execute(
            f"sqlite:///{counter.database.path}",
            "DELETE FROM onceward_keys WHERE value LIKE 'alike %'",
        )
        migrate_again(counter.database, r0004_lookalikes)
        assert (await counter.other("a")).hold == "lookalike"
        for queue, name in [("queue", "refund.v2"), ("a later queue", "unrelated")]:
            served = {place: [Alias(name, scope, ("order_id",))]}
            await counter.ledger.run(note_names, queue, served)
        assert await counter.ledger.read(facts.starting, "aliases unrelated") == {}
        counter.deploy(till, Renamed)
        for order in "BG":
            told = await counter.engine.perform(intent_of(Renamed(order_id=order), "acme"), FIRST)
            assert told.outcome.hold == "lookalike"


@using(*dumps("*"))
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


@using("format-1")
async def test_what_it_held_stays_held(engine, reference):
    for effect, told, hold in [
        (Refund(order_id="paused"), "pending", "paused"),
        (Coupon(order_id="capped"), "pending", "rate_cap"),
        (Payout(order_id="left"), "pending", "approval"),
        (Transfer(order_id="spent"), "pending", "resends_spent"),
        (Transfer(order_id="contradicted"), "duplicate", None),
        (Refund(order_id="erased"), "duplicate", None),
    ]:
        outcome = (await engine.perform(intent_of(effect, SCOPE), Caller("new"))).outcome
        assert (outcome.kind, outcome.hold) == (told, hold), effect
    assert await reference.committed() == []


@using("format-1/restored")
async def test_after_its_restore_only_what_was_released_is_sent(engine, recorded, reference):
    for name in ("release", "released", "new"):
        await engine.perform(intent_of(Notice(order_id=name), SCOPE), Caller("new"))
    made = [each.item["client_ref"] for each in await reference.committed()]
    assert made == [recorded["released"]["reference"]]


@using("format-1", "format-2")
async def test_a_workflow_finds_the_effects_that_it_asked_for(engine, recorded):
    left = await engine.ledger.history(recorded["left"]["effect_id"])
    [asker] = {it.event.caller.workflow_id for it in left.entries if hasattr(it.event, "caller")}
    found = await engine.ledger.read(search.find, search.Filter(workflow_id=asker))
    assert [each.effect_id for each in found.records] == [left.record.effect_id]


async def test_a_ledger_from_a_newer_release_is_refused(ledger_url, tmp_path):
    async with Ledger(ledger_url) as ledger:
        execute(ledger_url, "UPDATE onceward_version SET version_num = '9999'")
        with pytest.raises(ConfigError, match=r"schema 9999, from a newer release.*Upgrade"):
            await ledger.open()
        refused = onceward("list", cwd=tmp_path, env={"ONCEWARD_LEDGER": ledger_url}, status=2)
        assert "from a newer release" in " ".join(refused.stderr.split())
        assert await ledger.read(schema.revision) == "9999"


@pytest.mark.slow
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
