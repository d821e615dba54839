"""An operator's controls."""

import tomllib
from dataclasses import dataclass
from typing import Annotated

import typer

from onceward.cli import lazy
from onceward.cli.common import DEFAULT_CONFIG, Json, app, show, spread
from onceward.cli.operator import DecisionOptions, LedgerUrl, operate
from onceward.core.errors import InvalidEffect
from onceward.core.model.controls import COMMANDS, LIFTING, ControlKind, Target

Only = Annotated[str | None, typer.Option(help="Only this one.")]
Unseen = Annotated[
    bool, typer.Option("--unseen", help="Take a name that the ledger has never heard of.")
]


@dataclass(frozen=True)
class TargetOptions:
    type: Only = None
    scope: Only = None
    destination: Only = None
    effect: Only = None

    @property
    def chosen(self) -> tuple[Target, str]:
        targets = [(Target(key), name) for key, name in vars(self).items() if name is not None]
        if len(targets) > 1:
            raise InvalidEffect(targets[1][0], f"can't be combined with --{targets[0][0]}")
        return targets[0] if targets else (Target.ALL, "")


def _configured(target: Target, name: str) -> bool:
    """By its tables' names alone, since a missing secret must not stand in the way of a pause."""
    try:
        document = tomllib.loads(DEFAULT_CONFIG.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        return False
    tables = document.get(
        {Target.TYPE: "effects", Target.DESTINATION: "destinations"}.get(target, "")
    )
    return isinstance(tables, dict) and name in tables


def _add(command: str, kind: ControlKind, fixed: Target | None, meaning: str) -> None:
    lift = command in LIFTING

    def give(target: Target, name: str, signed: DecisionOptions, unseen: bool = False) -> None:
        given = (kind, target, name, signed.signature)
        try:
            placed = operate(
                signed.ledger,
                lambda it: it.lift(*given) if lift else it.place(*given, unseen=unseen),
            )
        except InvalidEffect as error:
            if error.field == "name" and not fixed:  # The API's word for what is an option here.
                raise InvalidEffect(f"--{target}", error.problem) from None
            raise
        show(
            signed.json, lazy.views.control(placed), f"In force: {placed}" if placed else "Lifted."
        )

    def lifting(signed: DecisionOptions, narrowed: TargetOptions) -> None:
        give(*narrowed.chosen, signed)

    def stopping(signed: DecisionOptions, narrowed: TargetOptions, unseen: Unseen = False) -> None:
        give(*narrowed.chosen, signed, unseen or _configured(*narrowed.chosen))

    def named(name: str, signed: DecisionOptions) -> None:
        give(fixed or Target.ALL, name, signed)

    def whole(signed: DecisionOptions) -> None:
        give(Target.ALL, "", signed)

    meaning += " Applies to everything unless an option narrows it." * (fixed is None)
    app.command(command, help=meaning)(
        spread(whole if fixed is Target.ALL else named if fixed else lifting if lift else stopping)
    )


for _command, _order in COMMANDS.items():
    _add(_command, *_order)


@app.command()
@spread
def close_breaker(destination: str, signed: DecisionOptions) -> None:
    """Let a destination's held sends go, without waiting for a trial."""
    operate(signed.ledger, lambda operator: operator.close_breaker(destination, signed.signature))
    show(signed.json, {"message": "Closed."}, "Closed. It opens again if sends go on failing.")


@app.command()
def controls(ledger: LedgerUrl = None, json: Json = False) -> None:
    """List the pauses, blocks and restores in force."""
    found = operate(ledger, lambda operator: operator.ledger.read(lazy.controls.in_force))
    lines = [f"{lazy.views.moment(each.at)}  {each}" for each in found] or ["None in force."]
    show(json, {"controls": [lazy.views.control(each) for each in found]}, *lines)
