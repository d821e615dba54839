"""What `withdraw` can prove, and what a reversal does to the effect that it undoes."""

import asyncio
from functools import partial

import pytest

from onceward import Ambiguous, OutcomeKind
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.model.callers import Caller, Undoing
from onceward.core.model.effects import Effect, Identity, intent_of
from onceward.core.model.states import FindingKind, Hold, State
from onceward.core.protocol import operator_actions
from onceward.core.protocol.operator_actions import Detail, Verb
from onceward.ledger import authors
from onceward.worker import pruning
from tests.support.counter import BLIND, BOUNDED, FIRST, UNBOUNDED, Till, counter_in
from tests.support.pad import ANA, Refund


class Dropping(Till):
    async def send(self, outbound):
        return Ambiguous("no reply")


async def withdrawn(counter):
    """Wait as told, for up to ten minutes."""
    end = counter.now + 600
    while True:
        told = await counter.engine.withdraw(counter.intent, Caller("withdrawal"))
        if told.outcome.kind.final or told.last or not told.delay or counter.now >= end:
            return told
        counter.now += told.delay + 0.001


async def test_what_was_never_asked_for_is_never_sent(tmp_path):
    async with counter_in(tmp_path, Till(**BLIND)) as counter:
        assert (await withdrawn(counter)).outcome.kind is OutcomeKind.DENIED
        assert (await counter.run(FIRST)).kind is OutcomeKind.DENIED
        assert counter.till.made == []


@pytest.mark.parametrize(
    ("tier", "kind", "hold"),
    [
        (BOUNDED, OutcomeKind.DENIED, None),
        (UNBOUNDED, OutcomeKind.UNKNOWN, Hold.PARKED),
        (BLIND, OutcomeKind.UNKNOWN, Hold.PARKED),
    ],
)
async def test_only_a_bound_rules_out_a_dropped_request(tmp_path, tier, kind, hold):
    async with counter_in(tmp_path, Dropping(**tier)) as counter:
        await counter.engine.perform(counter.intent, FIRST)
        counter.deploy(till := Till(**tier))
        await counter.other()
        told = (await withdrawn(counter)).outcome
        assert (told.kind, told.hold, till.made[1:]) == (kind, hold, [])


async def test_a_key_is_not_replayed_to_learn_the_outcome(tmp_path):
    async with counter_in(tmp_path, Dropping(key_window="24h", **BLIND)) as counter:
        await counter.engine.perform(counter.intent, FIRST)
        counter.deploy(till := Till(key_window="24h", **BLIND))
        assert (await withdrawn(counter)).outcome.kind is OutcomeKind.UNKNOWN
        assert (await counter.run(FIRST)).kind is OutcomeKind.UNKNOWN
        assert till.made == []


async def test_an_abandoned_effect_is_unknown_for_good(tmp_path):
    async with counter_in(tmp_path, Dropping(**BLIND)) as counter:
        await counter.run(FIRST)
        await counter.act(Verb.ABANDON)
        told = await withdrawn(counter)
        assert (told.outcome.kind, told.last) == (OutcomeKind.UNKNOWN, True)


@pytest.mark.parametrize(
    ("tier", "sent", "kind"),
    [
        (BOUNDED, True, OutcomeKind.DUPLICATE),
        (BOUNDED, False, OutcomeKind.DENIED),
        (UNBOUNDED, True, OutcomeKind.DUPLICATE),
        (UNBOUNDED, False, OutcomeKind.UNKNOWN),
        (BLIND, True, OutcomeKind.UNKNOWN),
    ],
)
async def test_a_restored_ledger_does_not_vouch_for_what_it_forgot(tmp_path, tier, sent, kind):
    async with counter_in(tmp_path, Till(**tier)) as counter:
        await counter.other()
        counter.back_up()
        if sent:
            await counter.run(FIRST)
        counter.restore()
        told = await withdrawn(counter)
        assert (told.outcome.kind, told.last) == (kind, kind is OutcomeKind.UNKNOWN)
        assert len(counter.till.made) == 1 + sent


async def test_an_effect_belongs_to_the_workflow_whose_send_came_first_even_when_pruned(tmp_path):
    async def anothers():
        ask = partial(counter.ledger.read, authors.another, counter.effect_id)
        return [await ask(name) for name in ("first", "replayer", "later")]

    async with counter_in(tmp_path, till := Till(key_window="24h", **BLIND)) as counter:
        till.drop_next()
        await counter.engine.perform(counter.intent, Caller("a", workflow_id="first"))
        assert (await counter.run(Caller("b", workflow_id="replayer"))).kind == "duplicate"
        assert await anothers() == [False, True, True]
        for _ in range(2):  # It is watched for a duplicate, and then let go.
            counter.now += 2 * 86400
            version = (await counter.record()).version
            await counter.engine.observe(counter.effect_id, "refund.create", version)
        await counter.act(Verb.ERASE)
        await counter.engine.observe(counter.effect_id, "refund.create")
        counter.now += 2
        assert [it async for it in pruning.pages(counter.ledger, 1, ANA)] == [(1, 0)]
        assert await anothers() == [False, False, True]


class Undo(Effect, name="undo"):
    name: Identity[str]


@pytest.fixture
async def counter(tmp_path):
    """An effect that has committed, and a second till for the effects that undo it."""
    async with counter_in(tmp_path, Till(**BOUNDED)) as counter:
        counter.undoing = Till("undoing", **BOUNDED)
        routes = {Refund: counter.till, Undo: counter.undoing}
        counter.engine = Engine(counter.ledger, Routes(routes))
        counter.receipt = (await counter.run(FIRST)).receipt
        yield counter


async def undo(counter, name="first", receipt=None):
    receipt = receipt or counter.receipt
    link = Undoing(receipt.effect_id, receipt.reference, receipt.destination_id)
    intent = intent_of(Undo(name=name), "acme")
    return (await counter.engine.perform(intent, Caller(name, reverses=link))).outcome


async def reverse(counter, told):
    seen = (await counter.ledger.history(told.effect_id)).record.version
    verb = partial(operator_actions.act, verb=Verb.REVERSE, by=ANA, seen=seen, detail=Detail())
    await counter.ledger.apply(told.effect_id, verb)


async def test_a_reversal_that_is_reversed_makes_the_effect_stand_again(counter):
    undone = await undo(counter)
    assert (await counter.run(Caller("rerun"))).kind is OutcomeKind.FAILED
    assert (await withdrawn(counter)).outcome.receipt is None
    await reverse(counter, undone)
    again = await counter.run(Caller("third"))
    assert again.receipt.destination_id == counter.receipt.destination_id
    assert len(counter.till.made) == 1


async def test_so_does_another_effect_that_reverses_the_reversal(counter):
    await undo(counter, "second", (await undo(counter)).receipt)
    assert (await counter.record()).state is State.SETTLED_COMMITTED


async def test_a_rejected_reversal_reverses_nothing(counter):
    counter.undoing.reject_next()
    assert (await undo(counter)).kind is OutcomeKind.FAILED
    assert (await counter.record()).state is State.SETTLED_COMMITTED


async def test_a_reversal_counts_when_a_probe_finds_it(counter):
    counter.undoing.lose_next_reply()
    assert (await undo(counter)).receipt
    assert (await counter.record()).state is State.SETTLED_FAILED


async def test_an_object_is_reversed_once(counter):
    await asyncio.gather(undo(counter), undo(counter), undo(counter, "second"))
    assert (await counter.record()).reversals == 1


async def test_an_old_receipt_does_not_reverse_what_a_reopening_made(counter):
    first = await undo(counter)
    await counter.act(Verb.REOPEN)
    assert (await counter.run()).receipt
    await undo(counter, "second")
    assert (await counter.record()).state is State.SETTLED_COMMITTED
    await reverse(counter, first)
    assert (await counter.record()).classification is FindingKind.DUPLICATE
