"""Comparing a destination's list with the ledger."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from sqlalchemy import Connection

from onceward.activities.calls import storable_match
from onceward.core import evidence
from onceward.core.answers import Indeterminate, Match
from onceward.core.identity import REFERENCE, subject_of
from onceward.core.states import State
from onceward.destinations.base import Destination
from onceward.ledger import Ledger, search
from onceward.ledger.search import Filter

log = logging.getLogger("onceward.reconciler")

ORPHAN_TYPE = "onceward.orphan"


async def sweep(ledger: Ledger, destination: Destination) -> None:
    try:
        async with asyncio.timeout(destination.declaration.probe_timeout):
            listed = await destination.list()
    except Exception as error:
        listed = Indeterminate(f"the list raised {type(error).__name__}")
    if isinstance(listed, Indeterminate):
        log.warning(
            "sweep failed", extra={"destination": destination.name, "reason": listed.reason}
        )
        return
    # The ledger is read second. A claim precedes its object, so no send in flight looks unknown.
    known, orphans = await ledger.read(_sort, destination.name, listed)
    for effect_id, matches in known.items():
        await ledger.apply(effect_id, partial(evidence.record_sweep, matches=matches))
    for match in orphans:
        subject = subject_of(ORPHAN_TYPE, destination.name, {"destination_id": match.id})
        record = partial(
            evidence.record_orphan, subject=subject, destination=destination.name, match=match
        )
        if await ledger.apply(subject.effect_id, record):
            log.warning("orphan found", extra={"effect_id": subject.effect_id})


def _sort(
    connection: Connection, destination: str, listed: Sequence[Match]
) -> tuple[dict[str, list[Match]], list[Match]]:
    """Objects that are news about a known effect, and objects that belong to none."""
    known: dict[str, list[Match]] = defaultdict(list)
    orphans = []
    # An object without a stamp is known by its id alone, which an open claim has yet to report.
    sending = search.count(connection, Filter(state=State.DISPATCHED, destination=destination))
    for raw in listed:
        stamp = REFERENCE.fullmatch(raw.reference or "")
        match = storable_match(raw, stamp[0] if stamp else None)
        if not match.id or not match.id.strip():
            continue
        wanted = (
            Filter(text=match.reference) if stamp else Filter(match.id, destination=destination)
        )
        found = search.find(connection, wanted).records
        if any(match.id in seen.ids for record in found for seen in record.seen.values()):
            continue
        if owner := next((r for r in found if stamp and r.effect_id.startswith(stamp[1])), None):
            known[owner.effect_id].append(match)
        elif (stamp or not sending) and not any(
            record.proof and record.proof.destination_id == match.id for record in found
        ):
            orphans.append(match)
    return known, orphans
