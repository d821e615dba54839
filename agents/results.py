"""What a tool tells a model: what happened, and what to do next."""

from enum import StrEnum
from typing import Any, TypeAlias

from onceward import InvalidEffect, Outcome, OutcomeKind

ToolResult: TypeAlias = dict[str, Any]

STATUS_TOOL = "effect_status"
STATUS_DESCRIPTION = "Check whether an action that you asked for has happened. Changes nothing."
STATUS_PARAMETERS = {
    "type": "object",
    "properties": {"effect_id": {"type": "string", "description": "From the action's result."}},
    "required": ["effect_id"],
    "additionalProperties": False,
}


class Status(StrEnum):
    DONE = "done"
    ALREADY_DONE = "already_done"
    CONFLICT = "conflict"
    REFUSED = "refused"
    WAITING = "waiting"
    UNKNOWN = "unknown"
    INVALID = "invalid"


_STATUS = {
    OutcomeKind.COMMITTED: Status.DONE,
    OutcomeKind.DUPLICATE: Status.ALREADY_DONE,
    OutcomeKind.CONFLICT: Status.CONFLICT,
    OutcomeKind.DENIED: Status.REFUSED,
    OutcomeKind.FAILED: Status.REFUSED,
    OutcomeKind.PENDING: Status.WAITING,
    OutcomeKind.UNKNOWN: Status.UNKNOWN,
}


def result_of(outcome: Outcome) -> ToolResult:
    """The message is the ledger's own, so its record of what the caller was told is exact."""
    answer: ToolResult = {
        "status": _STATUS[outcome.kind].value,
        "message": outcome.message,
        "effect_id": outcome.effect_id,
    }
    if outcome.receipt:
        answer["result"] = outcome.receipt.result
    if outcome.progress:
        answer["progress"] = outcome.progress.value
    if outcome.differing:
        answer["differing"] = list(outcome.differing)
    if not outcome.kind.final:
        answer["next"] = f"Tell the user, and call {STATUS_TOOL} with this effect_id later."
    return answer


def invalid(error: InvalidEffect) -> ToolResult:
    message = f"Nothing was done. {error}. Correct the arguments and call again."
    return {"status": Status.INVALID.value, "message": message}


def status_result(outcome: Outcome | None) -> ToolResult:
    if outcome is None:
        return invalid(InvalidEffect("effect_id", "names no action of yours"))
    return result_of(outcome)


def unreachable() -> ToolResult:
    message = (
        "The service did not answer, so this may have happened. Asking again later with the same "
        "arguments is safe. Do not do it another way."
    )
    return {"status": Status.UNKNOWN.value, "message": message}
