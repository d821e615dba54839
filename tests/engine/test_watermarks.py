"""Restores that nobody declares, and the forgotten sends that a plain probe would miss."""

from decimal import Decimal

import pytest

from onceward import FunctionDestination
from onceward.activities.engine import Engine
from onceward.core.errors import SendsHeld
from onceward.core.model.answers import Rejected
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.core.model.states import Hold
from onceward.core.protocol import operator_actions
from onceward.core.protocol.operator_actions import Verb
from onceward.ledger import Ledger, controls, watermarks
from tests.support.counter import BOUNDED, FIRST, Till, counter_in
from tests.support.pad import ANA, Refund


async def restart(counter, till):
    """As a new process, which has only Temporal's copy to go by."""
    copy = await counter.ledger.read(watermarks.newest)

    async def read():
        return copy

    counter.ledger = Ledger(counter.database)
    counter.ledger.watermarks.copies.append(read)
    counter.deploy(till)


async def restores(counter):
    return len(await counter.ledger.read(controls.in_force))


@pytest.mark.parametrize("restarted", [False, True])
async def test_a_ledger_that_lost_a_claim_declares_a_restore_once(tmp_path, restarted, caplog):
    async with counter_in(tmp_path, till := Till(**BOUNDED)) as counter:
        counter.back_up()
        await counter.run(FIRST)
        if restarted:
            await restart(counter, till)
        counter.put_back()
        assert (await counter.run(Caller("again"))).kind == "duplicate"
        assert (len(till.made), await restores(counter)) == (1, 1)
        assert caplog.text.count("a restore has declared itself") == 1


async def test_growing_again_does_not_hide_the_loss(tmp_path):
    async with counter_in(tmp_path, till := Till(**BOUNDED)) as counter:
        counter.back_up()
        await counter.run(FIRST)
        counter.put_back()
        unaware = Engine(Ledger(counter.database), counter.engine.routes)
        for order in range(5):
            await unaware.perform(intent_of(Refund(order_id=str(order)), "acme"), FIRST)
        assert (await counter.run(Caller("again"))).kind == "duplicate"
        assert len(till.made) == 6


async def test_a_lost_cancel_is_noticed(tmp_path):
    async with counter_in(tmp_path, till := Till(probes=False)) as counter:
        counter.back_up()
        subject = counter.intent.subject
        await counter.ledger.apply(
            subject.effect_id, lambda it: operator_actions.cancel(it, subject, ANA)
        )
        counter.put_back()
        assert ((await counter.run(FIRST)).hold, till.made) == (Hold.RELEASE, [])


async def test_an_operators_declaration_is_not_repeated(tmp_path):
    async with counter_in(tmp_path, Till(**BOUNDED)) as counter:
        counter.back_up()
        await counter.run(FIRST)
        counter.restore()
        counter.end_restore()
        await counter.run(FIRST)
        assert await restores(counter) == 0


async def test_nothing_is_claimed_while_the_copy_cannot_be_read(tmp_path):
    async def silence():
        raise SendsHeld("no answer")

    async with counter_in(tmp_path, till := Till(**BOUNDED)) as counter:
        counter.ledger.watermarks.copies.append(silence)
        assert (await counter.engine.accept(counter.intent, FIRST)).outcome.kind == "pending"
        with pytest.raises(SendsHeld, match="no answer"):
            await counter.run()
        assert till.made == []


async def test_a_send_after_many_forgotten_reopenings_is_found(tmp_path):
    async with counter_in(tmp_path, till := Till(**BOUNDED)) as counter:
        counter.back_up()
        till.answers += [Rejected] * 4
        await counter.run(FIRST)
        for _ in range(4):
            await counter.act(Verb.REOPEN)
            await counter.run()
        await restart(counter, till)
        counter.put_back()
        assert ((await counter.run(FIRST)).kind, len(till.made)) == ("duplicate", 1)


async def test_an_old_key_is_not_replayed_beside_a_forgotten_reopening(tmp_path):
    async with counter_in(tmp_path, till := Till(probes=False, key_window="24h")) as counter:
        till.lose_next_reply()
        await counter.engine.perform(counter.intent, FIRST)
        counter.back_up()
        counter.restore()
        assert ((await counter.run(FIRST)).hold, len(till.made)) == (Hold.RELEASE, 1)


@pytest.mark.parametrize("by_amount", [True, False])
async def test_a_probe_that_goes_by_other_fields_clears_nothing(tmp_path, by_amount):
    paid = []

    def probe(refund, reference):
        return [
            it
            for it in paid
            if it["ref"] == reference and (not by_amount or it["sum"] == refund.amount)
        ]

    def send(refund, reference):
        paid.append({"id": len(paid), "ref": reference, "sum": refund.amount})

    bank = FunctionDestination("bank", send, probe=probe, settle_within=30)
    async with counter_in(tmp_path, bank) as counter:
        counter.back_up()
        await counter.run(FIRST)
        counter.restore()
        counter.intent = intent_of(Refund(order_id="9410", amount=Decimal(5)), "acme")
        told = await counter.run(Caller("again"))
        assert (told.hold, len(paid)) == (Hold.RELEASE if by_amount else None, 1)


async def test_a_type_that_went_elsewhere_waits_for_a_person(tmp_path):
    async with counter_in(tmp_path, old := Till("old", **BOUNDED)) as counter:
        counter.back_up()
        await counter.run(FIRST)
        await restart(counter, new := Till("new", **BOUNDED))
        counter.restore()
        assert (await counter.run(FIRST)).hold is Hold.RELEASE
        assert (len(old.made), new.made) == (1, [])
