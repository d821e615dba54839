"""Recording a file of effects that happened before Onceward. Nothing is sent."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from onceward import Effect
from onceward.core.model.callers import Signature
from onceward.core.model.effects import Route, type_of
from onceward.core.protocol.adoption import Adoption, adopt
from onceward.ledger import Ledger, Needs, schema
from onceward.operations.sheets import Row

MOST_ROWS = 2_000_000
AT_ONCE = 400
SHOWN = 1000


@dataclass
class Report:
    counts: Counter[Adoption] = field(default_factory=Counter)
    differences: list[dict[str, object]] = field(default_factory=list)


async def run(
    ledger: Ledger,
    model: type[Effect],
    route: Route,
    rows: Iterable[Row],
    by: Signature | None,
    advance: Callable[[], None],
) -> Report:
    """With no signature it is a dry run."""
    if by:
        await ledger.run(schema.register, [type_of(model)])
    await ledger.read(schema.check_identities, [type_of(model)])

    async def one(row: Row) -> None:
        effect_id, found_as = row.intent.subject.effect_id, row.destination_id
        turn = partial(adopt, route=route, intent=row.intent, found_as=found_as, by=by)
        needs = Needs.of_objects(route.destination, [found_as], fields=False)
        if row.doubt:
            verdict, how = Adoption.DIFFERS, row.doubt
        else:
            verdict, how = await ledger.apply(effect_id, turn, needs)
        if verdict is Adoption.NEW and found_as and not by:  # The ledger has not seen those rows.
            first = lines.setdefault(found_as, row.line)
            if first != row.line:
                verdict, how = Adoption.DIFFERS, f"{found_as} is also the id on line {first}"
        report.counts[verdict] += 1
        if how and len(report.differences) < SHOWN:
            report.differences.append({"line": row.line, "effect_id": effect_id, "message": how})
        advance()

    report, remaining, lines = Report(), iter(rows), dict[str, int]()
    while some := list(islice(remaining, AT_ONCE)):
        await asyncio.gather(*map(one, some))
    return report
