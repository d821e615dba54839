"""An operator's decisions about one effect."""

from typing import TYPE_CHECKING, Annotated

import typer

from onceward.cli.common import (
    DEFAULT_CONFIG,
    ConfigFile,
    EffectId,
    Json,
    LedgerUrl,
    out,
    plain,
    print_json,
)
from onceward.cli.operating import By, Reason, operate, signed
from onceward.core.actions import Result, Verb
from onceward.core.values import parse_object

if TYPE_CHECKING:
    from onceward.service.operator import Acted

app = typer.Typer()

Version = Annotated[int | None, typer.Option(help="The version that `inspect` showed you.")]
Finding = Annotated[int | None, typer.Option(help="Its number. By default, all that are open.")]
_FIELDS = "The fields, as a JSON object."


def _report(acted: "Acted", json: bool) -> None:
    from onceward.service import views

    record = acted.record
    if json:
        print_json(views.acted(acted.result, record))
    else:
        state = f"{record.effect_id[:12]} is {record.state or 'no effect'}"
        out.print(plain(f"{acted.result.message} {state}, at version {record.version}."))
    raise typer.Exit(1 if acted.result is Result.TOO_LATE else 0)


def _add_plain(verb: Verb) -> None:
    @app.command(verb, help=verb.meaning)
    def decide(
        effect_id: EffectId,
        reason: Reason,
        version: Version = None,
        by: By = None,
        ledger: LedgerUrl = None,
        json: Json = False,
    ) -> None:
        signature = signed(by, reason)
        _report(operate(ledger, lambda it: it.act(verb, effect_id, signature, version)), json)


for _verb in (
    Verb.APPROVE,
    Verb.CANCEL,
    Verb.PROBE,
    Verb.ABANDON,
    Verb.RESEND,
    Verb.RELEASE,
    Verb.REVERSE,
    Verb.ERASE,
):
    _add_plain(_verb)


@app.command(help=Verb.MARK_DONE.meaning)
def mark_done(
    effect_id: EffectId,
    reason: Reason,
    version: Version = None,
    destination_id: Annotated[str | None, typer.Option(help="Its id at the destination.")] = None,
    by: By = None,
    ledger: LedgerUrl = None,
    json: Json = False,
) -> None:
    given = (Verb.MARK_DONE, effect_id, signed(by, reason), version)
    _report(operate(ledger, lambda it: it.act(*given, destination_id=destination_id)), json)


@app.command(help=Verb.REOPEN.meaning)
def reopen(
    effect_id: EffectId,
    reason: Reason,
    version: Version = None,
    fields: Annotated[str | None, typer.Option(help=f"To correct it: {_FIELDS.lower()}")] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    by: By = None,
    ledger: LedgerUrl = None,
    json: Json = False,
) -> None:
    given = (Verb.REOPEN, effect_id, signed(by, reason), version)
    corrected = None if fields is None else parse_object("fields", fields)
    needed = None if fields is None else config
    _report(operate(ledger, lambda it: it.act(*given, fields=corrected), needed), json)


@app.command(help=Verb.ACCEPT.meaning)
def accept(
    effect_id: EffectId,
    reason: Reason,
    version: Version = None,
    finding: Finding = None,
    by: By = None,
    ledger: LedgerUrl = None,
    json: Json = False,
) -> None:
    given = (Verb.ACCEPT, effect_id, signed(by, reason), version)
    _report(operate(ledger, lambda it: it.act(*given, finding=finding)), json)


@app.command(help=Verb.COMPENSATE.meaning)
def compensate(
    effect_id: EffectId,
    reason: Reason,
    effect_type: Annotated[str, typer.Option("--type", help="The new effect's type.")],
    scope: Annotated[str, typer.Option()],
    fields: Annotated[str, typer.Option(help=_FIELDS)],
    version: Version = None,
    finding: Finding = None,
    config: ConfigFile = DEFAULT_CONFIG,
    by: By = None,
    ledger: LedgerUrl = None,
    json: Json = False,
) -> None:
    given = (effect_id, signed(by, reason), version, finding)
    remedy = (effect_type, scope, parse_object("fields", fields))
    _report(operate(ledger, lambda it: it.compensate(*given, *remedy), config), json)


@app.command()
def cancel_identity(
    effect_type: Annotated[str, typer.Option("--type")],
    scope: Annotated[str, typer.Option()],
    identity: Annotated[str, typer.Option(help="The identity fields, as a JSON object.")],
    reason: Reason,
    by: By = None,
    ledger: LedgerUrl = None,
    json: Json = False,
) -> None:
    """Cancel by business identity, whether or not a request has arrived yet."""
    given = (effect_type, scope, parse_object("identity", identity), signed(by, reason))
    _report(operate(ledger, lambda it: it.cancel_identity(*given)), json)
