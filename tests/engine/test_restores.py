"""A ledger goes back to a backup, and the destination keeps what was sent since."""

from datetime import UTC, datetime

import pytest

from onceward import Absent, Authority
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.core.model.identity import reference_of
from onceward.core.protocol.operator_actions import ActionResult, Verb
from tests.support.counter import BLIND, BOUNDED, FIRST, UNBOUNDED, Till, counter_in
from tests.support.pad import Refund

CORRECTED = intent_of(Refund(order_id="9410", amount=170), "acme")


def briefly_authorised(counter):
    return Caller("first", Authority("grant", datetime.fromtimestamp(counter.now + 300, UTC)))


async def forget_a_send(counter, caller=FIRST):
    await counter.engine.accept(counter.intent, caller)
    counter.back_up()
    assert (await counter.run()).receipt
    counter.now += 600
    counter.restore()


@pytest.mark.parametrize("reopenings", [1, 2])
async def test_what_a_forgotten_reopening_sent_is_adopted(tmp_path, reopenings):
    till = Till(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        await counter.engine.accept(counter.intent, FIRST)
        counter.back_up()
        for _ in range(reopenings):
            till.reject_next()
            await counter.run()
            await counter.act(Verb.REOPEN)
        sent = (await counter.run()).receipt
        counter.restore()
        assert ((await counter.run()).receipt.reference, len(till.made)) == (sent.reference, 1)


async def test_a_failure_that_was_reopened_since_is_not_repeated_nor_its_key_reused(tmp_path):
    till = Till(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        till.reject_next()
        await counter.run(FIRST)
        counter.back_up()
        await counter.act(Verb.REOPEN)
        await counter.run()
        counter.restore()
        assert (await counter.run(Caller("second"))).kind == "duplicate"

        await counter.act(Verb.REVERSE)
        await counter.act(Verb.REOPEN)
        assert (await counter.run()).hold == "blind"  # Its only witness is reversed.
        await counter.act(Verb.RELEASE)
        assert (await counter.run()).receipt.destination_id == "obj_1"
        assert [each.reference[-2:] for each in till.made] == ["_1", "_2"]


async def test_cancelling_and_reopening_does_not_hide_a_forgotten_send(tmp_path):
    till = Till(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        await forget_a_send(counter)
        assert await counter.act(Verb.CANCEL) is ActionResult.TOO_LATE
        await counter.act(Verb.REOPEN)
        assert ((await counter.run()).receipt.destination_id, len(till.made)) == ("obj_0", 1)


async def test_ending_a_restore_does_not_release_what_waits_for_a_person(tmp_path):
    till = Till(**BLIND)
    async with counter_in(tmp_path, till) as counter:
        await forget_a_send(counter)
        held = await counter.run()
        assert (held.kind, held.hold) == ("unknown", "release")
        counter.end_restore()
        assert ((await counter.run()).hold, len(till.made)) == ("release", 1)


async def test_an_effect_first_seen_after_the_end_is_sent_at_once(tmp_path):
    async with counter_in(tmp_path, Till(**BLIND)) as counter:
        counter.back_up()
        counter.restore()
        counter.end_restore()
        assert (await counter.engine.perform(counter.intent, FIRST)).outcome.kind == "committed"


@pytest.mark.parametrize("tier", [BOUNDED, UNBOUNDED])
@pytest.mark.parametrize("accepted", [True, False])
async def test_an_expired_grant_does_not_deny_a_forgotten_send(tmp_path, tier, accepted):
    async with counter_in(tmp_path, Till(**tier)) as counter:
        caller = briefly_authorised(counter)
        if accepted:
            await counter.engine.accept(counter.intent, caller)
        counter.back_up()
        await counter.run(caller)
        counter.now += 600
        counter.restore()
        assert (await counter.run(None if accepted else caller)).receipt.destination_id == "obj_0"


@pytest.mark.parametrize(("tier", "hedged"), [(BOUNDED, False), (UNBOUNDED, True), (BLIND, True)])
async def test_a_denial_admits_doubt_unless_absence_is_proved(tmp_path, tier, hedged):
    async with counter_in(tmp_path, Till(**tier)) as counter:
        await counter.other()
        await counter.engine.accept(counter.intent, briefly_authorised(counter))
        counter.back_up()
        counter.now += 600
        counter.restore()
        told = await counter.run()
        assert (told.kind, "may have happened" in told.message) == ("denied", hedged)


class ByAmount(Till):
    """Its probe depends on a material field, as Stripe's does on the charge."""

    async def probe(self, outbound):
        return await super().probe(outbound) if outbound.fields["amount"] == 180 else Absent()


async def test_a_refused_requests_fields_neither_bind_nor_clear_the_effect(tmp_path):
    till = ByAmount(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        expired, original = briefly_authorised(counter), counter.intent
        counter.back_up()
        await counter.run(FIRST)
        counter.now += 600
        counter.restore()
        counter.intent = CORRECTED
        told = await counter.run(expired)
        assert (told.kind, "may have happened" in told.message) == ("denied", True)
        counter.intent = original
        assert ((await counter.run(FIRST)).receipt.destination_id, len(till.made)) == ("obj_0", 1)


async def test_after_a_correction_the_old_reference_is_probed_with_the_old_fields(tmp_path):
    till = ByAmount(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        await forget_a_send(counter)
        await counter.act(Verb.CANCEL)
        await counter.act(Verb.REOPEN, CORRECTED)
        assert ((await counter.run()).receipt.destination_id, len(till.made)) == ("obj_0", 1)


@pytest.mark.parametrize(("verb", "told"), [(Verb.RELEASE, "committed"), (Verb.CANCEL, "denied")])
async def test_a_probe_that_keeps_failing_leaves_it_to_a_person(tmp_path, verb, told):
    till = Till(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        counter.back_up()
        counter.restore()
        till.failing = {reference_of(counter.effect_id)}
        assert ((await counter.run(FIRST)).hold, till.made) == ("release", [])
        await counter.act(verb)
        assert (await counter.run(FIRST)).kind == told


async def test_a_new_destination_cannot_clear_what_the_old_one_may_hold(tmp_path):
    new = Till("new", **BOUNDED)
    async with counter_in(tmp_path, Till(**BOUNDED)) as counter:
        await forget_a_send(counter)
        counter.deploy(new)
        assert ((await counter.run()).hold, new.made) == ("release", [])
        counter.now += 60
        await counter.act(Verb.RELEASE)
        assert ((await counter.run()).kind, len(new.made)) == ("committed", 1)


async def test_a_send_that_shows_late_is_adopted_while_it_waits_for_a_release(tmp_path):
    till = Till(**UNBOUNDED)
    async with counter_in(tmp_path, till) as counter:
        await forget_a_send(counter)
        till.failing = {till.made[0].reference}
        assert (await counter.run()).hold == "release"
        till.failing.clear()
        counter.now += 60
        assert ((await counter.run()).receipt.destination_id, len(till.made)) == ("obj_0", 1)


async def test_a_release_counts_only_once_a_forgotten_send_can_have_landed(tmp_path):
    till = Till(**BLIND)
    async with counter_in(tmp_path, till) as counter:
        counter.back_up()
        counter.restore()
        await counter.engine.accept(counter.intent, FIRST)
        await counter.run()
        counter.back_up()
        await counter.act(Verb.RELEASE)
        await counter.run()
        counter.restore()
        await counter.act(Verb.RELEASE)
        assert ((await counter.run()).hold, len(till.made)) == ("release", 1)
