"""An operator's decisions about one effect."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from onceward.cli import lazy
from onceward.cli.common import DEFAULT_CONFIG, ConfigFile, app, show, spread
from onceward.cli.operator import DecisionOptions, Detached, EffectId, operate
from onceward.core.errors import ConfigError
from onceward.core.protocol.operator_actions import Acted, ActionResult, Verb
from onceward.core.values import parse_object

Finding = Annotated[int | None, typer.Option(help="Its number. By default, all that are open.")]


@dataclass(frozen=True)
class EffectVersion:
    effect_id: EffectId
    version: Annotated[
        int | None,
        typer.Option(help="The one that `inspect` showed. Needed, except to cancel or probe."),
    ] = None


def _decide(
    signed: DecisionOptions,
    action: Callable[["lazy.Operator"], Awaitable[Acted]],
    config: Path | None = None,
) -> None:
    acted = operate(signed.ledger, action, config)
    record = acted.record
    unasked = "open to its next request" if record.reopenings else "no effect"
    state = f"{record.effect_id[:12]} is {record.state or unasked}, at version {record.version}"
    sequel = " A worker will take it from here, once one runs." * bool(record.accepted)
    show(signed.json, lazy.views.acted(acted), f"{acted.result.message} {state}.{sequel}")
    raise typer.Exit(1 if acted.result is ActionResult.TOO_LATE else 0)


def _act(
    verb: Verb,
    seen: EffectVersion,
    signed: DecisionOptions,
    config: Path | None = None,
    **detail: Any,
) -> None:
    given = (verb, seen.effect_id, signed.signature, seen.version)
    _decide(signed, lambda operator: operator.act(*given, **detail), config)


def _declaring(config: Path, instead: str) -> Path:
    """New fields are checked against their type, which only a file can give to a command."""
    if config == DEFAULT_CONFIG and not config.exists():
        raise ConfigError(
            f"--fields needs the effect's type, and there is no {config} to declare it. "
            f"Give --config. With only the plugin, {instead}."
        )
    return config


def _add_plain(verb: Verb) -> None:
    @app.command(verb.value, help=verb.meaning)
    @spread
    def decide(seen: EffectVersion, signed: DecisionOptions) -> None:
        _act(verb, seen, signed)


def _add_sending(verb: Verb) -> None:
    @app.command(verb.value, help=verb.meaning)
    @spread
    def decide(seen: EffectVersion, signed: DecisionOptions, detached: Detached = False) -> None:
        _act(verb, seen, signed, detached=detached)


for _verb in Verb:
    if _verb not in (Verb.MARK_DONE, Verb.REOPEN, Verb.ACCEPT, Verb.COMPENSATE):
        (_add_sending if _verb.sends else _add_plain)(_verb)


@app.command(help=Verb.MARK_DONE.meaning)
@spread
def mark_done(
    seen: EffectVersion,
    signed: DecisionOptions,
    destination_id: Annotated[str | None, typer.Option(help="Its id at the destination.")] = None,
    result: Annotated[
        str | None, typer.Option(metavar="JSON", help="What its guarded activity is to return.")
    ] = None,
) -> None:
    given: dict[str, Any] = {} if result is None else {"result": lazy.results.parse(result)}
    _act(Verb.MARK_DONE, seen, signed, destination_id=destination_id, **given)


@app.command(help=Verb.REOPEN.meaning)
@spread
def reopen(
    seen: EffectVersion,
    signed: DecisionOptions,
    fields: Annotated[str | None, typer.Option(help="Corrected fields, as a JSON object.")] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    detached: Detached = False,
) -> None:
    corrected = None if fields is None else parse_object("fields", fields)
    instead = "an effect is reopened with the fields that it had"
    _act(
        Verb.REOPEN,
        seen,
        signed,
        None if fields is None else _declaring(config, instead),
        fields=corrected,
        detached=detached,
    )


@app.command(help=Verb.ACCEPT.meaning)
@spread
def accept(seen: EffectVersion, signed: DecisionOptions, finding: Finding = None) -> None:
    _act(Verb.ACCEPT, seen, signed, finding=finding)


@app.command(help=Verb.COMPENSATE.meaning)
@spread
def compensate(
    seen: EffectVersion,
    signed: DecisionOptions,
    effect_type: Annotated[str, typer.Option("--type", help="The new effect's type.")],
    scope: Annotated[str, typer.Option()],
    fields: Annotated[str, typer.Option(help="The fields, as a JSON object.")],
    finding: Finding = None,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    remedy = {"type": effect_type, "scope": scope, "fields": parse_object("fields", fields)}
    config = _declaring(config, "make up for it in a workflow, and then `accept` the finding")
    _act(Verb.COMPENSATE, seen, signed, config, finding=finding, effect=remedy)


@app.command()
@spread
def cancel_identity(
    effect_type: Annotated[str, typer.Option("--type")],
    scope: Annotated[str, typer.Option()],
    identity: Annotated[str, typer.Option(help="The identity fields, as a JSON object.")],
    signed: DecisionOptions,
) -> None:
    """Cancel by business identity, whether or not a request has arrived yet."""
    given = (effect_type, scope, parse_object("identity", identity), signed.signature)
    _decide(signed, lambda operator: operator.cancel_identity(*given))
