"""Recording what the destination said, and the findings that follow from it.

Each public function here is the body of one ledger transaction, and is safe to repeat.
"""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from onceward.core.model import answers, events
from onceward.core.model.answers import Absent, Indeterminate, Match, Present, Sight, Sighting
from onceward.core.model.declaration import Declaration
from onceward.core.model.effects import Route
from onceward.core.model.identity import Subject
from onceward.core.model.outcome import Outcome
from onceward.core.model.record import Fate, Record
from onceward.core.model.states import IN_DOUBT, FindingKind
from onceward.core.protocol import breaker, objects, progress, restore, sight, steps
from onceward.core.protocol.draft import Draft
from onceward.core.protocol.moves import Claim, Probe, current_outcome
from onceward.core.protocol.objects import Sorted
from onceward.core.protocol.sight import Look
from onceward.core.rules import rule


@rule("late evidence is kept")
def record_answer(
    draft: Draft,
    route: Route,
    claim: Claim,
    answer: answers.Answer,
    requests: tuple[answers.HttpRequest, ...] = (),
) -> Outcome:
    """Keep an answer however late it comes, even if a restored ledger has forgotten its claim."""
    record = draft.record
    answered = partial(
        events.Answered, claim.attempt, claim.token, claim.reference, requests=requests
    )
    if attempt := record.attempt(claim.token):
        breaker.answered(draft, route.declaration, attempt, answer)
    if isinstance(answer, answers.Exists):
        if attempt and attempt.fate not in (Fate.OK, Fate.TAKEN):
            _weigh(draft, answered(answer, look=route.declaration.probes))
    elif isinstance(answer, answers.Ok):
        if attempt is None or attempt.fate is not Fate.OK:
            draft.name(claim.subject, route.destination)
            lost = attempt is not None and attempt.fate is Fate.LOST
            kept = answers.Ok(objects.new_id(draft, answer.id), draft.keep_result(answer.result))
            _weigh(draft, answered(kept), unexpected=lost)
            objects.check_receipt(draft, route.destination, route.declaration, kept.id)
            made = Match(kept.id, None, claim.reference, answer.status)
            progress.note(draft, route.declaration, [made], None)
    elif attempt and attempt.fate is not Fate.OK:
        news = attempt.fate is Fate.OPEN or not isinstance(answer, answers.Ambiguous)
        cover = restore.cover(draft)
        if (
            isinstance(answer, answers.Rejected)
            and cover
            and cover.declared_at >= attempt.claimed_at
        ):
            # A later attempt that the ledger has forgotten may have succeeded.
            answer = answers.NotSent(f"rejected before a restore: {answer.reason}")
        if news:
            draft.emit(answered(answer))
    return current_outcome(draft, route, claim.request_id)


@rule("a probe is dated by its beginning")
def record_probe(
    draft: Draft,
    route: Route,
    probe: Probe,
    sighting: Sighting,
    look: Look | None = None,
    narrow: bool = False,
) -> None:
    """`narrow` is true if the probe could not do without fields that are not identity."""
    record, declared = draft.record, route.declaration
    draft.name(probe.subject, route.destination)
    if answers.reached(sighting):
        breaker.probe_answered(draft, declared, probe.began)
    matches = sighting.matches if isinstance(sighting, Present) else ()
    sorted_ = objects.sort(draft, route.destination, declared, matches)
    if len(own := sorted_.own) == 1:
        own = [replace(own[0], id=objects.new_id(draft, own[0].id))]
    if isinstance(sighting, Present):
        whole = Present((*own,), sighting.complete)
        sighting = _attributed(record, probe, whole) if own else _nothing(sorted_, whole.complete)
    complete = sighting.complete if isinstance(sighting, Present) else isinstance(sighting, Absent)
    if isinstance(sighting, Present):
        found = _kept(draft, sighting.matches)
        under = {match.reference for match in found.matches}
        stamps = {
            ref: it for ref, it in probe.stamps.items() if ref in under and it != record.stamp(ref)
        }
        _sighted(draft, declared, events.Probed(probe.began, found, stamps=stamps))
        stood = record.proof is not None
        if probe.scans and record.copies == 1 and record.classification is None:
            draft.emit(events.Found(FindingKind.CONFIRMED_UNIQUE, "a probe found one object"))
        progress.note(draft, declared, sighting.matches, probe.began)
        if not stood:  # Only objects that were reversed are there.
            sighting = _nothing(sorted_, complete)
    if not isinstance(sighting, Present):
        if probe.reference != record.reference:
            return  # It was reopened meanwhile, and the new reference was not looked for.
        if isinstance(sighting, Absent) and not probe.bound:
            sighting = Indeterminate("nothing was found, but with a refused request's fields")
        if (cover := restore.cover(draft, declared)) and not (cover.cleared or probe.by_identity):
            narrow = True  # Or a bound that is declared later would make proof of it.
        _record_no_match(draft, route, probe.began, sighting, look, narrow, sorted_)
    watched_since = record.watched_since
    if complete and watched_since is not None and probe.began >= watched_since + declared.watch_for:
        draft.emit(events.WatchEnded())


def record_notice(draft: Draft, route: Route, match: Match) -> bool:
    """A webhook about one reference. False if that was never sent, so the object is not ours."""
    record, declared, reference = draft.record, route.declaration, match.reference
    used = {*record.seen, *record.earlier, *(attempt.reference for attempt in record.attempts)}
    asks = progress.can_ask(record, declared)
    if record.pruned and asks:  # It has no fields left to probe with.
        return False
    if not (reference in used or (record.version and restore.cover(draft))):
        return False
    if asks:
        if not record.erased:
            draft.emit(events.Notified())
        return True
    seen = record.seen.get(reference or "")
    if not seen or match.id not in (None, *seen.ids):
        if other := objects.holder(draft, record.subject, route.destination, match.id, declared):
            why = (
                f"a webhook names {match.id}, which is the object of effect {other.effect_id[:12]}"
            )
            draft.emit(events.Probed(draft.now, Indeterminate(why)))
            return True
        _sighted(draft, declared, events.Notified(Match(match.id, None, reference)))
    progress.note(draft, declared, [match], None)
    return True


def record_sweep(
    draft: Draft, destination: str, declared: Declaration, matches: Sequence[Match]
) -> None:
    """Keep what a sweep saw of a known effect, if it is news."""
    known = {id_ for seen in draft.record.seen.values() for id_ in seen.ids}
    own = objects.sort(draft, destination, declared, matches).own
    if any(match.id not in known for match in own):
        _weigh(draft, events.Swept(_kept(draft, own)))
        progress.note(draft, declared, own, None)


def record_orphan(draft: Draft, subject: Subject, destination: str, match: Match) -> bool:
    if draft.record.version:
        return False
    draft.emit(events.Named(subject, destination))
    stamp = f"the unknown reference {match.reference}" if match.reference else "no reference"
    draft.emit(events.Found(FindingKind.ORPHANED, f"{destination} holds {match.id}, with {stamp}"))
    return True


def _nothing(found: Sorted, complete: bool) -> Absent | Indeterminate:
    """What a probe shows that found objects, none of which is proof."""
    if complete and not found.unclear:
        return Absent()
    return Indeterminate(found.unclear or "part of the scan failed or was unclear")


@rule("absence takes two probes")
def _record_no_match(
    draft: Draft,
    route: Route,
    began: float,
    sighting: Sighting,
    look: Look | None,
    narrow: bool,
    found: Sorted,
) -> None:
    """Absence is earned: two clean probes, apart, both begun after any send must have shown."""
    record, declared, probes = draft.record, route.declaration, draft.record.round.probes
    seeing = Sight.UNCLEAR if found.unclear else None
    if (
        look
        and isinstance(sighting, Absent)
        and not (seeing := sight.verdict(look, draft, declared))
    ):
        sighting = Indeterminate("nothing was found, but the sight check got no answer")
    start, first = steps.absence_counts_from(record, declared), probes.first_counted
    counts = isinstance(sighting, Absent) and start is not None and began >= start
    counts = counts and (seeing is None or seeing.allows_absence)
    checked = not declared.sight_check or (look and look.began >= probes.counted_at)
    newly_blind = seeing is Sight.BLIND and look and sight.is_news(look, record, declared)
    draft.emit(events.Probed(began, sighting, counts, seeing, narrow=narrow, void=found.void))
    if newly_blind:
        detail = f"the probe of {route.destination} misses effects that are known to exist"
        draft.emit(events.Found(FindingKind.BLIND, detail))
    elif counts and checked and first and began >= first + declared.probe_gap:
        numbers = ", ".join(str(attempt.number) for attempt in record.attempts_in_doubt)
        draft.emit(events.Found(FindingKind.LOST, f"two probes found no sign of attempt {numbers}"))


def _owner_of(record: Record, object_id: str | None) -> str | None:
    return next((ref for ref, seen in record.seen.items() if object_id in seen.ids), None)


def _attributed(record: Record, probe: Probe, found: Present) -> Present:
    """Each object under one reference, although a probe that goes by facts finds it under all."""
    references = {stamp: reference for reference, stamp in probe.stamps.items()}
    unnamed = {ref: seen.count - len(seen.ids) for ref, seen in record.seen.items()}
    matches, complete = [], found.complete
    for match in found.matches:
        told = match.reference if match.id or found.complete else None
        reference = _owner_of(record, match.id) or references.get(told or "", told)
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


def _kept(draft: Draft, matches: Sequence[Match]) -> Present:
    # Only an effect with no object named yet can still take its result from a match.
    keep = not (draft.record.proof and draft.record.proof.destination_id)
    return Present(
        tuple(
            Match(match.id, draft.keep_result(match.result) if keep else None, match.reference)
            for match in matches
        )
    )


def _sighted(draft: Draft, declared: Declaration, presence: events.Event) -> None:
    """A send in doubt that turns out to exist has arrived, which the breaker must hear."""
    record = draft.record
    doubts = record.attempts_in_doubt if record.open else []
    _weigh(draft, presence)
    if doubts and record.proof:
        breaker.arrived(draft, declared, doubts[0])


def _weigh(draft: Draft, presence: events.Event, *, unexpected: bool = False) -> None:
    """Record evidence of presence, which beats every verdict of absence."""
    record = draft.record
    before, held_absent = record.copies, _held_absent(record)
    draft.emit(presence)
    if record.copies <= before or record.proof is None:
        return
    if record.copies > 1:
        ids = ", ".join(id_ for seen in record.seen.values() for id_ in seen.ids)
        draft.emit(events.Found(FindingKind.DUPLICATE, f"{record.copies} objects exist: {ids}"))
    elif unexpected or held_absent or record.proof.reference != record.reference:
        what = record.proof.destination_id or record.proof.reference
        draft.emit(events.Found(FindingKind.CONTRADICTED, f"{what} exists after all"))


def _held_absent(record: Record) -> bool:
    current = record.round
    decided = bool(current.end or (current.sends and current.sends.losses))
    return decided and record.state not in IN_DOUBT
