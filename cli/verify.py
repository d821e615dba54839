"""`onceward verify`."""

import dataclasses
import uuid
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onceward.cli.common import (
    DEFAULT_CONFIG,
    ConfigFile,
    Json,
    err,
    plain,
    print_checks,
    print_json,
    run,
)
from onceward.core.effects import Effect, Role, payload_of, type_of
from onceward.core.errors import ConfigError, InvalidEffect
from onceward.core.values import parse_object

if TYPE_CHECKING:
    from onceward.verification import Observation

app = typer.Typer()


@app.command()
def verify(
    destination: str,
    fields: Annotated[str, typer.Option(help="The samples' fields, as a JSON object.")] = "{}",
    effect_type: Annotated[str | None, typer.Option("--type", help="The samples' type.")] = None,
    samples: Annotated[int, typer.Option(min=1, max=10)] = 2,
    patience: Annotated[float, typer.Option(min=0, help="Seconds to wait for a probe.")] = 30,
    yes: Annotated[bool, typer.Option("--yes", help="Send without asking.")] = False,
    config: ConfigFile = DEFAULT_CONFIG,
    json: Json = False,
) -> None:
    """Send a few real, marked effects, and check a destination's declaration against them."""
    from onceward import verification
    from onceward.service.config import load

    loaded = load(config)
    if (target := loaded.destinations.get(destination)) is None:
        raise ConfigError(f"{config} has these destinations: {', '.join(loaded.destinations)}")
    models = {type_of(m).name: m for m, routed in loaded.routes.items() if routed is target}
    if (model := models.get(effect_type or next(iter(models), ""))) is None:
        raise ConfigError(f"the types that go to {destination} are: {', '.join(models) or 'none'}")
    given = parse_object("fields", fields)
    effects = [_sample(model, given, verification.MARK) for _ in range(samples)]
    err.print(plain(f"These are sent to {destination} for real, the first one twice:"))
    for effect in effects:
        err.print(plain(f"  {payload_of(effect)}"), soft_wrap=True)
    if not yes:
        typer.confirm("Send them?", abort=True, err=True)

    async def observe() -> list["Observation"]:
        try:
            return await verification.verify(target, effects, patience)
        finally:
            await target.close()

    found = run(observe())
    holds = all(each.grade is not verification.Grade.FAILED for each in found)
    if json:
        checks = [dataclasses.asdict(each) for each in found]
        print_json({"holds": holds, "tier": target.declaration.tier, "checks": checks})
    else:
        verdict = "agrees with what was seen" if holds else "claims more than was seen"
        summary = (
            "ok" if holds else "failed",
            target.declaration.tier,
            f"the declaration {verdict}",
        )
        print_checks([*((each.grade, each.check, each.detail) for each in found), summary])
    raise typer.Exit(0 if holds else 1)


def _sample(model: type[Effect], given: dict[str, Any], mark: str) -> Effect:
    """Missing text is filled with a mark. Numbers are never made up: they may be money."""
    roles, marked = type_of(model).roles, f"{mark}-{uuid.uuid4().hex[:8]}"
    filled = {}
    for attribute, info in model.model_fields.items():
        name = info.alias or attribute
        wanted = info.is_required() or roles[name] is Role.WORDING
        if wanted and name not in given and _is_text(model, name):
            filled[name] = marked
    try:
        return model.from_fields({**filled, **given})
    except InvalidEffect as error:
        advice = f"""give a harmless value, as in --fields '{{"{error.field}": ...}}'"""
        raise InvalidEffect(error.field, f"{error.problem}; {advice}") from None


def _is_text(model: type[Effect], name: str) -> bool:
    schema = model.model_json_schema()["properties"][name]
    return {part.get("type") for part in schema.get("anyOf", [schema])} - {"null"} == {"string"}
