import subprocess
import sys
from collections import Counter

import pytest

from tests.support.command import ROOT
from tests.transfers import plans, rig
from tests.transfers.__main__ import FAULTS, GUARDED_FAULTS, show

SEED = 2049  # Its first ten plans are short, so that the pause is the longest.


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
def test_the_example_deposits_once_although_the_reply_is_lost():
    assert python("-m", "examples.transfer") == [
        "before: {'ada': 10000, 'ben': 0}",
        "POST /transfers/T-1/withdraw 200",
        "POST /transfers/T-1/deposit reply lost",
        "GET /transfers/T-1/deposit 200",
        "deposited as mv_2",
        "after: {'ada': 7500, 'ben': 2500}",
    ]


def test_the_workflow_imports_nothing_of_onceward():
    check = "import sys, examples.transfer.workflow; print('onceward' in sys.modules)"
    assert python("-c", check) == ["False"]


@pytest.mark.slow
async def test_a_few_transfers_conserve_the_money(tmp_path, postgres):
    planned = [plans.plan(SEED, number) for number in range(len(plans.MAIN))]
    report = await rig.run_all(tmp_path, planned, postgres, workers=1, patience=150)
    assert [it for it in report.runs if it.breaches or not it.truthful] == []
    assert report.complaints == []
    # A kill strikes other runs too, so not every planned fault is sure to be reached.
    assert report.tally["workers killed"]
    assert report.tally[plans.LOST]


@pytest.mark.parametrize(
    ("withdraw", "deposit", "refund", "answer", "passes"),
    [
        ("", "", "", "not withdrawn", True),
        ("w", "d", "", "deposited as d", True),
        ("w", "", "r", "refunded as r", True),
        ("w", "", "", "not withdrawn", False),
        ("w", "d", "r", "refunded as r", False),
        ("wv", "d", "", "deposited as d", False),
        ("w", "de", "", "deposited as d", False),
        ("", "d", "", "deposited as d", False),
        ("w", "d", "", "deposited as w", False),
        ("w", "d", "", "not withdrawn", False),
        ("w", "d", "", None, False),
    ],
)
def test_the_judge(withdraw, deposit, refund, answer, passes):
    made = {"withdraw": [*withdraw], "deposit": [*deposit], "refund": [*refund]}
    plan = plans.plan(1, 0)
    plan.probe = False
    report = rig.Report([rig.Run(plan, answer, made)], Counter(FAULTS + GUARDED_FAULTS), [])
    assert (show(report, guarded=True) == []) is passes
    del report.tally[plans.LAST_KILL]
    assert f"never fired: {plans.LAST_KILL}" in show(report, guarded=True)
