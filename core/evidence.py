"""Recording what the destination said, and the findings that follow from it.

Each public function here is the body of one ledger transaction, and is safe to repeat.
"""

from collections.abc import Sequence

from onceward.core import events, steps
from onceward.core.answers import (
    Absent,
    Ambiguous,
    Answer,
    Indeterminate,
    Match,
    NotSent,
    Ok,
    Present,
    Rejected,
    Sighting,
)
from onceward.core.draft import Draft
from onceward.core.identity import Subject
from onceward.core.outcome import Outcome
from onceward.core.protocol import Claim, Lookup, Rules, current_outcome
from onceward.core.record import Fate, Record
from onceward.core.states import IN_DOUBT, FindingKind


def record_answer(draft: Draft, rules: Rules, claim: Claim, answer: Answer) -> Outcome:
    """Keep an answer however late it comes, even if a restored ledger has forgotten its claim."""
    record = draft.record
    attempt = record.attempt(claim.token)
    if isinstance(answer, Ok):
        if attempt is None or attempt.fate is not Fate.OK:
            if not record.version:
                draft.emit(events.Named(claim.subject, rules.destination))
            lost = attempt is not None and attempt.fate is Fate.LOST
            kept = Ok(answer.id, draft.keep_result(answer.result))
            event = events.Answered(claim.attempt, claim.token, claim.reference, kept)
            _weigh(draft, event, unexpected=lost)
    elif attempt and attempt.fate is not Fate.OK:
        news = attempt.fate is Fate.OPEN or not isinstance(answer, Ambiguous)
        if isinstance(answer, Rejected) and (draft.restored_at or 0) >= attempt.claimed_at:
            # A later attempt that the ledger has forgotten may have succeeded.
            answer = NotSent(f"rejected before a restore: {answer.reason}")
        if news:
            draft.emit(events.Answered(claim.attempt, claim.token, claim.reference, answer))
    return current_outcome(draft, rules, claim.request_id)


def record_probe(draft: Draft, rules: Rules, lookup: Lookup, sighting: Sighting) -> None:
    record, declared = draft.record, rules.declaration
    if not record.version:
        draft.emit(events.Named(lookup.subject, rules.destination))
    complete = sighting.complete if isinstance(sighting, Present) else isinstance(sighting, Absent)
    if isinstance(sighting, Present):
        _weigh(draft, events.Probed(lookup.began, _kept(draft, sighting.matches)))
        if record.copies == 1 and record.classification is None:
            draft.emit(events.Found(FindingKind.CONFIRMED_UNIQUE, "a probe found one object"))
        if record.proof is None:  # Only objects that were reversed are there.
            sighting = Absent() if complete else Indeterminate("part of the scan failed")
    if not isinstance(sighting, Present):
        if lookup.reference != record.reference:
            return  # It was reopened meanwhile, and the new reference was not looked for.
        if isinstance(sighting, Absent) and not lookup.bound:
            sighting = Indeterminate("nothing was found, but with a refused request's fields")
        _record_no_match(draft, rules, lookup.began, sighting)
    watched_since = record.watched_since
    if (
        complete
        and watched_since is not None
        and lookup.began >= watched_since + declared.watch_for
    ):
        draft.emit(events.WatchEnded())


def record_sweep(draft: Draft, matches: Sequence[Match]) -> None:
    """Keep what a sweep saw of a known effect, if it is news."""
    known = {id_ for seen in draft.record.seen.values() for id_ in seen.ids}
    if any(match.id not in known for match in matches):
        _weigh(draft, events.Swept(_kept(draft, matches)))


def record_orphan(draft: Draft, subject: Subject, destination: str, match: Match) -> bool:
    if draft.record.version:
        return False
    draft.emit(events.Named(subject, destination))
    stamp = f"the unknown reference {match.reference}" if match.reference else "no reference"
    draft.emit(events.Found(FindingKind.ORPHANED, f"{destination} holds {match.id}, with {stamp}"))
    return True


def _record_no_match(draft: Draft, rules: Rules, began: float, sighting: Sighting) -> None:
    """Absence is earned: two clean probes, apart, both begun after any send must have shown."""
    record, declared = draft.record, rules.declaration
    start = steps.absence_counts_from(record, declared)
    counts = isinstance(sighting, Absent) and start is not None and began >= start
    first = record.round.absent_since
    draft.emit(events.Probed(began, sighting, counts))
    if counts and first is not None and began >= first + declared.probe_gap:
        numbers = ", ".join(str(attempt.number) for attempt in record.doubts)
        draft.emit(events.Found(FindingKind.LOST, f"two probes found no sign of attempt {numbers}"))


def _kept(draft: Draft, matches: Sequence[Match]) -> Present:
    # Only an unsettled effect can still take its result from a match.
    keep = draft.record.proof is None
    return Present(
        tuple(
            Match(match.id, draft.keep_result(match.result) if keep else None, match.reference)
            for match in matches
        )
    )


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
    decided = bool(current.losses or current.failure or current.cancelled is not None)
    return decided and record.state not in IN_DOUBT
