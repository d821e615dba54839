"""Orders of events that a simpler protocol gets wrong."""

from dataclasses import replace
from datetime import UTC, datetime

from onceward import Absent, Ambiguous, Authority, Match, NotSent, Ok, Present, Rejected
from onceward.core.model.callers import Caller
from onceward.core.model.controls import ControlKind, Target
from onceward.core.protocol import operator_actions, transitions
from onceward.core.protocol.next_actions import Claim, Probe, Result
from onceward.core.protocol.operator_actions import ActionResult, Detail, Verb
from tests.support.pad import ANA, Pad

LOST_REPLY = Ambiguous("no reply")


def cancel(pad):
    return pad.apply(operator_actions.cancel, pad.intent().subject, ANA)


def test_a_frozen_workers_rejection_does_not_speak_for_a_later_attempt():
    pad = Pad(key_window="1h")
    frozen = pad.ask()
    pad.now += 11
    pad.answer(pad.run(), LOST_REPLY)
    assert pad.answer(frozen, Rejected("no")).kind == "unknown"
    assert pad.answer(pad.run(), Ok("obj_1")).kind == "committed"


def test_no_replay_is_claimed_that_could_arrive_outside_the_window():
    for age, replayed in ((79.9, True), (80.1, False), (99.9, False)):
        pad = Pad(key_window=100, send_timeout=10)
        pad.answer(pad.ask(), LOST_REPLY)
        pad.now += age
        assert isinstance(pad.ask(), Claim) is replayed


def test_a_refused_replay_leaves_the_first_send_in_doubt():
    pad = Pad(key_window="1h")
    pad.answer(pad.ask(), LOST_REPLY)
    for refusal in (Rejected("HTTP 401"), NotSent("HTTP 429")):
        told = pad.answer(pad.run(), refusal)
        assert (told.kind, told.state) == ("unknown", "AMBIGUOUS")


def test_a_grant_that_expires_before_the_replay_stops_it_and_denies_nothing():
    pad = Pad(probes=True, key_window="1h")
    caller = Caller("first", Authority("grant", datetime.fromtimestamp(pad.now + 5, UTC)))
    pad.answer(pad.ask(caller), LOST_REPLY)
    pad.now += 6
    pad.sight(pad.ask(caller), Absent())
    assert pad.ask(caller).outcome.kind == "unknown"
    pad.now += 60
    pad.sight(pad.ask(caller), Present((Match("obj_1"),)))
    assert (pad.ask(caller).outcome.kind, pad.record.last_claim.number) == ("committed", 1)


def test_a_destination_that_strips_the_reference_gets_a_bounded_number_of_sends():
    pad = Pad(probes=True, settle_within=30)
    while isinstance(turn := pad.run(Absent(), within=100_000), Claim):
        pad.answer(turn, LOST_REPLY)
    assert (pad.record.last_claim.number, turn.outcome.hold) == (2, "resends_spent")


def test_a_request_that_lands_after_lost_cancel_and_reopen_is_found():
    pad = Pad(probes=True, settle_within=30, max_resends=0)
    first = pad.ask()
    pad.answer(first, LOST_REPLY)
    pad.run(Absent(), within=100)
    assert cancel(pad) is ActionResult.CANCELLED
    pad.apply(operator_actions.act, Verb.REOPEN, ANA, pad.record.version, Detail())
    probe = pad.ask()
    assert list(probe.payloads) == [first.reference, f"{first.reference}_1"]
    pad.sight(probe, Present((Match("obj_1", None, first.reference),)))
    assert pad.ask().outcome.receipt.reference == first.reference
    assert (pad.findings, pad.record.last_claim.number) == (["LOST", "CONTRADICTED"], 1)


def test_a_cancel_that_arrives_before_the_request_holds():
    pad = Pad()
    assert cancel(pad) is ActionResult.CANCELLED
    assert (pad.ask().outcome.kind, pad.record.last_claim.number) == ("denied", 0)


def test_a_cancel_that_was_too_late_holds_once_the_attempt_proves_unsent():
    pad = Pad()
    claim = pad.ask()
    assert cancel(pad) is ActionResult.TOO_LATE
    assert pad.answer(claim, NotSent("connection refused")).state == "CANCELLED"
    assert pad.run().outcome.kind == "denied"


def test_a_ledger_restored_to_before_a_claim_waits_for_its_request_to_land():
    forgotten = Pad(probes=True, settle_within=30).ask()
    pad = Pad(probes=True, settle_within=30)
    pad.control(ControlKind.RESTORE, Target.ALL)
    held = pad.ask()
    assert (held.outcome.hold, held.delay) == ("restore", 40)
    pad.now += 40
    probe = pad.ask()
    assert isinstance(probe, Probe)
    pad.sight(probe, Present((Match("obj_1"),)))
    pad.answer(forgotten, Ok("obj_1"))
    assert (pad.record.last_claim.number, pad.record.copies, pad.findings) == (
        0,
        1,
        ["CONFIRMED_UNIQUE"],
    )


def test_after_a_restore_an_old_rejection_does_not_fail_what_a_forgotten_replay_did():
    pad = Pad(key_window="1h")
    frozen = pad.ask()
    pad.now += 60
    pad.control(ControlKind.RESTORE, Target.ALL)
    assert pad.answer(frozen, Rejected("no")).kind == "unknown"


def test_declaring_a_key_window_later_does_not_replay_a_send_that_had_no_key():
    pad = Pad()
    pad.answer(pad.ask(), LOST_REPLY)
    pad.route = Pad(key_window="1h").route
    assert isinstance(pad.run(), Result)


def test_a_new_destination_cannot_prove_a_send_to_the_old_one_absent():
    pad = Pad(probes=True, settle_within=30)
    pad.answer(pad.ask(), LOST_REPLY)
    pad.route = replace(pad.route, destination="another")
    assert (pad.run(Absent()).outcome.hold, pad.record.last_claim.number) == ("parked", 1)


def test_a_block_holds_for_an_effect_that_was_first_named_by_a_cancel():
    pad = Pad()
    cancel(pad)
    pad.control(ControlKind.BLOCK, Target.DESTINATION, "shop")
    pad.apply(
        operator_actions.act, Verb.REOPEN, ANA, pad.record.version, Detail(corrected=pad.intent())
    )
    for _ in range(2):  # A retried activity must end too.
        assert pad.apply(transitions.resume, "t", pad.route, retried=False).outcome.kind == "denied"


def test_an_abandoned_send_is_remembered_after_a_reopening():
    pad = Pad()
    pad.answer(pad.ask(), LOST_REPLY)
    for verb in (Verb.ABANDON, Verb.REOPEN):
        pad.apply(operator_actions.act, verb, ANA, pad.record.version, Detail())
    assert "may have happened" in pad.answer(pad.ask(), Rejected("no")).message
    assert cancel(pad) is ActionResult.TOO_LATE


def test_a_replay_spends_an_operators_resend():
    pad = Pad(key_window=100)
    pad.answer(pad.ask(), LOST_REPLY)
    pad.apply(operator_actions.act, Verb.RESEND, ANA, pad.record.version, Detail())
    pad.answer(pad.run(), LOST_REPLY)
    pad.now += 100
    assert (pad.ask().outcome.hold, pad.record.last_claim.number) == ("parked", 2)
