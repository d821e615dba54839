"""What a turn hands to the engine: a send to make, a probe to make, or an answer to give."""

from typing import TypeAlias

from msgspec import Struct

from onceward.core.model import events, outcome
from onceward.core.model.declaration import Declaration
from onceward.core.model.effects import Intent, Route
from onceward.core.model.identity import Subject, stamp_of
from onceward.core.model.limits import amount_of
from onceward.core.model.outcome import Outcome
from onceward.core.model.record import Record
from onceward.core.protocol import breaker, budgets, gate, progress, restore, sight
from onceward.core.protocol.draft import Draft
from onceward.core.protocol.pace import Wait
from onceward.core.rules import rule


class Claim(Struct, frozen=True):
    """Once committed, the permission for exactly one send."""

    subject: Subject
    attempt: int
    token: str
    reference: str
    stamp: str
    payload: str
    request_id: str


class Probe(Struct, frozen=True):
    subject: Subject
    began: float
    reference: str
    payloads: dict[str, str]
    """Each reference to look for, with the fields that went with it."""
    stamps: dict[str, str]
    """The form in which each of those is looked for."""
    since: float
    check_since: float | None = None
    """If set, a sight check that began no earlier must come first."""
    bound: bool = True
    """False if the fields are a refused request's, which a forgotten send need not have shared."""
    by_identity: bool = False
    """Its absence would clear a forgotten send, which is known by its identity alone."""
    scans: bool = True
    """False if only `follows` is read."""
    follows: tuple[str, str] | None = None
    """The reference and id of an object whose progress is read by that id."""


class Told(Struct, frozen=True):
    outcome: Outcome
    delay: float | None = None
    """Seconds until the next step's wait ends. None if time alone changes nothing."""
    needs_driver: bool = False
    """The service has just become its owner."""
    last: bool = False
    """Not final, but waiting would not make it so."""
    following: bool = False
    """It exists, and its caller waits for its progress."""
    withdrawn: bool = False
    """It is denied only because its own activity gave up."""

    @property
    def ends_wait(self) -> bool:
        return (self.outcome.kind.final and not self.following) or self.last


Move: TypeAlias = Claim | Probe | Told


def waiting(draft: Draft, told: Outcome, wait: Wait) -> Told:
    return Told(told, wait.until and wait.until - draft.now)


def current_outcome(draft: Draft, route: Route | None, request_id: str = "") -> Outcome:
    """Where the effect stands. `route` is None if this process doesn't declare its type."""
    possible = restore.possible_sends(draft, route.declaration if route else None)
    return outcome.outcome_of(draft.record, request_id, draft.payloads, possible)


def denied(draft: Draft, route: Route, reason: str) -> Outcome:
    return outcome.denied(draft.record, reason, restore.possible_sends(draft, route.declaration))


def variant_of(draft: Draft, intent: Intent | None) -> str | None:
    """Keep a request's payload if it is not the one that stands, and return its digest."""
    binding = draft.record.binding
    differs = intent and binding and binding.digest != intent.digest
    return draft.keep(intent.payload) if intent and differs else None


@rule("a reference has one payload")
def claim(
    draft: Draft,
    route: Route,
    allowed: gate.Permission,
    intent: Intent | None,
    token: str,
    replay: bool,
) -> Claim:
    record, declared, caller = draft.record, route.declaration, allowed.caller
    payload = record.binding and draft.payloads.get(record.binding.digest)
    if not payload:
        raise RuntimeError(f"the open effect {record.effect_id} has no payload")
    variant = variant_of(draft, intent)
    checks = (*allowed.checks, gate.dedup(record, sending=True, variant=variant))
    draft.emit(events.Decided(record.decisions + 1, caller, checks, variant=variant))
    attempt = record.last_claim.number + 1
    deadline, keyed = draft.now + declared.send_timeout, declared.key_window is not None
    stamp = _stamp(record, record.reference, declared)
    account = declared.account(record.subject.scope) or ""
    styled = None if stamp == record.reference else stamp
    for charge in budgets.owed(draft, route.effect_type, payload):
        # One that can't be told was approved, and takes all the room that there is.
        cost = charge.cost if charge.cost.is_finite() else amount_of(charge.budget.limit)
        draft.spends[charge.key] = (cost, draft.now + charge.budget.period)
    sent = (replay, keyed, styled, account, draft.trace, tuple(draft.spends))
    draft.emit(events.Claimed(attempt, token, deadline, *sent))
    breaker.claimed(draft, declared)
    return Claim(
        record.subject, attempt, token, record.reference, stamp, payload, caller.request_id
    )


@rule("a reference keeps the form in which it was sent")
def _stamp(record: Record, reference: str, declared: Declaration) -> str:
    used = reference in record.seen or any(it.reference == reference for it in record.attempts)
    return record.stamp(reference) if used else stamp_of(reference, declared.reference_style)


@rule("a probe covers every reference")
def probe(draft: Draft, route: Route, intent: Intent | None = None) -> Probe:
    """`intent` supplies fields to probe with where the ledger holds none."""
    record = draft.record
    digests = dict(record.earlier)
    if record.binding:
        digests[record.reference] = record.binding.digest
    payloads = {ref: draft.payloads[key] for ref, key in digests.items() if key in draft.payloads}
    since = record.created_at if record.round.sends else 0
    if (cover := restore.cover(draft, route.declaration)) and not cover.cleared:
        since = 0  # Nothing says how old a forgotten send is.
        if latest := payloads.get(record.reference) or (intent and intent.payload):
            payloads |= {ref: payloads.get(ref, latest) for ref in cover.references()}
    bound = record.reference in digests or intent is None
    stamps = {ref: _stamp(record, ref, route.declaration) for ref in payloads}
    check = sight.needed_since(draft, route.declaration)
    breaker.probing(draft, route.declaration)
    clearing = bool(cover and cover.clearable)
    followed, proof = progress.followed_id(record, route.declaration), record.proof
    follows = (proof.reference, followed) if proof and followed else None
    scans = not follows or (route.declaration.probes and record.watched)
    found_by = (payloads, stamps, since, check, bound, clearing, scans, follows)
    return Probe(record.subject, draft.now, record.reference, *found_by)
