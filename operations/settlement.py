"""Comparing a provider's statement with the ledger, and marking done what it shows."""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from onceward.core.errors import ActionRefused, InvalidEffect
from onceward.core.model.callers import Signature
from onceward.core.model.identity import reference_of, stamp_of
from onceward.core.model.record import Record
from onceward.core.model.states import IN_DOUBT
from onceward.core.protocol import objects
from onceward.core.protocol.actions import Detail, Verb, legal
from onceward.ledger import Ledger, search
from onceward.operations import tabular
from onceward.operations.operator import Operator

AT_ONCE, WAKE_BATCH = 1000, 10_000
# A bank may break a reference anywhere, also before or within the number of a reopening.
_BROKEN = re.compile(r"o\s*w\s*_((?:\s*[0-9a-f]){32})(\s*_\s*(?:[1-9][0-9\s]{0,30}|$))?")
_AMBIGUOUS = "it holds several references, or a reopening's number that the ledger can't place"


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    reference: str | None
    """Text that may hold a reference."""
    destination_id: str | None
    chosen: bool = True
    """By `--where`."""
    doubt: str = ""
    """Why it does not show that its object exists."""
    gist: int = 0
    """Equal for rows that say the same."""
    problem: str = ""
    """Why it can't be read, which matters only if it is ours."""
    undoes: bool = False
    """It is the failure of another row's object, under an id of its own perhaps."""


@dataclass(frozen=True, slots=True)
class Item:
    """An effect, some rows of the file, or both."""

    effect_id: str | None
    identity: dict[str, str] | None
    state: str | None
    reference: str | None
    destination_ids: list[str]
    lines: list[int]
    message: str = ""


@dataclass
class Report:
    rows: int
    agreed: int = 0
    """Effects of which the file says what the ledger already did."""
    settled: list[Item] = field(default_factory=list)
    refused: list[Item] = field(default_factory=list)
    twice: list[Item] = field(default_factory=list)
    differing: list[Item] = field(default_factory=list)
    unknown: list[Item] = field(default_factory=list)
    missing: list[Item] = field(default_factory=list)
    """In doubt or done, and not in the file, which proves nothing."""


@dataclass
class _Shown:
    """An effect, and the rows that are its own, each with the reference that it is under."""

    record: Record
    rows: dict[Row, str]


async def settle(
    operator: Operator, rows: Sequence[Row], covered: search.Filter, by: Signature | None
) -> Report:
    """`covered` is what the file should list. With no signature, this is a dry run."""
    ledger, destination = operator.ledger, covered.destination or ""
    used = await ledger.read(search.count, search.Filter(destination=destination), 1)
    if not (used and destination.strip()):
        raise InvalidEffect("destination", f"the ledger has no effect for {destination!r}")
    ids = {row.destination_id for row in rows if row.destination_id}
    holders = await ledger.read(search.holders, destination, ids)
    shown = await _match(ledger, destination, rows, holders)
    known = {row.line: row for each in shown.values() for row in each.rows}
    if bad := [f"line {n}: {it.problem}" for n, it in known.items() if it.problem and it.chosen]:
        raise tabular.refusal("nothing was done", bad)
    report = Report(sum(row.chosen for row in rows))
    report.unknown = [_item(None, [row]) for row in rows if row.chosen and row.line not in known]
    left_out = {id_: [it for it in each.rows if not it.chosen] for id_, each in shown.items()}
    present = _set_aside(shown, rows, report)

    claimants = defaultdict(list, {id_: list(found) for id_, found in holders.items()})
    for each in shown.values():
        for id_ in _ids(list(each.rows)):
            claimants[id_].append(each.record)
    due = []
    for effect_id, each in shown.items():
        if live := _compare(each, holders, claimants, report):
            present.add(effect_id)
            if Verb.MARK_DONE in legal(each.record) and not _clash(each.record, live, claimants):
                due.append((each.record, live))
    async for record in _scan(ledger, covered):
        expected = record.proof or record.state in IN_DOUBT or Verb.MARK_DONE in legal(record)
        if expected and record.effect_id not in present:
            passed = left_out.get(record.effect_id, [])
            report.missing.append(_item(record, passed, "left out by --where" if passed else ""))
    report.missing.sort(key=lambda item: item.state == "SETTLED_COMMITTED")
    if by:
        await _mark_done(operator, due, by, report)
    else:
        report.settled = [_item(record, live) for record, live in due]
    return report


async def _scan(ledger: Ledger, wanted: search.Filter) -> AsyncIterator[Record]:
    after: int | None = 0
    while after is not None:
        page = await ledger.read(search.find, wanted, after=after, limit=AT_ONCE, oldest_first=True)
        if page.newer:
            raise ActionRefused("A newer release wrote some of these effects. Upgrade onceward.")
        for record in page.records:
            yield record
        after = page.cursor


async def _match(
    ledger: Ledger, destination: str, rows: Sequence[Row], holders: dict[str, list[Record]]
) -> dict[str, _Shown]:
    # Wherever a reference starts, it covers one of these pieces: the shortest has 16 digits.
    pieces = defaultdict(list)
    for row in rows:
        for piece in re.findall("[0-9a-f-]{8}", _joined(row.reference or "")):
            pieces[piece].append(row)
    found: dict[Row, list[tuple[Record, str, str | None]]] = defaultdict(list)
    async for record in _scan(ledger, search.Filter(destination=destination)):
        forms, first = dict(_forms(record)), reference_of(record.effect_id)
        near = {row for it in forms for at in range(11) for row in pieces.get(it[at : at + 8], ())}
        for row in near:
            found[row] += [(record, it, forms.get(it)) for it in _named(row, first, forms)]
    shown: dict[str, _Shown] = {}
    for row in rows:
        named = found.get(row, [])
        meant = {reference for _, _, reference in named}
        sure = len(meant) == 1 and None not in meant
        for record, form, reference in named[:1] if sure else named:
            own = replace(row, reference=form) if sure else replace(row, doubt=_AMBIGUOUS)
            each = shown.setdefault(record.effect_id, _Shown(record, {}))
            each.rows[own] = reference if reference and sure else record.reference
        # An object that carries no reference is still known by its id, but only as already done.
        for record in () if named else holders.get(row.destination_id or "", ()):
            each = shown.setdefault(record.effect_id, _Shown(record, {}))
            each.rows[row] = record.proof.reference if record.proof else record.reference
    return shown


def _joined(text: str) -> str:
    return "".join(text.split())


def _forms(record: Record) -> Iterator[tuple[str, str]]:
    """Each form in which a reference of this effect can have been sent, and that reference."""
    for number in range(record.reopenings + 1):
        reference = reference_of(record.effect_id, number)
        yield reference, reference
        yield record.stamp(reference), reference
    if not record.round.sends:  # A restore that forgot the send forgot its form too.
        yield from ((stamp_of(record.reference, it), record.reference) for it in ("uuid", "hex:16"))


def _named(row: Row, first: str, forms: dict[str, str]) -> set[str]:
    """If the row names this effect, everything in it that may be a reference."""
    joined = _joined(text := row.reference or "")
    named = {it for it in forms if it in joined and not it.startswith(first)}
    ours = named or first in joined
    for digits, tail in _BROKEN.findall(text) if ours else ():
        # The number may end at any white space, as in "_1 2024".
        readings = {f"ow_{_joined(digits)}{it}" for it in accumulate(tail.split() or [""])}
        named |= readings & forms.keys() or readings
    return named


def _set_aside(shown: dict[str, _Shown], rows: Sequence[Row], report: Report) -> set[str]:
    """Leave in `shown` only rows that prove something. Returns the effects that it reported."""
    same, reported = defaultdict(list), set()
    for row in rows:
        if row.chosen or row.doubt:  # To leave out an object's failure does not undo it.
            same[row.destination_id or row.reference].append(row)
    against = {it.line: why for its in same.values() if (why := _doubt(its)) for it in its}
    for effect_id, each in shown.items():
        under: dict[str, list[Row]] = defaultdict(list)
        for row, reference in each.rows.items():
            under[reference] += [row] if row.chosen or (row.undoes and row.doubt) else []
        each.rows = {}
        for reference, own in under.items():
            why = _doubt(own) or next((against[it.line] for it in own if it.line in against), "")
            if why:
                done = each.record.proof and each.record.proof.reference == reference
                (report.differing if done else report.refused).append(_item(each.record, own, why))
                reported |= {effect_id} if done or reference == each.record.reference else set()
            else:
                each.rows |= dict.fromkeys(own, reference)
    return reported


def _doubt(rows: Sequence[Row]) -> str:
    """Why the rows of one id or one reference don't show an object that stands."""
    doubts = [f"line {it.line}: {it.doubt}" for it in rows if it.doubt] or [
        f"lines {rows[0].line} and {it.line} disagree; choose between them with --where"
        for it in rows
        if it.gist != rows[0].gist
    ]
    return next(iter(doubts), "")


def _compare(
    shown: _Shown,
    holders: dict[str, list[Record]],
    claimants: dict[str, list[Record]],
    report: Report,
) -> list[Row]:
    """Report how an effect differs from its rows. Returns those that show it as it now stands."""
    record, proof = shown.record, shown.record.proof
    standing = proof.reference if proof else record.reference
    live, stray = [], []
    for row, reference in shown.rows.items():
        held = holders.get(row.destination_id or "", ())
        had = any(each.effect_id == record.effect_id for each in held)
        undone = not proof and (had or reference in record.seen)
        if reference == standing and not undone:
            live.append(row)
        elif not (had or reference in record.seen):
            stray.append(row)

    rows = list(shown.rows)
    # A file may list the objects that were reversed, or leave them out.
    earlier = sum(seen.count for ref, seen in record.seen.items() if ref != standing)
    unreversed = _count(live + stray) - max(record.reversals - earlier, 0)
    if doubled := max(unreversed, _count(rows) - record.reversals) > 1:
        report.twice.append(_item(record, rows, f"the file has {_count(rows)} objects for it"))
    known = record.object_ids
    if stray:
        why = "it exists under another of its references, which the ledger has not seen arrive"
        report.differing.append(_item(record, stray, why))
    if not live:
        report.agreed += bool(rows) and not (stray or doubled)
    elif why_not := _clash(record, live, claimants):
        found = report.refused if Verb.MARK_DONE in legal(record) else report.differing
        found.append(_item(record, live, why_not))
    elif proof and known and _ids(live) and known.isdisjoint(_ids(live)):
        report.differing.append(_item(record, live, f"the ledger has it as {min(known)}"))
    elif proof:
        report.agreed += not (stray or doubled)
    elif record.state in IN_DOUBT and Verb.MARK_DONE not in legal(record):
        report.refused.append(_item(record, live, "a send is under way; run this again later"))
    elif Verb.MARK_DONE not in legal(record):
        why = f"the ledger has it as {record.state or 'not accepted'}"
        report.differing.append(_item(record, live, why))
    return live


def _clash(record: Record, rows: Sequence[Row], claimants: dict[str, list[Record]]) -> str | None:
    for id_ in _ids(rows):
        if other := objects.rival(record, record.subject, claimants[id_]):
            return objects.taken(id_, other.subject)
    return None


async def _mark_done(
    operator: Operator, due: Sequence[tuple[Record, list[Row]]], by: Signature, report: Report
) -> None:
    async def one(record: Record, rows: list[Row]) -> None:
        detail = Detail(next(iter(_ids(rows)), None))
        try:
            # At the version that was compared: it may have been reopened since.
            acted = await operator.apply(Verb.MARK_DONE, record, by, record.version, detail)
        except ActionRefused as error:
            report.refused.append(_item(record, rows, str(error)))
        else:
            changed.append(acted.record)
            report.settled.append(_item(acted.record, rows))

    changed: list[Record] = []
    try:
        for start in range(0, len(due), AT_ONCE):  # Changes that arrive together share a commit.
            await asyncio.gather(*(one(*each) for each in due[start : start + AT_ONCE]))
    finally:  # Also when it is stopped half way: what was recorded must take effect.
        for start in range(0, len(changed), WAKE_BATCH):
            await operator.notify(changed[start : start + WAKE_BATCH])


def _ids(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(row.destination_id for row in rows if row.destination_id))


def _count(rows: Sequence[Row]) -> int:
    """A row that is repeated with its id is one object. Without ids, nothing says so."""
    return len(_ids(rows)) + sum(not row.destination_id for row in rows)


def _item(record: Record | None, rows: Sequence[Row], message: str = "") -> Item:
    return Item(
        record.effect_id if record else None,
        record.subject.identity if record else None,
        record.state if record else None,
        record.stamp() if record and not rows else rows[0].reference,
        _ids(rows),
        [row.line for row in rows],
        message,
    )
