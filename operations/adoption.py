"""Recording a file of effects that happened before Onceward. Nothing is sent."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from onceward import Effect
from onceward.activities import object_ids
from onceward.core.model.callers import Signature
from onceward.core.model.effects import Route, type_of
from onceward.core.protocol.adoption import Adoption, adopt
from onceward.ledger import Ledger, ReadSet, schema
from onceward.operations import runner
from onceward.operations.files.effects import EffectRow

MAX_ROWS = 2_000_000
MAX_DIFFERENCES = 1000


@dataclass(frozen=True)
class Difference:
    line: int
    effect_id: str
    message: str


@dataclass
class Report:
    counts: Counter[Adoption] = field(default_factory=Counter)
    differences: list[Difference] = field(default_factory=list)


async def run(
    ledger: Ledger,
    model: type[Effect],
    route: Route,
    rows: Iterable[EffectRow],
    by: Signature | None,
    advance: Callable[[], None],
) -> Report:
    """With no signature it is a dry run."""
    if by:
        await ledger.run(schema.register, [type_of(model)])
    await ledger.read(schema.check_identities, [type_of(model)])
    salt, report = await ledger.salt(route.effect_type.name, cover=bool(by)), Report()
    first_line_of_id: dict[str, int] = {}

    async def judge(row: EffectRow) -> tuple[Adoption, str]:
        if row.doubt:
            return Adoption.DIFFERS, row.doubt
        if (object_id := row.destination_id) and salt:
            stored = await object_ids.as_stored(ledger, route.destination, [object_id])
            object_id = stored.get(object_id, object_id)
        change = partial(adopt, route=route, intent=row.intent, found_as=object_id, by=by)
        read_set = ReadSet.of_objects(route.destination, [object_id], fields=False, salt=salt)
        verdict, message = await ledger.apply(row.intent.subject.effect_id, change, read_set)
        # In a dry run the ledger has not seen the earlier rows.
        if verdict is Adoption.NEW and object_id and not by:
            first = first_line_of_id.setdefault(object_id, row.line)
            if first != row.line:
                return Adoption.DIFFERS, f"{object_id} is also the id on line {first}"
        return verdict, message

    async def apply(row: EffectRow) -> None:
        verdict, message = await judge(row)
        report.counts[verdict] += 1
        if message and len(report.differences) < MAX_DIFFERENCES:
            report.differences.append(Difference(row.line, row.intent.subject.effect_id, message))

    await runner.run(rows, apply, advance=advance)
    report.differences.sort(key=lambda difference: difference.line)
    return report
