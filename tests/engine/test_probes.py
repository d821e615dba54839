"""Scans that cover several references, and probes that misbehave."""

from onceward import Match, Present
from onceward.core.model.callers import Caller
from onceward.core.model.controls import ControlKind, Target
from onceward.core.protocol.operator_actions import Verb
from onceward.ledger import controls
from tests.support.counter import BOUNDED, FIRST, Till, counter_in
from tests.support.pad import ANA


async def test_a_reversed_object_does_not_turn_a_failed_probe_into_absence(tmp_path):
    till = Till(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        await counter.run(FIRST)
        await counter.act(Verb.REVERSE)
        await counter.act(Verb.REOPEN)
        till.lose_next_reply()
        till.failing = {(await counter.record()).reference}
        assert ((await counter.run()).kind, len(till.made)) == ("unknown", 2)
        till.failing.clear()
        assert ((await counter.run()).receipt.destination_id, len(till.made)) == ("obj_1", 2)


async def test_a_watch_does_not_end_on_a_scan_that_missed_a_reference(tmp_path):
    till = Till(probes=True, watch_for=60)
    async with counter_in(tmp_path, till) as counter:
        till.lose_next_reply()
        till.failing = {f"ow_{counter.effect_id[:32]}"}
        await counter.run(FIRST)
        await counter.act(Verb.ABANDON)
        await counter.act(Verb.REOPEN)
        assert ((await counter.run()).hold, len(till.made)) == ("blind", 1)
        await counter.act(Verb.RELEASE)
        await counter.run()
        counter.now += 100
        rest = await counter.engine.observe(counter.effect_id, "refund.create")
        till.failing.clear()
        counter.now += rest.delay + 1
        await counter.engine.observe(counter.effect_id, "refund.create")
        assert (await counter.record()).classification == "DUPLICATE"


async def test_one_object_under_two_references_is_no_duplicate(tmp_path):
    class ByOrder(Till):
        async def probe(self, outbound):
            return Present((Match("obj_0"),))

    till = ByOrder(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        till.reject_next()
        await counter.run(FIRST)
        await counter.act(Verb.REOPEN)
        await counter.run()
        assert (await counter.record()).copies == 1


async def test_a_probe_that_returns_ids_for_matches_proves_nothing(tmp_path):
    class Careless(Till):
        async def probe(self, outbound):
            return Present(("obj_0",))

    till = Careless(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        till.lose_next_reply()
        assert ((await counter.run(FIRST)).kind, len(till.made)) == ("unknown", 1)


async def test_a_retry_that_nothing_explains_waits_for_its_probe(tmp_path):
    async with counter_in(tmp_path, till := Till(probes=True)) as counter:
        till.failing.add(f"ow_{counter.effect_id[:32]}")
        for _ in range(3):
            told = await counter.engine.perform(counter.intent, FIRST, retried=True)
            assert (told.outcome.hold, till.made) == ("probe", [])
            counter.now += told.delay + 0.001
        till.failing.clear()
        assert ((await counter.run(FIRST)).kind, len(till.made)) == ("committed", 1)


async def test_a_frozen_attempt_does_not_send_what_its_retry_was_denied(tmp_path):
    async with counter_in(tmp_path, till := Till(probes=False)) as counter:
        controls.place(*(block := (counter.database, ControlKind.BLOCK, Target.ALL, "", ANA)))
        caller = Caller("run.1", workflow_id="w")
        told = await counter.engine.perform(counter.intent, caller)
        controls.lift(*block)
        late = await counter.engine.perform(counter.intent, caller)
        assert (told.outcome.kind, late.outcome.kind, till.made) == ("denied", "denied", [])
        assert (await counter.run(Caller("a later request"))).kind == "committed"
