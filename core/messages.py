"""What passes between workflows and activities. Histories store these names and shapes: only add.

They travel as plain JSON values, so the user's own converter and codec carry them unchanged.
"""

from typing import Any, TypeAlias, TypeVar

import msgspec
from msgspec import Struct

from onceward.core.callers import Caller
from onceward.core.identity import Subject
from onceward.core.outcome import Outcome

PERFORM = "onceward.perform"
RESUME = "onceward.resume"
RECONCILE = "onceward.reconcile"
STATUS = "onceward.status"
WAKE = "onceward.wake"

DEFAULT_TASK_QUEUE = "onceward"

EFFECT_WORKFLOW = "onceward.Effect"
ACCEPTED_WORKFLOW = "onceward.Accepted"
RECONCILE_WORKFLOW = "onceward.Reconcile"

CHUNK = 250
"""The most effects in one activity: their results, at their largest, fit in one payload."""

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


class Single(Struct, frozen=True, omit_defaults=True):
    request: Request
    wait: float | None = None
    until_parked: bool = False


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
    reach: list[Reach]


class Performed(Struct, frozen=True):
    outcomes: list[Outcome]


def pack(message: Struct) -> Message:
    packed: Message = msgspec.to_builtins(message)
    return packed


def unpack(message: Message, kind: type[T]) -> T:
    return msgspec.convert(message, kind)
