"""Recording a file of effects that happened before Onceward. Nothing is sent."""

import asyncio
import pkgutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

from onceward import ConfigError, Effect
from onceward.activities.routes import Routes
from onceward.core.model.callers import Signature
from onceward.core.model.declaration import declare
from onceward.core.model.effects import Route, type_of
from onceward.core.model.identity import clean_name
from onceward.core.protocol.adoption import Adoption, adopt
from onceward.guarded.decorator import Once, spec_of
from onceward.ledger import Ledger, Needs, schema
from onceward.service.config import load
from onceward.service.submit.sheets import Row

MOST_ROWS = 2_000_000
AT_ONCE = 400
SHOWN = 1000


@dataclass
class Report:
    counts: Counter[Adoption] = field(default_factory=Counter)
    differences: list[dict[str, object]] = field(default_factory=list)


def model_of(effect_type: str | None, scope: str, config: Path) -> tuple[type[Effect], Route]:
    """The type and where it is sent. "module:function" names an activity with `once`.

    A scope in which the type is never sent is refused: its rows would prevent no repeat.
    """
    scope = clean_name("scope", scope)
    if effect_type and ":" in effect_type and not _declared(effect_type, config):
        spec = _guarded(effect_type)
        if isinstance(spec.scope, str) and clean_name("scope", spec.scope) != scope:
            raise ConfigError(f"--scope: {effect_type} is guarded in {spec.scope}, not {scope}")
        return spec.shape.model, Route(type_of(spec.shape.model), spec.name, declare(probes=False))
    if effect_type and not config.exists():
        raise ConfigError(
            f"{config}: no such file. For a function with @once, write MODULE:FUNCTION"
        )
    loaded = load(config)
    model = loaded.model(effect_type)
    route = Routes(loaded.routes)[type_of(model).name]
    route.account(scope)
    return model, route


def _declared(name: str, config: Path) -> bool:
    """A declared type's name may hold a colon too."""
    with suppress(ConfigError):  # A function needs no configuration, nor the secrets that it names.
        return any(type_of(model).name == name for model in load(config).routes)
    return False


def _guarded(name: str) -> Once:
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"--type: {name} can't be imported from here: {error}") from None
    if (spec := spec_of(found)) is None:
        raise ConfigError(f"--type: {name} is not a function with @once")
    return spec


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
