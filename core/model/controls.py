"""Pauses, blocks and declared restores: the controls from operators, which the gate reads."""

from enum import StrEnum

from msgspec import Struct

from onceward.core.model.callers import Signature


class Target(StrEnum):
    ALL = "all"
    TYPE = "type"
    SCOPE = "scope"
    DESTINATION = "destination"
    EFFECT = "effect"
    GRANT = "grant"
    BRANCH = "branch"


class ControlKind(StrEnum):
    PAUSE = "pause"
    BLOCK = "block"
    """On a grant this is its revocation, and on a branch its cancellation."""
    RESTORE = "restore"


class Control(Struct, frozen=True):
    kind: ControlKind
    target: Target
    name: str
    signature: Signature
    at: float
    lifted_at: float | None = None

    def __str__(self) -> str:
        what = "everything" if self.target is Target.ALL else f"{self.target} {self.name}"
        return f"{self.kind} on {what} by {self.signature.by}: {self.signature.reason}"


COMMANDS: dict[str, tuple[ControlKind, Target | None, str]] = {
    "pause": (
        ControlKind.PAUSE,
        None,
        "Make sends wait. Requests are still accepted, and probes go on.",
    ),
    "resume": (ControlKind.PAUSE, None, "Lift a pause."),
    "block": (ControlKind.BLOCK, None, "Deny requests, including those that already wait."),
    "unblock": (ControlKind.BLOCK, None, "Lift a block."),
    "revoke-grant": (
        ControlKind.BLOCK,
        Target.GRANT,
        "Deny every request made under a grant, for good.",
    ),
    "cancel-branch": (
        ControlKind.BLOCK,
        Target.BRANCH,
        "Deny a branch and its descendants, for good.",
    ),
    "declare-restore": (
        ControlKind.RESTORE,
        Target.ALL,
        "Say that the ledger may have lost commits.",
    ),
    "end-restore": (
        ControlKind.RESTORE,
        Target.ALL,
        "Trust the ledger for new effects, not held ones.",
    ),
}
"""By command: its kind, its target unless the operator chooses one, and its meaning."""
LIFTING = ("resume", "unblock", "end-restore")
