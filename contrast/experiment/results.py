"""What an experiment found. Arms, tiers and faults go by their command-line names."""

from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum
from math import sqrt
from statistics import NormalDist, median

HARMS = ("duplicates", "lost", "suppressed", "unauthorised", "compensated", "misreported")
_Z = NormalDist().inv_cdf(0.975)


class Lane(StrEnum):
    CALLER = "caller"
    """The workflow, its worker and the signals that it is sent."""
    DESTINATION = "destination"
    """The wire, and what the destination committed."""


@dataclass(frozen=True)
class Moment:
    at: float
    """Seconds since the trial began."""
    lane: Lane
    text: str


@dataclass(frozen=True)
class Score:
    duplicates: bool
    lost: bool
    """Wanted, absent, and not handed to a person."""
    suppressed: bool
    """A distinct, legitimate effect was refused as a repeat."""
    unauthorised: bool
    compensated: bool
    """It happened, and was refunded as if it had not."""
    misreported: bool
    """A caller was told the opposite of the truth."""
    parked: bool


@dataclass(frozen=True)
class Trial(Score):
    arm: str
    tier: str
    fault: str
    seed: int
    reported: bool
    """The arm itself raised the duplicate."""
    settle_seconds: float | None
    """From the first request to the last definite answer. None if it was parked."""
    timeline: tuple[Moment, ...]


def wilson(count: int, trials: int) -> tuple[float, float]:
    """A 95% interval that stays honest at 0 and at 100%, where most cells are."""
    centre = count + _Z**2 / 2
    spread = _Z * sqrt(count * (trials - count) / trials + _Z**2 / 4)
    scale = trials + _Z**2
    return max((centre - spread) / scale, 0), min((centre + spread) / scale, 1)


@dataclass(frozen=True)
class Group:
    """The trials of a cell, a column or an arm."""

    trials: list[Trial]

    def count(self, name: str) -> int:
        names = HARMS if name == "harmed" else (name,)
        return sum(any(getattr(trial, each) for each in names) for trial in self.trials)

    def rate(self, name: str) -> float:
        return self.count(name) / len(self.trials)

    def interval(self, name: str) -> tuple[float, float]:
        return wilson(self.count(name), len(self.trials))

    @property
    def harms(self) -> list[str]:
        """The commonest first."""
        return sorted(filter(self.count, HARMS), key=self.count, reverse=True)

    @property
    def headline(self) -> str:
        return next(filter(self.count, (*self.harms, "parked")), "harmed")

    @property
    def example(self) -> Trial:
        """A trial that shows what the cell says."""
        name = self.headline
        return next((each for each in self.trials if getattr(each, name, False)), self.trials[0])

    @property
    def settle_seconds(self) -> float | None:
        times = [each.settle_seconds for each in self.trials if each.settle_seconds is not None]
        return median(times) if times else None


def grouped(trials: list[Trial], *fields: str) -> dict[tuple[str, ...], Group]:
    groups: dict[tuple[str, ...], Group] = defaultdict(lambda: Group([]))
    for trial in trials:
        groups[tuple(getattr(trial, field) for field in fields)].trials.append(trial)
    return dict(groups)


def cells_of(trials: list[Trial]) -> list[dict[str, object]]:
    """The cells as `--json` gives them. Each count is a number of trials."""
    return [
        {
            "arm": arm,
            "tier": tier,
            "fault": fault,
            "trials": len(cell.trials),
            **{name: cell.count(name) for name in (*HARMS, "parked", "reported")},
            "settle_seconds": cell.settle_seconds and round(cell.settle_seconds, 2),
        }
        for (arm, tier, fault), cell in grouped(trials, "arm", "tier", "fault").items()
    ]
