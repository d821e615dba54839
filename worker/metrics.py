"""The metrics, for Temporal's meter and the service's `/metrics` alike.

Counters and histograms tell what this process committed; gauges are read from the ledger. Labels
come only from the declarations and from enums, so no caller can add a series.
"""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from onceward.activities.engine import Engine
from onceward.activities.health import Health
from onceward.activities.probing import SKIPPED
from onceward.activities.routes import Routes
from onceward.core.errors import LedgerUnavailable
from onceward.core.model import events
from onceward.core.model.answers import Exists, Indeterminate, Match, Ok, Rejected
from onceward.core.model.controls import ControlKind
from onceward.core.model.events import Entry
from onceward.core.model.record import AttemptStatus, Record, Source
from onceward.core.model.states import IN_DOUBT, Attention, FindingKind, OutcomeKind, State
from onceward.ledger import Connection, breakers, controls, job_runs, overview, search
from onceward.ledger.shared import SELF_DECLARED

OTHER = "other"
_NO_OBJECT = (
    FindingKind.LOST,
    FindingKind.BLIND,
    FindingKind.FAILED_LATER,
    FindingKind.STILL_PENDING,
)
# A scrape should report a hung ledger before Prometheus gives up on it.
READ_TIMEOUT = 5.0
# The oldest doubt is looked for among this many of the earliest effects in each state.
EARLIEST = 500
SLOW_COMMIT = 0.5

Labels = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    meaning: str
    labels: Labels = ()


class Counter(Metric):
    pass


class Gauge(Metric):
    pass


@dataclass(frozen=True, eq=False)
class Histogram(Metric):
    buckets: tuple[float, ...] = ()
    """For the service. In Temporal's meter, the runtime's settings choose them."""


Sample = tuple[Metric, Labels, float]
"""What to add to a counter, set a gauge to, or observe in a histogram."""

ALL = (
    OUTCOMES := Counter("onceward_outcomes_total", "Outcomes recorded.", ("type", "outcome")),
    FINDINGS := Counter("onceward_findings_total", "Findings filed.", ("destination", "kind")),
    PROBES := Counter("onceward_probes_total", "Probes made.", ("destination",)),
    PROBE_ERRORS := Counter(
        "onceward_probe_errors_total", "Probes that proved nothing.", ("destination",)
    ),
    # An alert can't use the histogram for this: by default Temporal's first bucket ends at 50.
    SLOW_COMMITS := Counter(
        "onceward_slow_commits_total", f"Ledger transactions that took over {SLOW_COMMIT} s."
    ),
    SENDS := Histogram(
        "onceward_send_seconds",
        "From a claim to its recorded answer.",
        ("destination",),
        (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
    ),
    COMMITS := Histogram(
        "onceward_commit_seconds",
        "One ledger transaction.",
        buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
    ),
    LEDGER_UP := Gauge("onceward_ledger_up", "Whether the ledger can be written."),
    JOB_FAILURES := Gauge(
        "onceward_job_failures", "Failures in a row of a background job.", ("job_name",)
    ),
    OPEN_DOUBTS := Gauge("onceward_open_doubts", "Effects in doubt.", ("state",)),
    OLDEST_DOUBT := Gauge("onceward_oldest_doubt_seconds", "Since the oldest send in doubt."),
    NEEDS_PERSON := Gauge("onceward_needs_person", "Effects that wait.", ("reason",)),
    BREAKER_OPEN := Gauge("onceward_breaker_open", "Open breakers.", ("destination",)),
    RESTORE := Gauge("onceward_restore", "Restores in force.", ("declared_by",)),
    LAST_PASS := Gauge(
        "onceward_reconciler_last_pass_timestamp_seconds",
        "When the reconciler last finished a pass, or 0.",
    ),
)


def zeros(routes: Routes) -> Iterator[Sample]:
    """`increase` misses the first event of a series that did not start at zero."""
    for metric, labels in (
        (OUTCOMES, product(routes.names, OutcomeKind)),
        (FINDINGS, product(routes.destinations, FindingKind)),
        (PROBES, product(routes.destinations)),
        (PROBE_ERRORS, product(routes.destinations)),
        (SLOW_COMMITS, [()]),
    ):
        yield from ((metric, each, 0) for each in labels)


def committed(
    routes: Routes, changes: Sequence[tuple[Record, list[Entry]]], seconds: float
) -> Iterator[Sample]:
    yield COMMITS, (), seconds
    if seconds > SLOW_COMMIT:
        yield SLOW_COMMITS, (), 1
    for record, entries in changes:
        name, destination = record.subject.effect_type, record.destination
        name = name if routes.get(name) else OTHER
        destination = destination if destination in routes.destinations else OTHER
        for entry in entries:
            if outcome := _outcome(record, entry):
                yield OUTCOMES, (name, outcome), 1
            match event := entry.event:
                case events.Answered():
                    if (claimed_at := _claimed_at(record, event)) is not None:
                        yield SENDS, (destination,), max(entry.at - claimed_at, 0)
                case events.Probed() if event.result != SKIPPED:
                    yield PROBES, (destination,), 1
                    if isinstance(event.result, Indeterminate):
                        yield PROBE_ERRORS, (destination,), 1
                case events.Found():
                    yield FINDINGS, (destination, event.finding), 1


async def ledger_gauges(engine: Engine, *, write: bool = True) -> list[Sample]:
    """None at all if the ledger is down, since a zero would say that nothing is in doubt."""
    ledger = engine.ledger
    try:
        async with asyncio.timeout(READ_TIMEOUT):
            if write:
                await ledger.check_writable()
            return await ledger.read(_gauges, await ledger.now(), [*engine.routes.destinations])
    except (LedgerUnavailable, TimeoutError):
        return []


def process_gauges(health: Health, *, ledger_up: bool) -> list[Sample]:
    streaks = {failure.job: failure.count for failure in health.failing}
    return [
        (LEDGER_UP, (), ledger_up),
        *((JOB_FAILURES, (job,), streaks.get(job, 0)) for job in health.jobs),
    ]


def _outcome(record: Record, entry: Entry) -> OutcomeKind | None:
    """`committed` and `failed` count when they come about, whether or not a caller still waits."""
    source = record.proof.source if record.proof else None
    match entry.event:
        case events.Decided(outcome=outcome) if outcome not in (
            OutcomeKind.COMMITTED,
            OutcomeKind.FAILED,
        ):
            return outcome
        case events.Answered(answer=Ok()) if source is Source.REPLY:
            first = sum(attempt.status is AttemptStatus.OK for attempt in record.attempts) <= 1
            return OutcomeKind.COMMITTED if first or record.reopenings else None
        case events.Found(finding=kind) if source is Source.PROBE and kind not in _NO_OBJECT:
            first = sum(each.kind not in _NO_OBJECT for each in record.findings) == 1
            return OutcomeKind.COMMITTED if first else None
        case events.Answered(answer=Exists()) if record.proof and record.proof.at == entry.at:
            return OutcomeKind.COMMITTED
        case events.Reversed(failed=str()):
            return OutcomeKind.FAILED
        case events.MarkedDone() | events.Notified(match=Match()):
            return OutcomeKind.COMMITTED
        case events.Answered(answer=Rejected()) | events.Abandoned():
            return OutcomeKind.FAILED if entry.state is State.SETTLED_FAILED else None
    return None


def _claimed_at(record: Record, event: events.Answered) -> float | None:
    if attempt := record.attempt(event.token):
        return attempt.claimed_at
    # A refused attempt leaves the record.
    return record.last_claim.at if event.attempt == record.last_claim.number else None


def _gauges(connection: Connection, now: float, destinations: list[str]) -> list[Sample]:
    doubts: list[Sample] = []
    oldest = now
    for state in IN_DOUBT:
        wanted = search.Filter(state=state)
        doubts.append((OPEN_DOUBTS, (state,), search.count(connection, wanted)))
        for record in search.find(connection, wanted, limit=EARLIEST, oldest_first=True).records:
            oldest = min([oldest, *(attempt.claimed_at for attempt in record.attempts_in_doubt)])
    waiting = overview.attention(connection)
    tripped = [destination for destination, _ in breakers.tripped(connection)]
    restores = [it for it in controls.in_force(connection) if it.kind is ControlKind.RESTORE]
    self_declared = sum(it.signature == SELF_DECLARED for it in restores)
    return [
        *doubts,
        (OLDEST_DOUBT, (), now - oldest),
        *((NEEDS_PERSON, (reason,), waiting.get(reason, 0)) for reason in Attention),
        *((BREAKER_OPEN, (name,), tripped.count(name)) for name in destinations),
        (RESTORE, ("itself",), self_declared),
        (RESTORE, ("operator",), len(restores) - self_declared),
        (LAST_PASS, (), job_runs.last_runs(connection).get(job_runs.RECONCILER, 0)),
    ]
