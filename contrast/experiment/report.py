"""An experiment's trials as one HTML file that needs nothing else."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from onceward.contrast.experiment.arms import GUARDED
from onceward.contrast.experiment.results import Trial, grouped

_TIERS = {"C1": "honours keys", "C2": "ignores keys, can be read", "C3": "no keys, no reads"}
_LEGEND = {
    "duplicates": ("twice", "it happened more than once"),
    "lost": ("lost", "wanted, absent and not handed to a person"),
    "suppressed": ("blocked", "a distinct effect was suppressed as a repeat"),
    "unauthorised": ("unauth", "it happened without authority"),
    "compensated": ("refund", "it happened, and was compensated as if it had not"),
    "misreported": ("misled", "a caller was told the opposite of the truth"),
    "parked": ("parked", "handed to a person: a cost, not a harm"),
}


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
        arms={arm: group for (arm,), group in grouped(trials, "arm").items()},
        columns=grouped(trials, "tier", "arm"),
        cells=grouped(trials, "tier", "arm", "fault"),
        legend=_LEGEND,
        own=GUARDED,
    )
