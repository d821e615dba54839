"""When a guarded activity's request is withdrawn, and what a later request then meets."""

from onceward import Absent, Ambiguous, Effect, Identity, NotSent, Rejected, State
from onceward.core.model.callers import Caller
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.effects import intent_of
from onceward.core.protocol import operator_actions, transitions
from onceward.core.protocol.admit import differing
from onceward.core.protocol.next_actions import Claim, Probe
from tests.support.pad import ANA, Pad

A, B = (Caller(name, workflow_id=name, activity="pay") for name in "ab")


def ask(pad, caller, attempts=1, after_cutover=False, **fields):
    pad.now += 1
    given = (
        f"t{pad.now}",
        pad.route,
        pad.intent(**fields),
        caller,
        after_cutover,
        after_cutover,
        attempts,
    )
    return pad.apply(transitions.request, *given)


def withdrawn():
    pad = Pad()
    pad.answer(ask(pad, A), NotSent("429"))
    assert ask(pad, A).withdrawn
    assert (pad.record.state, pad.record.attention) == (State.CANCELLED, None)
    return pad


def test_a_later_request_keeps_the_reference_unless_its_values_differ():
    same, other = ask(withdrawn(), B), ask(withdrawn(), B, amount=5)
    assert (other.reference, '"amount":5' in other.payload) == (f"{same.reference}_1", True)


def test_a_withdrawn_request_is_not_sent_when_another_has_renewed_the_effect():
    pad = withdrawn()
    pad.answer(ask(pad, B, 5), NotSent("429"))
    assert ask(pad, A, 5).outcome.kind == "pending"
    assert isinstance(ask(pad, B, 5), Claim)


def test_rivals_fail_together_and_an_earlier_run_is_no_rival():
    pad = Pad()
    pad.control(ControlKind.PAUSE, Target.ALL)
    assert [ask(pad, each).outcome.kind for each in (A, B)] == ["pending"] * 2
    assert not ask(pad, A, 0).withdrawn
    assert ask(pad, B, 0).withdrawn
    assert ask(pad, A, 0).withdrawn
    first, second = (Caller(f"{run}.1", workflow_id="w", activity="pay") for run in "xy")
    ask(pad, first)
    assert ask(pad, second, 0).withdrawn


def test_a_resend_whose_workflow_has_gone_is_listed():
    pad = Pad()
    pad.answer(ask(pad, A), Ambiguous(""))
    pad.apply(
        operator_actions.act,
        operator_actions.Verb.RESEND,
        ANA,
        pad.record.version,
        operator_actions.Detail(),
    )
    pad.apply(transitions.leave, A.request_id)
    assert pad.record.attention == "unowned"


def test_a_cancel_of_a_withdrawn_effect_is_for_good():
    pad = withdrawn()
    pad.apply(operator_actions.cancel, pad.record.subject, ANA)
    assert ask(pad, B).outcome.kind == "denied"


def test_a_blocked_request_is_not_sent_once_the_block_is_lifted():
    pad = Pad()
    pad.control(ControlKind.BLOCK, Target.ALL)
    assert ask(pad, A).outcome.kind == "denied"
    pad.orders.clear()
    assert ask(pad, A).outcome.kind == "denied"
    assert isinstance(ask(pad, B), Claim)


def test_after_a_restore_a_block_is_no_proof_that_nothing_happened():
    pad = Pad()
    for order in (ControlKind.RESTORE, ControlKind.BLOCK):
        pad.control(order, Target.ALL)
    pad.now += 60
    assert (ask(pad, A, 0).outcome.kind, pad.record.attention) == ("unknown", "release")


def test_absence_bears_out_a_refusal_that_was_not_believed():
    options = {"probes": True, "settle_within": 5, "max_resends": 0}
    rejected, busy = Pad(**options), Pad(**options)
    rejected.answer(rejected.ask(), Ambiguous("", refusal=Rejected("declined")))
    assert "declined" in rejected.run(Absent()).outcome.message
    assert rejected.record.state is State.SETTLED_FAILED
    busy.answer(busy.ask(), Ambiguous("", refusal=NotSent("429")))
    assert isinstance(busy.run(Absent()), Claim)


def test_a_cancel_says_nothing_of_what_older_code_sent():
    pad = Pad()
    assert (
        pad.apply(transitions.give_up, pad.route, pad.intent(), A, True).outcome.kind == "unknown"
    )


def test_two_retries_from_older_code_each_begin_one_inquiry():
    pad = Pad(probes=True)
    for caller in (A, B):
        pad.sight(ask(pad, caller, after_cutover=True), Absent())
    pad.now -= 1
    assert not isinstance(ask(pad, B, after_cutover=True), Probe)


def test_any_type_may_gain_a_field_with_a_default():
    class Gained(Effect, name="refund.create"):
        order_id: Identity[str]
        amount: int = 180
        currency: str = "USD"

    pad = Pad()
    pad.ask()
    for currency, fields in (("USD", ()), ("EUR", ("currency",))):
        intent = intent_of(Gained(order_id="9410", currency=currency), "acme")
        assert differing(pad.record, intent, "") == fields
