"""The workflow that an effect belongs to, for whoever has to find it in Temporal."""

from collections.abc import Sequence
from typing import NamedTuple

from onceward.core.model.events import Entry
from onceward.core.model.record import Record


class Origin(NamedTuple):
    workflow_id: str | None = None
    run_id: str | None = None

    def __str__(self) -> str:
        return f"Workflow {self.workflow_id}" + f", run {self.run_id}" * bool(self.run_id)


def origin_of(record: Record, entries: Sequence[Entry] = ()) -> Origin:
    """The one that waits for it, or else the one that sent it, or else the last that asked."""
    owner = getattr(record.owner, "caller", None)
    asked = (getattr(entry.event, "caller", None) for entry in reversed(entries))
    for caller in (record.awaits_result, owner, *record.accepted, record.sender, *asked):
        if caller and caller.workflow_id:
            return Origin(caller.workflow_id, caller.run_id)
    return Origin(record.workflow)


def needs_entries(record: Record) -> bool:
    """Whether its events may know more: it was never sent, or was sent for an operator."""
    return not record.sender or bool(record.workflow and not record.sender.workflow_id)
