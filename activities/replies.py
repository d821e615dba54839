"""A probe by facts can find another effect's object, which only that effect's reply can show."""

import asyncio
from contextlib import suppress

from onceward.core.model.effects import Route
from onceward.core.model.identity import Subject
from onceward.core.model.record import Record
from onceward.core.model.states import State
from onceward.core.protocol import objects
from onceward.ledger import Ledger, search

_MOST = 1000


async def wait_for(ledger: Ledger, route: Route, subject: Subject, found: list[str | None]) -> None:
    """Until the other sends that may have made these objects are answered, or overdue.

    Sends that begin meanwhile can't have made them, so a busy account does not prolong this.
    """
    [record] = await ledger.read(search.records, [subject.effect_id]) or [Record.blank("")]
    if {*found} <= {None, *record.object_ids}:
        return
    sending = search.Filter(None, State.DISPATCHED, subject.effect_type, None, route.destination)
    others = (await ledger.read(search.find, sending, limit=_MOST)).records
    others = [it for it in others if objects.rival(record, subject, [it], route.declaration)]
    with suppress(TimeoutError):
        async with asyncio.timeout(route.declaration.send_timeout):
            pause = 0.02
            while others:
                await asyncio.sleep(pause := min(pause * 2, 1))
                now = await ledger.now()
                due = [it.effect_id for it in others if now < it.last_claim.deadline]
                again = await ledger.read(search.records, due)
                others = [it for it in again if it.state is State.DISPATCHED]
