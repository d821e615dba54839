"""What an operator may do to one effect, and when."""

from enum import StrEnum
from typing import assert_never

from msgspec import Struct

from onceward.core import events
from onceward.core.callers import Caller, Signature
from onceward.core.draft import Draft
from onceward.core.effects import Intent
from onceward.core.errors import ActionRefused, InvalidEffect
from onceward.core.identity import Subject
from onceward.core.record import Ending, Record
from onceward.core.states import OPEN, Hold, State


class Verb(StrEnum):
    APPROVE = "approve"
    CANCEL = "cancel"
    PROBE = "probe"
    MARK_DONE = "mark-done"
    ABANDON = "abandon"
    RESEND = "resend"
    RELEASE = "release"
    REVERSE = "reverse"
    REOPEN = "reopen"
    ACCEPT = "accept"
    COMPENSATE = "compensate"
    ERASE = "erase"

    @property
    def meaning(self) -> str:
        return _MEANING[self]

    @property
    def needs_version(self) -> bool:
        """Stopping and looking are right whatever has happened since the operator last read."""
        return self not in (Verb.CANCEL, Verb.PROBE)


_MEANING = {
    Verb.APPROVE: "Approve this exact payload, so that it is sent.",
    Verb.CANCEL: "Allow no further send. It is too late for one that is done or in doubt.",
    Verb.PROBE: "Ask the destination now.",
    Verb.MARK_DONE: "Record that you have seen it at the destination.",
    Verb.ABANDON: "Give it up. It is not sent again, and its caller is told that it failed.",
    Verb.RESEND: "Allow one more send. If an earlier one did land, it will have happened twice.",
    Verb.RELEASE: "After a restore: record that the destination lacks it, so that it is sent.",
    Verb.REVERSE: "Record that the destination has undone one of its objects.",
    Verb.REOPEN: "Send a failed, cancelled or reversed effect afresh, under a new reference.",
    Verb.ACCEPT: "Close a finding, and do nothing about it.",
    Verb.COMPENSATE: "Close a finding with a new effect that makes up for it.",
    Verb.ERASE: "Delete its fields and results for good. A repeat is still recognised.",
}


class Detail(Struct, frozen=True):
    """What a few verbs take besides a signature."""

    destination_id: str | None = None
    """For mark-done."""
    corrected: Intent | None = None
    """For reopen."""
    finding: int | None = None
    """For accept and compensate. By default, every open finding."""
    compensation: str | None = None


class Result(StrEnum):
    DONE = "done"
    CANCELLED = "cancelled"
    TOO_LATE = "too_late"

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Result.DONE: "Recorded.",
    Result.CANCELLED: "Cancelled. It did not happen, and it will not be sent.",
    Result.TOO_LATE: "Too late: it has happened, or may have. It will not be sent again.",
}


def legal(record: Record) -> list[Verb]:
    state, hold, current = record.state, record.hold, record.round
    may_resend = state is State.AMBIGUOUS or hold is Hold.RESENDS_SPENT
    has_finding = any(finding.open for finding in record.findings)
    allowed = {
        Verb.APPROVE: hold is Hold.APPROVAL,
        Verb.PROBE: bool(record.binding) and not record.erased,
        Verb.MARK_DONE: may_resend or hold is Hold.RELEASE,
        Verb.RESEND: may_resend and current.cancelled is None and not current.permit,
        Verb.RELEASE: hold is Hold.RELEASE,
        Verb.ABANDON: may_resend,
        Verb.CANCEL: state in (None, *OPEN) and current.cancelled is None and not has_finding,
        Verb.REVERSE: state is State.SETTLED_COMMITTED,
        Verb.REOPEN: state in (State.SETTLED_FAILED, State.CANCELLED) and not record.erased,
        Verb.ACCEPT: has_finding,
        Verb.COMPENSATE: has_finding,
        Verb.ERASE: _at_rest(record) and not has_finding and not record.erased,
    }
    return [verb for verb, possible in allowed.items() if possible]


def _at_rest(record: Record) -> bool:
    """Settled, with no question left that a probe would need the payload for."""
    failure = record.round.failure
    # Having seen the object answers the attempts that got no reply. Giving up does not.
    seen = record.proof is not None or (failure is not None and failure.ending is Ending.REVERSED)
    return (
        record.state not in (None, *OPEN)
        and (seen or not record.doubts)
        and not record.needs_reconciler
    )


def check(record: Record, verb: Verb, seen: int | None) -> None:
    """Refuse an action that is illegal, or that was decided on an out-of-date view."""
    if seen is None and verb.needs_version:
        raise InvalidEffect("version", "give the version of the effect that you looked at")
    if seen is not None and not record.news <= seen <= record.version:
        raise ActionRefused(
            f"The effect has changed: you saw version {seen}, and it is now at {record.version}. "
            "Nothing was done. Look at it again."
        )
    if verb is not Verb.CANCEL and verb not in legal(record):
        possible = ", ".join(legal(record)) or "nothing"
        raise ActionRefused(
            f"Can't {verb} this: it is {record.state or 'not accepted'}. Possible: {possible}."
        )


def act(draft: Draft, verb: Verb, by: Signature, seen: int | None, detail: Detail) -> Result:
    record = draft.record
    check(record, verb, seen)
    match verb:
        case Verb.CANCEL:
            return cancel(draft, record.subject, by)
        case Verb.APPROVE:
            digest = record.binding.digest if record.binding else ""
            draft.emit(events.Approved(by, record.reference, digest))
        case Verb.PROBE:
            draft.emit(events.ProbeRequested(by))
        case Verb.MARK_DONE:
            draft.emit(events.MarkedDone(by, detail.destination_id))
        case Verb.ABANDON:
            draft.emit(events.Abandoned(by))
        case Verb.RESEND:
            # The first caller may be gone, so the service sends, under that caller's authority.
            if record.sender and not record.accepted:
                draft.emit(events.Accepted(record.sender))
            draft.emit(events.ResendAllowed(by))
        case Verb.RELEASE:
            draft.emit(events.Released(by))
        case Verb.REVERSE:
            draft.emit(events.Reversed(by))
        case Verb.REOPEN:
            _reopen(draft, by, detail.corrected)
        case Verb.ACCEPT | Verb.COMPENSATE:
            for number in findings_named(record, detail.finding):
                draft.emit(events.Resolved(by, number, detail.compensation))
        case Verb.ERASE:
            draft.emit(events.Erased(by))
        case _:
            assert_never(verb)
    return Result.DONE


def cancel(draft: Draft, subject: Subject, by: Signature) -> Result:
    """Always recorded, even for an identity that no request has named yet."""
    record = draft.record
    if not record.version:
        draft.emit(events.Named(subject, ""))
    # A restored ledger may have forgotten a send, so it can't vouch that there was none.
    unverified = draft.restored_at is not None and record.proof is None
    draft.emit(events.Cancelled(by, unverified))
    too_late = record.proof or record.unaccounted
    return Result.TOO_LATE if too_late else Result.CANCELLED


def findings_named(record: Record, number: int | None) -> list[int]:
    numbers = [f.number for f in record.findings if f.open and number in (None, f.number)]
    if not numbers:
        raise ActionRefused(f"Finding {number} is not open on this effect.")
    return numbers


def _reopen(draft: Draft, by: Signature, corrected: Intent | None) -> None:
    record, binding = draft.record, draft.record.binding
    if corrected and corrected.subject.effect_id != record.effect_id:
        raise InvalidEffect("fields", "reopening can't change an identity field")
    draft.emit(events.Reopened(by, unverified=draft.restored_at is not None))
    while record.reference in record.seen:  # Used by a reopening that a restore forgot.
        draft.emit(events.Reopened(by))
    if corrected:
        draft.emit(events.Bound(draft.keep(corrected.payload), corrected.material))
    elif binding:
        draft.emit(events.Bound(binding.digest, binding.material))
    if record.binding:
        draft.emit(events.Accepted(Caller(f"reopening-{record.reopenings}", rationale=by.reason)))
