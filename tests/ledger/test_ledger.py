import asyncio
import socket
from functools import partial

import pytest
from sqlalchemy import select
from sqlalchemy.exc import DBAPIError

from onceward.core.errors import ConfigError, LedgerUnavailable
from onceward.core.model.answers import NotSent, Ok
from onceward.core.model.callers import Caller
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.declaration import declare
from onceward.core.model.effects import Effect, Identity, Route, intent_of, type_of
from onceward.core.model.limits import RateCap
from onceward.core.model.states import Hold
from onceward.core.protocol import evidence, transitions
from onceward.core.protocol.next_actions import Claim, Result
from onceward.ledger import Ledger, ReadSet, controls, reads, search
from onceward.ledger.rows import entries, outline, records, snapshot
from onceward.ledger.tables import EffectRow, EventRow, PayloadRow
from tests.support.pad import ANA, Refund


class Capped(Refund, name="refund.capped", rate_cap=RateCap(3, "1h")):
    pass


def route_of(model):
    return Route(type_of(model), "shop", declare(probes=False, send_timeout=600))


def request(order_id, who="first", model=Refund):
    """The arguments of `Ledger.apply` for one request."""
    intent, route = intent_of(model(order_id=order_id), "acme"), route_of(model)
    fixed = {"route": route, "intent": intent, "caller": Caller(who), "token": who}
    change = partial(transitions.request, retried=False, **fixed)
    return intent.subject.effect_id, change, ReadSet(route, Caller(who))


def answer(ledger, claim, given):
    change = partial(evidence.record_answer, route=route_of(Refund), claim=claim, answer=given)
    return ledger.apply(claim.subject.effect_id, change, ReadSet(claim=claim))


def rows(ledger, table):
    return ledger.read(lambda connection: connection.execute(select(table)).all())


@pytest.fixture
async def ledgers(ledger_url):
    """Opened together, so they also race to migrate."""
    opened = await asyncio.gather(*(Ledger(ledger_url).open([type_of(Refund)]) for _ in range(3)))
    yield opened
    for each in opened:
        await each.close()


@pytest.fixture
def ledger(ledgers):
    return ledgers[0]


async def test_events_are_append_only(ledger):
    await ledger.apply(*request(1))
    before = await rows(ledger, EventRow)
    statements = ["UPDATE onceward_events SET body = ''", "DELETE FROM onceward_events"]
    if ledger.database.engine.name == "postgresql":
        statements.append("TRUNCATE onceward_events")
    for statement in statements:
        with pytest.raises(DBAPIError, match="append-only"), ledger.database.writing() as (sql, _):
            sql.exec_driver_sql(statement)
    assert await rows(ledger, EventRow) == before != []


@pytest.mark.parametrize("short_history", [0, 5])
async def test_a_record_is_the_fold_with_or_without_a_snapshot(ledger, monkeypatch, short_history):
    monkeypatch.setattr("onceward.ledger.rows.SHORT_HISTORY", short_history)
    first, second, _ = await asyncio.gather(*(ledger.apply(*request(n)) for n in range(3)))
    await answer(ledger, first, Ok("r1", {"n": 1}))
    await answer(ledger, second, NotSent("busy", 3))
    repeat = await ledger.apply(*request(0, "other"))
    assert (repeat.outcome.kind, repeat.outcome.receipt.result) == ("duplicate", {"n": 1})
    cached = await rows(ledger, EffectRow)
    assert {row.state for row in cached} == {"SETTLED_COMMITTED", "PERSISTED", "DISPATCHED"}
    for row in cached:
        history = await ledger.history(row.effect_id)
        assert await ledger.read(search.records, [row.effect_id]) == [history.record]
        assert snapshot(row.record) == (history.record if row.version > short_history else None)
        assert outline(row.record).material == history.record.binding.material
        assert row.version == len(history.entries)


async def test_an_answer_meets_what_has_happened_since_its_claim(ledgers):
    claim = await ledgers[0].apply(*request(1))
    await ledgers[1].apply(*request(1, "other"))
    assert (await answer(ledgers[0], claim, Ok("r1"))).kind == "committed"
    history = await ledgers[0].history(claim.subject.effect_id)
    assert [entry.version for entry in history.entries] == [1, 2, 3, 4, 5, 6]


async def test_an_effect_that_has_lost_events_is_not_sent_again(ledger):
    await ledger.apply(*request(1))
    with ledger.database.writing() as (sql, _):  # As if the last two had been deleted.
        sql.exec_driver_sql("UPDATE onceward_effects SET version = version + 2")
    with pytest.raises(LedgerUnavailable, match="has lost some of its events"):
        await ledger.apply(*request(1, "other"))


async def test_a_row_is_read_at_its_own_version_although_events_follow(ledger):
    claim = await ledger.apply(*request(1))
    listed = await ledger.read(search.matching, search.Filter(), None, 1, True)
    await answer(ledger, claim, Ok("r1"))
    [record] = (await ledger.read(records, listed)).values()
    assert (record.version, record.state) == (4, "DISPATCHED")


async def test_a_commit_scans_no_large_table_that_postgresql_has_yet_to_analyse(postgres):
    async with Ledger(postgres.new_database()) as ledger:
        with ledger.database.writing() as (sql, _):
            for filling in (
                "keys SELECT md5(n::text), n",
                "stubs (number, short, effect_type, scope, destination, created_at, body) "
                "SELECT n, n, '', '', '', 0, ''",
            ):
                sql.exec_driver_sql(
                    f"INSERT INTO onceward_{filling} FROM generate_series(1, 9999) n"
                )
        wanted = reads.Wanted(["a fact"], ["a key"], ["a name"])
        with ledger.database.writing() as (sql, _):
            scanned = "SELECT sum(seq_tup_read) FROM pg_stat_xact_user_tables"
            before = sql.exec_driver_sql(scanned).scalar()
            reads.read(ledger.database, sql, [request(1)[0]], wanted)
            assert sql.exec_driver_sql(scanned).scalar() - before < 100


async def test_more_histories_are_read_than_a_statement_takes_parameters(ledger):
    await ledger.apply(*request(1))
    found = await ledger.read(entries, range(70_000, 0, -1))
    assert [len(history) for history in found.values() if history] == [4]


async def test_a_watermark_that_is_learnt_during_a_commit_is_not_lost(ledgers, monkeypatch):
    ledger, other, _ = ledgers
    await other.apply(*request(1))
    read = reads.read

    def then_learn(*arguments):
        found = read(*arguments)
        ledger.watermarks.learn(other.watermarks.own)
        return found

    monkeypatch.setattr(reads, "read", then_learn)
    assert isinstance(await ledger.apply(*request(2)), Claim)
    assert await ledger.read(controls.in_force) == []


async def test_racing_writers_get_one_claim_for_each_effect(ledgers):
    async def ask_for_all(index, ledger):
        order = range(20) if index % 2 else reversed(range(20))
        return await asyncio.gather(*(ledger.apply(*request(n, f"w{index}")) for n in order))

    asked = await asyncio.gather(*(ask_for_all(*each) for each in enumerate(ledgers * 2)))
    claims = [turn for transitions in asked for turn in transitions if isinstance(turn, Claim)]
    assert sorted(int(claim.subject.identity["order_id"]) for claim in claims) == list(range(20))


async def test_a_change_that_raises_leaves_no_trace_in_a_shared_commit(ledger):
    def spoilt(order_id):
        effect_id, change, _ = request(order_id, "spoilt")
        return ledger.apply(effect_id, lambda tx: (change(tx), 1 / 0))

    results = await asyncio.gather(
        spoilt(1), ledger.apply(*request(1)), spoilt(1), spoilt(2), return_exceptions=True
    )
    assert list(map(type, results)) == [ZeroDivisionError, Claim, *[ZeroDivisionError] * 2]
    [row] = await rows(ledger, EffectRow)
    assert row.version == len((await ledger.history(row.effect_id)).entries) == 4
    assert "spoilt" not in str(await rows(ledger, EventRow))
    assert len(await rows(ledger, PayloadRow)) == 1


async def test_changed_identity_fields_are_refused(ledger):
    class Changed(Effect, name="refund.create"):
        return_id: Identity[str]

    with pytest.raises(ConfigError, match=r"return_id.*order_id"):
        await ledger.open([type_of(Changed)])


async def test_the_rate_cap_holds_over_all_writers(ledgers):
    asks = (ledgers[n % 3].apply(*request(n, model=Capped)) for n in range(12))
    held = [turn for turn in await asyncio.gather(*asks) if isinstance(turn, Result)]
    assert [turn.outcome.hold for turn in held] == [Hold.RATE_CAP] * 9
    assert all(3500 < turn.delay <= 3600 for turn in held)


async def test_a_pause_holds_other_writers_until_it_is_lifted(ledgers):
    pause = (ControlKind.PAUSE, Target.SCOPE, "acme", ANA)
    await ledgers[0].run(controls.place, *pause)
    assert (await ledgers[1].apply(*request(1))).outcome.hold is Hold.PAUSED
    await ledgers[0].run(controls.lift, *pause)
    assert isinstance(await ledgers[1].apply(*request(1)), Claim)


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
async def test_an_unreachable_ledger_says_so_without_its_password(kind, tmp_path):
    with socket.socket() as ours:  # Bound and not listening, so it refuses.
        ours.bind(("127.0.0.1", 0))
        server = f"postgresql://ow:hunter2@127.0.0.1:{ours.getsockname()[1]}/x?password=hunter2"
        ledger = Ledger(f"sqlite:///{tmp_path}" if kind == "sqlite" else server)
        for call in (ledger.now, lambda: ledger.apply(*request(1))):
            with pytest.raises(LedgerUnavailable) as outage:
                await call()
            assert "hunter2" not in str(outage.value)
