"""The protocol with one rule taken out. Each mutant names a rule, wherever its code may be."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from random import Random

from msgspec.structs import replace
from temporalio import exceptions

from onceward import Absent, Indeterminate, LedgerUnavailable, NotSent, Present, State
from onceward.core.model import events, outcomes
from onceward.core.model.answers import SightVerdict
from onceward.core.model.callers import Caller
from onceward.core.model.identity import stamp_of
from onceward.core.model.possible_sends import Cause
from onceward.core.model.record import AttemptStatus
from onceward.core.model.states import FindingKind
from onceward.core.protocol import gate, next_actions, operator_actions
from onceward.core.protocol.next_actions import Claim, Result
from onceward.core.rules import RULES
from tests.simulator.plan import Plan
from tests.simulator.world import World

MUTANTS = {}


@dataclass(frozen=True)
class Mutant:
    rule: str
    broken: object
    """Stands in for the function that keeps the rule, and is given that function first."""
    where: object
    """Picks the plans in which the rule can matter, which only shortens the search."""

    def install(self, monkeypatch):
        original = RULES[self.rule]
        *path, name = original.__qualname__.split(".")
        owner = reduce(getattr, path, sys.modules[original.__module__])
        monkeypatch.setattr(owner, name, lambda *a, **k: self.broken(original, *a, **k))


def mutant(rule, where=lambda plan: True):
    def register(broken):
        MUTANTS[broken.__name__] = Mutant(rule, broken, where)

    return register


def bounded(plan):
    return plan.tier == "C2 bounded" and not plan.broken


@mutant(
    "one committed claim permits one send",
    lambda p: not p.probes and p.rates["commit_fails"] > 0.05 and not p.restore,
)
async def send_on_an_unconfirmed_claim(_, engine, route, effect_id, decide, read_set):
    computed = []

    def remembered(tx):
        computed.append(decide(tx, f"unconfirmed.{tx.now}"))
        return computed[-1]

    with suppress(LedgerUnavailable):
        return await engine.ledger.apply(effect_id, remembered, read_set)
    if computed and isinstance(computed[-1], Claim):
        return computed[-1]
    raise LedgerUnavailable("down")


@mutant("nothing is sent past its deadline", lambda p: bounded(p) and p.rates["freeze"] > 0.02)
async def send_after_the_deadline(original, destination, outbound, watch):
    object.__setattr__(outbound, "deadline", float("inf"))
    return await original(destination, outbound, watch)


@mutant("an expired claim is a doubt")
def an_expired_claim_permits_a_send(_, tx):
    for each in list(tx.record.attempts):
        if each.status is AttemptStatus.OPEN and each.deadline <= tx.now:
            tx.emit(events.Answered(each.number, each.token, each.reference, NotSent("expired")))


@mutant(
    "a refusal covers only its own attempt",
    lambda p: p.window and p.rates["refuse"] > 0.3 and p.rates["lose_reply"] > 0.3,
)
def a_refusal_speaks_for_every_attempt(original, record, attempt, answer, at):
    record.attempts[:] = [attempt]
    original(record, attempt, answer, at)


@mutant(
    "a probe covers every reference", lambda p: p.broken and p.rates["delay"] and p.rates["lag"]
)
def probes_cover_only_the_latest_reference(original, *given):
    probe = original(*given)
    latest = {key: text for key, text in probe.payloads.items() if key == probe.reference}
    return replace(probe, payloads=latest)


@mutant("absence counts only past the bound", bounded)
def absence_counts_at_once(original, record, declared):
    return original(record, declared) and record.last_claim.at


@mutant("only a complete scan shows absence", lambda p: bounded(p) and p.rates["probe_fails"] > 0.5)
async def a_failed_probe_is_absence(original, destination, outbounds):
    sighting = await original(destination, outbounds)
    return Absent() if isinstance(sighting, Indeterminate) else sighting


@mutant(
    "only a complete scan shows absence",
    lambda p: p.second_life and not p.broken and p.rates["lose_reply"] > 0.3,
)
async def a_partly_failed_scan_is_complete(original, destination, outbounds):
    sighting = await original(destination, outbounds)
    return Present(sighting.matches) if isinstance(sighting, Present) else sighting


@mutant(
    "a probe is dated by its beginning",
    lambda p: bounded(p) and p.unchecked and p.max_resends and p.rates["lose_reply"] > 0.3,
)
def a_probe_is_dated_by_its_end(original, tx, route, probe, *rest):
    return original(tx, route, replace(probe, began=tx.now), *rest)


@mutant("absence takes two probes", bounded)
def one_absent_probe_is_enough(original, tx, *given):
    original(tx, *given)
    if tx.record.generation.probes.first_counted:
        tx.emit(events.Found(FindingKind.LOST, "one probe"))


@mutant("a probe must show that it can see", lambda p: p.blind and not p.window)
def a_blind_probe_is_believed(*_):
    return SightVerdict.SEES


@mutant("a probe must show that it can see", lambda p: p.blind == "for a while")
def blindness_is_for_good(original, look, tx, declared):
    return (
        SightVerdict.BLIND if tx.record.generation.probes.blind_at else original(look, tx, declared)
    )


@mutant("no witness, no resend", lambda p: p.blind and p.witness != "early" and not p.window)
def a_probe_needs_no_witness(*_):
    return SightVerdict.UNCHECKED


@mutant("a probe must show that it can see", lambda p: bounded(p) and p.witness == "late")
def a_later_witness_does_not_count(original, look, tx, declared):
    waited = tx.record.generation.probes.blindness is SightVerdict.UNWITNESSED
    return SightVerdict.UNWITNESSED if waited else original(look, tx, declared)


@mutant("one object is one effect", lambda p: p.confusion == "another's")
def two_effects_share_an_object(*_):
    return None


@mutant(
    "a reply that names what a probe gave to another effect needs a person",
    lambda p: p.confusion == "another's",
)
def a_shared_object_goes_unreported(*_):
    pass


@mutant("a void object is no match before a first send", lambda p: p.confusion == "void")
def an_old_failure_is_adopted(*_):
    return True


@mutant("an id that the request gave names no second object", lambda p: p.confusion == "container")
def a_container_is_a_duplicate(_, tx, object_id, probed_with=None):
    return object_id


@mutant("an object is followed by its id", lambda p: p.by_id and not p.probes)
def only_a_probe_follows(*_):
    return None


@mutant("what is still pending at the end needs a person", lambda p: p.finishing)
def pending_for_ever(*_):
    pass


@mutant("what is pending and can't be followed needs a person", lambda p: p.finishing)
def pending_once_pruned(*_):
    pass


@mutant("an old witness does not vouch for a frozen index", lambda p: p.blind == "frozen index")
def any_witness_will_do(*_):
    return False


@mutant("a name is ours only if we may have sent it", lambda p: p.replays == "exists")
def a_taken_name_is_a_refusal(_, record, attempt, at):
    record.attempts.clear()


@mutant("a reference keeps the form in which it was sent", lambda p: p.change == "hashed")
def a_new_style_applies_at_once(_, record, reference, declared):
    return stamp_of(reference, declared.reference_style)


@mutant("every send passes the gate")
def a_replay_skips_the_gate(original, tx, declared, caller, intent):
    allowed = original(tx, declared, caller, intent)
    return gate.Permission(caller, ()) if tx.record.attempts_in_doubt else allowed


@mutant("a rate cap counts every claim", lambda p: p.capped)
def a_replay_is_not_capped(original, tx, declared):
    return None if tx.record.attempts_in_doubt else original(tx, declared)


@mutant("an approval covers one payload under one reference", lambda p: p.approval)
def an_approval_outlives_a_reopening(original, record):
    return original(record) or (record.reopenings and record.binding and record.binding.digest)


@mutant("what may have happened is never denied")
def a_doubt_can_be_denied(original, record, allowed):
    return allowed.denial if record.open else original(record, allowed)


@mutant("late evidence is kept", lambda p: not p.probes)
def a_late_receipt_is_dropped(original, tx, route, claim, answer, requests=()):
    attempt = tx.record.attempt(claim.token)
    if attempt and attempt.status is not AttemptStatus.OPEN:
        return next_actions.current_outcome(tx, route, claim.request_id)
    return original(tx, route, claim, answer, requests)


@mutant("what may yet appear is probed for", lambda p: p.broken)
def nothing_is_watched(original, record, declared):
    doubtful = record.state in (State.DISPATCHED, State.AMBIGUOUS)
    return original(record, declared) if doubtful else None


@mutant("only an owner sends")
def the_reconciler_takes_over(original, tx, **given):
    if tx.record.open and not tx.record.accepted:
        tx.emit(events.Accepted(Caller("nobody")))
    return original(tx, **given)


@mutant("what the service owns has a driver")
async def accepted_effects_are_not_restarted(*_):
    pass


@mutant(
    "a workflow that has ended owns nothing",
    lambda p: bounded(p) and p.rates["drop"] > 0.5 and not (p.restore or p.approval),
)
async def a_terminated_workflow_is_not_noticed(*_):
    pass


@mutant("an owner that has gone is recorded as gone")
def nobody_ever_leaves(*_, **options):
    pass


@mutant("what an operator lets go is sent by the service", lambda p: p.approval)
def an_approval_is_only_recorded(*_):
    pass


@mutant("a cancel holds, and says when it came too late")
def a_cancel_is_never_too_late(original, *given):
    original(*given)
    return operator_actions.ActionResult.CANCELLED


@mutant("a cancel holds, and says when it came too late")
def a_cancel_of_an_unseen_identity_is_forgotten(original, tx, subject, by):
    return (
        original(tx, subject, by) if tx.record.version else operator_actions.ActionResult.CANCELLED
    )


@mutant(
    "a decision names the version that it saw", lambda p: not p.probes and p.rates["drop"] > 0.5
)
def a_decision_may_be_stale(original, record, verb, seen):
    original(record, verb, record.version)


@mutant("a new destination knows nothing of a send to the old one", lambda p: "another" in str(p))
def a_new_destination_is_trusted(_, tx, route):
    return route


@mutant("a restored ledger sends nothing that is not cleared", lambda p: p.restore and not p.window)
def a_restore_is_ignored(*_, **options):
    return None


@mutant(
    "a forgotten send is given time to land",
    lambda p: p.restore and bounded(p) and min(p.rates["lag"], p.rates["delay"]) > 0.5,
)
def a_restore_holds_nothing(_, recovery):
    return recovery.declared_at


@mutant("ending a restore frees only later effects", lambda p: p.restore and not p.window)
def ending_a_restore_clears_every_effect(original, control, known_since):
    return original(control, float("inf")) or (original(control, 0) and not control.lifted_at)


@mutant(
    "a restored ledger probes for forgotten reopenings",
    lambda p: (
        p.restore
        and p.bound
        and p.busy
        and p.rates["refuse"] > 0.3
        and not (p.approval or p.picky or p.blind or p.rates["drop"])
    ),
)
def a_restore_forgets_no_reopening(original, recovery):
    return [reference for reference in original(recovery) if reference <= recovery.record.reference]


@mutant("a restored ledger admits its doubt", lambda p: p.restore)
def a_restored_ledger_admits_no_doubt(*_):
    return []


@mutant("every send that may exist is admitted", lambda p: p.restore)
def only_the_ledgers_own_attempts_are_listed(original, tx, declared):
    return [send for send in original(tx, declared) if send.cause is Cause.UNANSWERED]


@mutant("every send that may exist is admitted", lambda p: p.withdrawals)
def an_unanswered_send_is_left_off_the_list(original, tx, declared):
    return [send for send in original(tx, declared) if send.cause is not Cause.UNANSWERED]


@mutant(
    "a restored ledger asks before it refuses",
    lambda p: p.restore and p.probes and p.scripted and not (p.busy or p.approval),
)
def a_restored_ledger_refuses_without_asking(*_, **named):
    return None


@mutant("a key is replayed, and only inside its window", lambda p: p.window == 6 and not p.probes)
def replays_go_on_to_the_windows_end(original, record, declared):
    return original(record, declared) and record.generation.sends.first_at + declared.key_window


@mutant("a key is replayed, and only inside its window", lambda p: p.window == 200)
def keys_are_never_replayed(*_):
    return None


@mutant("a withdrawal answers only what is proved", lambda p: p.withdrawals)
def a_withdrawal_does_not_wait(original, tx, **given):
    action = original(tx, **given)
    return action if tx.record.proof else Result(outcomes.denied(tx.record, "withdrawn", []))


@mutant(
    "only a person rules out what older code may have sent", lambda p: p.after_cutover and p.bound
)
def older_code_kept_to_the_bound(_, recovery):
    return False


@mutant("an outage holds the other sends", lambda p: p.outage == "errors")
def sends_go_on_into_an_outage(*_):
    return None


@mutant("a send that arrives ends the outage", lambda p: p.outage == "errors")
def a_breaker_never_closes(*_):
    pass


@mutant("a destination is left alone for as long as it asks", lambda p: p.outage == "throttled")
def retry_after_holds_only_its_own_effect(*_):
    return 0


@mutant("a replay is not held until its window closes", lambda p: p.calm and p.window == 12)
def a_replay_waits_for_the_breaker(original, tx, declared, replay):
    return original(tx, declared, False)


@mutant("a ledger that lacks a watermark declares a restore", lambda p: p.undeclared)
def marks_are_not_checked(*_):
    return None


@mutant("a ledger that lacks a watermark declares a restore", lambda p: p.undeclared)
def each_process_declares_it_again(original, known, held, orders):
    orders = list(orders)
    return original(known, held, orders[1:] if len(orders) == 1 else orders)


@mutant("Temporal's copy of the watermarks is checked", lambda p: p.undeclared)
async def the_copy_is_not_read(*_):
    return {}


@mutant("nothing is claimed while the copy can't be kept", lambda p: p.uncopied)
def the_copy_may_freeze(*_):
    pass


@mutant("a watermark that was deleted is not lost", lambda p: p.restore and p.rates["crash"])
def a_deleted_mark_is_a_restore(_, held, name):
    return held.get(name, 0)


@mutant("a look-alike is not sent without a person", lambda p: p.misspelt)
def another_spelling_is_another_effect(*_):
    pass


@mutant("a probe that fails permits no send", lambda p: p.probes and p.rates["probe_fails"] > 0.5)
def a_suspect_is_probed_only_once(original, record, retried):
    return original(record, retried) and not record.generation.probes.latest


@mutant(
    "a workflow's denied request stays denied",
    lambda p: p.blocked and not p.guarded and p.rates["freeze"] > 0.02,
)
def a_frozen_attempt_outlives_a_denial(*_):
    return False


@mutant("a denied request takes no owner's place", lambda p: p.blocked and not p.guarded)
def a_denied_request_stays_next_in_line(*_):
    pass


@mutant("a tombstone still knows who was denied", lambda p: p.prunings and p.rates["freeze"] > 0.02)
def pruning_forgets_a_denial(*_):
    return ()


@mutant("a tombstone's denial is stored", lambda p: p.prunings and p.rates["freeze"] > 0.02)
def a_tombstone_denies_without_a_record(_, event):
    return not isinstance(event, events.Decided)


@mutant("a forgotten send may have had other fields", lambda p: p.picky and not p.window)
async def any_fields_will_do(*_):
    return False


@mutant("a forgotten send may have gone to another destination")
def the_route_never_changed(*_):
    return False


@mutant("a budget is never passed without a person", lambda p: p.budgeted)
def any_effect_fits(*_):
    return True


@mutant("an effect counts until it is proved not to have happened", lambda p: p.budgeted)
def a_doubt_frees_its_budget(original, record):
    return record.state is not State.AMBIGUOUS and original(record)


@mutant("what is not sent in time is cancelled", lambda p: p.expiring)
def nothing_expires(*_):
    pass


@mutant("what may yet fail is followed", lambda p: p.finishing and p.probes)
def success_is_final(original, record, declared):
    return None if record.progress == "succeeded" else original(record, declared)


@mutant("an object is reversed once, and speaks for no other", lambda p: p.finishing and p.probes)
def a_failure_counts_each_time_it_is_seen(*_):
    return True


@mutant(
    "an earlier generation's failure settles no later send",
    lambda p: p.finishing and not p.probes,
)
def any_failure_ends_the_doubt(*_):
    return False


@mutant(
    "only what is at rest is pruned", lambda p: p.prunings and p.after_cutover and p.withdrawals
)
def whatever_is_settled_is_pruned(_, record):
    return record.state and not record.open


@mutant("a tombstone still knows what happened", lambda p: p.prunings)
def a_stub_forgets_its_objects(original, record):
    return replace(original(record), made=(), end=("rejected", "forgotten"))


@mutant("a reference has one payload")
def a_resend_takes_the_latest_wording(original, tx, route, allowed, intent, *rest):
    claim = original(tx, route, allowed, intent, *rest)
    return replace(claim, payload=intent.payload) if intent else claim


def guarded(plan):
    return plan.guarded and not (plan.broken or plan.restore)


@mutant("a write in doubt does not leave again", guarded)
def an_sdk_may_retry(*_, **named):
    pass


@mutant("a refusal speaks only for the write that it answers", guarded)
def any_refusal_is_believed(*_):
    return []


@mutant("a guarded activity's failure is checked before its workflow hears of it", guarded)
def the_last_failure_goes_to_the_workflow(*_):
    return None


@mutant(
    "an activity does not fail while another request may send",
    lambda p: guarded(p) and p.effects == 1,
)
def a_rival_may_send_after_the_refund(*_):
    return False


@mutant("a guarded activity's failure is checked before its workflow hears of it", guarded)
def a_timeout_is_not_checked(original, call, ended, cancelled):
    cause = not ended.cancelled() and getattr(ended.exception(), "cause", None)
    return None if isinstance(cause, exceptions.TimeoutError) else original(call, ended, cancelled)


@mutant("only a send spends an attempt", guarded)
def a_hold_spends_the_attempts(original, tx, caller, attempts):
    return original(tx, caller, attempts) or bool(tx.record.hold and attempts < 9)


@mutant("an activity fails only with nothing in doubt", guarded)
def an_activity_gives_up_in_doubt(original, tx, route):
    return original(tx, route) or tx.record.state is State.AMBIGUOUS


@mutant("a request is withdrawn before its activity fails", guarded)
def a_failed_request_stays_alive(*_):
    pass


@mutant("a withdrawn request stays withdrawn", lambda p: guarded(p) and p.rates["freeze"] > 0.02)
def a_frozen_attempt_outlives_its_withdrawal(original, record, waiting, event):
    original(record, waiting, event)
    record.withdrawn = []


@mutant("a withdrawal does not bar a later request", guarded)
def a_withdrawal_is_for_good(*_):
    pass


@mutant("a workflow that lacks its result is on a list", guarded)
def a_missing_result_is_on_no_list(*_, **named):
    pass


@mutant("nothing is sent for a workflow that has gone on", guarded)
def an_operator_sends_for_any_workflow(*_):
    return False


@mutant(
    "what was stored before there was a codec is still recognised",
    lambda p: p.codec == "after a deploy",
)
def a_codec_makes_old_fields_conflict(original, fingerprint, salt):
    return original(fingerprint, salt)[1:]


@mutant("an answer does not wait for a codec", lambda p: p.codec and not p.probes)
async def an_answer_waits_for_the_codec(*_):
    pass


@mutant(
    "a witness that can't be decoded counts as missed",
    lambda p: p.codec and p.blind == "frozen index",
)
def an_unreadable_witness_is_left_out(original, found):
    return original([it for it in found if not it.encoded])


@mutant(
    "fields that come after a probe are probed with at once", lambda p: p.restore and p.prunings
)
def new_fields_wait_for_the_next_probe(*_):
    return False


@mutant("a withdrawn owner makes way for an activity that waits", guarded)
def a_withdrawn_owner_stays(*_):
    pass


@mutant("a claim's record serves only while nothing has followed the claim")
def an_answer_trusts_the_version_of_its_claim(_, claim, row):
    return claim is not None and claim.record.version == row.version


def hunt(name, monkeypatch, seeds):
    """The first of these seeds that catches a mutant."""
    mutant = MUTANTS[name]
    mutant.install(monkeypatch)
    reports = (World(seed).run() for seed in seeds if mutant.where(Plan.draw(Random(seed), seed)))
    return next((report for report in reports if report.violations), None)
