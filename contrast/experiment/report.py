"""An experiment's trials as one HTML file that needs nothing else."""

from collections import defaultdict
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from statistics import NormalDist, median

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from onceward.contrast.experiment.results import HARMS, Trial

_Z = NormalDist().inv_cdf(0.975)
_TIERS = {"C1": "honours keys", "C2": "ignores keys, can be read", "C3": "no keys, no reads"}
_LEGEND = {
    "duplicates": ("twice", "it happened more than once"),
    "lost": ("lost", "wanted, absent and not handed to a person"),
    "suppressed": ("blocked", "a distinct effect was suppressed as a repeat"),
    "unauthorised": ("unauth", "it happened without authority"),
    "misreported": ("misled", "a caller was told the opposite of the truth"),
    "parked": ("parked", "handed to a person: a cost, not a harm"),
}


def wilson(count: int, trials: int) -> tuple[float, float]:
    """A 95% interval that stays honest at 0 and at 100%, where most cells are."""
    centre = count + _Z**2 / 2
    spread = _Z * sqrt(count * (trials - count) / trials + _Z**2 / 4)
    scale = trials + _Z**2
    return max((centre - spread) / scale, 0), min((centre + spread) / scale, 1)


@dataclass(frozen=True)
class _Group:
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


def _grouped(trials: list[Trial], *fields: str) -> dict[tuple[str, ...], _Group]:
    groups: dict[tuple[str, ...], _Group] = defaultdict(lambda: _Group([]))
    for trial in trials:
        groups[tuple(getattr(trial, field) for field in fields)].trials.append(trial)
    return dict(groups)


def _percent(share: float) -> int:
    """Rounding never turns some into none, or most into all."""
    return min(max(round(share * 100), 1), 99) if 1e-9 < share < 1 - 1e-9 else round(share * 100)


def html_report(trials: list[Trial]) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = _percent
    return environment.get_template("report.html").render(
        total=len(trials),
        seeds=sorted({trial.seed for trial in trials}),
        tiers={name: _TIERS.get(name, "") for name in sorted({trial.tier for trial in trials})},
        faults=list(dict.fromkeys(trial.fault for trial in trials)),
        arms={arm: group for (arm,), group in _grouped(trials, "arm").items()},
        columns=_grouped(trials, "tier", "arm"),
        cells=_grouped(trials, "tier", "arm", "fault"),
        legend=_LEGEND,
    )
