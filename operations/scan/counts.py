"""What a scan has found so far."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from onceward.core.messages import RERUN_PREFIX
from onceward.operations.scan.failures import Doubt
from onceward.operations.scan.history import Run

OURS = "onceward."
"""How the names of our own workflows and activities begin."""


@dataclass
class Doubts:
    causes: Counter[Doubt] = field(default_factory=Counter)
    workflows: set[str] = field(default_factory=set)

    @property
    def count(self) -> int:
        return self.causes.total()

    def add(self, doubt: Doubt | None, workflow_id: str) -> None:
        if doubt:
            self.causes[doubt] += 1
            self.workflows.add(workflow_id)

    def merge(self, other: "Doubts") -> None:
        self.causes.update(other.causes)
        self.workflows |= other.workflows


@dataclass
class ActivityCounts:
    runs: int = 0
    retried: int = 0
    suspect: Doubts = field(default_factory=Doubts)
    failed: Doubts = field(default_factory=Doubts)
    guarded: bool = False
    """Some history shows that it has `once`. Most can't, so `False` proves nothing."""

    def add(self, run: Run, workflow_id: str) -> None:
        self.runs += 1
        self.retried += run.retried
        self.guarded |= run.guarded
        if not run.guarded:
            self.suspect.add(run.suspect, workflow_id)
            self.failed.add(run.failed, workflow_id)

    def merge(self, other: "ActivityCounts") -> None:
        self.runs += other.runs
        self.retried += other.retried
        self.suspect.merge(other.suspect)
        self.failed.merge(other.failed)
        self.guarded |= other.guarded


@dataclass
class Counts:
    activities: defaultdict[str, ActivityCounts] = field(
        default_factory=lambda: defaultdict(ActivityCounts)
    )
    read: int = 0
    gone: int = 0
    unreadable: int = 0
    reset: int = 0
    """These four count workflow runs."""
    unnamed_local: int = 0
    cancelled_waiting: int = 0

    def add(self, run: Run, workflow_id: str) -> None:
        if run.type.startswith(RERUN_PREFIX):
            self.activities[run.type.removeprefix(RERUN_PREFIX)].guarded = True
        elif not run.type.startswith(OURS):
            self.activities[run.type].add(run, workflow_id)

    def merge(self, other: "Counts") -> None:
        for name, counts in other.activities.items():
            self.activities[name].merge(counts)
        self.read += other.read
        self.reset += other.reset
        self.unnamed_local += other.unnamed_local
        self.cancelled_waiting += other.cancelled_waiting

    def worst_first(self) -> list[tuple[str, ActivityCounts]]:
        def rank(item: tuple[str, ActivityCounts]) -> tuple[int, int, int, int, str]:
            name, it = item
            return -it.suspect.count, -it.failed.count, -it.retried, -it.runs, name

        return sorted(((name, it) for name, it in self.activities.items() if it.runs), key=rank)
