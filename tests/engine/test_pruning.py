"""A pruned effect is still known for ever, on both databases."""

import asyncio
import json
import uuid
from decimal import Decimal

import pytest

from onceward import Budget, Effect, Identity, Match, Progress, Rejected
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.core.model.states import State
from onceward.core.protocol import operator_actions
from onceward.core.protocol.operator_actions import Detail, Verb
from onceward.ledger import Ledger, history, overview, search
from onceward.ledger.search import Filter
from onceward.local.processes import Child
from onceward.worker import pruning, sweeps
from tests.support.command import ONCEWARD, onceward
from tests.support.counter import FIRST, Till
from tests.support.pad import ANA, Refund
from tests.support.waiting import eventually


@pytest.fixture
async def shop(ledger_url):
    class Shop:
        till = Till(probes=True, reference_style="uuid")
        ledger = Ledger(ledger_url)
        engine = Engine(ledger, Routes({Refund: till}))

        async def ask(self, order, **fields):
            intent = intent_of(Refund(order_id=str(order), **fields), "acme")
            return (await self.engine.perform(intent, Caller(uuid.uuid4().hex))).outcome

        async def fill(self, count=8):
            return [await self.ask(order) for order in range(count)]

        async def prune(self):
            pages = [each async for each in pruning.pages(self.ledger, 1e-6, ANA)]
            return [*map(sum, zip(*pages, strict=True))]

        async def act(self, told, verb):
            return await self.ledger.apply(
                told.effect_id,
                lambda it: operator_actions.act(it, verb, ANA, it.record.version, Detail()),
            )

    await Shop.engine.open()
    yield Shop()
    await Shop.engine.close()


async def test_a_repeat_a_search_and_a_sweep_still_know_it(shop):
    first, *_ = await shop.fill()
    assert await shop.prune() == [3, 5]  # The newest are the sight check's witnesses.
    again = await shop.ask(0)
    assert (again.kind, again.receipt.destination_id) == ("duplicate", "obj_0")
    assert again.receipt.reference == first.receipt.reference
    assert (await shop.ask(0, amount=Decimal(1))).differing == ("amount",)
    for text in ("0", "obj_0", first.effect_id[:10], first.receipt.reference):
        [found] = (await shop.ledger.read(search.find, Filter(text, scope="acme"))).records
        assert (found.effect_id, found.pruned) == (first.effect_id, True)
    assert (await shop.ledger.read(history.resolve, first.effect_id[:12])).payloads == {}

    async def listed():
        return shop.till.made

    shop.till.list = listed
    await sweeps.sweep(shop.ledger, shop.till)
    assert (await shop.ledger.read(overview.overview)).states[State.SETTLED_COMMITTED] == 8
    assert (len(shop.till.made), await shop.ledger.read(overview.attention)) == (8, {})
    shop.till.made.append(Match("a_copy", reference=first.receipt.reference))
    await sweeps.sweep(shop.ledger, shop.till)
    assert (await shop.ledger.history(first.effect_id)).record.classification == "DUPLICATE"
    assert await shop.ledger.read(history.drifted, None) == (6, [])


async def test_it_can_still_be_reversed_and_reopened_and_pruned_again(shop):
    first, *_ = await shop.fill()
    await shop.prune()
    await shop.act(first, Verb.REVERSE)
    assert (await shop.prune(), (await shop.ask(0)).kind) == ([1, 5], "failed")
    await shop.act(first, Verb.REOPEN)
    assert (await shop.ask(0, amount=Decimal(5))).receipt.destination_id == "obj_8"
    await asyncio.gather(*(shop.ask(order) for order in range(10, 16)))
    await shop.prune()
    assert (await shop.ask(0, amount=Decimal(5))).receipt.destination_id == "obj_8"


async def test_the_newest_can_be_pruned_without_its_number_being_used_again(shop):
    shop.till.answers += [Rejected] * 2
    await shop.fill(2)
    assert await shop.prune() == [2, 0]
    await asyncio.gather(shop.ask("new"), shop.ask("newer"))
    listed = (await shop.ledger.read(search.find, Filter(), oldest_first=True)).records
    assert [(it.subject.identity["order_id"], it.pruned) for it in listed] == [
        ("0", True),
        ("1", True),
        ("new", False),
        ("newer", False),
    ]
    assert len((await shop.ledger.read(search.find, Filter("0"))).records) == 1


async def test_what_is_in_doubt_followed_or_counted_stays_whole(shop):
    class Counted(Effect, name="counted", budgets=[Budget(limit=99, per="1h")]):
        order_id: Identity[int]

    class Followed(Effect, name="followed"):
        order_id: Identity[int]

    shop.engine.routes.add(Counted, shop.till)
    shop.engine.routes.add(
        Followed, Till("bank", probes=True, progress=Progress("status", ["paid"]))
    )
    for model in (Counted, Followed):
        for order in range(7):
            await shop.engine.perform(intent_of(model(order_id=order), "acme"), FIRST)
    shop.engine = Engine(shop.ledger, Routes({Refund: (blind := Till("blind", probes=False))}))
    blind.lose_next_reply()
    await shop.act(await shop.ask("given up"), Verb.ABANDON)
    assert await shop.prune() == [0, 15]


async def test_events_of_a_whole_effect_still_cannot_be_deleted(shop):
    await shop.fill(1)
    with (
        pytest.raises(Exception, match="append"),
        shop.ledger.database.writing() as (connection, _),
    ):
        connection.exec_driver_sql("DELETE FROM onceward_events")


@pytest.mark.slow
async def test_the_command_archives_first_and_survives_a_kill_beside_traffic(
    shop, ledger_url, tmp_path
):
    await asyncio.gather(*map(shop.ask, range(1500)))
    archive, env = tmp_path / "old.jsonl", {"ONCEWARD_LEDGER": ledger_url}
    command = ["prune", "--older-than", "1ms", "--json"]
    doing = [*command, "--archive", archive, "--execute", "--reason", "old"]

    async def run(*arguments):
        done = await asyncio.to_thread(onceward, *arguments, cwd=tmp_path, env=env)
        return (
            [json.loads(line) for line in done.stdout.splitlines()]
            if arguments[0] == "export"
            else json.loads(done.stdout)
        )

    assert await run(*command) == {"executed": False, "pruned": 1495, "kept": 5}
    child = Child([*ONCEWARD, *doing], tmp_path / "prune.log", env)
    await eventually(lambda: archive.exists() and archive.stat().st_size)
    await child.kill()
    *told, _ = await asyncio.gather(*map(shop.ask, range(0, 1500, 7)), run(*doing))
    await run(*doing)
    assert ({each.kind for each in told}, len(shop.till.made)) == ({"duplicate"}, 1500)
    exported = await run("export")
    assert (len(exported), sum(each["pruned"] for each in exported)) == (1500, 1495)
    lines = [line for line in archive.read_text().splitlines() if line.endswith("}")]
    kept = {json.loads(line)["effect_id"] for line in lines}
    assert kept >= {each["effect_id"] for each in exported if each["pruned"]}
