"""Commands that read the ledger. They work with Temporal down."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from rich.table import Table
from rich.text import Text

from onceward.cli.common import EffectId, Json, LedgerUrl, out, plain, print_json, run
from onceward.core import timeline
from onceward.core.actions import legal
from onceward.core.states import Attention, State

if TYPE_CHECKING:
    from onceward.ledger import Ledger
    from onceward.ledger.history import History

app = typer.Typer()

T = TypeVar("T")


@app.command()
def inspect(effect_id: EffectId, ledger: LedgerUrl = None, json: Json = False) -> None:
    """Print an effect's evidence as a timeline."""
    from onceward.ledger.history import resolve
    from onceward.service import views

    history = read(ledger, lambda opened: opened.read(resolve, effect_id))
    if json:
        print_json(views.detail(history))
    else:
        _print_timeline(history)


def _print_timeline(history: "History") -> None:
    from onceward.service.views import moment

    record = history.record
    facts = {
        "effect": record.effect_id,
        "type": f"{record.subject.effect_type} in {record.subject.scope}, to {record.destination}",
        "state": ", ".join(filter(None, [record.state or "not accepted", record.classification])),
        "waiting": record.hold and record.hold.why,
        "fields": record.binding and history.payloads.get(record.binding.digest, "erased"),
        "version": record.version,
        "actions": ", ".join(legal(record)),
        "created": moment(record.created_at),
    }
    for label, value in facts.items():
        if value:
            out.print(plain(f"{label:8}", "dim") + plain(value), soft_wrap=True)
    table = Table("after", "who", "what", "state", box=None, header_style="dim", pad_edge=False)
    state = None
    for entry in history.entries:
        line = timeline.describe(entry)
        what = Text("\n").join([plain(line.title), *(plain(d, "dim") for d in line.details)])
        changed = entry.state if entry.state is not state else None
        table.add_row(f"{entry.at - record.created_at:.3f} s", line.lane, what, changed)
        state = entry.state
    table.columns[2].overflow = "fold"
    out.print()
    out.print(table)


@app.command("list")
def list_effects(
    text: Annotated[
        str | None, typer.Argument(help="A business, destination or effect id.")
    ] = None,
    state: Annotated[State | None, typer.Option(case_sensitive=False)] = None,
    effect_type: Annotated[str | None, typer.Option("--type")] = None,
    scope: str | None = None,
    destination: str | None = None,
    attention: Attention | None = None,
    needs_person: Annotated[bool, typer.Option("--needs-person")] = False,
    limit: Annotated[int, typer.Option(min=1, max=10_000)] = 50,
    after: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="The next page.")] = None,
    ledger: LedgerUrl = None,
    json: Json = False,
) -> None:
    """List or search effects, newest first."""
    from onceward.ledger.search import Filter, find
    from onceward.service import views

    wanted = Filter(text, state, effect_type, scope, destination, attention, needs_person)
    page = read(ledger, lambda opened: opened.read(find, wanted, after=after, limit=limit))
    if json:
        print_json(views.page(page))
        return
    table = Table(
        "effect", "type", "identity", "state", "note", "version", box=None, pad_edge=False
    )
    for record in page.records:
        subject, note = record.subject, record.hold or record.classification
        cells = (record.effect_id[:12], subject.effect_type, ", ".join(subject.identity.values()))
        table.add_row(*map(plain, (*cells, record.state, note, record.version)))
    for column in table.columns:
        column.overflow = "fold"
    out.print(table if page.records else "No effect matches.")
    if page.cursor:
        out.print(f"There are more: add --after {page.cursor}", style="dim")


def read(ledger: str | None, query: Callable[["Ledger"], Awaitable[T]]) -> T:
    from onceward.service.settings import Settings

    async def main() -> T:
        async with Settings.from_environment(ledger).existing_ledger() as opened:
            return await query(opened)

    return run(main())
