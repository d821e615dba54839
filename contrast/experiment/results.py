"""What an experiment found. Arms, tiers and faults go by their command-line names."""

from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum
from statistics import median

HARMS = ("duplicates", "lost", "suppressed", "unauthorised", "misreported")


class Lane(StrEnum):
    CALLER = "caller"
    """The workflow, its worker and the harness's blows."""
    DESTINATION = "destination"
    """The wire, and what the destination committed."""


@dataclass(frozen=True)
class Moment:
    at: float
    """Seconds since the trial began."""
    lane: Lane
    text: str


@dataclass(frozen=True)
class Trial:
    arm: str
    tier: str
    fault: str
    seed: int
    duplicates: bool
    lost: bool
    """Wanted, absent, and not handed to a person."""
    suppressed: bool
    """A distinct, legitimate effect was refused as a repeat."""
    unauthorised: bool
    misreported: bool
    """A caller was told the opposite of the truth."""
    parked: bool
    reported: bool
    """The arm itself raised the duplicate."""
    settle_seconds: float | None
    """From the first request to the last definite answer. None if it was parked."""
    timeline: tuple[Moment, ...]


@dataclass(frozen=True)
class Cell:
    """Each count is a number of trials."""

    arm: str
    tier: str
    fault: str
    trials: int
    duplicates: int
    lost: int
    suppressed: int
    unauthorised: int
    misreported: int
    parked: int
    reported: int
    settle_seconds: float | None


def cells_of(trials: list[Trial]) -> list[Cell]:
    groups: dict[tuple[str, str, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        groups[trial.arm, trial.tier, trial.fault].append(trial)
    cells = []
    for (arm, tier, fault), group in groups.items():
        counts = {
            name: sum(getattr(trial, name) for trial in group)
            for name in (*HARMS, "parked", "reported")
        }
        times = [trial.settle_seconds for trial in group if trial.settle_seconds is not None]
        typical = round(median(times), 2) if times else None
        cells.append(Cell(arm, tier, fault, trials=len(group), settle_seconds=typical, **counts))
    return cells
