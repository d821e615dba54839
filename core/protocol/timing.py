"""What the next step can be: something that is due now, or a wait with its end and its reason."""

from enum import Enum, auto
from typing import TypeAlias

from msgspec import Struct

from onceward.core.model.states import Hold

SHORTEST_PAUSE = 0.5
LONGEST_PROBE_PAUSE = 3600.0
# How long a probe may keep failing before a person is asked to look.
PATIENCE = 300.0


class Due(Enum):
    SEND = auto()
    REPLAY = auto()
    PROBE = auto()


class Wait(Struct, frozen=True):
    until: float | None
    """None if time alone changes nothing."""
    hold: Hold | None = None


Step: TypeAlias = Due | Wait


def backed_off(start: float, last: float) -> float:
    """When to probe next. Probes thin out as a question ages."""
    return last + min(max((last - start) / 2, SHORTEST_PAUSE), LONGEST_PROBE_PAUSE)
