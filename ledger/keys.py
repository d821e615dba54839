"""The values by which an effect can be found. Their prefixes are a stored format."""

import math
from collections.abc import Sequence

from onceward.core.model import events, lookalikes
from onceward.core.model.events import Entry
from onceward.core.model.record import Record
from onceward.core.protocol import objects
from onceward.core.values import MAX_NAME

WORKFLOW = "workflow "
"""Before the id of a workflow that has asked for the effect."""
FOUND = "onceward found "
"""Before the id of an object by which a probe has committed the effect."""
CLAIMED = "onceward claimed "
"""Before the time of a claim that came `LATE` after its effect, whose number would not show it."""
LATE = 60.0
INTERNAL = (WORKFLOW, FOUND, CLAIMED, lookalikes.KEY)
"""A key with none of these is a business id, a destination's id or a reference."""


def claimed(at: float) -> str:
    return f"{CLAIMED}{math.ceil(at):012}"


def of(record: Record, new_entries: Sequence[Entry], *, first: bool) -> set[str]:
    """Those that a commit may add. `first` is true if the effect has no row yet."""
    keys = set(record.subject.identity.values()) if first else set()
    keys.update(record.stamps.values())
    # One that waits as a look-alike is found by none, so a flood of spellings makes no long list.
    if not record.resembles and (first or record.distinct):
        keys.add(lookalikes.key_of(record.subject))
    for entry in new_entries:
        if (caller := getattr(entry.event, "caller", None)) and caller.workflow_id:
            keys.add(WORKFLOW + caller.workflow_id)
        if isinstance(entry.event, events.Claimed) and entry.at > record.created_at + LATE:
            keys.add(claimed(entry.at))
    if found := objects.found_as(record):
        keys.add(FOUND + found[:MAX_NAME])
    for id_ in record.object_ids:
        keys.add(id_[:MAX_NAME])
    return keys
