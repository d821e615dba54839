"""A caller's turn at an effect: admit the request, run the gate, and claim a send or say why not.

Each public function here is the body of one ledger transaction.
"""

from dataclasses import replace
from typing import TypeAlias

from msgspec import Struct

from onceward.core import events, gate, outcome, steps
from onceward.core.answers import Indeterminate
from onceward.core.callers import Caller
from onceward.core.declaration import Declaration
from onceward.core.draft import Draft
from onceward.core.effects import EffectType, Intent
from onceward.core.fold import HEARD, heard_key
from onceward.core.identity import Subject, reference_of
from onceward.core.outcome import Outcome
from onceward.core.record import Fate
from onceward.core.states import IN_DOUBT, OPEN, Hold, State

# A restored ledger may have forgotten reopenings too, so probes try this many later references.
FORGOTTEN_REOPENINGS = 2


class Rules(Struct, frozen=True):
    """What the host declared about one effect type and its destination."""

    effect_type: EffectType
    destination: str
    declaration: Declaration


class Claim(Struct, frozen=True):
    """Once committed, the permission for exactly one send."""

    subject: Subject
    attempt: int
    token: str
    reference: str
    payload: str
    request_id: str


class Lookup(Struct, frozen=True):
    """A probe to make, of every reference that the effect has used."""

    subject: Subject
    began: float
    reference: str
    payloads: dict[str, str]
    since: float
    bound: bool = True
    """False if the fields are a refused request's, which a forgotten send need not have shared."""


class Rest(Struct, frozen=True):
    """Nothing to do now. `delay` is None if time alone changes nothing."""

    outcome: Outcome
    delay: float | None = None


Turn: TypeAlias = Claim | Lookup | Rest


def request(
    draft: Draft, rules: Rules, intent: Intent, caller: Caller, token: str, *, retried: bool
) -> Turn:
    """A turn for a caller that brings its own payload and stays until it has an answer."""
    rules = _routed(draft, rules)
    _introduce(draft, rules, intent)
    if inquiry := _before_refusing(draft, rules, caller, intent):
        return inquiry
    # A worker that declares the type differently may read a request's own retry as a conflict.
    resumed = retried and draft.record.sent_for(caller.request_id)
    admitted = _admit(draft, rules, intent, caller, resumed=resumed)
    if isinstance(admitted, Outcome):
        return Rest(admitted)
    return _advance(draft, rules, caller, admitted, token, retried, _variant(draft, intent))


def accept(draft: Draft, rules: Rules, intent: Intent, caller: Caller) -> tuple[Outcome, bool]:
    """Take a request on for a caller that may leave. True means that it now needs a `resume`."""
    record, repeat = draft.record, draft.record.binding is not None
    rules = _routed(draft, rules)
    _introduce(draft, rules, intent)
    admitted = _admit(draft, rules, intent, caller)
    if isinstance(admitted, Outcome):
        return admitted, False
    if new := not any(earlier.covers(caller) for earlier in record.accepted):
        draft.emit(events.Accepted(caller))
    if admitted.hold and not record.hold and record.state is State.PERSISTED:
        draft.emit(events.Held(admitted.hold))
    told = current_outcome(draft, rules, caller.request_id)
    if repeat:
        _tell(draft, caller, admitted, told, _variant(draft, intent))
    return told, new


def status(draft: Draft, rules: Rules, caller: Caller) -> Outcome:
    """Where an accepted request stands. This records nothing."""
    record = draft.record
    if record.state is State.PERSISTED and not record.accepted:
        denial = gate.permission(draft, rules.effect_type, caller).denial
        return _denied(draft, rules, denial.evidence if denial else "the gate denied it")
    return current_outcome(draft, rules, caller.request_id)


def current_outcome(draft: Draft, rules: Rules | None, request_id: str = "") -> Outcome:
    """Where the effect stands. `rules` is None if this host doesn't declare its type."""
    return outcome.outcome_of(draft.record, request_id, draft.payload, _forgetful(draft, rules))


def resume(draft: Draft, rules: Rules, token: str, *, retried: bool) -> Turn:
    """A turn on behalf of the accepted requests."""
    rules = _routed(draft, rules)
    _expire(draft)
    for caller in list(draft.record.accepted):
        allowed = gate.permission(draft, rules.effect_type, caller)
        last = caller == draft.record.accepted[-1]
        if allowed.denial and draft.record.state is State.PERSISTED:
            if inquiry := _before_refusing(draft, rules, caller, None):
                return inquiry
            told = _denied(draft, rules, allowed.denial.evidence)
            _tell(draft, caller, allowed, told, None)
            if last:
                return Rest(told)
        elif last or not allowed.denial:
            return _advance(draft, rules, caller, allowed, token, retried, None)
    if draft.record.state in (None, State.PERSISTED):
        return Rest(_denied(draft, rules, "no accepted request is left"))
    return Rest(current_outcome(draft, rules))


def observe(draft: Draft, rules: Rules) -> Lookup | Rest:
    """A turn for the reconciler, which reads the destination and never sends."""
    _expire(draft)
    record, probes = draft.record, rules.declaration.probes
    rules = _routed(draft, rules)
    declared = rules.declaration
    if record.watched_since is not None and not probes:
        draft.emit(events.WatchEnded())
    if record.round.probe_wanted_at is not None and not declared.probes:
        draft.emit(events.Probed(draft.now, Indeterminate("its destination can't be asked")))
    step = steps.next_step(record, declared, draft.now, restored_at=draft.restored_at)
    if isinstance(step, steps.Probe):
        return _lookup(draft, rules)
    until = None
    if isinstance(step, steps.Wait):
        until = step.until
        if step.hold and step.hold.needs_person and step.hold is not record.hold:
            draft.emit(events.Held(step.hold))
    return Rest(current_outcome(draft, rules), until and until - draft.now)


def _routed(draft: Draft, rules: Rules) -> Rules:
    """Follow a change of destination. The new one knows nothing of a send to the old one."""
    record = draft.record
    if not record.version or record.destination == rules.destination:
        return rules
    unaided = replace(rules.declaration, probes=False, key_window=None, settle_within=None)
    blind = Rules(rules.effect_type, rules.destination, unaided)
    # An operator's resend speaks for the old destination, and is gated and recorded as the new's.
    doubted = record.doubts and not record.round.permit
    if doubted or (record.destination and _forgetful(draft, blind)):
        return blind
    draft.emit(events.Named(record.subject, rules.destination))
    return rules


def _introduce(draft: Draft, rules: Rules, intent: Intent) -> None:
    record = draft.record
    if not record.version:
        draft.emit(events.Named(intent.subject, rules.destination))
    if record.round.unverified and record.binding is None:  # The watch needs fields to probe with.
        draft.emit(events.Bound(draft.keep(intent.payload), intent.material))
    _expire(draft)


def _before_refusing(
    draft: Draft, rules: Rules, caller: Caller, intent: Intent | None
) -> Lookup | Rest | None:
    """A restored ledger asks the destination before it answers "denied" or "failed"."""
    record, declared, restored_at = draft.record, rules.declaration, draft.restored_at
    if restored_at is None or not declared.probes or record.proof or record.state in IN_DOUBT:
        return None
    alive = record.state in (None, State.PERSISTED)
    if alive and not gate.permission(draft, rules.effect_type, caller).denial:
        return None
    step = steps.inquiry(record, declared, draft.now, restored_at)
    if isinstance(step, steps.Wait):
        return Rest(outcome.unknown(record, step.hold), step.until and step.until - draft.now)
    return _lookup(draft, rules, intent) if step else None


def _admit(
    draft: Draft, rules: Rules, intent: Intent, caller: Caller, *, resumed: bool = False
) -> gate.Permission | Outcome:
    """Bind a new effect's payload, and answer at once any request that can never lead to a send."""
    record = draft.record
    allowed = gate.permission(draft, rules.effect_type, caller)
    state, binding = record.state, record.binding
    comparable = state is not State.CANCELLED and not resumed
    if binding and comparable and binding.material != intent.material:
        differing = {field for field, _ in binding.material.items() ^ intent.material.items()}
        told = outcome.conflict(record, tuple(sorted(differing)))
    elif allowed.denial and state in (None, State.PERSISTED):
        told = _denied(draft, rules, allowed.denial.evidence)
    else:
        if binding is None and state is not State.CANCELLED:
            draft.emit(events.Bound(draft.keep(intent.payload), intent.material))
        if record.state in OPEN:
            return allowed
        told = current_outcome(draft, rules, caller.request_id)
        sender = record.sender and record.sender.request_id
        if caller.request_id == (record.proof.request_id if record.proof else sender):
            return told  # The sender's own retry is not a repeat.
    _tell(draft, caller, allowed, told, _variant(draft, intent))
    return told


def _advance(
    draft: Draft,
    rules: Rules,
    caller: Caller,
    allowed: gate.Permission,
    token: str,
    retried: bool,
    variant: Intent | None,
) -> Turn:
    record, declared = draft.record, rules.declaration
    step = steps.next_step(
        record,
        declared,
        draft.now,
        may_send=not (allowed.denial or allowed.hold),
        retried=retried,
        restored_at=draft.restored_at,
    )
    if isinstance(step, steps.Send):
        return _claim(draft, declared, caller, allowed, token, step, variant)
    if isinstance(step, steps.Probe):
        return _lookup(draft, rules)
    wait = step if isinstance(step, steps.Wait) else steps.Wait(None)
    hold, times = _hold(draft, rules, allowed, wait), [wait.until]
    changed = hold is not None and hold is not record.hold
    if hold and changed:
        draft.emit(events.Held(hold))
    told = current_outcome(draft, rules, caller.request_id)
    refused = bool(allowed.denial or allowed.hold) and record.state is not State.DISPATCHED
    own = caller in record.accepted or caller == record.sender
    if refused or not own:
        _tell(draft, caller, allowed, told, variant, again=changed and refused)
    if hold is Hold.RATE_CAP and (cap := rules.effect_type.rate_cap):
        times.append(draft.standing.recent_sends(rules.effect_type.name)[1] + cap.period)
    if caller.authority and not allowed.denial:
        times.append(caller.authority.expires_at.timestamp())
    if record.state is State.DISPATCHED:  # Another worker's answer may be recorded at any moment.
        times.append(draft.now + max(0.05, (draft.now - record.last_claim_at) / 2))
    until = min(filter(None, times), default=None)
    return Rest(told, until and until - draft.now)


def _hold(draft: Draft, rules: Rules, allowed: gate.Permission, wait: steps.Wait) -> Hold | None:
    record = draft.record
    if record.state is State.DISPATCHED:
        return None
    if wait.hold and wait.hold.needs_person:
        return wait.hold
    if record.state in IN_DOUBT and allowed.denial:
        return Hold.PARKED if steps.beyond_proof(record, rules.declaration) else None
    return allowed.hold or wait.hold


def _claim(
    draft: Draft,
    declared: Declaration,
    caller: Caller,
    allowed: gate.Permission,
    token: str,
    step: steps.Send,
    variant: Intent | None,
) -> Claim:
    record = draft.record
    payload = record.binding and draft.payload(record.binding.digest)
    if not payload:
        raise RuntimeError(f"the open effect {record.effect_id} has no payload")
    digest = draft.keep(variant.payload) if variant else None
    checks = (*allowed.checks, gate.dedup(record, sending=True, variant=digest))
    draft.emit(events.Decided(record.decisions + 1, caller, checks, variant=digest))
    attempt = record.claims + 1
    deadline, keyed = draft.now + declared.send_timeout, declared.key_window is not None
    draft.emit(events.Claimed(attempt, token, deadline, step.replay, keyed))
    return Claim(record.subject, attempt, token, record.reference, payload, caller.request_id)


def _lookup(draft: Draft, rules: Rules, intent: Intent | None = None) -> Lookup:
    """`intent` supplies fields to probe with where the ledger holds none."""
    record, forgetful = draft.record, _forgetful(draft, rules)
    digests = dict(record.earlier)
    if record.binding:
        digests[record.reference] = record.binding.digest
    payloads = {
        reference: payload
        for reference, digest in digests.items()
        if (payload := draft.payload(digest)) is not None
    }
    latest = payloads.get(record.reference) or (intent and intent.payload)
    if forgetful and latest:
        for reopenings in range(record.reopenings + FORGOTTEN_REOPENINGS + 1):
            payloads.setdefault(reference_of(record.effect_id, reopenings), latest)
    # Where the ledger may have forgotten a send, nothing says how old that send is.
    since = record.created_at if record.round.claims and not forgetful else 0
    bound = record.reference in digests or intent is None
    return Lookup(record.subject, draft.now, record.reference, payloads, since, bound)


def _expire(draft: Draft) -> None:
    for attempt in draft.record.attempts:
        if attempt.fate is Fate.OPEN and attempt.deadline <= draft.now:
            draft.emit(events.Expired(attempt.number, attempt.token))


def _variant(draft: Draft, intent: Intent) -> Intent | None:
    binding = draft.record.binding
    return intent if binding and binding.digest != intent.digest else None


def _denied(draft: Draft, rules: Rules, reason: str) -> Outcome:
    return outcome.denied(draft.record, reason, _forgetful(draft, rules))


def _forgetful(draft: Draft, rules: Rules | None) -> bool:
    if draft.record.proof or (restored_at := draft.restored_at) is None:
        return False
    return not (rules and steps.cleared(draft.record, rules.declaration, restored_at))


def _tell(
    draft: Draft,
    caller: Caller,
    allowed: gate.Permission,
    told: Outcome,
    variant: Intent | None,
    *,
    again: bool = False,
) -> None:
    """Record a decision that led to no send, once for each request and answer."""
    record = draft.record
    # Among more waiting callers than the record remembers, each poll would look new.
    crowded = not told.kind.final and len(record.heard) >= HEARD and variant is None
    known = heard_key(caller.request_id, told.kind) in record.heard
    if (known or crowded) and not again and not (told.kind.final and caller in record.accepted):
        return
    digest = draft.keep(variant.payload) if variant else None
    checks = (*allowed.checks, gate.dedup(record, sending=False, variant=digest))
    draft.emit(
        events.Decided(record.decisions + 1, caller, checks, told.kind, told.message, digest)
    )
