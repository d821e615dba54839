"""Standing orders from operators, which the gate reads."""

from enum import StrEnum
from typing import Protocol

from msgspec import Struct

from onceward.core.callers import Signature


class Target(StrEnum):
    ALL = "all"
    TYPE = "type"
    SCOPE = "scope"
    DESTINATION = "destination"
    EFFECT = "effect"
    GRANT = "grant"
    BRANCH = "branch"


class Order(StrEnum):
    PAUSE = "pause"
    BLOCK = "block"
    """On a grant this is its revocation, and on a branch its cancellation."""
    RESTORE = "restore"


class Control(Struct, frozen=True):
    order: Order
    target: Target
    name: str
    signature: Signature
    at: float

    def __str__(self) -> str:
        what = "everything" if self.target is Target.ALL else f"{self.target} {self.name}"
        return f"{self.order} on {what} by {self.signature.by}: {self.signature.reason}"


class Standing(Protocol):
    """What one ledger transaction knows beyond the effect itself."""

    def controls(self, target: Target, name: str) -> list[Control]:
        """The orders in force on one target."""

    def recent_sends(self, effect_type: str) -> tuple[int, float]:
        """For a capped type: the claims within its period, and the time of the oldest."""

    def payload(self, effect_id: str, digest: str) -> str | None:
        """A stored payload, unless it was erased."""


def declared_restore(standing: Standing) -> float | None:
    """When the restore that is still in force was declared."""
    orders = standing.controls(Target.ALL, "")
    return max((control.at for control in orders if control.order is Order.RESTORE), default=None)
