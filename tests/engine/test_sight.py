"""A probe that finds nothing is believed only once it has found something."""

import time
from dataclasses import replace
from uuid import UUID

import pytest

from onceward import Exists, InvalidEffect, Match, RateCap
from onceward.core.model.answers import Absent, Ambiguous, Ok
from onceward.core.model.effects import intent_of
from onceward.core.model.identity import reference_of
from onceward.core.model.timeline import describe
from onceward.core.protocol.operator_actions import Verb
from onceward.destinations.base import probe_result_of
from onceward.ledger import history, search
from onceward.verification import passed, verify
from onceward.worker.sweeps import sweep
from tests.support.counter import BOUNDED, FIRST, Till, counter_in
from tests.support.pad import Pad, Refund


class Flawed(Till):
    hidden = staticmethod(lambda made: False)
    asked = 0

    async def probe(self, outbound):
        self.asked += 1
        sighting = await super().probe(outbound)
        matches = getattr(sighting, "matches", None)
        return (
            probe_result_of([it for it in matches if not self.hidden(it)]) if matches else sighting
        )

    async def list(self):
        return self.made


async def story(counter):
    lines = map(describe, (await counter.ledger.history(counter.effect_id)).entries)
    return "\n".join(part for line in lines for part in (line.title, *line.details))


async def test_what_was_sent_to_the_old_destination_is_no_witness_for_the_new(tmp_path):
    new = Till("new", **BOUNDED)
    async with counter_in(tmp_path, Till(**BOUNDED)) as counter:
        await counter.other()
        counter.deploy(new)
        await counter.other()
        new.lose_next_reply()
        new.failing = {reference_of(counter.effect_id)}
        await counter.engine.perform(counter.intent, FIRST)
        new.made, new.failing = [], set()  # It never arrived.
        assert (await counter.run(FIRST)).hold == "blind"
        assert (await counter.record()).findings == []


@pytest.mark.parametrize("verb", [None, Verb.RESEND, Verb.RELEASE])
async def test_a_blind_probe_permits_no_resend(tmp_path, verb):
    till = Flawed(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        await counter.other()
        till.hidden = lambda made: True
        till.lose_next_reply()
        assert (await counter.run(FIRST)).hold == "blind"
        record = await counter.record()
        assert (record.attention, record.classification, len(till.made)) == ("blind", "BLIND", 2)
        if verb:
            await counter.act(verb)
        else:
            till.hidden = lambda made: False
        assert (await counter.run(FIRST)).receipt
        assert (len(till.made), (await counter.record()).attention) == (3 if verb else 2, None)


async def test_a_dropped_request_is_resent_once_the_probe_sees_again(tmp_path):
    till = Flawed(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        await counter.other()
        till.hidden = lambda made: True
        till.lose_next_reply()
        await counter.engine.perform(counter.intent, FIRST)
        till.made.pop()
        assert (await counter.run(FIRST)).hold == "blind"
        till.hidden = lambda made: False
        assert (await counter.run(FIRST)).kind == "committed"
        assert (len(till.made), "The probe was checked" in await story(counter)) == (2, True)


async def test_an_index_that_froze_is_blind_beside_a_newer_effect(tmp_path):
    till = Flawed(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        await counter.other("old")
        till.hidden, counter.now = lambda made: made.id != "obj_0", counter.now + 1
        till.lose_next_reply()
        await counter.engine.perform(counter.intent, FIRST)
        counter.now += 1
        await counter.other("new")
        assert (await counter.run(FIRST)).hold == "blind"


async def test_a_probe_that_never_found_anything_permits_no_resend(tmp_path):
    till = Flawed(**BOUNDED)
    till.hidden = lambda made: True
    async with counter_in(tmp_path, till) as counter:
        till.lose_next_reply()
        told, record = await counter.run(FIRST), await counter.record()
        assert (told.hold, "no witness" in told.message) == ("blind", True)
        assert (record.attention, record.findings, len(till.made)) == ("blind", [], 1)


@pytest.mark.parametrize("later_reply_lost", [False, True])
async def test_a_first_request_that_was_dropped_goes_once_a_later_effect_is_found(
    tmp_path, later_reply_lost
):
    async with counter_in(tmp_path, till := Till(**BOUNDED)) as counter:
        till.drop_next()
        assert ((await counter.run(FIRST)).hold, till.made) == ("blind", [])
        if later_reply_lost:
            till.lose_next_reply()
        assert (await counter.other()).kind == "committed"
        assert ((await counter.run(FIRST)).kind, len(till.made)) == ("committed", 2)


@pytest.mark.parametrize("deleted", [False, True])
async def test_a_passed_verify_leaves_a_witness(tmp_path, deleted):
    async with counter_in(tmp_path, till := Till(**BOUNDED)) as counter:
        counter.now = time.time() + 60
        assert passed(await verify(till, [Refund(order_id="sample")] * 2, 0, None, counter.ledger))
        till.made *= not deleted
        till.drop_next()
        told = await counter.run(FIRST)
        assert (told.kind, told.hold) == (("unknown", "blind") if deleted else ("committed", None))
        assert "BLIND" not in await story(counter)


async def test_a_restored_ledger_with_no_witness_clears_nothing(tmp_path):
    till = Flawed(**BOUNDED)
    till.hidden = lambda made: True
    async with counter_in(tmp_path, till) as counter:
        counter.back_up()
        await counter.run(FIRST)
        counter.restore()
        assert ((await counter.run(FIRST)).hold, len(till.made)) == ("blind", 1)


async def test_without_the_sight_check_absence_needs_no_witness(tmp_path):
    async with counter_in(tmp_path, till := Till(**BOUNDED, sight_check=False)) as counter:
        till.drop_next()
        assert ((await counter.run(FIRST)).kind, len(till.made)) == ("committed", 1)


async def test_another_accounts_effect_is_no_witness_and_a_stranger_is_refused(tmp_path):
    till = Flawed(**BOUNDED)
    till.declaration = replace(till.declaration, accounts=("acme", "beta"))
    async with counter_in(tmp_path, till) as counter:
        await counter.other(scope="beta")
        till.hidden = lambda made: True
        till.lose_next_reply()
        assert "no witness" in (await counter.run(FIRST)).message
        with pytest.raises(InvalidEffect, match="scope: till has no credentials"):
            await counter.engine.accept(intent_of(Refund(order_id="1"), "stranger"), FIRST)


async def test_facts_that_omit_the_scope_serve_only_one(tmp_path):
    till = Till(probes=True)
    till.declaration = replace(till.declaration, one_scope=True)
    async with counter_in(tmp_path, till) as counter:
        await counter.engine.accept(counter.intent, FIRST)
        with pytest.raises(InvalidEffect, match=r"put \{scope\} in its match"):
            await counter.engine.accept(intent_of(Refund(order_id="9410"), "beta"), FIRST)


@pytest.mark.parametrize("flaw", ["fails", "is blind"])
async def test_probe_first_holds_the_send_until_the_probe_has_answered(tmp_path, flaw):
    till = Flawed(probes=True, probe_first=True)
    async with counter_in(tmp_path, till) as counter:
        await counter.other()
        counter.now += 100
        if flaw == "fails":
            till.failing = {f"ow_{counter.effect_id[:32]}"}
        else:
            till.hidden = lambda made: True
        assert ((await counter.run(FIRST)).hold, len(till.made)) == ("blind", 1)
        till.failing, till.hidden = set(), lambda made: False
        assert (await counter.run(FIRST)).kind == "committed"


async def test_waiting_on_a_cap_causes_no_probe(tmp_path):
    class Capped(Refund, name="refund.create", rate_cap=RateCap(1, 60)):
        pass

    till = Flawed(probes=True)
    async with counter_in(tmp_path, till) as counter:
        counter.deploy(till, Capped)
        await counter.other()
        assert (await counter.engine.perform(counter.intent, FIRST)).outcome.hold == "rate_cap"
        counter.now += 61
        assert (await counter.engine.perform(counter.intent, FIRST, retried=True)).outcome.receipt
    assert till.asked == 0


class Unique(Till):
    async def send(self, outbound):
        if any(made.reference == outbound.reference for made in self.made):
            return Exists("HTTP 409")
        return await super().send(outbound)


@pytest.mark.parametrize("probes", [False, True])
async def test_a_replay_that_meets_its_own_object_commits(tmp_path, probes):
    till = Unique(probes=probes, key_window="forever", reference_style="uuid")
    async with counter_in(tmp_path, till) as counter:
        till.lose_next_reply()
        till.failing = type("Everything", (), {"__contains__": lambda *_: True})()
        await counter.engine.perform(counter.intent, FIRST)
        till.failing, counter.now = set(), counter.now + 0.5
        receipt = (await counter.run(FIRST)).receipt
        assert (receipt.duplicate, receipt.destination_id) == (False, "obj_0" if probes else None)
        assert [made.reference for made in till.made] == [str(UUID(receipt.reference))]


@pytest.mark.parametrize(("probes", "told"), [(False, "unknown"), (True, "duplicate")])
async def test_a_name_that_was_taken_before_any_send_needs_a_probe_or_a_person(
    tmp_path, probes, told
):
    till = Unique(probes=probes, key_window="forever")
    async with counter_in(tmp_path, till) as counter:
        till.made.append(Match("theirs", reference=f"ow_{counter.effect_id[:32]}"))
        assert (await counter.run(FIRST)).kind == told
        record = await counter.record()
        assert (record.last_claim.number, record.attention) == (1, None if probes else "parked")


async def test_the_form_that_was_sent_is_the_one_that_is_looked_for(tmp_path):
    till = Flawed(**BOUNDED, reference_style="hex:20")
    async with counter_in(tmp_path, till) as counter:
        till.lose_next_reply()
        till.hidden = lambda made: True
        await counter.engine.perform(counter.intent, FIRST)
        [made], plain = till.made, Flawed(**BOUNDED)
        plain.made = till.made
        counter.deploy(plain)
        assert (await counter.run(FIRST)).receipt.reference == made.reference
        assert (len(made.reference), len(till.made)) == (20, 1)
        assert (await counter.ledger.read(history.resolve, made.reference)).record.proof
        till.made.append(Match("copy", reference=made.reference))
        await sweep(counter.ledger, plain)
        assert (await counter.record()).classification == "DUPLICATE"
        assert await counter.ledger.read(search.count, search.Filter()) == 1


@pytest.mark.parametrize("landed", [False, True])
async def test_a_reversed_object_proves_nothing_about_a_reopened_effect(tmp_path, landed):
    class ByFacts(Till):
        async def probe(self, outbound):
            return probe_result_of(self.made)

    till = ByFacts(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        await counter.run(FIRST)
        await counter.act(Verb.REVERSE)
        await counter.act(Verb.REOPEN)
        if landed:
            till.lose_next_reply()
        assert (await counter.run()).receipt.destination_id == "obj_1"
        assert (len(till.made), (await counter.record()).attention) == (2, None)


async def test_new_entries_keep_the_old_witnesses(tmp_path):
    till = Flawed(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        await counter.other()
        till.declaration, till.hidden = replace(till.declaration, accounts=("ac*",)), bool
        counter.deploy(till)
        till.lose_next_reply()
        assert ((await counter.run(FIRST)).hold, len(till.made)) == ("blind", 2)


async def test_a_check_that_is_never_answered_calls_for_a_person(tmp_path):
    till = Flawed(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        await counter.other()
        till.failing, till.hidden = {till.made[0].reference}, bool
        till.lose_next_reply()
        assert ((await counter.run(FIRST)).hold, len(till.made)) == ("blind", 2)


async def test_an_object_that_may_be_the_reversed_one_is_no_absence(tmp_path):
    class Nameless(Till):
        async def send(self, outbound):
            answer = await super().send(outbound)
            return Ok() if isinstance(answer, Ok) else answer

        async def probe(self, outbound):
            return probe_result_of(self.made[1:])

    till = Nameless(**BOUNDED, sight_check=False)
    async with counter_in(tmp_path, till) as counter:
        await counter.run(FIRST)
        await counter.act(Verb.REVERSE)
        await counter.act(Verb.REOPEN)
        till.lose_next_reply()
        assert ((await counter.run()).hold, len(till.made)) == ("blind", 2)


def test_a_name_that_is_met_after_a_confirmed_absence_is_not_ours():
    pad = Pad(**BOUNDED)
    pad.answer(pad.ask(), Ambiguous("dropped"))
    pad.answer(pad.run(Absent()), Exists("HTTP 409"))
    assert pad.run(Absent()).outcome.hold == "parked"
