"""What a failure says follows from codes, whatever words a destination or an operator uses."""

from onceward.core.model.answers import RAISED, Ambiguous, Rejected
from onceward.core.model.callers import Caller
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.outcomes import summary
from onceward.core.protocol.operator_actions import Detail, Verb, act
from tests.support.pad import ANA, Pad


def test_a_destinations_words_add_no_caveat_and_name_no_exception():
    pad = Pad()
    outcome = pad.answer(pad.ask(), Rejected("(raised Fraud) may have happened on this card"))
    assert (outcome.kind, outcome.with_caveat, outcome.error_type) == ("failed", False, None)
    assert "may have happened" not in summary(outcome)


def test_a_rejection_by_an_exception_keeps_its_type():
    pad = Pad()
    assert pad.answer(pad.ask(), Rejected(f"{RAISED}Declined (4)")).error_type == "Declined (4)"


def test_a_denial_after_a_restore_has_the_caveat():
    pad = Pad()
    pad.control(ControlKind.RESTORE, Target.ALL)
    pad.control(ControlKind.BLOCK, Target.ALL)
    outcome = pad.ask().outcome
    assert (outcome.kind, outcome.with_caveat) == ("denied", True)
    assert "An earlier send may have happened." in summary(outcome)


def test_an_abandoned_send_stays_a_caveat_after_a_reopening():
    pad = Pad()
    pad.answer(pad.ask(), Ambiguous("no reply"))
    for verb in (Verb.ABANDON, Verb.REOPEN):
        pad.apply(act, verb, ANA, pad.record.version, Detail())
    outcome = pad.answer(pad.ask(Caller("second")), Rejected("declined"))
    assert (outcome.kind, outcome.with_caveat) == ("failed", True)
