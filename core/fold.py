"""How each event changes a record. This knows no declaration, so a history always folds alike."""

from collections import Counter
from collections.abc import Iterable
from typing import assert_never

from onceward.core import events
from onceward.core.answers import Absent, Ambiguous, Match, NotSent, Ok, Present, Rejected
from onceward.core.events import Entry, Event
from onceward.core.record import (
    Attempt,
    Binding,
    Ending,
    Failure,
    Fate,
    Finding,
    Proof,
    Record,
    Round,
    Seen,
    Source,
)
from onceward.core.states import OPEN, FindingKind, OutcomeKind

HEARD = 16
# What a probe proves is followed by a finding, which is not routine.
_ROUTINE = (
    events.Probed,
    events.ProbeRequested,
    events.Decided,
    events.Held,
    events.Accepted,
    events.WatchEnded,
)


def fold(effect_id: str, entries: Iterable[Entry]) -> Record:
    record = Record.blank(effect_id)
    for entry in entries:
        apply(record, entry.event, entry.at)
    return record


def heard_key(request_id: str, told: OutcomeKind) -> str:
    return f"{told}:{request_id}"


def apply(record: Record, event: Event, at: float) -> None:
    record.version += 1
    record.updated_at = at
    if not isinstance(event, _ROUTINE):
        record.news = record.version
    match event:
        case events.Named():
            record.subject, record.destination = event.subject, event.destination
            record.created_at = record.created_at or at
        case events.Bound():
            record.binding = Binding(event.digest, event.material)
        case events.Accepted():
            others = [caller for caller in record.accepted if not event.caller.covers(caller)]
            record.accepted = [*others, event.caller]
            record.round.stirred = record.decisions > 0
        case events.Decided():
            _decided(record, event)
        case events.Held():
            record.hold, record.round.stirred = event.hold, False
        case events.Claimed():
            _claimed(record, event, at)
        case events.Answered():
            _answered(record, event, at)
        case events.Expired():
            if attempt := record.attempt(event.token):
                attempt.fate = Fate.DOUBTFUL
        case events.Probed():
            _probed(record, event)
        case events.Swept():
            if isinstance(event.sighting, Present):
                _present(record, event.sighting.matches, Source.PROBE)
        case events.Found():
            _found(record, event, at)
        case events.WatchEnded():
            record.watched_since = None
        case _:
            _acted(record, event, at)
    if (record.hold or record.accepted) and record.state not in OPEN:
        record.hold, record.accepted = None, []


def _decided(record: Record, event: events.Decided) -> None:
    record.decisions = event.number
    if event.told is None:
        record.sender = event.caller
        return
    record.heard = [*record.heard, heard_key(event.caller.request_id, event.told)][-HEARD:]
    if event.told is OutcomeKind.DENIED:
        record.accepted = [caller for caller in record.accepted if caller != event.caller]
        if not record.accepted:
            record.hold = None


def _claimed(record: Record, event: events.Claimed, at: float) -> None:
    current = record.round
    if record.attempts:  # An earlier send may yet appear beside this one.
        record.watched_since = at
    record.attempts.append(
        Attempt(
            number=event.attempt,
            token=event.token,
            reference=record.reference,
            request_id=record.sender.request_id if record.sender else "",
            claimed_at=at,
            deadline=event.deadline,
            fate=Fate.OPEN,
            replay=event.replay,
            permitted=current.permit,
        )
    )
    record.claims, record.last_claim_at = event.attempt, at
    record.last_deadline = max(record.last_deadline, event.deadline)
    record.hold, current.stirred = None, False
    if current.first_claim_at is None:
        current.first_claim_at = at
    current.claims += 1
    current.unkeyed = current.unkeyed or not event.keyed
    # A replay spends it too: what the operator saw says nothing of a send made since.
    current.permit = False
    current.absent_since = None


def _answered(record: Record, event: events.Answered, at: float) -> None:
    attempt, answer, current = record.attempt(event.token), event.answer, record.round
    if isinstance(answer, Ok):
        if attempt:
            attempt.fate = Fate.OK
        _present(record, [Match(answer.id, answer.result, event.reference)], Source.REPLY)
    if attempt is None:
        return
    match answer:
        case Ok():
            pass
        case Ambiguous():
            if attempt.fate is Fate.OPEN:
                attempt.fate = Fate.DOUBTFUL
                current.answered_at, current.retry_after = at, 0
        case NotSent() | Rejected():
            _refused(record, attempt, answer, at)
        case _:
            assert_never(answer)


def _refused(record: Record, attempt: Attempt, answer: NotSent | Rejected, at: float) -> None:
    """A refusal speaks only for its own attempt."""
    current, undecided = record.round, record.state in OPEN
    record.attempts.remove(attempt)
    if attempt.reference != record.reference or not undecided:
        return
    current.answered_at = at
    if isinstance(answer, NotSent):
        current.retry_after = answer.retry_after or 0
        current.permit = current.permit or (attempt.permitted and attempt.number == record.claims)
    if not record.doubts:
        current.stirred, record.hold = current.stirred or record.hold is not None, None
        if isinstance(answer, Rejected) and current.cancelled is None:
            current.failure = Failure(Ending.REJECTED, answer.reason)


def _probed(record: Record, event: events.Probed) -> None:
    current = record.round
    current.probed_at = max(current.probed_at or 0, event.began)
    if current.probe_wanted_at is not None and event.began >= current.probe_wanted_at:
        current.probe_wanted_at = None
    if isinstance(event.sighting, Present):
        _present(record, event.sighting.matches, Source.PROBE)
    elif isinstance(event.sighting, Absent):
        current.absent_at = max(current.absent_at or 0, event.began)
        if event.counts and current.absent_since is None:
            current.absent_since = event.began


def _present(record: Record, matches: Iterable[Match], source: Source) -> None:
    """Count the objects. Counts never fall, so an object that later vanishes is not forgotten."""
    tally: Counter[str] = Counter()
    for match in matches:
        reference = match.reference or record.reference
        seen = record.seen.setdefault(reference, Seen([], 0))
        # An id that an operator typed may be misspelt, and would then count as a second object.
        if match.id is not None and match.id not in seen.ids and source is not Source.OPERATOR:
            seen.ids.append(match.id)
        tally[reference] += 1
        sent = [attempt for attempt in record.attempts if attempt.reference == reference]
        receipts = sum(attempt.fate is Fate.OK and not attempt.replay for attempt in sent)
        seen.count = max(seen.count, len(seen.ids), tally[reference], receipts)
        if record.proof is None and record.copies > 0:
            # The credit goes to one request: the first whose attempt can have made the object.
            author = min(sent, key=lambda attempt: attempt.fate is Fate.LOST, default=None)
            record.proof = Proof(
                source,
                reference,
                match.id,
                match.result,
                author.number if author else None,
                author.request_id if author else None,
            )


def _found(record: Record, event: events.Found, at: float) -> None:
    record.findings.append(Finding(len(record.findings) + 1, event.finding, at, event.detail))
    if event.finding is FindingKind.LOST:
        for attempt in record.doubts:
            attempt.fate = Fate.LOST
        record.round.losses += 1
        record.round.absent_since = None
        record.watched_since, record.hold = at, None


def _acted(record: Record, event: events.Action, at: float) -> None:
    current, signature = record.round, event.signature
    said = f"{signature.by}: {signature.reason}"
    match event:
        case events.Cancelled():
            if record.proof is None and current.failure is None:
                current.cancelled = said
            if event.unverified:
                current.unverified, record.watched_since = True, at
        case events.Approved():
            current.approved, record.hold = event.digest, None
        case events.Released():
            current.released_at, record.hold = at, None
        case events.ProbeRequested():
            current.probe_wanted_at = at
        case events.MarkedDone():
            _present(record, [Match(event.destination_id)], Source.OPERATOR)
        case events.Abandoned():
            current.failure = Failure(Ending.ABANDONED, said)
            record.watched_since = at
        case events.ResendAllowed():
            current.permit, record.hold = True, None
        case events.Reversed():
            record.reversals += 1
            if record.copies <= 0:
                record.proof, current.failure = None, Failure(Ending.REVERSED, said)
        case events.Reopened():
            if record.binding and (current.claims or event.unverified):
                record.earlier[record.reference] = record.binding.digest
            record.reopenings += 1
            record.round, record.binding, record.erased = Round(), None, False
        case events.Resolved():
            record.findings[event.finding - 1].resolution = event
        case events.Erased():
            record.erased = True
        case _:
            assert_never(event)
