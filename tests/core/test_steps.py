from datetime import UTC, datetime

import pytest

from onceward.core import events, protocol
from onceward.core.answers import (
    Absent,
    Ambiguous,
    Indeterminate,
    Match,
    NotSent,
    Ok,
    Present,
    Rejected,
)
from onceward.core.callers import Authority, Caller
from onceward.core.controls import Order, Target
from onceward.core.draft import Draft
from onceward.core.protocol import Claim, Lookup
from onceward.core.states import Hold, State
from onceward.core.steps import Done, next_step
from tests.support.desk import ANA, Desk, Refund

C1, C3 = {"key_window": 100}, {}
BOUNDED, C2 = {"probes": True, "settle_within": 40}, {"probes": True}
tiers = pytest.mark.parametrize("tier", [C1, BOUNDED, C2, C3], ids=["C1", "bounded", "C2", "C3"])


def in_doubt(tier):
    desk = Desk(**tier)
    claim = desk.ask()
    assert desk.answer(claim, Ambiguous("reset")).kind == "unknown"
    return desk, claim


@tiers
def test_one_claim_then_repeats_get_the_result(tier):
    desk, other = Desk(**tier), Caller("other")
    claim = desk.ask()
    assert desk.ask(other).outcome.kind == "unknown"
    desk.answer(claim, Ok("r1", {"n": 1}))
    desk.order(Order.BLOCK, Target.ALL)
    assert desk.ask().outcome.kind == "committed"
    repeat = desk.ask(other, note="reworded").outcome
    assert (repeat.kind, repeat.receipt.result) == ("duplicate", {"n": 1})
    assert desk.ask(other, amount=1).outcome.differing == ("amount",)
    assert next_step(desk.record, desk.rules.declaration, desk.now, may_send=True) == Done()
    assert desk.record.claims == 1


@tiers
def test_not_sent_is_retried_after_its_delay_and_rejected_is_final(tier):
    desk = Desk(**tier)
    assert desk.answer(desk.ask(), NotSent("busy", 7)).kind == "pending"
    second = desk.run()
    assert desk.now == 1007
    desk.answer(second, Rejected("no"))
    assert desk.ask().outcome.kind == "failed"


def test_c1_replays_the_same_request_only_inside_the_window():
    desk, first = in_doubt(C1)
    while isinstance(turn := desk.run(), Claim):
        assert (turn.reference, turn.payload) == (first.reference, first.payload)
        assert desk.now + 10 + 10 <= 1100
        # A refusal of the replay says nothing about the first attempt.
        assert desk.answer(turn, Rejected("no")).kind == "unknown"
    assert desk.record.claims > 2
    assert (turn.outcome.kind, turn.outcome.hold) == ("unknown", Hold.PARKED)


@pytest.mark.parametrize("order", [Order.BLOCK, Order.PAUSE])
def test_a_replay_must_pass_the_gate(order):
    desk, _ = in_doubt(C1)
    desk.order(order, Target.SCOPE, "acme")
    assert desk.run().outcome.kind == "unknown"
    assert desk.record.claims == 1


def test_bounded_resends_once_and_only_after_earned_absence():
    desk, _ = in_doubt(BOUNDED)
    second = desk.run(Absent())
    assert desk.now >= 1000 + 10 + 40 + 10
    assert desk.findings == ["LOST"]
    desk.answer(second, Ambiguous("reset"))
    assert desk.run(Absent()).outcome.hold is Hold.RESENDS_SPENT
    assert desk.record.claims == 2


def test_slow_or_failed_probes_earn_nothing():
    desk, _ = in_doubt(BOUNDED)
    early = desk.ask()
    desk.run(Indeterminate("500"))
    desk.sight(early, Absent())
    desk.sight(Lookup(early.subject, desk.now, early.reference, {}, 0), Absent())
    assert (desk.record.state, desk.record.claims) == (State.AMBIGUOUS, 1)


@pytest.mark.parametrize("tier", [C2, C3], ids=["C2", "C3"])
def test_without_a_bound_an_expired_claim_waits_for_a_person(tier):
    desk = Desk(**tier)
    desk.ask()
    told = desk.run(Absent()).outcome
    assert (told.kind, told.state, told.hold) == ("unknown", State.AMBIGUOUS, Hold.PARKED)
    desk.apply(Draft.emit, events.ResendAllowed(ANA))
    desk.answer(desk.run(Absent()), Ambiguous("reset"))
    desk.run(Absent())
    assert desk.record.claims == 2


@pytest.mark.parametrize(("ids", "finding"), [("a", "CONFIRMED_UNIQUE"), ("ab", "DUPLICATE")])
def test_presence_settles(ids, finding):
    desk, _ = in_doubt(C2)
    assert desk.run(Present(tuple(map(Match, ids)))).outcome.kind == "committed"
    assert desk.findings == [finding]


def test_late_receipts_beat_absence_and_expose_the_duplicate():
    desk, first = in_doubt(BOUNDED)
    second = desk.run(Absent())
    assert desk.answer(first, Ok("a")).kind == "committed"
    desk.answer(second, Ok("b"))
    assert desk.findings == ["LOST", "CONTRADICTED", "DUPLICATE"]


@pytest.mark.parametrize("tier", [C1, BOUNDED], ids=["C1", "bounded"])
def test_no_send_follows_a_cancel(tier):
    desk, _ = in_doubt(tier)
    desk.apply(Draft.emit, events.Cancelled(ANA))
    desk.run(Absent())
    assert desk.record.claims == 1
    assert desk.record.state is (State.AMBIGUOUS if tier is C1 else State.CANCELLED)


def test_the_reconciler_never_claims():
    desk, _ = in_doubt(C1)
    desk.now += 5
    assert desk.apply(protocol.observe, desk.rules).outcome.kind == "unknown"
    assert isinstance(desk.ask(), Claim)


def test_a_retry_that_the_ledger_never_saw_probes_first():
    assert isinstance(Desk(**C2).ask(retried=True), Lookup)


@tiers
def test_after_a_restore_only_bounded_absence_clears_a_first_send(tier):
    desk = Desk(**tier)
    desk.order(Order.RESTORE, Target.ALL)
    turn = desk.run(Absent())
    if tier is BOUNDED:
        assert (turn.attempt, desk.now) == (1, 1050)
    else:
        assert turn.outcome.hold is Hold.RELEASE


@tiers
@pytest.mark.parametrize(
    ("target", "name"),
    [
        (Target.TYPE, "refund.create"),
        (Target.DESTINATION, "shop"),
        (Target.GRANT, "desk"),
        (Target.BRANCH, "plan"),
    ],
)
def test_a_denied_request_binds_no_payload(tier, target, name):
    desk = Desk(**tier)
    desk.order(Order.BLOCK, target, name)
    caller = Caller("r", Authority("desk", datetime.fromtimestamp(2000, UTC)), "plan/b")
    assert desk.ask(caller).outcome.kind == "denied"
    checks = [check.name for check in desk.entries[-1].event.checks]
    assert checks == ["deny_list", "authority", "branch_lineage", "dedup"]
    desk.orders.clear()
    assert isinstance(desk.ask(caller, amount=1), Claim)


def test_an_expired_grant_is_denied():
    caller = Caller("r", Authority("desk", datetime.fromtimestamp(1000, UTC)))
    assert Desk().ask(caller).outcome.kind == "denied"


def test_approval_must_cover_the_payload():
    class Large(Refund, name="refund.large", approval=True):
        pass

    desk = Desk(Large)
    assert desk.ask().outcome.hold is Hold.APPROVAL
    desk.apply(Draft.emit, events.Approved(ANA, desk.record.reference, "another"))
    assert desk.ask().outcome.hold is Hold.APPROVAL
    desk.apply(Draft.emit, events.Approved(ANA, desk.record.reference, desk.intent().digest))
    assert desk.ask(note="reworded").payload == desk.intent().payload
