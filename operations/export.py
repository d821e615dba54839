"""Evidence as JSONL or CSV, read a page at a time so that its size does not matter."""

import asyncio
import csv
import io
import os
import unicodedata
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, BinaryIO

from onceward.core import values
from onceward.core.errors import ConfigError
from onceward.core.model.record import Record
from onceward.ledger import Connection, Ledger, codec, history
from onceward.ledger.history import History
from onceward.ledger.search import Filter
from onceward.operations import views

PAGE = 200
COLUMNS = (
    *("effect_id", "type", "scope", "identity", "destination", "reference", "state", "hold"),
    *("attention", "classification", "destination_id", "version", "created_at", "updated_at"),
    *("erased", "fields", "result", "findings", "events", "workflow_id", "run_id"),
)


class Format(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"

    @property
    def media_type(self) -> str:
        return "text/csv" if self is Format.CSV else "application/x-ndjson"


async def export(ledger: Ledger, wanted: Filter, format: Format) -> AsyncIterator[str]:
    """Whole lines, one for each effect, oldest first. The first chunk follows the first read."""
    after: int | None = 0
    while after is not None:
        heading = after == 0
        found, after = await ledger.read(history.page, wanted, after, PAGE)
        documents = map(_document, await ledger.decoded(found))
        # In a thread, so that an export does not stall the event loop.
        yield await asyncio.to_thread(rendered, documents, format, COLUMNS, heading=heading)


def appending(path: Path) -> BinaryIO:
    """An archive to add to. A line that a kill cut short is ended, and its effect written again."""
    file = path.open("a+b")
    if file.tell():
        file.seek(0)
        if file.read(1) != b"{":
            file.close()
            raise ConfigError(f"--archive: {path} exists, and is not an archive")
        file.seek(-1, os.SEEK_END)
        file.write(b"\n" * (file.read(1) != b"\n"))
    return file


async def archive(ledger: Ledger, file: BinaryIO, records: Mapping[int, Record]) -> None:
    """Add their evidence to a file, and make sure that it is on the disk."""

    def write(connection: Connection) -> None:
        found = history.histories(
            connection, {number: it.effect_id for number, it in records.items()}
        )
        documents = (_document(each) for each in found.values() if each.entries)
        file.write(rendered(documents, Format.JSONL, (), heading=False).encode())
        file.flush()
        os.fsync(file.fileno())

    await ledger.read(write)


def rendered(
    documents: Iterable[dict[str, Any]], format: Format, columns: Sequence[str], *, heading: bool
) -> str:
    if format is Format.JSONL:
        return "".join(f"{_json(each)}\n" for each in documents)
    rows = ([each[name] for name in columns] for each in documents)
    return csv_text([*[columns] * heading, *rows])


def csv_cell(value: object) -> str:
    """Text that neither a spreadsheet nor a terminal will obey."""
    if value is None:
        return ""
    text = values.printable(value if isinstance(value, str) else _json(value))
    # Some spreadsheets skip leading spaces, and some take the full-width signs too.
    first = unicodedata.normalize("NFKC", text.lstrip()[:1])
    return f"'{text}" if first.startswith(("=", "+", "-", "@")) else text


def _document(found: History) -> dict[str, Any]:
    document = views.detail(found)
    del document["actions"]
    # Events name variants and replies by digest, so the evidence is whole only with these.
    document["payloads"] = {key: values.loads(text) for key, text in found.payloads.items()}
    for key, body in found.encoded.items():  # As a codec server's /decode takes it.
        if not codec.is_late(body):
            document["payloads"][key] = values.loads(body.removeprefix(codec.PREFIX))
    return document


def _json(value: object) -> str:
    return values.printable_json(values.dumps(value))


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    # All quoted: a spreadsheet that splits on semicolons would find formulas inside a cell.
    csv.writer(buffer, quoting=csv.QUOTE_ALL).writerows(map(csv_cell, row) for row in rows)
    return buffer.getvalue()
