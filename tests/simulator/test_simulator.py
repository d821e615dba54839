import pytest

from onceward.core.rules import RULES
from tests.simulator.mutants import MUTANTS, hunt
from tests.simulator.world import World

# Where each search starts. If a change to the simulator moves the catch, it goes on from there.
CAUGHT_BY = {
    "an_answer_trusts_the_version_of_its_claim": 90,
    "a_codec_makes_old_fields_conflict": 13,
    "an_unreadable_witness_is_left_out": 118996,
    "new_fields_wait_for_the_next_probe": 60567,
    "a_withdrawn_owner_stays": 192345,
    "an_answer_waits_for_the_codec": 35203,
    "only_the_ledgers_own_attempts_are_listed": 18,
    "a_denied_request_stays_next_in_line": 94435,
    "a_tombstone_denies_without_a_record": 92289,
    "the_copy_may_freeze": 620,
    "another_spelling_is_another_effect": 162,
    "a_suspect_is_probed_only_once": 3,
    "a_frozen_attempt_outlives_a_denial": 13370,
    "a_deleted_mark_is_a_restore": 140,
    "two_effects_share_an_object": 8,
    "a_shared_object_goes_unreported": 163,
    "pending_for_ever": 112,
    "pending_once_pruned": 243748,
    "only_a_probe_follows": 456,
    "an_old_failure_is_adopted": 109,
    "a_probe_needs_no_witness": 517,
    "a_later_witness_does_not_count": 212,
    "a_container_is_a_duplicate": 107,
    "an_sdk_may_retry": 1107,
    "any_refusal_is_believed": 39,
    "the_last_failure_goes_to_the_workflow": 3,
    "a_timeout_is_not_checked": 9,
    "a_rival_may_send_after_the_refund": 639,
    "a_hold_spends_the_attempts": 87,
    "an_activity_gives_up_in_doubt": 51,
    "a_failed_request_stays_alive": 75,
    "a_frozen_attempt_outlives_its_withdrawal": 1017,
    "a_withdrawal_is_for_good": 123,
    "a_missing_result_is_on_no_list": 201,
    "an_operator_sends_for_any_workflow": 21,
    "whatever_is_settled_is_pruned": 49153,
    "a_failure_counts_each_time_it_is_seen": 1306,
    "any_fields_will_do": 5179,
    "the_copy_is_not_read": 355,
    "a_stub_forgets_its_objects": 24,
    "success_is_final": 3714,
    "nothing_expires": 100,
    "a_doubt_frees_its_budget": 458,
    "any_effect_fits": 32,
    "each_process_declares_it_again": 19,
    "marks_are_not_checked": 117,
    "a_replay_waits_for_the_breaker": 89,
    "retry_after_holds_only_its_own_effect": 93,
    "a_breaker_never_closes": 442,
    "sends_go_on_into_an_outage": 89,
    "older_code_kept_to_the_bound": 1003,
    "a_withdrawal_does_not_wait": 36,
    "a_new_style_applies_at_once": 32,
    "a_taken_name_is_a_refusal": 32,
    "any_witness_will_do": 16883,
    "blindness_is_for_good": 1598,
    "a_blind_probe_is_believed": 248,
    "a_new_destination_is_trusted": 3562,
    "an_approval_is_only_recorded": 673,
    "nobody_ever_leaves": 99,
    "a_terminated_workflow_is_not_noticed": 857,
    "the_reconciler_takes_over": 15,
    "an_approval_outlives_a_reopening": 76,
    "a_replay_is_not_capped": 224,
    "send_on_an_unconfirmed_claim": 1096,
    "send_after_the_deadline": 3298,
    "an_expired_claim_permits_a_send": 35,
    "a_refusal_speaks_for_every_attempt": 267,
    "probes_cover_only_the_latest_reference": 1333,
    "absence_counts_at_once": 476,
    "a_failed_probe_is_absence": 500,
    "a_partly_failed_scan_is_complete": 1896242,
    "a_probe_is_dated_by_its_end": 317184,
    "a_replay_skips_the_gate": 14,
    "a_doubt_can_be_denied": 32,
    "a_late_receipt_is_dropped": 26,
    "nothing_is_watched": 65,
    "accepted_effects_are_not_restarted": 1,
    "a_cancel_is_never_too_late": 1,
    "a_cancel_of_an_unseen_identity_is_forgotten": 5,
    "a_restore_is_ignored": 310,
    "a_restore_holds_nothing": 18385,
    "ending_a_restore_clears_every_effect": 492,
    "a_restore_forgets_no_reopening": 133624,
    "a_restored_ledger_admits_no_doubt": 67,
    "a_restored_ledger_refuses_without_asking": 1685,
    "replays_go_on_to_the_windows_end": 3921,
    "keys_are_never_replayed": 14,
    "a_resend_takes_the_latest_wording": 143,
}
# docs/testing.md says why, and names the tests that guard these rules instead.
NOT_CAUGHT = {
    "an_unanswered_send_is_left_off_the_list",
    "pruning_forgets_a_denial",
    "one_absent_probe_is_enough",
    "a_decision_may_be_stale",
    "the_route_never_changed",
    "any_failure_ends_the_doubt",
}


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in (125, 250, 375))]
)
def test_the_promises_hold(first):
    reports = [World(seed).run() for seed in range(first, first + 125)]
    assert [str(report) for report in reports if report.violations] == []
    for fault in (
        "crash",
        "freeze",
        "commit_unknown",
        "drop",
        "lose_reply",
        "shared commits",
        "approvals",
        "waits for a rate cap",
        "mixed deployments",
        "blind probes",
        "holds for want of a witness",
        "compensations",
    ):
        assert sum(report.tally[fault] for report in reports) > 0


def test_a_witness_that_is_missed_inside_its_bound_is_no_finding():
    assert World(37483).run().violations == []


def test_a_first_send_whose_probe_finds_anothers_object_waits_for_a_person():
    world = World(36052)
    assert world.run().violations == []
    assert world.record(world.intents[0].subject.effect_id).attention == "blind"


def test_a_failure_behind_a_replayed_reply_is_noticed():
    world = World(85105)
    assert world.run().violations == []
    assert world.record(world.intents[1].subject.effect_id).progress == "failed"


def test_a_tombstone_that_is_reopened_is_sent_once_by_the_next_request():
    world = World(50475)
    assert world.run().violations == []
    [made] = world.provider.live(world.intents[0].subject.effect_id)
    assert [it.result for it in world.transfers.all if it.request_id == made.sender] == [made.id]


@pytest.mark.parametrize("seed", [92289, 94435])
def test_nothing_is_sent_for_a_workflow_that_was_denied(seed):
    assert World(seed).run().violations == []


def test_a_visit_that_a_codec_put_off_comes_soon():
    assert World(93241).run().violations == []


def test_a_probe_that_outlasts_a_pruning_takes_no_container_for_a_duplicate():
    assert World(110080).run().violations == []


def test_a_salt_that_a_restore_forgot_makes_no_conflict():
    assert World(5674).run().violations == []


def test_a_workflow_whose_result_died_with_its_worker_before_it_was_encoded_ends():
    assert World(11301).run().violations == []


def test_every_rule_has_a_mutant():
    assert {mutant.rule for mutant in MUTANTS.values()} == RULES.keys()


def test_a_seed_replays_exactly():
    assert [World(seed).run() for seed in range(15)] == [World(seed).run() for seed in range(15)]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(MUTANTS.keys() - NOT_CAUGHT))
def test_it_notices_a_missing_rule(name, monkeypatch):
    report = hunt(name, monkeypatch, range(CAUGHT_BY[name], CAUGHT_BY[name] + 50_000))
    assert report, "its catch has moved: hunt further, and note the new seed"
    assert not any("raised" in violation for violation in report.violations)
    monkeypatch.undo()
    assert World(report.seed).run().violations == []
