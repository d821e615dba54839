"""Listing a destination, to find objects that the ledger does not know."""

import asyncio
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from onceward.activities.calls import storable, storable_reason
from onceward.core.model.answers import Indeterminate, Match
from onceward.core.model.identity import REFERENCE, subject_of
from onceward.core.model.states import State
from onceward.core.protocol import evidence
from onceward.destinations.base import Destination
from onceward.ledger import Connection, Ledger, ReadSet, search
from onceward.ledger.search import Filter

log = logging.getLogger("onceward.reconciler")
ORPHAN_TYPE = "onceward.orphan"
_STAMP = re.compile(rf"{REFERENCE.pattern}|[0-9a-f-]{{16,64}}")


async def sweep(ledger: Ledger, destination: Destination) -> None:
    try:
        async with asyncio.timeout(destination.declaration.probe_timeout):
            listed = await destination.list()
    except Exception as error:
        listed = Indeterminate(f"the list raised {type(error).__name__}")
    if isinstance(listed, Indeterminate):
        reason = storable_reason(listed.reason)
        raise ConnectionError(f"{destination.name} could not be listed: {reason}")
    # The ledger is read second. A claim precedes its object, so no send in flight looks unknown.
    known, orphans = await ledger.read(_sort, destination, listed)
    for effect_id, matches in known.items():
        await ledger.apply(
            effect_id,
            partial(
                evidence.record_sweep,
                destination=destination.name,
                declared=destination.declaration,
                matches=matches,
            ),
            ReadSet.of_objects(destination.name, [match.id for match in matches]),
        )
    for match in orphans:
        subject = subject_of(ORPHAN_TYPE, destination.name, {"destination_id": match.id})
        record = partial(
            evidence.record_orphan, subject=subject, destination=destination.name, match=match
        )
        if await ledger.apply(subject.effect_id, record):
            log.warning("orphan found", extra={"effect_id": subject.effect_id})


def _sort(
    connection: Connection, source: Destination, listed: Sequence[Match]
) -> tuple[dict[str, list[Match]], list[Match]]:
    """Objects that are news about a known effect, and objects that belong to none."""
    known: dict[str, list[Match]] = defaultdict(list)
    orphans, destination = [], source.name
    # An object without a stamp is known by its id alone, which an open claim has yet to report.
    sending = search.count(connection, Filter(state=State.DISPATCHED, destination=destination))
    for raw in listed:
        stamp = raw.reference if _STAMP.fullmatch(raw.reference or "") else None
        match = storable(source, raw, stamp)
        if not match.id or not match.id.strip():
            continue
        found = search.find(
            connection, Filter(stamp or match.id, destination=None if stamp else destination)
        ).records
        if any(match.id in it.ids for each in found for it in each.seen.values()):
            continue
        if owners := [(each, ref) for each in found if stamp and (ref := each.reference_of(stamp))]:
            known[owners[0][0].effect_id].append(replace(match, reference=owners[0][1]))
        elif (stamp or not sending) and not any(
            record.proof and record.proof.destination_id == match.id for record in found
        ):
            orphans.append(match)
    return known, orphans
