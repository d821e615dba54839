"""A budget that is new to the ledger counts what was already sent in its period."""

import asyncio
from decimal import Decimal

import pytest
from sqlalchemy import text
from temporalio import activity

from onceward import Budget, Effect, Identity, once
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.core.protocol import operator_actions
from onceward.core.protocol.operator_actions import Detail, Verb
from onceward.ledger import Ledger, recount, search
from onceward.ledger.database import database_at
from onceward.worker import pruning
from onceward.worker.guard import Guard
from tests.support.counter import BLIND, BOUNDED, Till
from tests.support.pad import ANA

HOUR = 3600


def budget(**changes):
    return Budget(**{"sum": "amount", "limit": 1000, "per": "24h", "by": ["customer"]} | changes)


class Shop:
    """Workers on one ledger, whose clock can be put forward."""

    def __init__(self, url):
        self.url, self.till, self.skipped, self.engines = url, Till(**BLIND), 0, []

    def engine(self, routes):
        database = database_at(self.url)
        lock, now = database.lock, database.now
        database.lock = lambda *given: lock(*given) + self.skipped
        database.now = lambda *given: now(*given) + self.skipped
        self.engines.append(engine := Engine(Ledger(database), Routes(routes)))
        return engine

    async def start(self, *budgets):
        class Refund(Effect, name="refund", budgets=budgets):
            order: Identity[str]
            customer: str = "kim"
            amount: Decimal = Decimal(1)
            fee: int = 100

        return await self.worker(Refund)

    async def worker(self, model):
        await (engine := self.engine({model: self.till})).open()

        async def ask(order, amount=1, **fields):
            intent = intent_of(model(order=order, amount=amount, **fields), "acme")
            return (await engine.perform(intent, Caller(order))).outcome

        return ask

    async def act(self, told, verb):
        await self.engines[0].ledger.apply(
            told.effect_id,
            lambda it: operator_actions.act(it, verb, ANA, it.record.version, Detail()),
        )

    def sql(self, statement):
        with self.engines[0].ledger.database.engine.begin() as connection:
            found = connection.execute(text(statement))
            return found.all() if found.returns_rows else None

    async def leaves(self, ask, room, **fields):
        """Exactly so much more reaches the destination."""
        before = len(self.till.made)
        assert (await ask(f"over {before}", room + 1, **fields)).hold == "budget"
        assert (await ask(f"within {before}", room, **fields)).kind == "committed"
        assert len(self.till.made) == before + 1


@pytest.fixture
async def shop(ledger_url):
    yield (shop := Shop(ledger_url))
    for engine in shop.engines:
        await engine.close()


@pytest.mark.parametrize(
    "before", [[], [budget(per="12h")], [budget(by=[])], [budget(sum="fee")]], ids=str
)
async def test_it_counts_what_is_done_or_in_doubt_in_its_period(shop, before):
    ask = await shop.start(*before)
    await ask("old", 500)
    shop.skipped += 25 * HOUR
    await ask("done", 300)
    shop.till.lose_next_reply()
    await ask("doubt", 200)
    shop.till.reject_next()
    await ask("refused", 400)
    await ask("another's", 50, customer="lee")
    shop.skipped += 13 * HOUR
    await shop.leaves(ask := await shop.start(budget()), 500)
    shop.skipped += 12 * HOUR
    await shop.leaves(ask, 500)


async def test_a_return_counts_what_was_sent_meanwhile_and_nothing_twice(shop):
    for order, budgets in enumerate([[budget()], [budget(per="1h")], []]):
        await (await shop.start(*budgets))(f"o{order}", 200)
    await shop.leaves(await shop.start(budget()), 400)


async def test_an_old_effect_counts_from_its_claim_and_so_does_each_reopening(shop, monkeypatch):
    monkeypatch.setattr(recount, "PAGE", 2)
    ask = await shop.start()
    first = await ask("reopened", 100)
    for order in range(9):
        await ask(f"o{order}", 500)
    shop.skipped += 48 * HOUR
    for _ in range(3):
        await shop.act(first, Verb.REVERSE)
        await shop.act(first, Verb.REOPEN)
        await ask("reopened", 100)
        shop.skipped += 1
    read, sent = set(), recount._sent
    monkeypatch.setattr(recount, "_sent", lambda *given: read.update(given[2]) or sent(*given))
    await shop.leaves(await shop.start(budget()), 700)
    assert len(read) == 1
    assert (await shop.engines[0].ledger.read(search.look, search.Filter("claimed"))).near == []


async def test_workers_that_start_at_once_beside_an_old_one_count_each_effect_once(
    shop, monkeypatch
):
    monkeypatch.setattr(recount, "PAGE", 7)
    old = await shop.start(budget(per="1h"))
    await asyncio.gather(*(old(f"o{order}", 5) for order in range(60)))

    async def go_on():
        for order in range(20):
            await old(f"meanwhile {order}", 5)

    *new, _ = await asyncio.gather(*(shop.start(budget()) for _ in range(4)), go_on())
    await old("last", 100)
    await shop.leaves(new[0], 500)


async def test_a_count_that_is_cut_short_is_finished_by_the_next_worker_and_not_repeated(
    shop, monkeypatch
):
    monkeypatch.setattr(recount, "PAGE", 2)
    ask = await shop.start()
    for order in range(5):
        await ask(f"o{order}", 100)
    with monkeypatch.context() as patch:
        step = recount._step
        patch.setattr(recount, "_step", lambda *given: step(*given) / 0)
        with pytest.raises(ZeroDivisionError):
            await shop.start(budget())
    await shop.start(budget())
    monkeypatch.delattr(recount, "_page")
    await shop.leaves(await shop.start(budget(limit=900)), 400)


async def test_a_doubt_that_is_proved_lost_gives_its_room_back(shop):
    shop.till = Till(**BOUNDED, max_resends=0)
    ask = await shop.start()
    await ask("witness", 100)
    shop.till.drop_next()
    lost = await ask("lost", 600)
    await shop.leaves(ask := await shop.start(budget()), 300)
    for _ in range(3):
        shop.skipped += 100
        await shop.engines[-1].observe(lost.effect_id, "refund")
    await shop.leaves(ask, 600)


async def test_a_ledger_that_has_totals_and_no_definitions_keeps_them(shop):
    ask = await shop.start(budget())
    await ask("a", 300)
    await shop.act(await ask("b", 200), Verb.ERASE)
    shop.sql("DELETE FROM onceward_facts WHERE name LIKE 'budgets of %'")
    await shop.leaves(await shop.start(budget()), 500)


@pytest.mark.parametrize("by", [[], ["customer"]], ids=str)
async def test_an_erased_effect_counts_with_the_amount_that_another_budget_has(shop, by):
    ask = await shop.start(budget(per="1h"), budget(sum="fee"))
    await shop.act(await ask("a", "600.00"), Verb.ERASE)
    await shop.leaves(await shop.start(budget(by=by)), 400)


@pytest.mark.parametrize("gone", ["erased", "pruned"])
async def test_an_amount_that_is_gone_takes_the_whole_of_its_own_budget(shop, gone):
    ask = await shop.start()
    told = await ask("a", 5)
    await shop.act(told, Verb.ERASE)
    if gone == "pruned":
        assert [it async for it in pruning.pages(shop.engines[0].ledger, 1e-6, ANA)] == [(1, 0)]
    ask = await shop.start(budget(), budget(sum=None, limit=2, by=[]))
    assert (await ask("b")).hold == "budget"
    assert (await ask("c", customer="lee")).kind == "committed"
    assert (await ask("d", customer="lee")).hold == "budget"
    shop.skipped += 25 * HOUR
    assert (await ask("b")).kind == "committed"


async def test_what_it_has_counted_is_not_pruned(shop):
    ask = await shop.start()
    await shop.act(await ask("a"), Verb.ERASE)
    await shop.start(budget())
    assert [it async for it in pruning.pages(shop.engines[0].ledger, 1e-6, ANA)] == [(0, 1)]


async def test_a_field_that_the_type_has_gained_counts_at_its_default(shop):
    class Refund(Effect, name="refund"):
        order: Identity[str]
        amount: Decimal

    await (old := await shop.worker(Refund))("a", 200)
    ask = await shop.start(budget())
    await old("b", 200)
    await shop.leaves(ask, 600)


async def test_a_once_activity_counts_too(shop):
    await (await shop.start())("a", 600)

    @activity.defn
    @once("refund", identity=["order"], scope="acme", probe=None, budgets=[budget()])
    async def refund(order: str, customer: str, amount: Decimal) -> None: ...

    guard = Guard(shop.engine({}))
    guard.adopt("queue", [refund], guard._converter)
    await guard.open()
    assert shop.sql("SELECT total FROM onceward_budgets") == [("600",)]
