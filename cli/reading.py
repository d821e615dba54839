"""Commands that read the ledger. They work with Temporal down."""

from typing import TYPE_CHECKING

import typer
from rich.table import Table
from rich.text import Text

from onceward.cli.common import EffectId, Json, LedgerUrl, out, plain, print_json, run
from onceward.core import timeline

if TYPE_CHECKING:
    from onceward.ledger.history import History

app = typer.Typer()


@app.command()
def inspect(effect_id: EffectId, ledger: LedgerUrl = None, json: Json = False) -> None:
    """Print an effect's evidence as a timeline."""
    from onceward.ledger.history import resolve
    from onceward.service import views
    from onceward.service.settings import Settings

    async def read() -> "History":
        async with Settings.from_environment(ledger).existing_ledger() as opened:
            return await opened.read(resolve, effect_id)

    history = run(read())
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
