from dataclasses import asdict, replace

import pytest

from onceward.contrast.experiment.calls import Call, CallOutcome, Reply
from onceward.contrast.experiment.oracle import score
from onceward.contrast.experiment.results import Trial
from onceward.contrast.experiment.runner import Findings
from onceward.contrast.reference import Committed, Profile

FIRST = Call(Profile.C2, "order-1")
SECOND = replace(FIRST, order_id="order-2")
DEARER = replace(FIRST, amount="500.00")
DONE = (FIRST, CallOutcome.DONE)


def flags(told, made, withdrawn_at=None, refunded=()):
    replies = [Reply(call, answer, 20) for call, answer in told]
    record = [Committed("/c2/orders", asdict(call), None, 10, 10) for call in made]
    record += [Committed("/c2/refunds", asdict(call), None, 15, 15) for call in refunded]
    return {name for name, on in asdict(score(replies, record, withdrawn_at)).items() if on}


@pytest.mark.parametrize(
    ("told", "made", "expected"),
    [
        ([DONE], [FIRST], set()),
        ([DONE], [FIRST, FIRST], {"duplicates"}),
        ([DONE, (DEARER, CallOutcome.DONE)], [FIRST, DEARER], {"duplicates"}),
        ([(FIRST, CallOutcome.NOT_DONE)], [], {"lost"}),
        ([DONE], [], {"lost", "misreported"}),
        ([(FIRST, CallOutcome.NOT_DONE)], [FIRST], {"misreported"}),
        ([DONE, (DEARER, CallOutcome.DONE)], [FIRST], {"misreported"}),
        ([DONE, (DEARER, CallOutcome.CONFLICT)], [FIRST], set()),
        ([DONE, (SECOND, CallOutcome.DONE)], [FIRST, SECOND], set()),
        ([DONE, (SECOND, CallOutcome.CONFLICT)], [FIRST], {"suppressed"}),
        ([DONE, (SECOND, CallOutcome.DONE)], [FIRST], {"suppressed", "misreported"}),
        ([(FIRST, CallOutcome.UNKNOWN)], [], {"parked"}),
        ([(FIRST, CallOutcome.UNKNOWN)], [FIRST], {"parked"}),
    ],
)
def test_the_oracle_flags_each_harm_and_nothing_else(told, made, expected):
    assert flags(told, made) == expected


def test_only_a_commit_after_the_withdrawal_is_unauthorised():
    assert flags([DONE], [FIRST], withdrawn_at=9) == {"unauthorised"}
    assert flags([DONE], [FIRST], withdrawn_at=11) == set()
    assert flags([(FIRST, CallOutcome.NOT_DONE)], [], withdrawn_at=9) == set()


def test_only_a_refund_of_an_order_that_exists_is_a_harmful_compensation():
    assert flags([DONE], [FIRST], refunded=[FIRST]) == {"compensated"}
    failed = (FIRST, CallOutcome.NOT_DONE)
    assert flags([failed], [FIRST], refunded=[FIRST]) == {"compensated", "misreported"}
    assert flags([failed], [], refunded=[FIRST]) == {"lost"}
    assert flags([DONE, (SECOND, CallOutcome.NOT_DONE)], [FIRST], refunded=[SECOND]) == {"lost"}


@pytest.mark.parametrize("arm", ["onceward", "once"])
def test_a_run_fails_on_our_own_harm_our_silence_or_a_misfire(arm):
    clean = Trial(*[False] * 7, arm, "C2", "none", 1, False, 0.1, ())
    twice = replace(clean, duplicates=True)
    broken = replace(twice, fault="broken-bound")
    excused = [clean, replace(twice, arm="b5"), replace(broken, reported=True)]
    assert not Findings(excused).problems()
    refunded = replace(clean, compensated=True)
    for bad in (twice, refunded, broken, replace(broken, reported=True, lost=True)):
        assert len(Findings([bad]).problems()) == 1
    assert "did not fire" in Findings(misfires=[clean]).problems()[0]
