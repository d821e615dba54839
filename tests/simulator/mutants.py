"""The protocol with one rule taken out. Each takes pytest's `monkeypatch`."""

from contextlib import suppress
from random import Random

from msgspec.structs import replace

from onceward import Absent, Indeterminate, LedgerUnavailable, NotSent, Present, State
from onceward.activities import calls
from onceward.activities.engine import Engine
from onceward.activities.reconciler import Reconciler
from onceward.core import actions, events, evidence, fold, gate, protocol, steps
from onceward.core import draft as drafts
from onceward.core.callers import Caller
from onceward.core.record import Fate
from onceward.ledger import Ledger
from tests.simulator.plan import Plan
from tests.simulator.world import World

MUTANTS = {}


def bounded(plan):
    return plan.tier == "C2 bounded" and not plan.broken


def mutant(owner, name, where=lambda plan: True):
    """Replaces `owner.name` with the decorated function, which gets the original first.

    `where` picks the plans in which the rule can matter, which only shortens the search.
    """

    def register(broken):
        def install(monkeypatch):
            original = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *a, **k: broken(original, *a, **k))

        MUTANTS[broken.__name__] = (install, where)

    return register


@mutant(Ledger, "apply")
async def send_on_an_unconfirmed_claim(original, ledger, effect_id, change, effect_type=None):
    computed = []

    def remembered(draft):
        computed.append(change(draft))
        return computed[-1]

    with suppress(LedgerUnavailable):
        return await original(ledger, effect_id, remembered, effect_type)
    if computed and isinstance(computed[-1], protocol.Claim):
        return computed[-1]
    raise LedgerUnavailable("down")


@mutant(calls, "send", lambda p: bounded(p) and p.rates["freeze"] > 0.02)
async def send_after_the_deadline(original, destination, outbound):
    object.__setattr__(outbound, "deadline", float("inf"))
    return await original(destination, outbound)


@mutant(protocol, "_expire")
def an_expired_claim_permits_a_send(_, draft):
    for each in list(draft.record.attempts):
        if each.fate is Fate.OPEN and each.deadline <= draft.now:
            draft.emit(events.Answered(each.number, each.token, each.reference, NotSent("expired")))


@mutant(fold, "_refused")
def a_refusal_speaks_for_every_attempt(original, record, attempt, answer, at):
    record.attempts[:] = [attempt]
    original(record, attempt, answer, at)


@mutant(protocol, "_lookup", lambda p: p.broken and p.rates["delay"] and p.rates["lag"])
def probes_cover_only_the_latest_reference(original, *given):
    lookup = original(*given)
    latest = {key: text for key, text in lookup.payloads.items() if key == lookup.reference}
    return replace(lookup, payloads=latest)


@mutant(steps, "absence_counts_from", bounded)
def absence_counts_at_once(original, record, declared):
    return original(record, declared) and record.last_claim_at


@mutant(calls, "probe", lambda p: bounded(p) and p.rates["probe_fails"] > 0.5)
async def a_failed_probe_is_absence(original, destination, outbounds):
    sighting = await original(destination, outbounds)
    return Absent() if isinstance(sighting, Indeterminate) else sighting


@mutant(calls, "probe", lambda p: bounded(p) and p.rates["probe_fails"] > 0.5)
async def a_partly_failed_scan_is_complete(original, destination, outbounds):
    sighting = await original(destination, outbounds)
    return Present(sighting.matches) if isinstance(sighting, Present) else sighting


@mutant(evidence, "record_probe", lambda p: bounded(p) and p.rates["lag"] > 0.5)
def a_probe_is_dated_by_its_end(original, draft, rules, lookup, sighting):
    return original(draft, rules, replace(lookup, began=draft.now), sighting)


@mutant(gate, "permission")
def a_replay_skips_the_gate(original, draft, declared, caller):
    return gate.Permission(()) if draft.record.doubts else original(draft, declared, caller)


@mutant(protocol, "_admit")
def a_doubt_can_be_denied(original, draft, *given, **options):
    admitted = original(draft, *given, **options)
    denied = isinstance(admitted, gate.Permission) and admitted.denial
    return protocol.outcome.denied(draft.record, "denied") if denied else admitted


@mutant(evidence, "record_answer", lambda p: not p.probes)
def a_late_receipt_is_dropped(original, draft, rules, claim, answer):
    attempt = draft.record.attempt(claim.token)
    if attempt and attempt.fate is not Fate.OPEN:
        return protocol.current_outcome(draft, rules, claim.request_id)
    return original(draft, rules, claim, answer)


@mutant(steps, "next_probe_at", lambda p: p.broken)
def nothing_is_watched(original, record, declared):
    doubtful = record.state in (State.DISPATCHED, State.AMBIGUOUS)
    return original(record, declared) if doubtful else None


@mutant(Engine, "observe")
async def the_reconciler_sends(original, engine, effect_id, effect_type):
    route = engine.routes[effect_type]

    def decide(draft, token):
        sender = draft.record.sender or Caller("nobody")
        protocol._expire(draft)
        allowed = gate.Permission((gate.deny_list(draft, route.rules.effect_type),))
        return protocol._advance(draft, route.rules, sender, allowed, token, False, None)

    await engine._drive(route, effect_id, decide)
    return await original(engine, effect_id, effect_type)


@mutant(Reconciler, "_restart")
async def accepted_effects_are_not_restarted(*_):
    pass


@mutant(actions, "cancel")
def a_cancel_is_never_too_late(original, *given):
    original(*given)
    return actions.Result.CANCELLED


@mutant(actions, "cancel")
def a_cancel_of_an_unseen_identity_is_forgotten(original, draft, subject, by):
    return original(draft, subject, by) if draft.record.version else actions.Result.CANCELLED


@mutant(actions, "check", lambda p: not p.probes and p.rates["drop"] > 0.5)
def a_decision_may_be_stale(original, record, verb, seen):
    original(record, verb, record.version)


@mutant(steps, "_after_restore", lambda p: p.restore and not p.window)
def a_restore_is_ignored(*_):
    return None


@mutant(steps, "_after_restore", lambda p: p.restore and not p.window)
def a_restore_holds_nothing(original, record, declared, now, restored_at, replay):
    earlier = restored_at - declared.send_timeout - (declared.settle_within or 0)
    return original(record, declared, now, earlier, replay)


@mutant(drafts, "declared_restore", lambda p: p.restore and not p.window)
def ending_a_restore_clears_every_effect(original, standing, known_since):
    return original(standing)


@mutant(protocol, "_lookup", lambda p: p.restore and p.bound and p.rates["refuse"])
def a_restore_forgets_no_reopening(original, draft, *given):
    lookup = original(draft, *given)
    known = {key: text for key, text in lookup.payloads.items() if key <= lookup.reference}
    return replace(lookup, payloads=known)


@mutant(protocol, "_forgetful", lambda p: p.restore)
def a_restored_ledger_admits_no_doubt(*_):
    return False


@mutant(protocol, "_before_refusing", lambda p: p.restore and p.probes and p.rates["refuse"])
def a_restored_ledger_refuses_without_asking(*_):
    return None


@mutant(steps, "replay_until", lambda p: p.window == 6 and not p.probes)
def replays_go_on_to_the_windows_end(original, record, declared):
    return original(record, declared) and record.round.first_claim_at + declared.key_window


@mutant(steps, "replay_until", lambda p: p.window == 200)
def keys_are_never_replayed(*_):
    return None


@mutant(protocol, "_claim")
def a_resend_takes_the_latest_wording(
    original, draft, declared, caller, allowed, token, step, variant
):
    claim = original(draft, declared, caller, allowed, token, step, variant)
    return replace(claim, payload=variant.payload) if variant else claim


@mutant(evidence, "_record_no_match", bounded)
def one_absent_probe_is_enough(original, draft, rules, began, sighting):
    original(draft, rules, began, sighting)
    if draft.record.round.absent_since is not None:
        draft.emit(events.Found(evidence.FindingKind.LOST, "one probe"))


def hunt(name, monkeypatch, seeds):
    """The first of these seeds that catches a mutant."""
    install, where = MUTANTS[name]
    install(monkeypatch)
    reports = (World(seed).run() for seed in seeds if where(Plan.draw(Random(seed))))
    return next((report for report in reports if report.violations), None)
