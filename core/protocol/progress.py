"""An object that exists may still fail next week."""

from collections.abc import Sequence

from onceward.core.model import events, possible_sends
from onceward.core.model.answers import Match
from onceward.core.model.callers import Signature
from onceward.core.model.declaration import Declaration
from onceward.core.model.record import Record, Source
from onceward.core.model.states import FindingKind, Stage
from onceward.core.protocol.timing import backed_off
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule

# Seconds between probes: the least, how they grow with the object's age, and the most.
_PENDING = (1.0, 0.5, 6 * 3600.0)
_SUCCEEDED = (60.0, 3.0, 3 * 86400.0)
# A tombstone keeps no progress, but nothing pending is pruned.
_BEFORE_PRUNING = events.Progressed(Stage.SUCCEEDED, None, 0)


def begin(tx: Transaction, declared: Declaration) -> None:
    """An operator or a sweep says that one of our sends arrived, and not how far it has got."""
    record, progress = tx.record, declared.progress
    if not (progress and (proof := record.proof) and record.attempts) or record.generation.progress:
        return
    if proof.source is not Source.REPLY and tx.now < proof.at + progress.period:
        tx.emit(events.Progressed(Stage.PENDING, None, 0))


def note(
    tx: Transaction, declared: Declaration, matches: Sequence[Match], as_of: float | None
) -> None:
    """`as_of` is None for a reply or a webhook, which may be older than what is known."""
    record = tx.record
    if not (progress := declared.progress):
        return
    for match in matches:
        stage = progress.stage(match.status)
        proof = record.proof
        latest = record.generation.progress or (_BEFORE_PRUNING if record.pruned else None)
        reference = match.reference or record.reference
        if not (proof and _stands(record, reference, match.id)):
            continue
        ours = proof.names(reference, match.id or proof.destination_id)
        news = not latest or (latest.stage, latest.status) != (stage, match.status)
        if latest and latest.stage is not Stage.FAILED and match.status is None:
            news = False  # A list may leave the status out.
        if ours and news and (not latest or _supersedes(stage, as_of, latest)):
            tx.emit(events.Progressed(stage, match.status, as_of or 0))
            for finding in record.findings if stage is not Stage.PENDING else ():
                if finding.open and finding.kind is FindingKind.STILL_PENDING:
                    tx.emit(events.Resolved(Signature("onceward", "it ended"), finding.number))
        if stage is Stage.FAILED:
            _fail(tx, reference, match)


@rule("an object is reversed once, and speaks for no other")
def _stands(record: Record, reference: str, object_id: str | None) -> bool:
    seen = record.seen.get(reference)
    return bool(seen and seen.undone < seen.count and not {object_id, None} & {*seen.failed})


def _supersedes(stage: Stage, as_of: float | None, latest: events.Progressed) -> bool:
    if stage is Stage.FAILED or latest.stage is Stage.FAILED:
        return True
    if as_of is None:
        return (latest.stage, stage) == (Stage.PENDING, Stage.SUCCEEDED) and not latest.as_of
    return as_of >= latest.as_of


def _fail(tx: Transaction, reference: str, match: Match) -> None:
    record, said = tx.record, f"its status is {match.status}"
    signature = Signature(record.destination, said)
    tx.emit(events.Reversed(signature, destination_id=match.id, failed=reference))
    detail = f"{match.id or record.stamp(reference)} failed: {said}"
    if possible_sends.in_record(record):
        detail += ". Another send may have happened, so look for it before you reopen"
    tx.emit(events.Found(FindingKind.FAILED_LATER, detail))


@rule("an object is followed by its id")
def followed_id(record: Record, declared: Declaration) -> str | None:
    """The id by which its object is read, where the destination has an address for that."""
    by_id = declared.progress and declared.progress.url
    return record.proof.destination_id if by_id and record.proof else None


def can_ask(record: Record, declared: Declaration) -> bool:
    return declared.probes or followed_id(record, declared) is not None


@rule("what is still pending at the end needs a person")
def report_overdue(tx: Transaction, declared: Declaration) -> None:
    record = tx.record
    if record.progress is not Stage.PENDING or not (end := ends_at(record, declared)):
        return
    looked = record.generation.probes.latest if can_ask(record, declared) else tx.now
    outcome = any(it.kind is FindingKind.STILL_PENDING and it.at >= end for it in record.findings)
    if looked >= end and not outcome:
        detail = "it has neither succeeded nor failed, and follow_for has ended"
        tx.emit(events.Found(FindingKind.STILL_PENDING, detail))


@rule("what is pending and can't be followed needs a person")
def report_unfollowed(tx: Transaction) -> None:
    if tx.record.erased and is_unreported(tx.record):
        detail = "it has neither succeeded nor failed, and an erased effect is not followed"
        tx.emit(events.Found(FindingKind.STILL_PENDING, detail))


def is_unreported(record: Record) -> bool:
    """It is pending, and no person has been told so."""
    since = record.proof.at if record.proof else 0
    return record.progress is Stage.PENDING and not any(
        it.kind is FindingKind.STILL_PENDING and it.at >= since for it in record.findings
    )


def ends_at(record: Record, declared: Declaration) -> float | None:
    """When it is followed no longer. None if it is not followed."""
    if declared.progress and record.proof and record.generation.progress and not record.erased:
        return record.proof.at + declared.progress.period
    return None


@rule("what may yet fail is followed")
def next_probe_at(record: Record, declared: Declaration) -> float | None:
    if not (record.proof and (end := ends_at(record, declared))):
        return None
    probes, start = record.generation.probes, max(record.proof.at, record.generation.notified_at)
    if probes.answered >= end:
        return None
    least, growth, most = _SUCCEEDED if record.progress is Stage.SUCCEEDED else _PENDING
    last, span = max(probes.latest, start), end - record.proof.at
    due = last + min(max((last - start) * growth, least), most, max(span / 10, 1))
    # The last look must be answered, or a failure in the final stretch would be missed.
    return min(due, end) if last < end else backed_off(end, last)
