from datetime import UTC, datetime

import pytest

from onceward.core.model import events
from onceward.core.model.answers import (
    Absent,
    Ambiguous,
    Indeterminate,
    Match,
    NotSent,
    Ok,
    Present,
    Rejected,
)
from onceward.core.model.callers import Authority, Caller
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.states import Hold, State
from onceward.core.protocol import transitions
from onceward.core.protocol.next_actions import Claim, Probe
from onceward.core.protocol.transaction import Transaction
from tests.support.pad import ANA, Pad, Refund

C1, C3 = {"key_window": 100}, {}
BOUNDED, C2 = {"probes": True, "settle_within": 40}, {"probes": True}
tiers = pytest.mark.parametrize("tier", [C1, BOUNDED, C2, C3], ids=["C1", "bounded", "C2", "C3"])


def in_doubt(tier):
    pad = Pad(**tier)
    claim = pad.ask()
    assert pad.answer(claim, Ambiguous("reset")).kind == "unknown"
    return pad, claim


@tiers
def test_one_claim_then_repeats_get_the_result(tier):
    pad, other = Pad(**tier), Caller("other")
    claim = pad.ask()
    assert pad.ask(other).outcome.kind == "unknown"
    pad.answer(claim, Ok("r1", {"n": 1}))
    pad.control(ControlKind.BLOCK, Target.ALL)
    assert pad.ask().outcome.kind == "committed"
    repeat = pad.ask(other, note="reworded").outcome
    assert (repeat.kind, repeat.receipt.result) == ("duplicate", {"n": 1})
    assert pad.ask(other, amount=1).outcome.differing == ("amount",)
    assert pad.apply(transitions.observe, pad.route).delay is None
    assert pad.record.last_claim.number == 1
    assert sum(isinstance(it.event, events.Named) for it in pad.entries) == 1


@tiers
def test_not_sent_is_retried_after_its_delay_and_rejected_is_final(tier):
    pad = Pad(**tier)
    assert pad.answer(pad.ask(), NotSent("busy", 7)).kind == "pending"
    second = pad.run()
    assert pad.now == 1007
    pad.answer(second, Rejected("no"))
    assert pad.ask().outcome.kind == "failed"


def test_c1_replays_the_same_request_only_inside_the_window():
    pad, first = in_doubt(C1)
    while isinstance(turn := pad.run(), Claim):
        assert (turn.reference, turn.payload) == (first.reference, first.payload)
        assert pad.now + 10 + 10 <= 1100
        # A refusal of the replay says nothing about the first attempt.
        assert pad.answer(turn, Rejected("no")).kind == "unknown"
    assert pad.record.last_claim.number > 2
    assert (turn.outcome.kind, turn.outcome.hold) == ("unknown", Hold.PARKED)


@pytest.mark.parametrize("order", [ControlKind.BLOCK, ControlKind.PAUSE])
def test_a_replay_must_pass_the_gate(order):
    pad, _ = in_doubt(C1)
    pad.control(order, Target.SCOPE, "acme")
    assert pad.run().outcome.kind == "unknown"
    assert pad.record.last_claim.number == 1


def test_bounded_resends_once_and_only_after_earned_absence():
    pad, _ = in_doubt(BOUNDED)
    second = pad.run(Absent())
    assert pad.now >= 1000 + 10 + 40 + 10
    assert pad.findings == ["LOST"]
    pad.answer(second, Ambiguous("reset"))
    assert pad.run(Absent()).outcome.hold is Hold.RESENDS_SPENT
    assert pad.record.last_claim.number == 2


def test_slow_or_failed_probes_earn_nothing():
    pad, _ = in_doubt(BOUNDED)
    early = pad.ask()
    pad.run(Indeterminate("500"))
    pad.sight(early, Absent())
    pad.sight(Probe(early.subject, pad.now, early.reference, {}, {}, 0), Absent())
    assert (pad.record.state, pad.record.last_claim.number) == (State.AMBIGUOUS, 1)


@pytest.mark.parametrize("tier", [C2, C3], ids=["C2", "C3"])
def test_without_a_bound_an_expired_claim_waits_for_a_person(tier):
    pad = Pad(**tier)
    pad.ask()
    told = pad.run(Absent()).outcome
    assert (told.kind, told.state, told.hold) == ("unknown", State.AMBIGUOUS, Hold.PARKED)
    pad.apply(Transaction.emit, events.ResendAllowed(ANA))
    pad.answer(pad.run(Absent()), Ambiguous("reset"))
    pad.run(Absent())
    assert pad.record.last_claim.number == 2


@pytest.mark.parametrize(("ids", "finding"), [("a", "CONFIRMED_UNIQUE"), ("ab", "DUPLICATE")])
def test_presence_settles(ids, finding):
    pad, _ = in_doubt(C2)
    assert pad.run(Present(tuple(map(Match, ids)))).outcome.kind == "committed"
    assert pad.findings == [finding]


def test_late_receipts_beat_absence_and_expose_the_duplicate():
    pad, first = in_doubt(BOUNDED)
    second = pad.run(Absent())
    assert pad.answer(first, Ok("a")).kind == "committed"
    pad.answer(second, Ok("b"))
    assert pad.findings == ["LOST", "CONTRADICTED", "DUPLICATE"]


@pytest.mark.parametrize("tier", [C1, BOUNDED], ids=["C1", "bounded"])
def test_no_send_follows_a_cancel(tier):
    pad, _ = in_doubt(tier)
    pad.apply(Transaction.emit, events.Cancelled(ANA))
    pad.run(Absent())
    assert pad.record.last_claim.number == 1
    assert pad.record.state is (State.AMBIGUOUS if tier is C1 else State.CANCELLED)


def test_the_reconciler_never_claims():
    pad, _ = in_doubt(C1)
    pad.now += 5
    assert pad.apply(transitions.observe, pad.route).outcome.kind == "unknown"
    assert isinstance(pad.ask(), Claim)


def test_a_retry_that_the_ledger_never_saw_probes_first():
    assert isinstance(Pad(**C2).ask(retried=True), Probe)


@tiers
def test_after_a_restore_only_bounded_absence_clears_a_first_send(tier):
    pad = Pad(**tier)
    pad.control(ControlKind.RESTORE, Target.ALL)
    turn = pad.run(Absent())
    if tier is BOUNDED:
        assert (turn.attempt, pad.now) == (1, 1050)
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
    pad = Pad(**tier)
    pad.control(ControlKind.BLOCK, target, name)
    caller = Caller("r", Authority("desk", datetime.fromtimestamp(2000, UTC)), "plan/b")
    assert pad.ask(caller).outcome.kind == "denied"
    checks = [check.name for check in pad.entries[-1].event.checks]
    assert checks == ["deny_list", "authority", "branch_lineage", "dedup"]
    pad.orders.clear()
    assert isinstance(pad.ask(caller, amount=1), Claim)


def test_an_expired_grant_is_denied():
    caller = Caller("r", Authority("desk", datetime.fromtimestamp(1000, UTC)))
    assert Pad().ask(caller).outcome.kind == "denied"


def test_approval_must_cover_the_payload():
    class Large(Refund, name="refund.large", approval=True):
        pass

    pad = Pad(Large)
    assert pad.ask().outcome.hold is Hold.APPROVAL
    pad.apply(Transaction.emit, events.Approved(ANA, pad.record.reference, "another"))
    assert pad.ask().outcome.hold is Hold.APPROVAL
    pad.apply(Transaction.emit, events.Approved(ANA, pad.record.reference, pad.intent().digest))
    assert pad.ask(note="reworded").payload == pad.intent().payload


def test_a_key_that_lasts_for_ever_is_replayed_for_a_day_and_then_parked():
    pad = Pad(key_window="forever")
    pad.answer(pad.ask(), Ambiguous("404"))
    pad.now += 80_000
    pad.answer(pad.ask(), Ambiguous("404"))
    pad.now += 10_000
    assert pad.ask().outcome.hold is Hold.PARKED
