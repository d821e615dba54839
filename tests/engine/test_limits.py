"""Budgets, approval by amount, expiry and caseless identities."""

import asyncio
from decimal import Decimal

import pytest

from onceward import (
    Ambiguous,
    Approval,
    Budget,
    Caseless,
    ConfigError,
    Effect,
    Identity,
    NotSent,
    Rejected,
    Wording,
)
from onceward.core.errors import ActionRefused
from onceward.core.model.callers import Caller, Signature
from onceward.core.model.effects import intent_of
from onceward.core.model.identity import reference_of
from onceward.core.model.states import Hold
from onceward.core.protocol import operator_actions
from onceward.core.protocol.operator_actions import Detail, Verb
from onceward.ledger import spending
from tests.support.counter import BLIND, BOUNDED, FIRST, Till, counter_in

DAILY = Budget(sum="amount", limit="1000", per="24h", by=["customer"])


def declared(**options):
    class Refund(Effect, name="limited", **options):
        order: Identity[str]
        customer: str = "kim"
        amount: Decimal | None = Decimal(1)
        note: Wording[str] = ""

    return Refund


@pytest.fixture
async def desk(tmp_path):
    async with counter_in(tmp_path, Till(**BLIND)) as counter:

        def deploy(till=None, **options):
            counter.till, model = till or counter.till, declared(**options)
            counter.deploy(counter.till, model)

            async def ask(order, amount=1, scope="acme", caller=FIRST, **fields):
                counter.intent = intent_of(model(order=order, amount=amount, **fields), scope)
                counter.effect_id = counter.intent.subject.effect_id
                return (await counter.engine.perform(counter.intent, caller)).outcome

            counter.ask = ask
            return counter

        yield deploy


async def test_a_loop_that_mints_ids_holds_up_only_its_own_customer(desk):
    it = desk(budgets=[Budget(limit=5, per="1h", by=["customer"])])
    told = await asyncio.gather(*(it.ask(f"o{number}") for number in range(20)))
    assert sorted(each.hold or "" for each in told) == [""] * 5 + [Hold.BUDGET] * 15
    assert (await it.ask("a", customer="lee")).kind == "committed"
    assert (await it.ask("a", scope="other")).kind == "committed"
    it.now += 3601
    assert (await it.ask("o19")).kind == "committed"
    assert len(it.till.made) == 8


async def test_sums_are_exact_and_a_negative_amount_refills_nothing(desk):
    it = desk(budgets=[DAILY])
    await it.ask("a", "999.999999999999999999999999999999999")
    assert (await it.ask("b", -500)).kind == "committed"
    assert (await it.ask("c", "0.000000000000000000000000000000002")).hold is Hold.BUDGET
    assert (await it.ask("d", "0.000000000000000000000000000000001")).kind == "committed"


@pytest.mark.parametrize(("answer", "frees"), [(Rejected, True), (Ambiguous, False)])
async def test_only_proof_gives_the_room_back(desk, answer, frees):
    it = desk(budgets=[DAILY])
    it.till.answers.append(answer)
    await it.ask("a", 600)
    assert ((await it.ask("b", 600)).kind == "committed") is frees


async def test_a_retry_takes_no_more_room_but_must_find_it_again(desk):
    it = desk(budgets=[DAILY])
    it.till.answers.append(NotSent)
    await it.ask("a", 600)
    assert (await it.ask("b", 600)).kind == "committed"
    it.now += 10
    assert (await it.ask("a", 600)).hold is Hold.BUDGET


async def test_a_replay_is_not_counted_twice(desk):
    it = desk(Till(probes=False, key_window="1h"), budgets=[DAILY])
    it.till.lose_next_reply()
    await it.ask("a", 600)
    assert (await it.run(FIRST)).kind == "committed"
    assert (await it.ask("b", 400)).kind == "committed"


@pytest.mark.parametrize("amount", [1001, None])
async def test_one_larger_than_the_budget_needs_a_person(desk, amount):
    it = desk(budgets=[DAILY])
    await it.ask("a", amount)
    assert (await it.record()).attention == "approval"
    await it.act(Verb.APPROVE)
    assert (await it.run()).receipt
    assert (await it.ask("b", 1)).hold is Hold.BUDGET


async def test_approving_an_amount_does_not_lift_a_budget(desk):
    it = desk(budgets=[DAILY], approval=Approval("amount", over="500"))
    assert (await it.ask("a", 500)).kind == "committed"
    assert (await it.ask("b", 510)).hold is Hold.APPROVAL
    assert "over 500" in (await it.record()).held.why
    await it.act(Verb.APPROVE)
    assert (await it.ask("b", 510)).hold is Hold.BUDGET
    await it.act(Verb.APPROVE)
    assert (await it.ask("b", 510)).kind == "committed"
    assert (await it.ask("a", 510)).kind == "conflict"


async def test_nobody_approves_what_their_token_asked_for(desk):
    it = desk(approval=True)
    await it.ask("a", caller=Caller("r", token="ana/chat-1"))
    seen, own = (await it.record()).version, Signature("ana", "mine", token=True)
    with pytest.raises(ActionRefused, match="somebody else"):
        await it.ledger.apply(
            it.effect_id, lambda tx: operator_actions.act(tx, Verb.APPROVE, own, seen, Detail())
        )


async def test_what_has_aged_out_is_forgotten(desk):
    it = desk(budgets=[DAILY])
    await it.ask("a", 600)
    it.now += 86401
    await it.ledger.run(spending.tidy)
    with it.database.engine.connect() as connection:
        for table in ("spends", "budgets"):
            assert not connection.exec_driver_sql(f"SELECT * FROM onceward_{table}").all()


async def test_an_unsent_effect_expires_even_with_no_caller(desk):
    it = desk(approval=True, expires_after="15m")
    await it.ask("a")
    await it.engine.leave(it.effect_id, FIRST)
    it.now += 901
    told = (await it.engine.observe(it.effect_id, "limited")).outcome
    assert (told.state, "expired" in told.message, it.till.made) == ("CANCELLED", True, [])
    await it.act(Verb.REOPEN)
    it.now += 800
    assert (await it.ask("a")).hold is Hold.APPROVAL


async def test_a_send_in_doubt_does_not_expire(desk):
    it = desk(Till(**BOUNDED), expires_after="1s")
    it.till.lose_next_reply()
    it.till.failing.add(reference_of(intent_of(declared()(order="a"), "acme").subject.effect_id))
    await it.ask("a")
    it.now += 5
    assert (await it.ask("a")).kind == "unknown"


async def test_a_caseless_identity_is_one_effect_and_cannot_be_changed(tmp_path):
    class Mail(Effect, name="mail"):
        to: Identity[Caseless]

    class Cased(Effect, name="mail"):
        to: Identity[str]

    async with counter_in(tmp_path, till := Till(**BLIND)) as counter:
        counter.deploy(till, Mail)
        await counter.engine.open()
        for to in ("Kim@Example.com", "kim@example.com"):
            told = await counter.engine.perform(intent_of(Mail(to=to), "s"), Caller(to))
        assert (told.outcome.kind, len(till.made)) == ("duplicate", 1)
        counter.deploy(till, Cased)
        with pytest.raises(ConfigError, match="caseless"):
            await counter.engine.open()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"budgets": [Budget(limit=1, per="1h", sum="amonut")]}, "amonut"),
        ({"budgets": [Budget(limit=1, per="1h", sum="customer")]}, "integer or a decimal"),
        ({"budgets": [Budget(limit=1, per="1h", by=["note"])]}, "wording"),
        ({"budgets": [DAILY, DAILY]}, "keep one"),
        ({"budgets": DAILY}, "list of Budget"),
        ({"approval": Approval("sum", over=5)}, "approval.field"),
        ({"expires_after": "soon"}, "expires_after"),
    ],
)
def test_a_wrong_limit_is_refused_by_name(options, named):
    with pytest.raises(ConfigError, match=named):
        declared(**options)
