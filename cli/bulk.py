"""Commands over every effect that matches a filter."""

import dataclasses
import sys
from contextlib import aclosing
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich import progress

from onceward.cli.common import Json, LedgerUrl, err, out, plain, print_json
from onceward.cli.operating import By, operate, signed
from onceward.cli.reading import read
from onceward.core.actions import Verb
from onceward.core.callers import Signature
from onceward.core.errors import InvalidEffect
from onceward.core.states import Attention, State

if TYPE_CHECKING:
    from onceward.ledger import Ledger
    from onceward.service.bulk import Plan, Progress
    from onceward.service.operator import Operator

app = typer.Typer()

Search = Annotated[str | None, typer.Argument(help="A business, destination or effect id.")]
InState = Annotated[State | None, typer.Option(case_sensitive=False)]
OfType = Annotated[str | None, typer.Option("--type")]
NeedsPerson = Annotated[bool, typer.Option("--needs-person")]
SHOWN = 10


@app.command()
def bulk(
    verb: Annotated[
        Verb, typer.Argument(metavar="VERB", help="Any action but reverse and compensate.")
    ],
    text: Search = None,
    state: InState = None,
    effect_type: OfType = None,
    scope: str | None = None,
    destination: str | None = None,
    attention: Attention | None = None,
    needs_person: NeedsPerson = False,
    execute: Annotated[bool, typer.Option("--execute", help="Do it. Needs --reason.")] = False,
    reason: Annotated[str | None, typer.Option(help="Why. It is kept in the ledger.")] = None,
    rate: Annotated[float, typer.Option(min=0.001, help="At most so many a second.")] = 20,
    by: By = None,
    ledger: LedgerUrl = None,
    json: Json = False,
) -> None:
    """Apply one action to every matching effect. A dry run unless you add --execute."""
    from onceward.ledger.search import Filter
    from onceward.service.bulk import plan

    if execute and reason is None:
        raise InvalidEffect("reason", "--execute needs --reason")
    given = {"ID": text, "type": effect_type, "scope": scope, "destination": destination}
    for name, value in given.items():
        if value is not None and not value.strip():  # An unset shell variable, most likely.
            raise InvalidEffect(name, "is empty, which would match every effect")
    signature = signed(by, reason or "") if execute else None
    wanted = Filter(text, state, effect_type, scope, destination, attention, needs_person)

    async def work(operator: "Operator") -> tuple["Plan", "Progress | None"]:
        planned = await plan(operator, wanted, verb)
        return planned, await _drain(operator, planned, signature, rate) if signature else None

    planned, ended = operate(ledger, work)
    if json:
        print_json(
            {
                "verb": verb,
                "executed": execute,
                "matched": planned.matched,
                "effects": [record.effect_id for record in planned.records],
                **(dataclasses.asdict(ended) if ended else {}),
            }
        )
    elif ended:
        out.print(f"{verb}: {ended.done:,} done, {ended.refused:,} refused, of {ended.total:,}.")
    else:
        _print_plan(planned)
    raise typer.Exit(1 if ended and ended.refused else 0)


async def _drain(operator: "Operator", plan: "Plan", by: Signature, rate: float) -> "Progress":
    from onceward.service.bulk import Progress, drain

    last = Progress(len(plan.records))
    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    with progress.Progress(*columns, console=err, disable=not err.is_terminal) as bar:
        task = bar.add_task(plan.verb, total=last.total)
        async with aclosing(drain(operator, plan, by, rate)) as steps:
            async for last in steps:
                bar.update(task, completed=last.done + last.refused)
    return last


def _print_plan(plan: "Plan") -> None:
    count = len(plan.records)
    out.print(f"{plan.matched:,} match, and {plan.verb} is possible for {count:,}.")
    for record in plan.records[:SHOWN]:
        subject = record.subject
        identity = ", ".join(subject.identity.values())
        out.print(plain(f"  {record.effect_id[:12]}  {subject.effect_type}  {identity}"))
    if count > SHOWN:
        out.print(f"  and {count - SHOWN:,} more", style="dim")
    if count:
        out.print(f"For each: {plan.verb.meaning}")
        out.print("Nothing was changed. To do it, add --execute --reason TEXT.")


@app.command("export")
def export_effects(
    text: Search = None,
    state: InState = None,
    effect_type: OfType = None,
    scope: str | None = None,
    destination: str | None = None,
    attention: Attention | None = None,
    needs_person: NeedsPerson = False,
    format: Literal["jsonl", "csv"] = "jsonl",
    ledger: LedgerUrl = None,
) -> None:
    """Write the evidence of every matching effect to standard output, oldest first."""
    from onceward.ledger.search import Filter
    from onceward.service.export import Format, export

    wanted = Filter(text, state, effect_type, scope, destination, attention, needs_person)

    async def write(opened: "Ledger") -> None:
        async for chunk in export(opened, wanted, Format(format)):
            sys.stdout.buffer.write(chunk.encode())  # UTF-8, whatever the locale.
            sys.stdout.buffer.flush()

    read(ledger, write)
