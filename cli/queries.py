"""Commands that read the ledger. They work with Temporal down."""

import sys
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal, TypeVar

import typer
from rich.table import Column, Table
from rich.text import Text

from onceward.cli import lazy
from onceward.cli.common import Json, app, out, plain, print_json, run, spread
from onceward.cli.operator import CodecEndpoint, EffectId, Filters, LedgerUrl
from onceward.core.model import timeline
from onceward.core.model.origins import Origin, origin_of
from onceward.core.protocol.operator_actions import Verb, legal
from onceward.core.values import dumps

T = TypeVar("T")


@app.command("list")
@spread
def list_effects(
    filters: Filters,
    limit: Annotated[int, typer.Option(min=1, max=10_000)] = 50,
    after: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="The next page.")] = None,
    ledger: LedgerUrl = None,
    json: Json = False,
) -> None:
    """List effects, newest first, or find them by a business, workflow or other id."""
    find, wanted = lazy.search.look, filters.searched
    page = _read(ledger, lambda opened: opened.read(find, wanted, after=after, limit=limit))
    if json:
        print_json(lazy.views.page(page))
        return
    headers = ("effect", "type", "identity", "state", "note", "version")
    table = Table(*(Column(each, overflow="fold") for each in headers), box=None, pad_edge=False)
    by_origin: dict[Origin, list[str]] = {}
    for record in page.records:
        subject, lacks = record.subject, record.awaits_result and record.attention
        note = lacks or record.hold or record.classification
        cells = (record.effect_id[:12], subject.effect_type, ", ".join(subject.identity.values()))
        table.add_row(*map(plain, (*cells, record.state, note, record.version)))
        if (origin := page.origins[record.effect_id]).workflow_id:
            by_origin.setdefault(origin, []).append(record.effect_id[:12])
    out.print(table if page.records else "No effect matches.")
    # Not as columns, in which ids this long would be folded and could not be copied.
    for origin, effects in by_origin.items():
        out.print(plain(f"{origin}: {' '.join(effects)}", "dim"), soft_wrap=True)
    if page.near:
        out.print(plain(f"Did you mean: {', '.join(page.near)}"), soft_wrap=True)
    if page.cursor:
        out.print(f"There are more: add --after {page.cursor}", style="dim")


@app.command()
def inspect(
    effect_id: EffectId,
    ledger: LedgerUrl = None,
    json: Json = False,
    codec_endpoint: CodecEndpoint = None,
) -> None:
    """Print an effect's evidence as a timeline."""

    async def read(opened: "lazy.Ledger") -> tuple["lazy.history.History", object]:
        [found] = await opened.decoded([await opened.read(lazy.history.resolve, effect_id)])
        if not (found.record.workflow and Verb.MARK_DONE in legal(found.record)):
            return found, None
        return found, await opened.read(lazy.facts.result_schema, found.record.subject.effect_type)

    history, returns = _read(ledger, read)
    if json:
        print_json(lazy.views.detail(history))
        return
    record, origin = history.record, origin_of(history.record, history.entries)
    facts = {
        "effect": record.effect_id,
        "type": f"{record.subject.effect_type} in {record.subject.scope}, to {record.destination}",
        "state": ", ".join(filter(None, [record.state or "not accepted", record.classification])),
        "waiting": record.hold and record.why(record.hold),
        "needs": record.awaits_result and "Its workflow waits for `mark-done --result JSON`.",
        "returns": returns and dumps(returns),
        "workflow": origin.workflow_id,
        "run": origin.run_id,
        "because": record.held and record.held.why,
        "progress": record.progress,
        "fields": record.binding
        and history.payloads.get(record.binding.digest, lazy.views.why_not_shown(history)),
        "version": record.version,
        "actions": ", ".join(legal(record)),
        "created": lazy.views.moment(record.created_at),
    }
    for label, value in facts.items():
        if value:
            out.print(plain(f"{label:9}", "dim") + plain(value), soft_wrap=True)
    table = Table("after", "who", "what", "state", box=None, header_style="dim", pad_edge=False)
    state = None
    for entry in history.entries:
        line = timeline.describe(entry)
        what = Text("\n").join([plain(line.title), *(plain(d, "dim") for d in line.details)])
        changed = entry.state if entry.state is not state else None
        table.add_row(f"{entry.at - record.created_at:.3f} s", line.actor, what, changed)
        state = entry.state
    table.columns[2].overflow = "fold"
    out.print()
    out.print(table)


@app.command("export")
@spread
def export_effects(
    filters: Filters,
    format: Literal["jsonl", "csv"] = "jsonl",
    ledger: LedgerUrl = None,
    codec_endpoint: CodecEndpoint = None,
) -> None:
    """Write the evidence of every matching effect to standard output, oldest first."""

    async def write(opened: "lazy.Ledger") -> None:
        async for chunk in lazy.export.export(opened, filters.searched, lazy.export.Format(format)):
            sys.stdout.buffer.write(chunk.encode())  # As bytes, so that its line ends are kept.
            sys.stdout.buffer.flush()

    _read(ledger, write)


def _read(ledger: str | None, query: Callable[["lazy.Ledger"], Awaitable[T]]) -> T:
    async def main() -> T:
        async with lazy.ledger_of(lazy.Settings.from_environment(ledger)).existing() as opened:
            return await query(opened)

    return run(main(), temporal=False)
