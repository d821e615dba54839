"""What an operator may do to one effect, and when."""

from enum import StrEnum
from typing import assert_never

from msgspec import Struct

from onceward.core.errors import ActionRefused, InvalidEffect, WorkflowGone
from onceward.core.model import events, possible_sends
from onceward.core.model.callers import Signature
from onceward.core.model.effects import Intent
from onceward.core.model.identity import Subject
from onceward.core.model.principals import maker_of
from onceward.core.model.record import Ending, Nobody, Record, Service, Workflow
from onceward.core.model.states import APPROVABLE, Attention, FindingKind, Hold, Stage, State
from onceward.core.protocol import gate, objects, progress, restore
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule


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

    @property
    def sends(self) -> bool:
        return self in (Verb.APPROVE, Verb.RESEND, Verb.RELEASE, Verb.REOPEN)


_MEANING = {
    Verb.APPROVE: "Approve this exact payload, so that it is sent.",
    Verb.CANCEL: "Allow no further send. It is too late for one that is done or in doubt.",
    Verb.PROBE: "Ask the destination now.",
    Verb.MARK_DONE: "Record that you have seen it at the destination.",
    Verb.ABANDON: "Give it up. It is not sent again, and its caller is told that it failed.",
    Verb.RESEND: "Allow one more send. If an earlier one did land, it will have happened twice.",
    Verb.RELEASE: "Record that it has not happened, under any spelling, so that it is sent.",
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
    result: str | None = None
    """For mark-done, as it is to be stored."""
    needs_result: bool = False
    """For mark-done: its guarded activity returns something."""
    detached: bool = False
    """For a verb that sends: have the service send it if its workflow has gone on."""


class ActionResult(StrEnum):
    DONE = "done"
    CANCELLED = "cancelled"
    TOO_LATE = "too_late"
    NEEDS_RESULT = "needs_result"

    @property
    def message(self) -> str:
        return {
            ActionResult.DONE: "Recorded.",
            ActionResult.CANCELLED: "Cancelled. It did not happen, and it will not be sent.",
            ActionResult.TOO_LATE: "Too late: it has happened, or may have. "
            "It will not be sent again.",
            ActionResult.NEEDS_RESULT: "Recorded. Its workflow still waits for the activity's "
            "result: unless a probe finds that, give it with `mark-done --result JSON`.",
        }[self]


class Acted(Struct, frozen=True):
    result: ActionResult
    record: Record


def legal(record: Record) -> list[Verb]:
    state, hold, end = record.state, record.hold, record.generation.end
    may_resend = state is State.AMBIGUOUS or hold is Hold.RESENDS_SPENT
    has_finding = any(finding.open for finding in record.findings)
    # A cancel would leave it parked and take resend away. `check` still accepts one.
    stopped = hold is Hold.PARKED and not record.permit
    stored = not record.erased or bool(record.given_result)
    allowed = {
        Verb.APPROVE: hold in APPROVABLE or record.attention is Attention.UNOWNED,
        Verb.PROBE: bool(record.binding) and not record.erased,
        Verb.MARK_DONE: may_resend
        or hold in (Hold.RELEASE, Hold.BLIND, Hold.LOOKALIKE)
        or bool(record.awaits_result),
        Verb.RESEND: may_resend and not (end or record.permit or hold is Hold.RENAMED),
        Verb.RELEASE: hold in (Hold.RELEASE, Hold.LOOKALIKE) or (hold is Hold.BLIND and not end),
        Verb.ABANDON: may_resend,
        Verb.CANCEL: record.renewable or not (record.proof or end or has_finding or stopped),
        Verb.REVERSE: state is State.SETTLED_COMMITTED,
        Verb.REOPEN: state in (State.SETTLED_FAILED, State.CANCELLED)
        and (record.pruned or not record.erased),
        Verb.ACCEPT: has_finding,
        Verb.COMPENSATE: has_finding,
        Verb.ERASE: at_rest(record)
        and stored
        and not (has_finding or progress.is_unreported(record)),
    }
    return [verb for verb, possible in allowed.items() if possible]


def at_rest(record: Record) -> bool:
    """Settled, with no question left that a probe would need the payload for."""
    failure = record.failure
    # Having seen the object answers the attempts that got no reply. Giving up does not.
    seen = record.proof is not None or (failure is not None and failure.ending is Ending.REVERSED)
    return (
        record.state is not None
        and not record.open
        and (seen or not record.attempts_in_doubt)
        and not record.watched
    )


@rule("a decision names the version that it saw")
def check(record: Record, verb: Verb, seen: int | None) -> None:
    """Refuse an action that is illegal, or that was decided on an out-of-date view."""
    if seen is None and verb.needs_version:
        raise InvalidEffect("version", "give the one that you looked at; `inspect` shows it")
    if seen is not None and not record.unchanged_since(seen):
        raise ActionRefused(
            f"The effect has changed: you saw version {seen}, and it is now at {record.version}. "
            "Nothing was done. Look at it again."
        )
    if verb is not Verb.CANCEL and verb not in legal(record):
        possible = ", ".join(legal(record)) or "nothing"
        state = f"{record.state or 'not accepted'}{', and pruned' * record.pruned}"
        state += ", and still pending at its destination" * (record.progress is Stage.PENDING)
        raise ActionRefused(f"Can't {verb} this: it is {state}. Possible: {possible}.")


def act(
    tx: Transaction, verb: Verb, by: Signature, seen: int | None, detail: Detail
) -> ActionResult:
    record = tx.record
    check(record, verb, seen)
    if verb.sends and not detail.detached and gone_on(record):
        raise WorkflowGone(
            f"Its workflow, {record.workflow}, no longer waits for it, and may have made up for "
            "it. Nothing was done. To send it all the same, add --detached."
        )
    match verb:
        case Verb.CANCEL:
            return cancel(tx, record.subject, by)
        case Verb.APPROVE:
            digest = record.binding.digest if record.binding else ""
            _refuse_own(record, by)
            gone = record.owner.caller if isinstance(record.owner, Nobody) else None
            if gone and (why := gate.refusal(tx, gone)):
                raise ActionRefused(f"It can't be sent: {why}. Cancel it, or have it asked again.")
            _hand_over(tx, by)
            tx.emit(events.Approved(by, record.reference, digest))
        case Verb.PROBE:
            tx.emit(events.ProbeRequested(by))
        case Verb.MARK_DONE:
            return _mark_done(tx, by, detail)
        case Verb.ABANDON:
            tx.emit(events.Abandoned(by))
        case Verb.RESEND:
            _hand_over(tx, by)
            tx.emit(events.ResendAllowed(by))
        case Verb.RELEASE if record.hold is Hold.LOOKALIKE:
            _hand_over(tx, by)
            tx.emit(events.MarkedDistinct(by))
        case Verb.RELEASE:
            _hand_over(tx, by)
            if record.hold is Hold.BLIND and record.attempts_in_doubt:
                tx.emit(events.ResendAllowed(by))
            tx.emit(events.Released(by))
        case Verb.REVERSE:
            tx.emit(events.Reversed(by))
        case Verb.REOPEN:
            _reopen(tx, by, detail.corrected)
        case Verb.ACCEPT | Verb.COMPENSATE:
            for number in findings_named(record, detail.finding):
                tx.emit(events.Resolved(by, number, detail.compensation))
        case Verb.ERASE:
            tx.emit(events.Erased(by))
        case _:
            assert_never(verb)
    return ActionResult.DONE


@rule("nothing is sent for a workflow that has gone on")
def gone_on(record: Record) -> bool:
    """Whether a guarded activity asked for it, whose workflow waits no longer."""
    return record.workflow is not None and not isinstance(record.owner, Workflow | Service)


def _mark_done(tx: Transaction, by: Signature, detail: Detail) -> ActionResult:
    record, waiter = tx.record, tx.record.waiter
    if record.proof and detail.result is None:
        raise ActionRefused("It is done already, and lacks only its result. Give that.")
    named = detail.destination_id
    if named and (other := objects.claimant(tx, record.subject, record.destination, named)):
        raise objects.ObjectTaken(named, other.subject)
    digest = None if detail.result is None else tx.keep(detail.result, although_erased=True)
    tx.emit(events.MarkedDone(by, detail.destination_id, digest))
    if waiter and detail.needs_result and not digest:
        tx.emit(events.ResultAwaited(waiter))
        return ActionResult.NEEDS_RESULT
    return ActionResult.DONE


def _refuse_own(record: Record, by: Signature) -> None:
    if by.token and by.by in map(maker_of, record.askers):
        raise ActionRefused(f"{by.by} asked for this, so somebody else must approve it.")


@rule("a cancel holds, and says when it came too late")
def cancel(tx: Transaction, subject: Subject, by: Signature) -> ActionResult:
    """Always recorded, even for an identity that no request has named yet."""
    record = tx.record
    tx.name(subject, "")
    # A restored ledger may have forgotten a send, so it can't vouch that there was none.
    tx.emit(events.Cancelled(by, unverified=bool(restore.recovery_check(tx))))
    too_late = record.proof or possible_sends.in_record(record)
    return ActionResult.TOO_LATE if too_late else ActionResult.CANCELLED


@rule("what an operator lets go is sent by the service")
def _hand_over(tx: Transaction, by: Signature) -> None:
    """Its workflow may be gone, or about to go. The request keeps its authority and its credit.

    A guarded activity sends for itself, so that nothing is sent if its workflow goes on first.
    """
    record, owner = tx.record, tx.record.owner
    if owner is None or isinstance(owner, Service):
        return
    caller = owner.caller or record.sender
    if caller and caller.activity:  # Its own request may be withdrawn.
        caller = by.asking(f"detached-{record.version}")
    if caller and (gone_on(record) or not record.workflow):
        tx.emit(events.Accepted(caller))


def findings_named(record: Record, number: int | None) -> list[int]:
    numbers = [f.number for f in record.findings if f.open and number in (None, f.number)]
    if not numbers:
        raise ActionRefused(f"Finding {number} is not open on this effect.")
    return numbers


def next_reference(tx: Transaction, by: Signature) -> None:
    tx.emit(events.Reopened(by, unverified=bool(restore.recovery_check(tx))))
    while tx.record.reference in tx.record.seen:  # Used by one that a restore forgot.
        tx.emit(events.Reopened(by))


def _reopen(tx: Transaction, by: Signature, corrected: Intent | None) -> None:
    record = tx.record
    binding = None if record.pruned else record.binding  # The next request brings the fields.
    if corrected and corrected.subject.effect_id != record.effect_id:
        raise InvalidEffect("fields", "reopening can't change an identity field")
    for finding in record.findings:
        if finding.open and finding.kind is FindingKind.FAILED_LATER:  # This is its remedy.
            tx.emit(events.Resolved(by, finding.number))
    next_reference(tx, by)
    if corrected:
        tx.emit(tx.binding_of(corrected))
    elif binding:
        tx.emit(events.Bound(binding.digest, binding.material))
    if record.binding:
        tx.emit(events.Accepted(by.asking(f"reopening-{record.reopenings}")))
