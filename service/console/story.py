"""An effect's history, arranged for its page."""

from dataclasses import dataclass
from typing import Any

from onceward.core import events, values
from onceward.core.events import Entry
from onceward.core.timeline import Line, describe
from onceward.ledger.history import History

LONGEST = 300


@dataclass
class Step:
    entry: Entry
    line: Line
    changed: bool
    """Whether it moved the effect to another state."""
    diff: list[tuple[str, Any, Any]]
    """For a repeat that differed: each field, what stands, and what was asked."""
    times: int = 1


def fields_in(history: History, digest: str | None) -> dict[str, Any] | None:
    text = history.payloads.get(digest or "")
    return None if text is None else dict(values.loads(text))


def steps_of(history: History) -> list[Step]:
    steps: list[Step] = []
    bound: dict[str, Any] = {}
    for entry in history.entries:
        event, line, diff = entry.event, describe(entry), []
        if isinstance(event, events.Probed) and steps and steps[-1].line == line:
            steps[-1].entry, steps[-1].times = entry, steps[-1].times + 1
            continue
        if isinstance(event, events.Bound):
            bound = fields_in(history, event.digest) or {}
        if isinstance(event, events.Decided) and (asked := fields_in(history, event.variant)):
            pairs = [(name, bound.get(name), asked.get(name)) for name in {**bound, **asked}]
            diff = [(name, old, new) for name, old, new in pairs if old != new]
        before = steps[-1].entry.state if steps else None
        steps.append(Step(entry, line, entry.state not in (None, before), diff))
    return steps if len(steps) <= LONGEST else steps[: LONGEST // 3] + steps[-LONGEST * 2 // 3 :]
