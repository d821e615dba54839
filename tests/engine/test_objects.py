"""One object is one effect, and a void object is none. Effects are counted at the destination."""

import asyncio
from dataclasses import replace
from functools import partial

import pytest
from aiohttp import web

from onceward import FunctionDestination, Listing, Match, Ok, Progress
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.errors import ActionRefused
from onceward.core.model.callers import Caller
from onceward.core.model.effects import Effect, Identity, intent_of
from onceward.core.protocol.adoption import Adoption, adopt
from onceward.core.protocol.operator_actions import Detail, Verb
from onceward.ledger import Ledger, ReadSet
from onceward.operations.operator import Operator
from onceward.worker import notices
from onceward.worker.sweeps import sweep
from tests.support.counter import BLIND, BOUNDED, FIRST, Till, counter_in
from tests.support.pad import ANA, Refund
from tests.support.shop import open_shop, selling

BY_ORDER = {"match": {"order_id": "{order_id}"}}
VOID = [{"where": {"status": "cancelled"}}]
PROGRESS = Progress("status", succeeded=["paid"], failed=["cancelled"])


@pytest.fixture
async def shop():
    async with open_shop() as running:
        yield running


class Careless(Till):
    """Its probe goes by something that two effects share, such as their order."""

    async def probe(self, outbound):
        self.made = [Match(it.id, reference=outbound.reference) for it in self.made]
        return await super().probe(outbound)


async def test_a_probe_that_finds_another_effects_object_needs_a_person(tmp_path):
    async with counter_in(tmp_path, till := Careless(**BOUNDED)) as counter:
        await counter.other("first refund")
        till.drop_next()
        told, record = await counter.run(FIRST), await counter.record()
        assert (told.kind, record.attention, len(till.made)) == ("unknown", "blind", 1)
        assert "another effect's" in told.message
        await counter.act(Verb.RESEND)
        assert ((await counter.run(FIRST)).receipt.destination_id, len(till.made)) == ("obj_1", 2)


async def test_such_a_probe_still_finds_the_second_object(tmp_path):
    async with counter_in(tmp_path, till := Careless(**BOUNDED)) as counter:
        await counter.other("first refund")
        till.lose_next_reply()
        assert ((await counter.run(FIRST)).receipt.destination_id, len(till.made)) == ("obj_1", 2)
        assert (await counter.record()).attention is None


class Slow(Careless):
    """It holds back its reply to the first send, and drops the second."""

    def __init__(self, by_facts=False):
        super().__init__(**BOUNDED)
        self.declaration = replace(self.declaration, by_facts=by_facts)
        self.landed, self.replying = asyncio.Event(), asyncio.Event()
        self.answers = [Ok, None]

    async def send(self, outbound):
        if isinstance(answer := await super().send(outbound), Ok):
            self.landed.set()
            await self.replying.wait()
        return answer


@pytest.fixture
async def refunds(ledger_url):
    engines = []

    async def ask(till, order):
        engines.append(engine := Engine(Ledger(ledger_url), Routes({Refund: till})))
        await engine.open()
        told = await engine.perform(intent_of(Refund(order_id=order), "acme"), Caller(order))
        return (await engine.ledger.history(told.outcome.effect_id)).record

    yield ask
    for engine in engines:
        await engine.close()


async def test_a_reply_that_names_what_a_probe_gave_to_another_effect_is_a_finding(refunds):
    first = asyncio.create_task(refunds(till := Slow(), "first"))
    await till.landed.wait()
    second = await refunds(till, "second")
    till.replying.set()
    first = await first
    assert (first.object_ids, second.object_ids, len(till.made)) == ({"obj_0"}, {"obj_0"}, 1)
    assert (first.attention, first.classification) == ("finding", "CONTRADICTED")
    assert second.effect_id[:12] in first.findings[0].detail


async def test_a_probe_by_facts_waits_for_the_replies_that_are_on_their_way(refunds, monkeypatch):
    first = asyncio.create_task(refunds(till := Slow(by_facts=True), "first"))
    await till.landed.wait()
    now = Ledger.now  # It is asked the time while the probe waits.
    monkeypatch.setattr(Ledger, "now", lambda it: till.replying.set() or now(it))
    second = await refunds(till, "second")
    till.replying.set()
    assert (second.state, second.attention, len(till.made)) == ("AMBIGUOUS", "blind", 1)
    assert (await first).attention is None


async def test_neither_a_webhook_nor_an_operator_gives_it_anothers_object(tmp_path):
    async with counter_in(tmp_path, till := Till(**BLIND)) as counter:
        await counter.other()
        till.drop_next()
        await counter.run(FIRST)
        await notices.record(counter.engine, (await counter.record()).stamp(), None, Match("obj_0"))
        record = await counter.record()
        assert record.attention == "parked"
        with pytest.raises(ActionRefused, match="obj_0 is also the id of witness"):
            await Operator(counter.ledger, None, "").apply(
                Verb.MARK_DONE, record, ANA, record.version, Detail("obj_0")
            )
        assert (await counter.run(FIRST)).kind == "unknown"


@pytest.mark.parametrize("probe", [None, lambda *_: []])
async def test_a_receipt_is_its_own_proof(tmp_path, probe):
    async def send(*_):
        return {"id": "always the same"}

    async with counter_in(tmp_path, FunctionDestination("queue", send, probe=probe)) as counter:
        assert [(await counter.other(it)).kind for it in ("a", "9410")] == ["committed"] * 2
        assert (await counter.record()).attention is None


async def test_of_many_that_race_for_one_object_one_gets_it(ledger_url):
    engines = [Engine(Ledger(ledger_url), Routes({Refund: Till(**BLIND)})) for _ in range(3)]
    for engine in engines:
        await engine.open()

    async def claim(number):
        engine, object_id = engines[number % 3], f"re_{number // 6}"
        intent, route = intent_of(Refund(order_id=number), "s"), engine.routes["refund.create"]
        change = partial(adopt, route=route, intent=intent, found_as=object_id, by=ANA)
        read_set = ReadSet.of_objects("till", [object_id])
        return (await engine.ledger.apply(intent.subject.effect_id, change, read_set))[0]

    try:
        for first in range(0, 120, 6):
            verdicts = await asyncio.gather(*map(claim, range(first, first + 6)))
            assert verdicts.count(Adoption.NEW) == 1
    finally:
        for engine in engines:
            await engine.close()


@pytest.mark.parametrize("fault", [None, "lose reply"])
@pytest.mark.parametrize(("probe", "progress"), [({"ignore": VOID}, None), ({}, PROGRESS)])
async def test_an_old_cancelled_refund_is_no_match(tmp_path, shop, probe, progress, fault):
    shop.objects, shop.faults = [{"id": "old", "order_id": "9410", "status": "cancelled"}], [fault]
    options = {"probe_first": True, "progress": progress}
    async with selling(tmp_path, shop, BY_ORDER | probe, **options) as counter:
        told = await counter.run(FIRST)
        assert (told.kind, told.receipt.destination_id) == ("committed", "re_1")
        assert (len(shop.objects), (await counter.record()).attention) == (2, None)


@pytest.mark.parametrize(("status", "kind"), [("denied", "unknown"), ("approved", "committed")])
@pytest.mark.parametrize("envelope", ["", "refund"])
async def test_a_probe_commits_only_what_a_reply_would_have(tmp_path, shop, status, kind, envelope):
    def answer(made):
        made["result"] = status
        return web.Response(status=502)

    shop.answer, inside = answer, f"{envelope}." if envelope else ""
    rules = [{"where": {f"{inside}result": "approved", "ok": True}, "means": "ok"}]
    options = {"replies": rules, "id_field": f"{inside}id"}
    async with selling(tmp_path, shop, {"id_field": "id"}, **options) as counter:
        assert ((await counter.run(FIRST)).kind, len(shop.objects)) == (kind, 1)


async def test_an_old_cancelled_refund_does_not_fail_one_that_has_no_id(tmp_path, shop):
    old = {"id": "old", "order_id": "9410", "status": "cancelled"}
    shop.answer, shop.listing = lambda _: web.Response(status=204), lambda _: {"data": [old]}
    async with selling(tmp_path, shop, BY_ORDER, progress=PROGRESS) as counter:
        await counter.run(FIRST)
        await counter.act(Verb.PROBE)
        await counter.engine.observe(counter.effect_id, "refund.create")
        assert (await counter.run(FIRST)).kind == "committed"


async def test_a_sweep_does_not_commit_what_has_failed(tmp_path, shop):
    shop.faults, listing = ["lose reply"], Listing(shop.url, "none", "data")
    (bank := shop.declared(sweep=listing, progress=PROGRESS)).has_webhook = True
    async with counter_in(tmp_path, bank) as counter:
        await counter.run(FIRST)
        shop.objects[0]["status"] = "cancelled"
        await sweep(counter.ledger, bank)
        assert (await counter.run(FIRST)).kind == "failed"


@pytest.mark.parametrize("status", ["failed", "cancelled"])
async def test_an_undeclared_failure_is_neither_adopted_nor_passed_over(tmp_path, shop, status):
    shop.objects = [{"id": "old", "order_id": "9410", "status": status}]
    async with selling(tmp_path, shop, BY_ORDER, probe_first=True) as counter:
        assert ((await counter.run(FIRST)).kind, len(shop.objects)) == ("pending", 1)
        assert (await counter.record()).attention == "blind"


@pytest.mark.parametrize(("status", "made"), [("paid", 1), ("pending", 1), ("cancelled", 2)])
async def test_a_list_in_match_means_any_of_its_values(tmp_path, shop, status, made):
    shop.objects = [{"id": "old", "order_id": "9410", "status": status}]
    probe = {"match": {"order_id": "{order_id}", "status": ["pending", "paid"]}}
    async with selling(tmp_path, shop, probe, probe_first=True) as counter:
        assert (await counter.run(FIRST)).receipt
        assert len(shop.objects) == made


class Post(Effect, name="post.publish"):
    container: Identity[str]


async def test_the_id_of_a_prepared_container_is_no_second_object(tmp_path):
    posts = []

    async def publish(post, _):
        posts.append(post)
        return {"id": "post_1"}

    async def status(post, _):
        return [{"id": post.container}] * len(posts)

    site = FunctionDestination("site", publish, probe=status)
    async with counter_in(tmp_path, Till(**BLIND)) as counter:
        counter.deploy(site, Post)
        counter.intent = intent_of(Post(container="box_1"), "acme")
        counter.effect_id = counter.intent.subject.effect_id
        await counter.run(FIRST)
        await counter.act(Verb.PROBE)
        await counter.engine.observe(counter.effect_id, "post.publish")
        record = await counter.record()
        assert (record.classification, record.attention) == ("CONFIRMED_UNIQUE", None)
        assert (record.proof.destination_id, len(posts)) == ("post_1", 1)
