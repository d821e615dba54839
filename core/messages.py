"""What passes between workflows and activities. Histories store these names and shapes: only add.

They travel as plain JSON values, so the user's own converter and codec carry them unchanged.
"""

import base64
import zlib
from dataclasses import replace
from enum import StrEnum
from typing import Any, TypeAlias, TypeVar

import msgspec
from msgspec import Struct

from onceward.core.model.callers import Caller
from onceward.core.model.identity import Subject
from onceward.core.model.outcomes import Outcome
from onceward.core.values import capped_result

CHECK = "onceward.check"
PERFORM = "onceward.perform"
FIRST_TRY = "onceward.try"
RESUME = "onceward.resume"
RECONCILE = "onceward.reconcile"
STATUS = "onceward.status"
WITHDRAW = "onceward.withdraw"
GUARDED = "onceward.guarded"
ACTIVITIES = (CHECK, PERFORM, RESUME, RECONCILE, STATUS, WITHDRAW)
WAKE = "onceward.wake"

RERUN, REQUEST, ORIGIN = "onceward-rerun", "onceward-request", "onceward-origin"
"""Headers of a guarded activity: a `Rerun`, a name to go by in place of its id, an `Origin`."""
RERUN_PREFIX = "onceward.rerun."
ENDED, WITHDRAWN = "EffectEnded", "EffectWithdrawn"
"""Types of failure. The first ends a rerun, and its cause is the activity's true failure."""

DEFAULT_TASK_QUEUE = "onceward"
SYSTEM_QUEUE_SUFFIX = ".onceward"
"""For each task queue of the user's, the plugin serves its own tasks on one with this suffix."""

EFFECT_WORKFLOW = "onceward.Effect"
ACCEPTED_WORKFLOW = "onceward.Accepted"
STATUS_WORKFLOW = "onceward.Status"
WHICH_WORKFLOW = "onceward.Which"
RECONCILE_WORKFLOW = "onceward.Reconcile"

CHUNK = 250
"""The most effects in one activity: their results, at their largest, fit in `ROOM`."""
ROOM = 1_500_000
"""Bytes for an activity's reply. Temporal refuses a payload past 2 MiB."""
_PLAIN = 128 * 1024
_CUT_RESULT = 256

Message: TypeAlias = dict[str, Any]
T = TypeVar("T")


class Request(Struct, frozen=True):
    effect_type: str
    scope: str
    payload: str
    """JSON as text, which no converter can round through a float."""
    caller: Caller


class Perform(Struct, frozen=True, omit_defaults=True):
    requests: list[Request]
    until: float | None = None
    """When to stop waiting and answer `pending` or `unknown`, by the Temporal server's clock."""
    retried: bool = False
    until_parked: bool = False
    first: int | None = None
    """For part of a batch, the index of its first request."""
    room: int = ROOM
    until_final: bool = False
    asked: bool = False
    """For a withdrawal: this run has asked for the effect, so it matters who sent it."""


class Single(Struct, frozen=True, omit_defaults=True):
    request: Request
    wait: float | None = None
    until_parked: bool = False
    until_final: bool = False


class Plain(Struct, frozen=True, forbid_unknown_fields=True):
    """One effect as a program in any language asks for it."""

    type: str
    scope: str
    fields: dict[str, Any]
    wait: float | None = None
    until_parked: bool = False
    request_id: str | None = None
    rationale: str | None = None


class Ticket(Struct, frozen=True, array_like=True):
    """An effect that is already in the ledger."""

    effect_id: str
    effect_type: str


class Resume(Struct, frozen=True, omit_defaults=True):
    tickets: list[Ticket]


class Reach(Struct, frozen=True):
    """Some effects: those of one type and scope whose identity includes these values."""

    effect_type: str
    scope: str
    identity: dict[str, str]

    def covers(self, subject: Subject) -> bool:
        same = (self.effect_type, self.scope) == (subject.effect_type, subject.scope)
        return same and self.identity.items() <= subject.identity.items()


class Inquiry(Struct, frozen=True):
    effect_id: str
    reach: list[Reach] | None
    """None for a workflow, which may ask about any."""
    request: Request | None = None
    """In place of an id, which only a worker can work out."""


class Failed(Struct, frozen=True):
    """An activity that Temporal has given up, and that may be guarded."""

    task_queue: str
    activity: str
    workflow_id: str
    request_id: str
    unsettled: bool
    """An attempt may be under way of which the ledger knows nothing yet."""


class Purpose(StrEnum):
    RETRY = "retry"
    WITHDRAW = "withdraw"
    """It was cancelled, so nothing more is sent. Its workflow goes on, and must hear the truth."""
    LEAVE = "leave"
    """Its workflow was cancelled, so nothing is waited for either."""


class Rerun(Struct, frozen=True):
    """What a guarded activity that is run again must know of its first run."""

    activity: str
    activity_id: str | None
    scheduled_at: float
    attempts: int
    """0 for any number."""
    non_retryable: list[str]
    until: float | None
    not_before: float
    """The end of its retry policy's back-off. These times are by Temporal's clock."""
    purpose: Purpose


class Origin(Struct, frozen=True, omit_defaults=True):
    """What only its workflow knows of an activity's past."""

    repeats: float | None = None
    """It may have run before, at this time or later, in a run or a task that was not kept."""
    event: int = 0
    """For a local activity, the event that started its workflow task."""


def request_id(run_id: str, name: str) -> str:
    return f"{run_id}.{name}"


def system_queue(task_queue: str) -> str:
    return task_queue.removesuffix(SYSTEM_QUEUE_SUFFIX) + SYSTEM_QUEUE_SUFFIX


def reply_of(outcomes: list[Outcome], room: int = ROOM) -> Message:
    """Past its room, a reply keeps only the short values of each result. The ledger has all."""
    text = msgspec.json.encode({"outcomes": outcomes})
    # A converter may write each letter that is not ASCII as an escape, at three times the size.
    if len(text) <= min(_PLAIN, room // 3):
        return {"outcomes": msgspec.to_builtins(outcomes)}
    if len(squeezed := _squeeze(text)) > room:
        squeezed = _squeeze(msgspec.json.encode({"outcomes": list(map(_cut, outcomes))}))
    return {"squeezed": squeezed}


def outcomes_of(reply: Message) -> list[Outcome]:
    if "squeezed" in reply:
        reply = msgspec.json.decode(zlib.decompress(base64.b64decode(reply["squeezed"])))
    return msgspec.convert(reply["outcomes"], list[Outcome])


def _squeeze(text: bytes) -> str:
    return base64.b64encode(zlib.compress(text, 1)).decode()


def _cut(outcome: Outcome) -> Outcome:
    if (receipt := outcome.receipt) is None:
        return outcome
    result = capped_result(receipt.result, _CUT_RESULT)
    return replace(outcome, receipt=replace(receipt, result=result))


def pack(message: Struct) -> Message:
    packed: Message = msgspec.to_builtins(message)
    return packed


def unpack(message: Message, kind: type[T]) -> T:
    return msgspec.convert(message, kind)
