"""What a transition hands to the engine: a send to make, a probe to make, or an answer to give."""

from typing import TypeAlias

from msgspec import Struct

from onceward.core.model import events, outcomes
from onceward.core.model.declaration import Declaration
from onceward.core.model.effects import Intent, Route
from onceward.core.model.identity import Subject, stamp_of
from onceward.core.model.limits import amount_of
from onceward.core.model.outcomes import Outcome
from onceward.core.model.record import Record
from onceward.core.protocol import breaker, budgets, gate, progress, restore, sight_checks
from onceward.core.protocol.timing import Wait
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule


class Claim(Struct, frozen=True, gc=False):
    """Once committed, the permission for exactly one send."""

    subject: Subject
    attempt: int
    token: str
    reference: str
    stamp: str
    payload: str
    request_id: str
    salt: str
    """So that recording its answer does not depend on a codec."""
    record: Record
    """For the ledger alone, which may go on with it when the answer comes."""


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
    salt: str = ""


class Result(Struct, frozen=True, gc=False):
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


NextAction: TypeAlias = Claim | Probe | Result


def waiting(tx: Transaction, outcome: Outcome, wait: Wait) -> Result:
    return Result(outcome, wait.until and wait.until - tx.now)


def current_outcome(tx: Transaction, route: Route | None, request_id: str = "") -> Outcome:
    """Where the effect stands. `route` is None if this process doesn't declare its type."""
    possible = restore.possible_sends(tx, route.declaration if route else None)
    return outcomes.outcome_of(tx.record, request_id, tx.stored, possible)


def denied(tx: Transaction, route: Route, reason: str) -> Outcome:
    return outcomes.denied(tx.record, reason, restore.possible_sends(tx, route.declaration))


def variant_of(tx: Transaction, intent: Intent | None) -> str | None:
    """Keep a request's payload if it is not the one that stands, and return its digest."""
    differs = intent and tx.record.binding and not tx.is_bound_to(intent.digest)
    return tx.keep(intent.payload) if intent and differs else None


@rule("a reference has one payload")
def claim(
    tx: Transaction,
    route: Route,
    allowed: gate.Permission,
    intent: Intent | None,
    token: str,
    replay: bool,
) -> Claim:
    record, declared, caller = tx.record, route.declaration, allowed.caller
    if not (payload := tx.payload()):
        raise RuntimeError(f"the open effect {record.effect_id} has no payload")
    variant = variant_of(tx, intent)
    checks = (*allowed.checks, *gate.dedup(record, sending=True, variant=variant))
    tx.emit(events.Decided(record.decisions + 1, caller, checks, variant=variant))
    attempt = record.last_claim.number + 1
    deadline, keyed = tx.now + declared.send_timeout, declared.key_window is not None
    stamp = _stamp(record, record.reference, declared)
    account = declared.account(record.subject.scope) or ""
    styled = None if stamp == record.reference else stamp
    for charge in budgets.owed(tx, route.effect_type, payload) if route.effect_type.budgets else ():
        # One that can't be told was approved, and takes all the room that there is.
        cost = charge.cost if charge.cost.is_finite() else amount_of(charge.budget.limit)
        tx.spends[charge.key] = (cost, tx.now + charge.budget.period)
    sent = (replay, keyed, styled, account, tx.trace, tuple(tx.spends))
    tx.emit(events.Claimed(attempt, token, deadline, *sent))
    breaker.claimed(tx, declared)
    named = (record.subject, attempt, token, record.reference, stamp)
    return Claim(*named, payload, caller.request_id, tx.salt, record)


@rule("a reference keeps the form in which it was sent")
def _stamp(record: Record, reference: str, declared: Declaration) -> str:
    used = reference in record.seen or any(it.reference == reference for it in record.attempts)
    return record.stamp(reference) if used else stamp_of(reference, declared.reference_style)


@rule("a probe covers every reference")
def probe(tx: Transaction, route: Route, intent: Intent | None = None) -> Probe:
    """`intent` supplies fields to probe with where the ledger holds none."""
    record = tx.record
    digests = dict(record.earlier)
    if record.binding:
        digests[record.reference] = record.binding.digest
    payloads = {ref: text for ref, key in digests.items() if (text := tx.stored(key))}
    since = record.created_at if record.generation.sends else 0
    if (recovery := restore.recovery_check(tx, route.declaration)) and not recovery.cleared:
        since = 0  # Nothing says how old a forgotten send is.
        if latest := payloads.get(record.reference) or (intent and intent.payload):
            payloads |= {ref: payloads.get(ref, latest) for ref in recovery.references()}
    bound = record.reference in digests or intent is None
    stamps = {ref: _stamp(record, ref, route.declaration) for ref in payloads}
    check = sight_checks.needed_since(tx, route.declaration)
    breaker.probing(tx, route.declaration)
    clearing = bool(recovery and recovery.clearable)
    followed, proof = progress.followed_id(record, route.declaration), record.proof
    follows = (proof.reference, followed) if proof and followed else None
    scans = not follows or (route.declaration.probes and record.watched)
    found_by = (payloads, stamps, since, check, bound, clearing, scans, follows)
    return Probe(record.subject, tx.now, record.reference, *found_by, tx.salt)
