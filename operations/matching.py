"""Finding the effect that each row of a statement is about, however a bank broke its reference."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from onceward.core.model.identity import reference_of, stamp_of
from onceward.core.model.record import Record
from onceward.ledger import Ledger, search
from onceward.operations.files.statement import StatementRow

PAGE = 1000
# A bank may break a reference anywhere, also before or within the number of a reopening.
_BROKEN = re.compile(r"o\s*w\s*_((?:\s*[0-9a-f]){32})(\s*_\s*(?:[1-9][0-9\s]{0,30}|$))?")
_AMBIGUOUS = "it holds several references, or a reopening's number that the ledger can't place"


@dataclass
class Match:
    """An effect, and the rows that are its own, each with the reference that it is under."""

    record: Record
    rows: dict[StatementRow, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Mention:
    """Something in a row that names an effect."""

    record: Record
    text: str
    reference: str | None
    """None if the effect has never had the reference that the text spells."""


async def scan(ledger: Ledger, wanted: search.Filter) -> AsyncIterator[Record]:
    after: int | None = 0
    while after is not None:
        page = await ledger.read(search.find, wanted, after=after, limit=PAGE, oldest_first=True)
        for record in page.records:
            yield record
        after = page.cursor


async def match(
    ledger: Ledger,
    destination: str,
    rows: Sequence[StatementRow],
    known_by_id: Mapping[str, list[Record]],
) -> dict[str, Match]:
    """By effect id. `known_by_id` has the effects that the ledger knows by each provider's id."""
    matches: dict[str, Match] = {}

    def add(record: Record, row: StatementRow, reference: str) -> None:
        matches.setdefault(record.effect_id, Match(record)).rows[row] = reference

    mentions_by_row = await _mentions(ledger, destination, rows)
    for row in rows:
        mentions = mentions_by_row.get(row, [])
        references = {mention.reference for mention in mentions}
        if not mentions:
            # An object that carries no reference is known by its id, but only as already done.
            for record in known_by_id.get(row.destination_id or "", ()):
                add(record, row, record.proof.reference if record.proof else record.reference)
        elif len(references) == 1 and (reference := mentions[0].reference):
            add(mentions[0].record, replace(row, reference=mentions[0].text), reference)
        else:
            for mention in mentions:
                add(mention.record, replace(row, doubt=_AMBIGUOUS), mention.record.reference)
    return matches


async def _mentions(
    ledger: Ledger, destination: str, rows: Sequence[StatementRow]
) -> dict[StatementRow, list[_Mention]]:
    # Wherever a reference starts, it covers one of these pieces: the shortest has 16 digits.
    rows_by_piece = defaultdict(list)
    for row in rows:
        for piece in re.findall("[0-9a-f-]{8}", _unspaced(row.reference or "")):
            rows_by_piece[piece].append(row)
    mentions: dict[StatementRow, list[_Mention]] = defaultdict(list)
    async for record in scan(ledger, search.Filter(destination=destination)):
        forms, first = dict(_forms(record)), reference_of(record.effect_id)
        pieces = (form[at : at + 8] for form in forms for at in range(11))
        for row in {row for piece in pieces for row in rows_by_piece.get(piece, ())}:
            for text in _references_in(row.reference or "", first, forms):
                mentions[row].append(_Mention(record, text, forms.get(text)))
    return mentions


def _forms(record: Record) -> Iterator[tuple[str, str]]:
    """Each form in which a reference of this effect can have been sent, and that reference."""
    for number in range(record.reopenings + 1):
        reference = reference_of(record.effect_id, number)
        yield reference, reference
        yield record.stamp(reference), reference
    if not record.generation.sends:  # A restore that forgot the send forgot its form too.
        for style in ("uuid", "hex:16"):
            yield stamp_of(record.reference, style), record.reference


def _references_in(text: str, first: str, forms: dict[str, str]) -> set[str]:
    """If the text names this effect, everything in it that may be a reference."""
    unspaced = _unspaced(text)
    found = {form for form in forms if form in unspaced and not form.startswith(first)}
    if not (found or first in unspaced):
        return found
    for digits, tail in _BROKEN.findall(text):
        # The number may end at any white space, as in "_1 2024".
        readings = {f"ow_{_unspaced(digits)}{end}" for end in accumulate(tail.split() or [""])}
        found |= readings & forms.keys() or readings
    return found


def _unspaced(text: str) -> str:
    return "".join(text.split())
