"""Recording what the destination said, and the findings that follow from it.

Each public function here is the body of one ledger transaction, and is safe to repeat.
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from onceward.core.model import answers, events
from onceward.core.model.answers import (
    Absent,
    Indeterminate,
    Match,
    Present,
    ProbeResult,
    SightVerdict,
)
from onceward.core.model.declaration import Declaration
from onceward.core.model.effects import Route
from onceward.core.model.identity import Subject
from onceward.core.model.outcomes import Outcome
from onceward.core.model.record import AttemptStatus, Record
from onceward.core.model.states import IN_DOUBT, FindingKind
from onceward.core.protocol import breaker, objects, progress, restore, sight_checks, steps
from onceward.core.protocol.next_actions import Claim, Probe, current_outcome
from onceward.core.protocol.objects import Attribution
from onceward.core.protocol.sight_checks import SightCheck
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule

_Reasoned = TypeVar("_Reasoned", bound=answers.Answer | ProbeResult | None)
_STATUS = re.compile(r"(HTTP \d{3}\b:? ?)?(.*)", re.DOTALL)


@rule("late evidence is kept")
def record_answer(
    tx: Transaction,
    route: Route,
    claim: Claim,
    answer: answers.Answer,
    requests: tuple[answers.HttpRequest, ...] = (),
) -> Outcome:
    """Keep an answer however late it comes, even if a restored ledger has forgotten its claim."""
    record = tx.record
    answered = partial(
        events.Answered, claim.attempt, claim.token, claim.reference, requests=requests
    )
    # Words and results are kept on a repeat too, since the codec may have been down before.
    answer = _quoted(tx, route, answer)
    if attempt := record.attempt(claim.token):
        breaker.answered(tx, route.declaration, attempt, answer)
    if isinstance(answer, answers.Exists):
        if attempt and attempt.status not in (AttemptStatus.OK, AttemptStatus.TAKEN):
            _weigh(tx, answered(answer, needs_probe=route.declaration.probes))
    elif isinstance(answer, answers.Ok):
        result = tx.keep_result(answer.result)
        if attempt is None or attempt.status is not AttemptStatus.OK:
            tx.name(claim.subject, route.destination)
            lost = attempt is not None and attempt.status is AttemptStatus.LOST
            kept = answers.Ok(objects.new_id(tx, answer.id), result)
            _weigh(tx, answered(kept), unexpected=lost)
            objects.check_receipt(tx, route.destination, route.declaration, kept.id)
            made = Match(kept.id, None, claim.reference, answer.status)
            progress.note(tx, route.declaration, [made], None)
    elif attempt and attempt.status is not AttemptStatus.OK:
        news = attempt.status is AttemptStatus.OPEN or not isinstance(answer, answers.Ambiguous)
        recovery = restore.recovery_check(tx)
        if (
            isinstance(answer, answers.Rejected)
            and recovery
            and recovery.declared_at >= attempt.claimed_at
        ):
            # A later attempt that the ledger has forgotten may have succeeded.
            answer = answers.NotSent(f"rejected before a restore: {answer.reason}")
        if news:
            tx.emit(answered(answer))
    return current_outcome(tx, route, claim.request_id)


@rule("a probe is dated by its beginning")
def record_probe(
    tx: Transaction,
    route: Route,
    probe: Probe,
    probe_result: ProbeResult,
    sight_check: SightCheck | None = None,
    narrow: bool = False,
) -> None:
    """`narrow` is true if the probe could not do without fields that are not identity."""
    record, declared = tx.record, route.declaration
    tx.name(probe.subject, route.destination)
    probe_result = _quoted(tx, route, probe_result)
    if answers.reached(probe_result):
        breaker.probe_answered(tx, declared, probe.began)
    matches = probe_result.matches if isinstance(probe_result, Present) else ()
    attribution = objects.attribute(tx, route.destination, declared, matches)
    if len(own := attribution.own) == 1:
        own = [
            replace(own[0], id=objects.new_id(tx, own[0].id, probe.payloads.get(probe.reference)))
        ]
    if isinstance(probe_result, Present):
        whole = Present((*own,), probe_result.complete)
        probe_result = (
            _attributed(record, probe, whole) if own else _nothing(attribution, whole.complete)
        )
    complete = (
        probe_result.complete
        if isinstance(probe_result, Present)
        else isinstance(probe_result, Absent)
    )
    if isinstance(probe_result, Present):
        found = _kept(tx, probe_result.matches)
        under = {match.reference for match in found.matches}
        stamps = {
            ref: it for ref, it in probe.stamps.items() if ref in under and it != record.stamp(ref)
        }
        _record_presence(tx, declared, events.Probed(probe.began, found, stamps=stamps))
        stood = record.proof is not None
        if probe.scans and record.copies == 1 and record.classification is None:
            tx.emit(events.Found(FindingKind.CONFIRMED_UNIQUE, "a probe found one object"))
        progress.note(tx, declared, probe_result.matches, probe.began)
        if not stood:  # Only objects that were reversed are there.
            probe_result = _nothing(attribution, complete)
    if not isinstance(probe_result, Present):
        if probe.reference != record.reference:
            return  # It was reopened meanwhile, and the new reference was not looked for.
        if isinstance(probe_result, Absent) and not probe.bound:
            probe_result = Indeterminate("nothing was found, but with a refused request's fields")
        if (recovery := restore.recovery_check(tx, declared)) and not (
            recovery.cleared or probe.by_identity
        ):
            narrow = True  # Or a bound that is declared later would make proof of it.
        _record_no_match(tx, route, probe.began, probe_result, sight_check, narrow, attribution)
    watched_since = record.watched_since
    if complete and watched_since is not None and probe.began >= watched_since + declared.watch_for:
        tx.emit(events.WatchEnded())


def record_notice(tx: Transaction, route: Route, match: Match) -> bool:
    """A webhook about one reference. False if that was never sent, so the object is not ours."""
    record, declared, reference = tx.record, route.declaration, match.reference
    used = {*record.seen, *record.earlier, *(attempt.reference for attempt in record.attempts)}
    asks = progress.can_ask(record, declared)
    if record.pruned and asks:  # It has no fields left to probe with.
        return False
    if not (reference in used or (record.version and restore.recovery_check(tx))):
        return False
    if asks:
        if not record.erased:
            tx.emit(events.Notified())
        return True
    seen = record.seen.get(reference or "")
    if not seen or match.id not in (None, *seen.ids):
        if other := objects.claimant(tx, record.subject, route.destination, match.id, declared):
            why = (
                f"a webhook names {match.id}, which is the object of effect {other.effect_id[:12]}"
            )
            tx.emit(events.Probed(tx.now, Indeterminate(why)))
            return True
        _record_presence(tx, declared, events.Notified(Match(match.id, None, reference)))
    progress.note(tx, declared, [match], None)
    return True


def record_sweep(
    tx: Transaction, destination: str, declared: Declaration, matches: Sequence[Match]
) -> None:
    """Keep what a sweep saw of a known effect, if it is news."""
    known = {id_ for seen in tx.record.seen.values() for id_ in seen.ids}
    own = objects.attribute(tx, destination, declared, matches).own
    if any(match.id not in known for match in own):
        _weigh(tx, events.Swept(_kept(tx, own)))
        progress.note(tx, declared, own, None)


def record_orphan(tx: Transaction, subject: Subject, destination: str, match: Match) -> bool:
    if tx.record.version:
        return False
    tx.emit(events.Named(subject, destination))
    stamp = f"the unknown reference {match.reference}" if match.reference else "no reference"
    tx.emit(events.Found(FindingKind.ORPHANED, f"{destination} holds {match.id}, with {stamp}"))
    return True


def _quoted(tx: Transaction, route: Route, said: _Reasoned) -> _Reasoned:
    """With the provider's words set apart, since they may quote the customer."""
    if said is None or not (route.quotes and tx.salt):
        return said
    if isinstance(said, answers.Ok | Present | Absent):
        return said
    [(status, words)] = _STATUS.findall(said.reason)[:1]
    quoted = replace(said, reason=status + tx.quote(words))
    if isinstance(said, answers.Ambiguous):
        return replace(quoted, refusal=_quoted(tx, route, said.refusal))
    return quoted


def _nothing(found: Attribution, complete: bool) -> Absent | Indeterminate:
    """What a probe shows that found objects, none of which is proof."""
    if complete and not found.unclear:
        return Absent()
    return Indeterminate(found.unclear or "part of the scan failed or was unclear")


@rule("absence takes two probes")
def _record_no_match(
    tx: Transaction,
    route: Route,
    began: float,
    probe_result: ProbeResult,
    sight_check: SightCheck | None,
    narrow: bool,
    found: Attribution,
) -> None:
    """Absence is earned: two clean probes, apart, both begun after any send must have shown."""
    record, declared, probes = tx.record, route.declaration, tx.record.generation.probes
    seeing = SightVerdict.UNCLEAR if found.unclear else None
    if (
        sight_check
        and isinstance(probe_result, Absent)
        and not (seeing := sight_checks.verdict(sight_check, tx, declared))
    ):
        probe_result = Indeterminate("nothing was found, but the sight check got no answer")
    start, first = steps.absence_counts_from(record, declared), probes.first_counted
    counts = isinstance(probe_result, Absent) and start is not None and began >= start
    counts = counts and (seeing is None or seeing.allows_absence)
    checked = not declared.sight_check or (sight_check and sight_check.began >= probes.counted_at)
    newly_blind = (
        seeing is SightVerdict.BLIND
        and sight_check
        and sight_checks.merits_finding(sight_check, record, declared)
    )
    tx.emit(events.Probed(began, probe_result, counts, seeing, narrow=narrow, void=found.void))
    if newly_blind:
        detail = f"the probe of {route.destination} misses effects that are known to exist"
        tx.emit(events.Found(FindingKind.BLIND, detail))
    elif counts and checked and first and began >= first + declared.probe_gap:
        numbers = ", ".join(str(attempt.number) for attempt in record.attempts_in_doubt)
        tx.emit(events.Found(FindingKind.LOST, f"two probes found no sign of attempt {numbers}"))


def _owner_of(record: Record, object_id: str | None) -> str | None:
    return next((ref for ref, seen in record.seen.items() if object_id in seen.ids), None)


def _attributed(record: Record, probe: Probe, found: Present) -> Present:
    """Each object under one reference, although a probe that goes by facts finds it under all."""
    references = {stamp: reference for reference, stamp in probe.stamps.items()}
    unnamed = {ref: seen.count - len(seen.ids) for ref, seen in record.seen.items()}
    matches, complete = [], found.complete
    for match in found.matches:
        outcome = match.reference if match.id or found.complete else None
        reference = _owner_of(record, match.id) or references.get(outcome or "", outcome)
        if reference is None and (
            earlier := next((ref for ref in unnamed if unnamed[ref] > 0), None)
        ):
            # It may be an earlier object that was never named, or a new one in its place.
            unnamed[earlier] -= 1
            complete = complete and record.proof is not None
        else:
            matches.append(
                Match(match.id, match.result, reference or probe.reference, match.status)
            )
    return Present(tuple(matches), complete)


def _kept(tx: Transaction, matches: Sequence[Match]) -> Present:
    # Only an effect with no object named yet can still take its result from a match.
    keep = not (tx.record.proof and tx.record.proof.destination_id)
    return Present(
        tuple(
            Match(match.id, tx.keep_result(match.result) if keep else None, match.reference)
            for match in matches
        )
    )


def _record_presence(tx: Transaction, declared: Declaration, presence: events.Event) -> None:
    """A send in doubt that turns out to exist has arrived, which the breaker must hear."""
    record = tx.record
    doubts = record.attempts_in_doubt if record.open else []
    _weigh(tx, presence)
    if doubts and record.proof:
        breaker.arrived(tx, declared, doubts[0])


def _weigh(tx: Transaction, presence: events.Event, *, unexpected: bool = False) -> None:
    """Record evidence of presence, which beats every verdict of absence."""
    record = tx.record
    before, held_absent = record.copies, _held_absent(record)
    tx.emit(presence)
    if record.copies <= before or record.proof is None:
        return
    if record.copies > 1:
        ids = ", ".join(id_ for seen in record.seen.values() for id_ in seen.ids)
        tx.emit(events.Found(FindingKind.DUPLICATE, f"{record.copies} objects exist: {ids}"))
    elif unexpected or held_absent or record.proof.reference != record.reference:
        what = record.proof.destination_id or record.proof.reference
        tx.emit(events.Found(FindingKind.CONTRADICTED, f"{what} exists after all"))


def _held_absent(record: Record) -> bool:
    current = record.generation
    decided = bool(current.end or (current.sends and current.sends.losses))
    return decided and record.state not in IN_DOUBT
