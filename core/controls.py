"""Standing orders from operators, which the gate reads."""

import math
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
    lifted_at: float | None = None

    def __str__(self) -> str:
        what = "everything" if self.target is Target.ALL else f"{self.target} {self.name}"
        return f"{self.order} on {what} by {self.signature.by}: {self.signature.reason}"


class Standing(Protocol):
    """What one ledger transaction knows beyond the effect itself."""

    def controls(self, target: Target, name: str) -> list[Control]:
        """The orders in force on one target, and the restores that were ended."""

    def recent_sends(self, effect_type: str) -> tuple[int, float]:
        """For a capped type: the claims within its period, and the time of the oldest."""

    def payload(self, effect_id: str, digest: str) -> str | None:
        """A stored payload, unless it was erased."""


def declared_restore(standing: Standing, known_since: float = math.inf) -> float | None:
    """When the latest restore that bears on an effect was declared.

    Ending a restore says that no forgotten request will come again. It says nothing of the effects
    that the ledger already knew, so those stay under it.
    """
    return max(
        (
            control.at
            for control in standing.controls(Target.ALL, "")
            if control.order is Order.RESTORE
            and (control.lifted_at is None or known_since < control.lifted_at)
        ),
        default=None,
    )
