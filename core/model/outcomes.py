"""What a caller is told."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, assert_never

from onceward.core.errors import SendsHeld
from onceward.core.model import quotes
from onceward.core.model.possible_sends import PossibleSend, any_unverified
from onceward.core.model.record import Ending, Failure, Record
from onceward.core.model.states import IN_DOUBT, Hold, OutcomeKind, Stage, State


@dataclass(frozen=True)
class Receipt:
    """Proof that the effect exists."""

    effect_id: str
    reference: str
    destination_id: str | None
    result: Any
    """The destination's reply, as plain JSON of at most 4 KiB."""
    duplicate: bool
    """True if another request had already done it."""
    progress: Stage | None = None
    """Where the destination finishes it later. Only a `succeeded` one is known to be complete."""


@dataclass(frozen=True)
class Outcome:
    effect_id: str
    kind: OutcomeKind
    state: State | None
    message: str
    """A sentence that a person or a model can act on."""
    receipt: Receipt | None = None
    """Set for `committed` and `duplicate`."""
    differing: tuple[str, ...] = ()
    """For `conflict`, the material fields that differ."""
    hold: Hold | None = None
    progress: Stage | None = None
    with_caveat: bool = False
    """For `denied` and `failed`: an earlier send may have happened all the same."""
    error_type: str | None = None
    """For `failed`: the type of the exception by which a `once` function rejected it."""


def flat(outcome: Outcome) -> dict[str, Any]:
    """As JSON, for callers outside Python."""
    receipt = outcome.receipt
    return {
        "effect_id": outcome.effect_id,
        "outcome": outcome.kind,
        "state": outcome.state,
        "message": outcome.message,
        "result": receipt.result if receipt else None,
        "destination_id": receipt.destination_id if receipt else None,
        "reference": receipt.reference if receipt else None,
        "differing": outcome.differing,
        "hold": outcome.hold,
        "progress": outcome.progress,
    }


def summary(outcome: Outcome) -> str:
    """For a Temporal failure's message, which no codec covers. It quotes nobody."""
    said = [
        _SUMMARY[
            OutcomeKind.COMMITTED if outcome.state is State.SETTLED_COMMITTED else outcome.kind
        ]
    ]
    if outcome.differing:
        said = [
            f"This effect was already requested with a different {', '.join(outcome.differing)}."
        ]
    elif outcome.with_caveat:
        said.append("An earlier send may have happened.")
    said += [outcome.hold.why] if outcome.hold else []
    where = f"this failure's details, and in `onceward inspect {outcome.effect_id[:12]}`"
    return f"{' '.join(said)} Do not do it another way. The reason is in {where}."


_SUMMARY = {
    OutcomeKind.COMMITTED: "It happened, but its result is not final or not known.",
    OutcomeKind.DUPLICATE: "It was already done.",
    OutcomeKind.CONFLICT: "This effect was already requested with other values.",
    OutcomeKind.DENIED: "It was refused or cancelled.",
    OutcomeKind.FAILED: "It was rejected, failed later, undone or given up.",
    OutcomeKind.PENDING: "Recorded, and not done yet.",
    OutcomeKind.UNKNOWN: "This may have happened.",
}


def outcome_of(
    record: Record,
    request_id: str,
    stored: Callable[[str | None], str | None],
    possible: Sequence[PossibleSend],
) -> Outcome:
    """Where the effect stands, for a request that agrees with it and is not denied."""
    state = record.state
    if proof := record.proof:
        mine, progress = proof.request_id == request_id, record.progress
        text = stored(record.result)
        result = json.loads(text) if text else None
        return Outcome(
            record.effect_id,
            OutcomeKind.COMMITTED if mine else OutcomeKind.DUPLICATE,
            state,
            _done(record, mine),
            Receipt(
                record.effect_id,
                record.stamp(proof.reference),
                proof.destination_id,
                result,
                not mine,
                progress,
            ),
            progress=progress,
        )
    if failure := record.failure:
        return Outcome(
            record.effect_id,
            OutcomeKind.FAILED,
            state,
            quotes.expanded(_failed(failure, bool(possible), later=bool(record.progress)), stored),
            progress=record.progress,
            with_caveat=bool(possible),
            error_type=failure.error_type,
        )
    if state is State.CANCELLED:
        return denied(record, record.cancellation or "", possible)
    if state in IN_DOUBT:
        return unknown(record, record.hold)
    if any_unverified(possible):
        return unknown(record, record.hold or Hold.RESTORE)
    why = f" {record.why(record.hold)}" if record.hold else ""
    message = f"Recorded, and not done yet.{why} Check its status later."
    return Outcome(record.effect_id, OutcomeKind.PENDING, state, message, hold=record.hold)


def unknown(record: Record, hold: Hold | None) -> Outcome:
    why = f" {record.why(hold)}" if hold else ""
    message = (
        f"This may have happened.{why} Do not retry it or do it another way; "
        "check its status later."
    )
    return Outcome(record.effect_id, OutcomeKind.UNKNOWN, record.state, message, hold=hold)


def denied(record: Record, reason: str, possible: Sequence[PossibleSend]) -> Outcome:
    unsure = bool(possible)
    caveat = " (though an earlier send may have happened)" if unsure else ""
    message = f"Refused: {reason.rstrip('.')}{caveat}. Do not retry it or do it another way."
    return Outcome(record.effect_id, OutcomeKind.DENIED, record.state, message, with_caveat=unsure)


def conflict(record: Record, differing: tuple[str, ...]) -> Outcome:
    message = (
        f"This effect was already requested with a different {', '.join(differing)}, so this "
        "request sent nothing. Check the first request's status, and ask an operator if it was "
        "wrong."
    )
    return Outcome(record.effect_id, OutcomeKind.CONFLICT, record.state, message, None, differing)


def unreachable(effect_id: str, error: Exception | None = None) -> Outcome:
    why = (
        f"Sends are held: {error}"
        if isinstance(error, SendsHeld)
        else "The ledger can't be reached"
    )
    message = f"{why}, so this may have happened. Check its status later."
    return Outcome(effect_id, OutcomeKind.UNKNOWN, None, message)


def lacks_result(done: Outcome) -> Outcome:
    """For a guarded activity, which has nothing to return yet."""
    message = "It happened, but its result is not known. An operator must give that."
    return Outcome(done.effect_id, OutcomeKind.PENDING, done.state, message)


def _done(record: Record, mine: bool) -> str:
    latest = record.generation.progress
    if latest and record.progress is Stage.PENDING:
        said = f" (its status is {latest.status})" if latest.status else ""
        return (
            f"{'Made' if mine else 'Already made'}, and still pending at the destination{said}. "
            "It may yet fail. Do not ask again; check its status later."
        )
    how = ", and it has succeeded" * bool(record.progress)
    gone = record.erased and not record.given_result
    kept = "Its result is no longer kept" if gone else "This is the original result"
    again = f"Already done{how}. {kept}; do not ask again."
    return f"Done{how}." if mine else again


_REOPEN = "Asking again changes nothing; an operator can reopen it."


def _failed(failure: Failure, unsure: bool, later: bool) -> str:
    match failure.ending:
        case _ if later:
            caveat = ", but another send may have happened" * unsure
            what = f"The destination took it, and then failed it ({failure.reason}){caveat}."
        case Ending.REJECTED if unsure:
            what = f"It was rejected ({failure.reason}), but an earlier send may have happened."
        case Ending.REJECTED:
            what = f"The destination rejected it, so it did not happen ({failure.reason})."
        case Ending.ABANDONED:
            what = f"An operator gave it up without proof either way ({failure.reason})."
        case Ending.REVERSED if unsure:
            what = f"It was undone ({failure.reason}), but another send may have happened."
        case Ending.REVERSED:
            what = f"It happened and was later undone ({failure.reason})."
        case _:
            assert_never(failure.ending)
    return f"{what} {_REOPEN}"
