"""A ledger moves whole, and at no moment can both ends send."""

import asyncio
import itertools
import json
import math
import os
import pty
import signal
import sqlite3
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest
from sqlalchemy import create_engine, make_url
from temporalio.client import Client
from temporalio.worker import Worker

from onceward import LedgerUnavailable, Onceward, OncewardError, accept
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.errors import ActionRefused, ConfigError, WrongLedger
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.ledger import Ledger, controls, copying, facts, move, presence, schema
from onceward.ledger.codec import Codec
from onceward.ledger.database import SQLite, copy_sqlite
from onceward.ledger.tables import Table
from onceward.local.processes import Child
from onceward.worker.binding import Binding
from tests.move.rig import Bank, ask, cancelled, fill, moved, opens, refund, sql
from tests.support.codec import Reversing
from tests.support.command import ONCEWARD, ROOT, onceward
from tests.support.forked import Fork
from tests.support.pad import Refund
from tests.support.waiting import eventually
from tests.upgrade.declared import fixtures
from tests.upgrade.test_ledgers import execute

SECRET = "hunter2hunter2"


@pytest.fixture
def place(postgres, tmp_path):
    def new(kind):
        if kind == "sqlite":
            return f"sqlite:///{tmp_path}/it's 100%/{uuid.uuid4().hex}.db"
        return postgres.new_database()

    return new


@pytest.fixture(params=["sqlite", "postgresql"])
def target(request, place):
    return place(request.param)


def said(done):
    return " ".join((done.stdout + done.stderr).split())


def contents(url):
    found = {name: set(sql(url, f"SELECT * FROM {name}")) for name in Table.metadata.tables}
    found["onceward_facts"] = {it for it in found["onceward_facts"] if it[0][:4] != "move"}
    return found


class Stopped(Exception):
    pass


def stop(step):
    if step == "Checking":
        raise Stopped


async def test_every_row_arrives_and_only_the_new_ledger_sends(ledger_url, target):
    orders = await fill(ledger_url, 20)
    sql(ledger_url, f"INSERT INTO onceward_marks VALUES ('exact', {0.1 + 0.2!r})")
    sql(ledger_url, "INSERT INTO onceward_spends VALUES ('ow', 'b', '1', 1e-300, true)")
    sql(ledger_url, "INSERT INTO onceward_inbox (effect_type, request) VALUES ('other', '')")
    before = contents(ledger_url)
    [(highest,)] = sql(ledger_url, "SELECT max(number) FROM onceward_stubs")
    assert sql(ledger_url, f"SELECT 1 FROM onceward_effects WHERE number > {highest}") == []

    assert moved(ledger_url, target) > sum(map(len, before.values()))
    assert contents(target) == contents(ledger_url) == before
    kinds, paid = await ask(target, "new", *orders)
    assert (set(kinds[1:]), paid) == ({"duplicate", "unknown"}, ["new"])
    assert sql(target, "SELECT max(number) FROM onceward_effects") == [(highest + 1,)]
    sql(target, "INSERT INTO onceward_inbox (effect_type, request) VALUES ('other', '')")
    with pytest.raises(WrongLedger, match=f"was moved to .*{target[-20:]}"):
        await ask(ledger_url, "new")

    after = contents(target)
    assert moved(ledger_url, target) is None
    assert contents(target) == after
    with pytest.raises(ActionRefused, match="left behind by a move"):
        moved(target, ledger_url)
    with pytest.raises(ActionRefused, match="too late"):
        cancelled(ledger_url)


async def test_the_old_ledger_refuses_processes_that_were_running(ledger_url, place):
    engine = Engine(Ledger(ledger_url), Routes({Refund: (bank := Bank())}))
    await engine.open()
    await refund(engine, "1")
    application = create_engine(ledger_url.replace("postgresql", "postgresql+psycopg"))
    with application.connect() as transaction:
        if ledger_url.startswith("postgresql"):  # Its snapshot is older than the fence.
            transaction.execution_options(isolation_level="REPEATABLE READ")
            transaction.exec_driver_sql("SELECT 1")
        moved(ledger_url, place("sqlite"))
        with pytest.raises(WrongLedger, match=r"was moved to .*100%"):
            accept(transaction, Refund(order_id="3"), scope="acme")
    application.dispose()
    unasked = intent_of(Refund(order_id="2"), "acme").subject.effect_id
    for attempt in (refund(engine, "2"), engine.look_up(unasked, None)):
        with pytest.raises(LedgerUnavailable, match="was moved to"):
            await attempt
    await engine.close()
    assert bank.paid == ["1"]
    # As a release that knows of no fence would write.
    writes = [f"INSERT INTO {it} DEFAULT VALUES" for it in Table.metadata.tables]
    for statement in (
        *writes,
        "DELETE FROM onceward_keys",
        "UPDATE onceward_version SET version_num = '1'",
    ):
        with pytest.raises((sqlite3.Error, psycopg.Error), match="was moved to"):
            sql(ledger_url, statement)


async def test_a_transaction_that_has_written_is_waited_for(place):
    source, target = place("postgresql"), place("sqlite")
    await fill(source, 1)
    with ThreadPoolExecutor() as threads, psycopg.connect(source) as application:
        application.execute("INSERT INTO onceward.onceward_inbox VALUES (1, 'late', '')")
        moving = threads.submit(moved, source, target)
        await eventually(lambda: sql(source, "SELECT 1 FROM pg_locks WHERE NOT granted"))
    assert moving.result()
    assert sql(target, "SELECT effect_type FROM onceward_inbox") == [("late",)]


@pytest.mark.slow
async def test_a_kill_before_any_commit_leaves_at_most_one_live(ledger_url, place, tmp_path):
    kind, seen = ledger_url.partition(":")[0], []
    for commit in itertools.count(1):
        source, target = place(kind), place("postgresql" if kind == "sqlite" else "sqlite")
        orders = await fill(source, 8)
        command = [sys.executable, "-m", "tests.move.killed", "move", "--ledger", source]
        env, log = {**os.environ, "KILLED_AT": str(commit)}, tmp_path / "log"
        status = Fork([*command, "--to", target], cwd=ROOT, env=env, stdout=log, stderr=log).wait()
        assert status in (0, -signal.SIGKILL), log.read_text()
        with move.connected(target) as new:
            created = schema.exists(new)
        seen.append((await opens(source), await opens(target) if created else None))
        moved(source, target)
        assert ((await ask(target, *orders))[1], await opens(source)) == ([], False)
        if status == 0:
            break
    assert [state for state, _ in itertools.groupby(seen)] == [
        (True, None),
        (True, False),
        (False, False),
        (False, True),
    ]


async def test_an_unfinished_move_can_be_cancelled_and_made_elsewhere(ledger_url, place, tmp_path):
    first, second = place("sqlite"), place("sqlite")
    await fill(ledger_url, 4)
    with pytest.raises(Stopped):
        moved(ledger_url, first, during=stop)
    assert not await opens(ledger_url)
    for command in ("init", "list"):
        refused = onceward(command, cwd=tmp_path, env={"ONCEWARD_LEDGER": first}, status=2)
        assert "into it has not finished" in said(refused)
    with pytest.raises(ActionRefused, match="move --cancel"):
        moved(ledger_url, second)
    onceward("move", "--cancel", "--ledger", ledger_url, cwd=tmp_path)
    assert await ask(ledger_url, "since") == (["committed"], ["since"])
    moved(ledger_url, second)
    with pytest.raises(ActionRefused, match="was moved to"):
        moved(ledger_url, first)
    assert (await ask(second, "since"), await opens(first)) == ((["duplicate"], []), False)


async def test_a_move_that_was_overtaken_by_a_cancel_does_not_finish(
    sqlite_url, target, monkeypatch
):
    await fill(sqlite_url, 4)
    compare = copying.compare

    def then_overtaken(source, *rest):
        """The second fence names the same target, and the copy lacks what came between the two."""
        compare(source, *rest)
        target_id = move._identify(source)[1].target_id
        cancelled(sqlite_url)
        sql(sqlite_url, "INSERT INTO onceward_inbox VALUES (1, 'between', '')")
        with move.connected(target, "onceward" * ("postgresql:" in target)) as new:
            move._fence(source, new, target_id)

    with monkeypatch.context() as patched:
        patched.setattr(copying, "compare", then_overtaken)
        with pytest.raises(ActionRefused, match="was cancelled"):
            moved(sqlite_url, target)
    assert not await opens(target)
    moved(sqlite_url, target)
    assert sql(target, "SELECT effect_type FROM onceward_inbox") == [("between",)]


@pytest.mark.parametrize("same", [True, False], ids=["one target", "two targets"])
async def test_of_two_moves_at_once_one_copies(ledger_url, place, same):
    await fill(ledger_url, 4)
    kind = "postgresql" if ledger_url.startswith("sqlite") else "sqlite"
    targets = [place(kind)] * 2 if same else [place(kind), place(kind)]
    ends = await asyncio.gather(
        *(asyncio.to_thread(moved, ledger_url, it) for it in targets), return_exceptions=True
    )
    [winner] = [it for it, end in zip(targets, ends, strict=True) if isinstance(end, int)]
    assert all(isinstance(it, int | ActionRefused | None) for it in ends), ends
    for url in {ledger_url, *targets}:
        with move.connected(url) as database:
            assert (schema.exists(database) and await opens(url)) == (url == winner)


async def test_a_lost_target_is_given_up_under_a_new_id(
    sqlite_url, place, temporal_address, tmp_path
):
    await fill(sqlite_url, 1)
    moved(sqlite_url, target := place("sqlite"))
    client, queue = await Client.connect(temporal_address), uuid.uuid4().hex
    async with Ledger(target) as new:
        await Binding(new, lambda: client, queue).check(bind=True)
    assert (await ask(target, "since"))[1] == ["since"]
    onceward("move", "--cancel", "--target-lost", "--ledger", sqlite_url, cwd=tmp_path)
    assert (await ask(sqlite_url, "since"))[1] == []
    async with Ledger(sqlite_url) as old:
        assert [it.kind for it in await old.read(controls.in_force)] == ["restore"]
        with pytest.raises(WrongLedger, match="switch-ledger"):
            await Binding(old, lambda: client, queue).check()


async def test_a_backup_is_not_taken_for_the_target(sqlite_url, place, tmp_path, monkeypatch):
    await fill(sqlite_url, 1)
    copy_sqlite(tmp_path / "ledger.db", backup := tmp_path / "backup.db")
    target, reach = place("sqlite"), move._reach

    def then_stop(*given):
        reach(*given)
        raise Stopped

    with monkeypatch.context() as patched:
        patched.setattr(move, "_reach", then_stop)
        with pytest.raises(Stopped):
            moved(sqlite_url, target)
    with pytest.raises(ActionRefused, match="again to finish"):
        moved(sqlite_url, f"sqlite:///{backup}")
    assert moved(sqlite_url, target)
    with pytest.raises(ActionRefused, match="was moved to"):
        moved(sqlite_url, f"sqlite:///{backup}")


async def test_an_encoded_ledger_moves_without_its_codec(sqlite_url, place):
    async def outcome(url, amount):
        ledger = Ledger(url, codec=Codec(Reversing(), of_worker=True))
        engine = Engine(ledger, Routes({Refund: bank}))
        await engine.open()
        intent = intent_of(Refund(order_id="1", amount=amount), "acme")
        result = await engine.perform(intent, Caller(uuid.uuid4().hex))
        await engine.close()
        return result.outcome.kind

    bank = Bank()
    assert await outcome(sqlite_url, "987654.321") == "committed"
    moved(sqlite_url, target := place("postgresql"))
    assert contents(target) == contents(sqlite_url)
    assert "987654.321" not in str(contents(target))
    assert [await outcome(target, it) for it in ("987654.321", "2")] == ["duplicate", "conflict"]
    assert bank.paid == ["1"]


async def test_a_target_that_an_older_release_began_is_refused(sqlite_url, place):
    await fill(sqlite_url, 1)
    with pytest.raises(Stopped):
        moved(sqlite_url, target := place("sqlite"), during=stop)
    cancelled(sqlite_url)
    sql(target, "DROP TRIGGER onceward_moved_onceward_version_update")
    sql(target, "UPDATE onceward_version SET version_num = '0006'")
    with pytest.raises(ActionRefused, match="an older release began"):
        moved(sqlite_url, target)
    assert await opens(sqlite_url)


async def test_an_encoding_that_cant_hold_the_text_is_named(sqlite_url, postgres):
    name = f"latin_{uuid.uuid4().hex}"
    postgres.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING LATIN1 LOCALE 'C'")
    await fill(sqlite_url, 1)
    with pytest.raises(ActionRefused, match=r"(?s)latin-1.*UTF8.*--cancel"):
        moved(sqlite_url, postgres.url(name))


def test_the_address_keeps_its_servers_and_no_password():
    given = f"postgresql://ana:{SECRET}@/db?host=127.0.0.1:1&host=127.0.0.1:2&password={SECRET}"
    with move.connected(given, "") as database:
        assert (
            move.address(database) == "postgresql://ana:***@/db?host=127.0.0.1:1&host=127.0.0.1:2"
        )


async def test_an_interrupt_says_how_to_go_on(place, tmp_path):
    await fill(source := place("postgresql"), 1)
    command = [*ONCEWARD, "move", "--ledger", source, "--to", place("sqlite")]
    with psycopg.connect(source) as application:
        application.execute("INSERT INTO onceward.onceward_inbox VALUES (1, 'late', '')")
        async with Child(command, tmp_path / "log") as child:
            await eventually(lambda: sql(source, "SELECT 1 FROM pg_locks WHERE NOT granted"))
            child.signal(signal.SIGINT)
            assert await child.exited() == 2
    assert child.output().startswith("onceward: interrupted")
    assert await opens(source)


async def test_a_target_that_will_not_do_leaves_the_source_untouched(sqlite_url, place, postgres):
    await fill(sqlite_url, 2)
    other, elsewhere, barred = place("postgresql"), place("postgresql"), place("postgresql")
    await fill(other, 1)
    await (await Ledger(early := place("postgresql")).open()).close()
    await fill(elsewhere, 1, schema="theirs")
    postgres.execute(f"CREATE ROLE {(role := f'r{uuid.uuid4().hex}')} LOGIN")
    before = contents(sqlite_url), contents(other)
    for url, why in {
        other: "holds another ledger. Move",
        early: "holds another ledger. It has no effects",
        elsewhere: "a ledger stands in the schema theirs",
        barred.replace("test@", f"{role}@"): "may not create",
        postgres.url("missing"): "does not exist",
        sqlite_url.replace("/ledger.db", "/./ledger.db"): "the same database",
        "mysql://127.0.0.1/db": "must be sqlite",
    }.items():
        with pytest.raises(OncewardError, match=why):
            moved(sqlite_url, url)
    assert (contents(sqlite_url), contents(other)) == before
    assert await opens(sqlite_url)


@pytest.mark.parametrize("skew", [-60, 60])
async def test_clocks_that_differ_are_refused(sqlite_url, place, skew):
    await fill(sqlite_url, 1)
    skewed = SQLite(make_url(place("sqlite")), lambda: time.time() + skew)
    with (
        move.connected(sqlite_url) as source,
        pytest.raises(ConfigError, match=r"differ by \d\d s"),
    ):
        move.move(source, skewed, None)
    assert await opens(sqlite_url)


async def test_a_ledger_moves_between_schemas_of_one_database(place, monkeypatch):
    orders = await fill(url := place("postgresql"), 4)
    with pytest.raises(ActionRefused, match="--to-schema"):
        moved(url, url)
    moved(url, url, to_schema="Ana's 100%")
    monkeypatch.setenv("ONCEWARD_SCHEMA", "Ana's 100%")
    moved(url, url, to_schema="third")
    assert [await opens(url, it) for it in ("", "Ana's 100%")] == [False, False]
    assert (await ask(url, *orders, "new", schema="third"))[1] == ["new"]
    monkeypatch.setenv("ONCEWARD_SCHEMA", "third")
    moved(url, other := place("postgresql"))
    assert sql(other, "SELECT count(*) FROM onceward.onceward_types") == [(1,)]


async def test_a_databases_own_settings_change_nothing(place, postgres):
    name = f"icu_{uuid.uuid4().hex}"
    postgres.execute(
        f"CREATE DATABASE {name} TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'"
    )
    postgres.execute(f"ALTER DATABASE {name} SET extra_float_digits = 0")
    await fill(first := place("sqlite"), 8)
    sql(first, f"INSERT INTO onceward_marks VALUES ('exact', {0.1 + 0.2!r}), ('never', 9e999)")
    moved(first, postgres.url(name))
    moved(postgres.url(name), last := place("sqlite"))
    assert contents(last) == contents(first)
    assert {("exact", 0.1 + 0.2), ("never", math.inf)} <= contents(last)["onceward_marks"]


async def test_text_that_postgresql_cant_hold_is_named(sqlite_url, place):
    await fill(sqlite_url, 1)
    sql(sqlite_url, "INSERT INTO onceward_facts VALUES ('odd', 'a' || char(0) || 'b')")
    with pytest.raises(ActionRefused, match=r"(?s)'odd'. of onceward_facts has a NUL.*--cancel"):
        moved(sqlite_url, target := place("postgresql"))
    assert not await opens(target)


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM onceward_keys WHERE value = 'a0'",
        "INSERT INTO onceward_marks VALUES ('extra', 1)",
        "UPDATE onceward_effects SET created_at = created_at + 1e-6",
    ],
)
async def test_a_copy_that_differs_never_sends(sqlite_url, place, damage, monkeypatch):
    await fill(sqlite_url, 4)
    copy = copying.copy

    def badly(source, connection, advance):
        copy(source, connection, advance)
        connection.exec_driver_sql(damage)

    monkeypatch.setattr(copying, "copy", badly)
    with pytest.raises(ActionRefused, match="the copy differs at the row"):
        moved(sqlite_url, target := place("sqlite"))
    assert not await opens(target)
    assert cancelled(sqlite_url) is move.Cancelled.UNFINISHED


@pytest.mark.parametrize("format", ["format-1", "format-2"])
async def test_an_older_format_is_migrated_once_the_target_will_do(
    sqlite_url, place, postgres, format
):
    execute(sqlite_url, (fixtures() / format / "sqlite.sql").read_text(encoding="utf-8"))
    sql(sqlite_url, "DELETE FROM onceward_marks")
    with pytest.raises(LedgerUnavailable):
        moved(sqlite_url, postgres.url("missing"))
    assert sql(sqlite_url, "SELECT * FROM onceward_version") < [(schema.HEAD,)]
    moved(sqlite_url, target := place("postgresql"))
    assert contents(target) == contents(sqlite_url)
    assert contents(target)["onceward_effects"]


async def test_an_idle_worker_holds_the_move_up_until_it_stops(ledger_url, place, temporal_address):
    client = await Client.connect(temporal_address, plugins=[Onceward(ledger_url)])
    async with Worker(client, task_queue=uuid.uuid4().hex) as worker:
        await eventually(lambda: worker.is_running)
        with pytest.raises(ActionRefused, match=rf"using the ledger: {os.getpid()}@.* \d+ s more"):
            moved(ledger_url, place("sqlite"))
    assert moved(ledger_url, place("sqlite"))


async def test_a_frozen_worker_is_passed_over_and_stops_when_it_thaws(
    sqlite_url, place, temporal_address, monkeypatch
):
    monkeypatch.setattr(presence, "FRESH", 0.3)
    client = await Client.connect(temporal_address, plugins=[Onceward(sqlite_url)])
    worker = Worker(client, task_queue=uuid.uuid4().hex)
    running = asyncio.create_task(worker.run())
    await eventually(lambda: worker.is_running)
    while True:  # This blocks the worker's loop.
        with suppress(ActionRefused):
            moved(sqlite_url, place("sqlite"))
            break
    with pytest.raises(WrongLedger, match="was moved to"):
        await running


async def test_a_worker_that_starts_during_the_checks_is_noticed(ledger_url, place, monkeypatch):
    await fill(ledger_url, 1)
    monkeypatch.setattr(
        move, "_require_same_time", lambda source, _: presence.renew(source, "key", "latecomer")
    )
    with pytest.raises(ActionRefused, match="latecomer"):
        moved(ledger_url, place("sqlite"))
    assert (await ask(ledger_url, "new"))[1] == ["new"]


async def test_a_send_in_flight_keeps_its_answer(sqlite_url, place):
    class Slow(Bank):
        async def send(self, outbound):
            with pytest.raises(ActionRefused, match=r"is being sent.* ends in \d+ s"):
                moved(sqlite_url, target)
            return await super().send(outbound)

    engine, target = Engine(Ledger(sqlite_url), Routes({Refund: Slow()})), place("sqlite")
    await engine.open()
    assert await refund(engine, "1") == "committed"
    await engine.close()
    moved(sqlite_url, target)
    assert await ask(target, "1") == (["duplicate"], [])


async def test_the_command_keeps_the_password_to_itself(sqlite_url, place, postgres, tmp_path):
    await fill(sqlite_url, 4)
    target = place("postgresql")

    def run(*arguments, to=target, status=0):
        to = to.replace("test@", f"test:{SECRET}@") + f"?password={SECRET}"
        env = {"ONCEWARD_LEDGER": sqlite_url, "ONCEWARD_MOVE_TO": to}
        done = onceward(*arguments, cwd=tmp_path, env=env, status=status)
        assert SECRET not in said(done)
        return done

    assert "does not exist" in said(run("move", to=postgres.url("missing"), status=2))
    done = run("move", "--json")
    assert (done.stderr, json.loads(done.stdout)["rows"] > 0) == ("", True)
    assert "already been moved" in run("move").stdout
    assert "was moved to postgresql://test:***@" in said(run("pause", "--reason", "x", status=2))
    listed = run("list")
    assert ("a0" in listed.stdout, "was moved to" in listed.stderr) == (True, True)
    assert not any(SECRET.encode() in it.read_bytes() for it in tmp_path.glob("ledger.db*"))
    assert SECRET not in str(contents(target))
    async with Ledger(sqlite_url).existing() as old, Ledger(target) as new:
        assert await old.read(facts.ledger_id) == await new.read(facts.ledger_id)


@pytest.mark.slow
async def test_a_terminal_gets_a_progress_bar(sqlite_url, place):
    await fill(sqlite_url, 4)
    ours, theirs = pty.openpty()
    command = [*ONCEWARD, "move", "--json", "--ledger", sqlite_url, "--to", place("sqlite")]
    env, shown = {**os.environ, "TERM": "xterm"}, b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=env) as child:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
        rows = json.load(child.stdout)["rows"]
    assert all(it.encode() in shown for it in ("Copying", "Checking", f"{rows}/{rows}"))
