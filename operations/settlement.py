"""Comparing a provider's statement with the ledger, and marking done what it shows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from onceward.activities import object_ids
from onceward.core.errors import ActionRefused, InvalidEffect
from onceward.core.model.callers import Signature
from onceward.core.model.record import Record
from onceward.core.model.states import IN_DOUBT, State
from onceward.core.protocol import objects
from onceward.core.protocol.operator_actions import Detail, Verb, legal
from onceward.ledger import search
from onceward.operations import matching, runner
from onceward.operations.files.reader import Problems
from onceward.operations.files.statement import StatementRow
from onceward.operations.matching import Match
from onceward.operations.operator import Operator

_EffectsById = dict[str, list[Record]]
"""By a provider's id for an object."""
_Step = tuple[Record, list[StatementRow]]
"""An effect to mark done, and the rows that show it."""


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


async def settle(
    operator: Operator,
    rows: Sequence[StatementRow],
    covered: search.Filter,
    by: Signature | None,
    advance: Callable[[], None] = lambda: None,
) -> Report:
    """`covered` is what the file should list. With no signature, this is a dry run."""
    report, steps = await _plan(operator, rows, covered)
    if by is None:
        report.settled = [_item(*step) for step in steps]
        return report

    async def mark_done(step: _Step) -> Record | None:
        record, its_rows = step
        detail = Detail(next(iter(_ids(its_rows)), None))
        try:
            # At the version that was compared: it may have been reopened since.
            acted = await operator.apply(Verb.MARK_DONE, record, by, record.version, detail)
        except ActionRefused as error:
            report.refused.append(_item(record, its_rows, str(error)))
            return None
        report.settled.append(_item(acted.record, its_rows))
        return acted.record

    await runner.run(steps, mark_done, wake=operator.notify, advance=advance)
    return report


async def _plan(
    operator: Operator, rows: Sequence[StatementRow], covered: search.Filter
) -> tuple[Report, list[_Step]]:
    ledger, destination = operator.ledger, covered.destination or ""
    used = await ledger.read(search.count, search.Filter(destination=destination), 1)
    if not (used and destination.strip()):
        raise InvalidEffect("destination", f"the ledger has no effect for {destination!r}")
    if stored := await object_ids.as_stored(ledger, destination, _ids(rows)):
        rows = [
            replace(it, destination_id=stored.get(it.destination_id or "", it.destination_id))
            for it in rows
        ]
    known_by_id = await ledger.read(search.claimants, destination, _ids(rows))
    matches = await matching.match(ledger, destination, rows, known_by_id)
    ours = {row.line: row for match in matches.values() for row in match.rows}
    _require_readable([*ours.values()])

    report = Report(sum(row.chosen for row in rows))
    report.unknown = [_item(None, [row]) for row in rows if row.chosen and row.line not in ours]
    left_out = {
        effect_id: [row for row in match.rows if not row.chosen]
        for effect_id, match in matches.items()
    }
    in_file = _set_aside_doubtful_rows(matches, rows, report)

    # Every effect that has an id, by the ledger or by the file.
    claimants = defaultdict(list, {id_: list(found) for id_, found in known_by_id.items()})
    for match in matches.values():
        for id_ in _ids(list(match.rows)):
            claimants[id_].append(match.record)
    steps = []
    for effect_id, match in matches.items():
        if current := _compare(match, known_by_id, claimants, report):
            in_file.add(effect_id)
            if _can_mark_done(match.record) and not _clash(match.record, current, claimants):
                steps.append((match.record, current))

    async for record in matching.scan(ledger, covered):
        expected = record.proof or record.state in IN_DOUBT or _can_mark_done(record)
        if expected and record.effect_id not in in_file:
            its_rows = left_out.get(record.effect_id, [])
            why = "left out by --where" if its_rows else ""
            report.missing.append(_item(record, its_rows, why))
    report.missing.sort(key=lambda item: item.state == State.SETTLED_COMMITTED)
    return report, steps


def _require_readable(rows: Sequence[StatementRow]) -> None:
    problems = Problems()
    for row in rows:
        if row.problem and row.chosen:
            problems.add(f"line {row.line}: {row.problem}")
    problems.raise_if_any("nothing was done")


def _set_aside_doubtful_rows(
    matches: dict[str, Match], rows: Sequence[StatementRow], report: Report
) -> set[str]:
    """Leave in `matches` only rows that prove something. Returns the effects that it reported."""
    doubts, reported = _doubts_by_line(rows), set()
    for effect_id, match in matches.items():
        record, by_reference = match.record, _by_reference(match)
        match.rows = {}
        for reference, its_rows in by_reference.items():
            from_other_rows = (doubts[row.line] for row in its_rows if row.line in doubts)
            if not (why := _doubt(its_rows) or next(from_other_rows, "")):
                match.rows |= dict.fromkeys(its_rows, reference)
                continue
            done = record.proof and record.proof.reference == reference
            (report.differing if done else report.refused).append(_item(record, its_rows, why))
            if done or reference == record.reference:
                reported.add(effect_id)
    return reported


def _doubts_by_line(rows: Sequence[StatementRow]) -> dict[int, str]:
    """A doubt about one row holds for every row of the same object."""
    by_object = defaultdict(list)
    for row in rows:
        if row.chosen or row.doubt:  # To leave out an object's failure does not undo it.
            by_object[row.destination_id or row.reference].append(row)
    return {row.line: why for same in by_object.values() if (why := _doubt(same)) for row in same}


def _by_reference(match: Match) -> dict[str, list[StatementRow]]:
    grouped: dict[str, list[StatementRow]] = {reference: [] for reference in match.rows.values()}
    for row, reference in match.rows.items():
        if row.chosen or (row.undoes and row.doubt):
            grouped[reference].append(row)
    return grouped


def _doubt(rows: Sequence[StatementRow]) -> str:
    """Why the rows of one id or one reference don't show an object that stands."""
    for row in rows:
        if row.doubt:
            return f"line {row.line}: {row.doubt}"
    for row in rows:
        if row.fingerprint != rows[0].fingerprint:
            return f"lines {rows[0].line} and {row.line} disagree; choose between them with --where"
    return ""


def _compare(
    match: Match, known_by_id: _EffectsById, claimants: _EffectsById, report: Report
) -> list[StatementRow]:
    """Report how an effect differs from its rows. Returns those that show it as it now stands."""
    record, proof, rows = match.record, match.record.proof, list(match.rows)
    current_reference = proof.reference if proof else record.reference
    current, unexpected = [], []
    for row, reference in match.rows.items():
        with_its_id = known_by_id.get(row.destination_id or "", ())
        seen = reference in record.seen or any(
            other.effect_id == record.effect_id for other in with_its_id
        )
        was_reversed = seen and not proof
        if reference == current_reference and not was_reversed:
            current.append(row)
        elif not seen:
            unexpected.append(row)

    # A file may list the objects that were reversed, or leave them out.
    earlier = sum(it.count for ref, it in record.seen.items() if ref != current_reference)
    unreversed = _count(current + unexpected) - max(record.reversals - earlier, 0)
    if doubled := max(unreversed, _count(rows) - record.reversals) > 1:
        report.twice.append(_item(record, rows, f"the file has {_count(rows)} objects for it"))
    if unexpected:
        why = "it exists under another of its references, which the ledger has not seen arrive"
        report.differing.append(_item(record, unexpected, why))

    known_ids = record.object_ids
    if not current:
        report.agreed += bool(rows) and not (unexpected or doubled)
    elif clash := _clash(record, current, claimants):
        kind = report.refused if _can_mark_done(record) else report.differing
        kind.append(_item(record, current, clash))
    elif proof and known_ids and _ids(current) and known_ids.isdisjoint(_ids(current)):
        report.differing.append(_item(record, current, f"the ledger has it as {min(known_ids)}"))
    elif proof:
        report.agreed += not (unexpected or doubled)
    elif record.state in IN_DOUBT and not _can_mark_done(record):
        report.refused.append(_item(record, current, "a send is under way; run this again later"))
    elif not _can_mark_done(record):
        why = f"the ledger has it as {record.state or 'not accepted'}"
        report.differing.append(_item(record, current, why))
    return current


def _can_mark_done(record: Record) -> bool:
    return Verb.MARK_DONE in legal(record)


def _clash(record: Record, rows: Sequence[StatementRow], claimants: _EffectsById) -> str | None:
    """Says which other effect has one of these rows' ids."""
    for id_ in _ids(rows):
        if other := objects.rival(record, record.subject, claimants[id_]):
            return objects.taken(id_, other.subject)
    return None


def _ids(rows: Sequence[StatementRow]) -> list[str]:
    return list(dict.fromkeys(row.destination_id for row in rows if row.destination_id))


def _count(rows: Sequence[StatementRow]) -> int:
    """A row that is repeated with its id is one object. Without ids, nothing says so."""
    return len(_ids(rows)) + sum(not row.destination_id for row in rows)


def _item(record: Record | None, rows: Sequence[StatementRow], message: str = "") -> Item:
    return Item(
        record.effect_id if record else None,
        record.subject.identity if record else None,
        record.state if record else None,
        record.stamp() if record and not rows else rows[0].reference,
        _ids(rows),
        [row.line for row in rows],
        message,
    )
