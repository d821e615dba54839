"""Orders of events that a simpler protocol gets wrong."""

from datetime import UTC, datetime

from onceward import Absent, Ambiguous, Authority, Match, NotSent, Ok, Present, Rejected
from onceward.core import actions, protocol
from onceward.core.actions import Detail, Result, Verb
from onceward.core.callers import Caller
from onceward.core.controls import Order, Target
from onceward.core.protocol import Claim, Lookup
from tests.support.desk import ANA, Desk

LOST_REPLY = Ambiguous("no reply")


def cancel(desk):
    return desk.apply(actions.cancel, desk.intent().subject, ANA)


def test_a_frozen_workers_rejection_does_not_speak_for_a_later_attempt():
    desk = Desk(key_window="1h")
    frozen = desk.ask()
    desk.now += 11
    desk.answer(desk.run(), LOST_REPLY)
    assert desk.answer(frozen, Rejected("no")).kind == "unknown"
    assert desk.answer(desk.run(), Ok("obj_1")).kind == "committed"


def test_no_replay_is_claimed_that_could_arrive_outside_the_window():
    for age, replayed in ((79.9, True), (80.1, False), (99.9, False)):
        desk = Desk(key_window=100, send_timeout=10)
        desk.answer(desk.ask(), LOST_REPLY)
        desk.now += age
        assert isinstance(desk.ask(), Claim) is replayed


def test_a_refused_replay_leaves_the_first_send_in_doubt():
    desk = Desk(key_window="1h")
    desk.answer(desk.ask(), LOST_REPLY)
    for refusal in (Rejected("HTTP 401"), NotSent("HTTP 429")):
        told = desk.answer(desk.run(), refusal)
        assert (told.kind, told.state) == ("unknown", "AMBIGUOUS")


def test_a_grant_that_expires_before_the_replay_stops_it_and_denies_nothing():
    desk = Desk(probes=True, key_window="1h")
    caller = Caller("first", Authority("grant", datetime.fromtimestamp(desk.now + 5, UTC)))
    desk.answer(desk.ask(caller), LOST_REPLY)
    desk.now += 6
    desk.sight(desk.ask(caller), Absent())
    assert desk.ask(caller).outcome.kind == "unknown"
    desk.now += 60
    desk.sight(desk.ask(caller), Present((Match("obj_1"),)))
    assert (desk.ask(caller).outcome.kind, desk.record.claims) == ("committed", 1)


def test_a_destination_that_strips_the_reference_gets_a_bounded_number_of_sends():
    desk = Desk(probes=True, settle_within=30)
    while isinstance(turn := desk.run(Absent(), within=100_000), Claim):
        desk.answer(turn, LOST_REPLY)
    assert (desk.record.claims, turn.outcome.hold) == (2, "resends_spent")


def test_a_request_that_lands_after_lost_cancel_and_reopen_is_found():
    desk = Desk(probes=True, settle_within=30, max_resends=0)
    first = desk.ask()
    desk.answer(first, LOST_REPLY)
    desk.run(Absent(), within=100)
    assert cancel(desk) is Result.CANCELLED
    desk.apply(actions.act, Verb.REOPEN, ANA, desk.record.version, Detail())
    lookup = desk.ask()
    assert list(lookup.payloads) == [first.reference, f"{first.reference}_1"]
    desk.sight(lookup, Present((Match("obj_1", None, first.reference),)))
    assert desk.ask().outcome.receipt.reference == first.reference
    assert (desk.findings, desk.record.claims) == (["LOST", "CONTRADICTED"], 1)


def test_a_cancel_that_arrives_before_the_request_holds():
    desk = Desk()
    assert cancel(desk) is Result.CANCELLED
    assert (desk.ask().outcome.kind, desk.record.claims) == ("denied", 0)


def test_a_cancel_that_was_too_late_holds_once_the_attempt_proves_unsent():
    desk = Desk()
    claim = desk.ask()
    assert cancel(desk) is Result.TOO_LATE
    assert desk.answer(claim, NotSent("connection refused")).state == "CANCELLED"
    assert desk.run().outcome.kind == "denied"


def test_a_ledger_restored_to_before_a_claim_waits_for_its_request_to_land():
    forgotten = Desk(probes=True, settle_within=30).ask()
    desk = Desk(probes=True, settle_within=30)
    desk.order(Order.RESTORE, Target.ALL)
    held = desk.ask()
    assert (held.outcome.hold, held.delay) == ("restore", 40)
    desk.now += 40
    lookup = desk.ask()
    assert isinstance(lookup, Lookup)
    desk.sight(lookup, Present((Match("obj_1"),)))
    desk.answer(forgotten, Ok("obj_1"))
    assert (desk.record.claims, desk.record.copies, desk.findings) == (0, 1, ["CONFIRMED_UNIQUE"])


def test_after_a_restore_an_old_rejection_does_not_fail_what_a_forgotten_replay_did():
    desk = Desk(key_window="1h")
    frozen = desk.ask()
    desk.now += 60
    desk.order(Order.RESTORE, Target.ALL)
    assert desk.answer(frozen, Rejected("no")).kind == "unknown"


def test_declaring_a_key_window_later_does_not_replay_a_send_that_had_no_key():
    desk = Desk()
    desk.answer(desk.ask(), LOST_REPLY)
    desk.rules = Desk(key_window="1h").rules
    assert isinstance(desk.run(), protocol.Rest)


def test_a_new_destination_cannot_prove_a_send_to_the_old_one_absent():
    desk = Desk(probes=True, settle_within=30)
    desk.answer(desk.ask(), LOST_REPLY)
    desk.rules = protocol.Rules(desk.rules.effect_type, "another", desk.rules.declaration)
    assert (desk.run(Absent()).outcome.hold, desk.record.claims) == ("parked", 1)


def test_a_block_holds_for_an_effect_that_was_first_named_by_a_cancel():
    desk = Desk()
    cancel(desk)
    desk.order(Order.BLOCK, Target.DESTINATION, "shop")
    desk.apply(actions.act, Verb.REOPEN, ANA, desk.record.version, Detail(corrected=desk.intent()))
    for _ in range(2):  # A retried activity must end too.
        assert desk.apply(protocol.resume, desk.rules, "t", retried=False).outcome.kind == "denied"


def test_an_abandoned_send_is_remembered_after_a_reopening():
    desk = Desk()
    desk.answer(desk.ask(), LOST_REPLY)
    for verb in (Verb.ABANDON, Verb.REOPEN):
        desk.apply(actions.act, verb, ANA, desk.record.version, Detail())
    assert "may have happened" in desk.answer(desk.ask(), Rejected("no")).message
    assert cancel(desk) is Result.TOO_LATE


def test_a_replay_spends_an_operators_resend():
    desk = Desk(key_window=100)
    desk.answer(desk.ask(), LOST_REPLY)
    desk.apply(actions.act, Verb.RESEND, ANA, desk.record.version, Detail())
    desk.answer(desk.run(), LOST_REPLY)
    desk.now += 100
    assert (desk.ask().outcome.hold, desk.record.claims) == ("parked", 2)
