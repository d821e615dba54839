"""Evidence as JSONL or CSV, read a page at a time so that its size does not matter."""

import csv
import io
import unicodedata
from collections.abc import AsyncIterator, Iterable
from enum import StrEnum
from typing import Any

from sqlalchemy import Connection, select

from onceward.core import values
from onceward.core.events import Entry
from onceward.core.fold import fold
from onceward.core.printable import printable, printable_json
from onceward.ledger import Ledger, tables
from onceward.ledger.history import History, entry_from
from onceward.ledger.search import Filter, conditions
from onceward.service import views

PAGE = 200
COLUMNS = (
    *("effect_id", "type", "scope", "identity", "destination", "reference", "state", "hold"),
    *("attention", "classification", "destination_id", "version", "created_at", "updated_at"),
    *("erased", "fields", "result", "findings", "events"),
)

_effect, _event, _payload = tables.effects.c, tables.events.c, tables.payloads.c


class Format(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"

    @property
    def media_type(self) -> str:
        return "text/csv" if self is Format.CSV else "application/x-ndjson"


async def export(ledger: Ledger, wanted: Filter, format: Format) -> AsyncIterator[str]:
    """Whole lines, one for each effect, oldest first. The first chunk follows the first read."""
    heading = _csv([COLUMNS]) if format is Format.CSV else ""
    after: int | None = 0
    while after is not None:
        text, after = await ledger.read(_page, wanted, format, after)
        yield heading + text
        heading = ""


def csv_cell(text: str) -> str:
    """Text that neither a spreadsheet nor a terminal will obey."""
    text = printable(text)
    # Some spreadsheets skip leading spaces, and some take the full-width signs too.
    first = unicodedata.normalize("NFKC", text.lstrip()[:1])
    return f"'{text}" if first.startswith(("=", "+", "-", "@")) else text


def _page(
    connection: Connection, wanted: Filter, format: Format, after: int
) -> tuple[str, int | None]:
    """Rendered here, on a reader's thread, so that an export does not stall the event loop."""
    query = select(_effect.number, _effect.effect_id).where(
        *conditions(wanted), _effect.number > after
    )
    rows = connection.execute(query.order_by(_effect.number).limit(PAGE))
    ids = {row.number: row.effect_id for row in rows}
    documents = [_document(history) for history in _histories(connection, ids)]
    if format is Format.CSV:
        text = _csv([_cell(each[name]) for name in COLUMNS] for each in documents)
    else:
        text = "".join(f"{_json(each)}\n" for each in documents)
    return text, max(ids) if len(ids) == PAGE else None


def _histories(connection: Connection, ids: dict[int, str]) -> list[History]:
    entries: dict[int, list[Entry]] = {number: [] for number in ids}
    payloads: dict[int, dict[str, str]] = {number: {} for number in ids}
    events = select(tables.events).where(_event.effect.in_(ids))
    for row in connection.execute(events.order_by(_event.effect, _event.version)):
        entries[row.effect].append(entry_from(row))
    for row in connection.execute(select(tables.payloads).where(_payload.effect.in_(ids))):
        payloads[row.effect][row.digest] = row.body
    return [History(fold(ids[n], entries[n]), entries[n], payloads[n]) for n in ids]


def _document(history: History) -> dict[str, Any]:
    document = views.detail(history)
    del document["actions"]
    # Events name variants and replies by digest, so the evidence is whole only with these.
    document["payloads"] = {key: values.loads(text) for key, text in history.payloads.items()}
    return document


def _json(value: object) -> str:
    return printable_json(values.dumps(value))


def _cell(value: object) -> str:
    if value is None:
        return ""
    return csv_cell(value if isinstance(value, str) else _json(value))


def _csv(rows: Iterable[Iterable[str]]) -> str:
    buffer = io.StringIO()
    # All quoted: a spreadsheet that splits on semicolons would find formulas inside a cell.
    csv.writer(buffer, quoting=csv.QUOTE_ALL).writerows(rows)
    return buffer.getvalue()
