"""What a caller is told."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, assert_never

from onceward.core.record import Ending, Failure, Record
from onceward.core.states import IN_DOUBT, Hold, OutcomeKind, State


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


def outcome_of(
    record: Record, request_id: str, payload: Callable[[str], str | None], forgetful: bool = False
) -> Outcome:
    """Where the effect stands, for a request that agrees with it and is not denied.

    `forgetful` is true if a restored ledger may have lost a send, and nothing has ruled that out.
    """
    state = record.state
    if proof := record.proof:
        mine = proof.request_id == request_id
        text = payload(proof.result) if proof.result else None
        result = json.loads(text) if text else None
        return Outcome(
            record.effect_id,
            OutcomeKind.COMMITTED if mine else OutcomeKind.DUPLICATE,
            state,
            "Done." if mine else "Already done. This is the original result; do not ask again.",
            Receipt(record.effect_id, proof.reference, proof.destination_id, result, not mine),
        )
    if failure := record.round.failure:
        message = _failed(failure, forgetful or record.unaccounted)
        return Outcome(record.effect_id, OutcomeKind.FAILED, state, message)
    if state is State.CANCELLED:
        return denied(record, record.cancellation, forgetful)
    if state in IN_DOUBT:
        return unknown(record, record.hold)
    if forgetful:
        return unknown(record, record.hold or Hold.RESTORE)
    why = f" {record.hold.why}" if record.hold else ""
    message = f"Recorded, and not done yet.{why} Check its status later."
    return Outcome(record.effect_id, OutcomeKind.PENDING, state, message, hold=record.hold)


def unknown(record: Record, hold: Hold | None) -> Outcome:
    why = f" {hold.why}" if hold else ""
    message = (
        f"This may have happened.{why} Do not retry it or do it another way; "
        "check its status later."
    )
    return Outcome(record.effect_id, OutcomeKind.UNKNOWN, record.state, message, hold=hold)


def denied(record: Record, reason: str, forgetful: bool = False) -> Outcome:
    caveat = " (though an earlier send may have happened)" * (forgetful or record.unaccounted)
    message = f"Refused: {reason.rstrip('.')}{caveat}. Do not retry it or do it another way."
    return Outcome(record.effect_id, OutcomeKind.DENIED, record.state, message)


def conflict(record: Record, differing: tuple[str, ...]) -> Outcome:
    message = (
        f"This effect was already requested with a different {', '.join(differing)}, so this "
        "request sent nothing. Check the first request's status, and ask an operator if it was "
        "wrong."
    )
    return Outcome(record.effect_id, OutcomeKind.CONFLICT, record.state, message, None, differing)


def unreachable(effect_id: str) -> Outcome:
    message = "The ledger can't be reached, so this may have happened. Check its status later."
    return Outcome(effect_id, OutcomeKind.UNKNOWN, None, message)


def _failed(failure: Failure, unaccounted: bool) -> str:
    match failure.ending:
        case Ending.REJECTED if unaccounted:
            what = f"It was rejected ({failure.reason}), but an earlier send may have happened."
        case Ending.REJECTED:
            what = f"The destination rejected it, so it did not happen ({failure.reason})."
        case Ending.ABANDONED:
            what = f"An operator gave it up without proof either way ({failure.reason})."
        case Ending.REVERSED if unaccounted:
            what = f"It was undone ({failure.reason}), but another send may have happened."
        case Ending.REVERSED:
            what = f"It happened and was later undone ({failure.reason})."
        case _:
            assert_never(failure.ending)
    return f"{what} Asking again changes nothing; an operator can reopen it."
