from dataclasses import replace

import pytest

from onceward.contrast.experiment.report import html_report
from onceward.contrast.experiment.results import HARMS, Lane, Moment, Trial, wilson

CLEAN = Trial(
    arm="b5",
    tier="C2",
    fault="response-lost",
    seed=1,
    settle_seconds=1.0,
    timeline=(),
    **dict.fromkeys((*HARMS, "parked", "reported"), False),
)


@pytest.mark.parametrize(
    ("count", "trials", "interval"),
    [(0, 10, (0, 0.2775)), (5, 10, (0.2366, 0.7634)), (10, 10, (0.7225, 1))],
)
def test_wilson_intervals(count, trials, interval):
    assert wilson(count, trials) == pytest.approx(interval, abs=1e-4)


def test_markup_in_a_timeline_stays_text():
    timeline = tuple(Moment(0, lane, "<script>1</script>") for lane in Lane)
    page = html_report([replace(CLEAN, timeline=timeline)])
    assert "<script" not in page
    assert page.count("&lt;script&gt;1") == 2


def test_a_rare_harm_is_not_hidden_by_parking_or_rounding():
    harmed = replace(CLEAN, duplicates=True, timeline=(Moment(0, Lane.CALLER, "sent again"),))
    page = html_report([*[replace(CLEAN, parked=True)] * 299, harmed])
    assert "<b>twice</b> 1%" in page
    assert "sent again" in page


def test_a_compensation_leads_the_misreport_that_comes_with_it():
    page = html_report([replace(CLEAN, compensated=True, misreported=True)])
    assert "<b>refund+</b> 100%" in page


def test_a_partial_run_still_has_a_report():
    assert "not run" in html_report([CLEAN, replace(CLEAN, arm="onceward", fault="none")])
    assert "0 trials" in html_report([])
