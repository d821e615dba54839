import gc
import itertools

import pytest

from tests.simulator.mutants import MUTANTS, hunt
from tests.simulator.world import World

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

# Where each search starts. If a change to the simulator moves the catch, the search goes on.
CAUGHT_BY = {
    "send_on_an_unconfirmed_claim": 101,
    "send_after_the_deadline": 4780,
    "an_expired_claim_permits_a_send": 16,
    "a_refusal_speaks_for_every_attempt": 14,
    "probes_cover_only_the_latest_reference": 9047,
    "absence_counts_at_once": 116,
    "a_failed_probe_is_absence": 491,
    "a_partly_failed_scan_is_complete": 9679,
    "a_probe_is_dated_by_its_end": 12456,
    "a_replay_skips_the_gate": 57,
    "a_doubt_can_be_denied": 3,
    "a_late_receipt_is_dropped": 68,
    "nothing_is_watched": 159,
    "the_reconciler_sends": 54,
    "accepted_effects_are_not_restarted": 9,
    "a_cancel_is_never_too_late": 3,
    "a_cancel_of_an_unseen_identity_is_forgotten": 5,
    "a_restore_is_ignored": 58,
    "a_restore_holds_nothing": 140,
    "ending_a_restore_clears_every_effect": 69,
    "a_restore_forgets_no_reopening": 6601,
    "a_restored_ledger_admits_no_doubt": 28,
    "a_restored_ledger_refuses_without_asking": 645,
    "replays_go_on_to_the_windows_end": 55,
    "keys_are_never_replayed": 14,
    "a_resend_takes_the_latest_wording": 57,
}
# docs/testing.md says why, and names the tests that guard these rules instead.
NOT_CAUGHT = {"one_absent_probe_is_enough", "a_decision_may_be_stale"}


@pytest.fixture(autouse=True)
def bury_dead_processes():
    yield
    gc.collect()


@pytest.mark.parametrize("first", range(0, 500, 100))
def test_the_promises_hold(first):
    reports = [World(seed).run() for seed in range(first, first + 100)]
    assert [str(report) for report in reports if report.violations] == []
    for fault in ("crash", "freeze", "commit_unknown", "drop", "lose_reply", "shared commits"):
        assert sum(report.tally[fault] for report in reports) > 0


def test_a_seed_replays_exactly():
    assert [World(seed).run() for seed in range(15)] == [World(seed).run() for seed in range(15)]


@pytest.mark.parametrize("name", sorted(MUTANTS.keys() - NOT_CAUGHT))
def test_it_notices_a_missing_rule(name, monkeypatch):
    report = hunt(name, monkeypatch, itertools.count(CAUGHT_BY[name]))
    assert not any("raised" in violation for violation in report.violations)
    monkeypatch.undo()
    assert World(report.seed).run().violations == []
