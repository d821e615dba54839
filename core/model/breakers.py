"""How sends to one destination and `scopes` entry have lately fared. A healthy one has no entry."""

from msgspec import Struct


class RampUp(Struct, frozen=True, tag="easing"):
    """A send has arrived, and the backlog is let go evenly."""

    at: float
    until: float


class Tripped(Struct, frozen=True, tag="tripped"):
    """Sends are held, but for one trial at a time."""

    at: float
    trial_at: float
    pause: float
    trying: bool = False
    look_at: float = 0
    """When the next effect may probe, to learn whether a trial is worth its risk."""
    answered_at: float = 0
    """When the latest probe that got an answer began."""
    interrupted: RampUp | None = None
    """It goes on afterwards. With a new one each time, the last in line might never go."""


class Breaker(Struct, frozen=True, omit_defaults=True):
    failed: tuple[str, ...] = ()
    """The effects whose sends have failed in a row, the latest last."""
    scope: str | None = None
    """Theirs, if they all have the same."""
    since: float = 0
    """When the first of those sends was claimed."""
    failed_at: float = 0
    reason: str = ""
    quiet_until: float = 0
    """Set if the latest failure said when to come back."""
    phase: Tripped | RampUp | None = None
    backlog: int = 0
    """How many effects it has held."""


def advice(destination: str, account: str, breaker: Breaker) -> str:
    where = f"{destination} ({account})" if account else destination
    return (
        f"sends to {where} are held after failures ({breaker.reason[:200]}). They go on by "
        "themselves once a trial arrives. Check the provider and the credentials; "
        f"`onceward close-breaker {destination}` lets them go now."
    )
