"""Word from a destination that something has happened to one of its objects."""

from functools import partial

from msgspec.structs import replace

from onceward.activities.engine import Engine
from onceward.core.model.answers import Match
from onceward.core.model.record import Record
from onceward.core.protocol import evidence, progress
from onceward.ledger import ReadSet, search
from onceward.ledger.search import Filter


async def record(
    engine: Engine, stamp: str, destination: str | None = None, said: Match | None = None
) -> Record | None:
    """The effect that was sent with this reference, if any. Only a signed webhook has `said`."""
    stamp = stamp.strip().lower()
    for found in (await engine.ledger.read(search.find, Filter(stamp))).records if stamp else ():
        route, reference = engine.routes.get(found.subject.effect_type), found.reference_of(stamp)
        if not (route and reference and destination in (None, route.destination)):
            continue
        if found.destination == route.destination and (
            said or progress.can_ask(found, route.declaration)
        ):
            match = replace(said or Match(), reference=reference)
            change = partial(evidence.record_notice, route=route, match=match)
            read_set = ReadSet.of_objects(route.destination, [match.id])
            if await engine.ledger.apply(found.effect_id, change, read_set):
                return found
    return None
