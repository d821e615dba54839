"""Where one rule meets another."""

from onceward import Absent, FunctionDestination, Progress, Rejected
from onceward.core.model.callers import Caller, Undoing
from onceward.core.model.effects import intent_of
from onceward.core.model.states import Hold
from onceward.core.protocol.operator_actions import Verb
from onceward.worker import pruning
from tests.support.counter import BLIND, BOUNDED, FIRST, UNBOUNDED, Till, counter_in
from tests.support.pad import ANA, Refund

PROGRESS = Progress("status", ["paid"], ["failed"])


async def pruned(counter):
    counter.now += 86400
    await counter.engine.observe(
        counter.effect_id, "refund.create", (await counter.record()).version
    )
    return sum([done async for done, _ in pruning.pages(counter.ledger, 1, ANA)])


async def test_neither_reopening_nor_pruning_forgets_a_cutover(tmp_path):
    async with counter_in(tmp_path, till := Till(**BLIND)) as counter:
        await counter.engine.perform(counter.intent, FIRST, retried=True, after_cutover=True)
        await counter.act(Verb.CANCEL)
        assert await pruned(counter) == 0
        await counter.act(Verb.REOPEN)
        assert ((await counter.run()).hold, till.made) == (Hold.RELEASE, [])


async def test_a_bound_declared_later_makes_no_proof_of_an_earlier_probe(tmp_path):
    async def blind(_):
        return Absent()

    async with counter_in(tmp_path, till := Till(**UNBOUNDED)) as counter:
        counter.back_up()
        await counter.run(FIRST)
        counter.restore()
        till.probe = blind
        assert (await counter.run(FIRST)).hold is Hold.RELEASE
        counter.deploy(mended := Till(**BOUNDED))
        mended.made, counter.now = till.made, counter.now + 600
        assert ((await counter.run(Caller("again"))).kind, len(till.made)) == ("duplicate", 1)


async def test_a_send_that_was_given_up_is_not_pruned_away(tmp_path):
    async with counter_in(tmp_path, till := Till(**BLIND)) as counter:
        till.lose_next_reply()
        await counter.run(FIRST)
        await counter.act(Verb.ABANDON)
        await counter.act(Verb.REOPEN)
        till.answers.append(Rejected)
        await counter.run()
        assert await pruned(counter) == 0


async def test_what_may_have_been_sent_does_not_expire(tmp_path):
    class Brief(Refund, name="refund.create", expires_after="1m"):
        pass

    async with counter_in(tmp_path, till := Till(**BLIND)) as counter:
        counter.deploy(till, Brief)
        await counter.engine.perform(counter.intent, FIRST, retried=True, after_cutover=True)
        counter.now += 120
        assert (await counter.run(FIRST)).hold is Hold.RELEASE


async def test_what_an_operator_marked_done_is_followed(tmp_path):
    made = []

    def send(_, reference):
        raise TimeoutError

    bank = FunctionDestination("bank", send, probe=lambda *_: made, progress=PROGRESS)
    async with counter_in(tmp_path, bank) as counter:
        await counter.run(FIRST)
        await counter.act(Verb.MARK_DONE)
        assert (await counter.record()).needs_reconciler
        assert (await counter.run(FIRST)).progress == "pending"
        made.append({"id": "re_1", "status": "failed"})
        counter.now += 3600
        assert (
            await counter.engine.observe(counter.effect_id, "refund.create")
        ).outcome.kind == "failed"


async def test_what_is_still_pending_is_not_pruned(tmp_path):
    async with counter_in(tmp_path, Till(probes=False, progress=PROGRESS)) as counter:
        await counter.run(FIRST)
        for order in range(5):  # Newer witnesses.
            counter.now += 1
            await counter.engine.perform(intent_of(Refund(order_id=str(order)), "acme"), FIRST)
        assert await pruned(counter) == 0


async def test_withdraw_says_so_when_a_blind_probe_cannot_clear_a_restore(tmp_path):
    async def blind(_):
        return Absent()

    async with counter_in(tmp_path, till := Till(**BOUNDED)) as counter:
        await counter.engine.perform(intent_of(Refund(order_id="witness"), "acme"), FIRST)
        counter.back_up()
        counter.restore()
        till.probe, counter.now = blind, counter.now + 100
        told = await counter.engine.withdraw(counter.intent, FIRST)
        assert (told.outcome.kind, told.last) == ("unknown", True)


async def test_one_refund_does_not_reverse_two_charges(tmp_path):
    async with counter_in(tmp_path, Till(**BLIND)) as counter:
        for reference, told in (("ow_a", "committed"), ("ow_a_1", "conflict")):
            caller = Caller(reference, reverses=Undoing("a" * 64, reference))
            assert (await counter.run(caller)).kind == told
