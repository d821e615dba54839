"""Prometheus metrics. Counters tell what this process committed; gauges are read from the ledger.

Labels come only from the configuration and from enums, so no caller can add a series.
Every process counts, so only a scrape needs `prometheus_client`, which comes with the service.
"""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, product
from types import SimpleNamespace
from typing import Any

from onceward import Indeterminate, LedgerUnavailable, Ok, Rejected
from onceward.activities.engine import Engine
from onceward.activities.probing import SKIPPED
from onceward.core.model import events
from onceward.core.model.answers import Exists, Match
from onceward.core.model.controls import ControlKind
from onceward.core.model.events import Entry
from onceward.core.model.record import AttemptStatus, Record, Source
from onceward.core.model.states import IN_DOUBT, Attention, FindingKind, OutcomeKind, State
from onceward.ledger import Connection, breakers, controls, job_runs, overview, search
from onceward.ledger.shared import SELF_DECLARED

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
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

_SEND_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_COMMIT_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


Labels = tuple[str, ...]


@dataclass(frozen=True)
class _Metric:
    name: str
    meaning: str
    labels: Labels
    series: Mapping[Labels, Any]


@dataclass
class _Histogram:
    bounds: Sequence[float]
    counts: Counter[int] = field(default_factory=Counter)
    total: float = 0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.total += seconds

    def buckets(self) -> list[tuple[str, int]]:
        bounds = [*(str(float(bound)) for bound in self.bounds), "+Inf"]
        counts = accumulate(self.counts[index] for index in range(len(bounds)))
        return list(zip(bounds, counts, strict=True))


def _zeros(*labels: Iterable[str]) -> Counter[Labels]:
    """`increase` misses the first event of a series that did not start at zero."""
    return Counter(dict.fromkeys(product(*labels), 0))


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._ledger, self._health = engine.ledger, engine.health
        self._types = set(engine.routes.names)
        self._destinations = set(engine.routes.destinations)
        self._outcomes = _zeros(self._types, OutcomeKind)
        self._findings = _zeros(self._destinations, FindingKind)
        self._probes = _zeros(self._destinations)
        self._probe_errors = _zeros(self._destinations)
        self._sends: dict[Labels, _Histogram] = {
            (name,): _Histogram(_SEND_BUCKETS) for name in self._destinations
        }
        self._commits = _Histogram(_COMMIT_BUCKETS)
        engine.on_commit("metrics", self._committed)

    async def render(self) -> bytes:
        try:
            async with asyncio.timeout(READ_TIMEOUT):
                await self._ledger.check_writable()
                now = await self._ledger.now()
                gauges = await self._ledger.read(_gauges, now, self._destinations)
        except (LedgerUnavailable, TimeoutError):
            gauges = []  # Left out: a zero would say that nothing is in doubt.
        up = _Metric("ledger_up", "Whether the ledger can be written.", (), {(): bool(gauges)})
        return _text(self._counters(), [up, self._job_failures(), *gauges], self._histograms())

    def _counters(self) -> list[_Metric]:
        return [
            _Metric("outcomes", "Outcomes recorded.", ("type", "outcome"), self._outcomes),
            _Metric("findings", "Findings filed.", ("destination", "kind"), self._findings),
            _Metric("probes", "Probes made.", ("destination",), self._probes),
            _Metric(
                "probe_errors", "Probes that proved nothing.", ("destination",), self._probe_errors
            ),
        ]

    def _histograms(self) -> list[_Metric]:
        return [
            _Metric(
                "send_seconds",
                "From a claim to its recorded answer.",
                ("destination",),
                self._sends,
            ),
            _Metric("commit_seconds", "One ledger transaction.", (), {(): self._commits}),
        ]

    def _job_failures(self) -> _Metric:
        streaks = {failure.job: failure.count for failure in self._health.failing}
        return _Metric(
            "job_failures",
            "Failures in a row of a background job.",
            ("job_name",),
            {(job,): streaks.get(job, 0) for job in self._health.jobs},
        )

    def _committed(self, changes: Sequence[tuple[Record, list[Entry]]], seconds: float) -> None:
        self._commits.observe(seconds)
        for record, entries in changes:
            name, destination = record.subject.effect_type, record.destination
            name = name if name in self._types else OTHER
            destination = destination if destination in self._destinations else OTHER
            for entry in entries:
                if outcome := _outcome(record, entry):
                    self._outcomes[name, outcome] += 1
                match event := entry.event:
                    case events.Answered():
                        if (claimed_at := _claimed_at(record, event)) is not None:
                            self._observe_send(destination, max(entry.at - claimed_at, 0))
                    case events.Probed() if event.result != SKIPPED:
                        self._probes[destination,] += 1
                        if isinstance(event.result, Indeterminate):
                            self._probe_errors[destination,] += 1
                    case events.Found():
                        self._findings[destination, event.finding] += 1

    def _observe_send(self, destination: str, seconds: float) -> None:
        if (destination,) not in self._sends:
            self._sends[destination,] = _Histogram(_SEND_BUCKETS)
        self._sends[destination,].observe(seconds)


def _text(counters: list[_Metric], gauges: list[_Metric], histograms: list[_Metric]) -> bytes:
    from prometheus_client import core, generate_latest

    families: list[core.Metric] = []
    for kind, metrics in ((core.CounterMetricFamily, counters), (core.GaugeMetricFamily, gauges)):
        for metric in metrics:
            family = kind(f"onceward_{metric.name}", metric.meaning, labels=metric.labels)
            for labels, value in sorted(metric.series.items()):
                family.add_metric(labels, value)
            families.append(family)
    for metric in histograms:
        timings = core.HistogramMetricFamily(
            f"onceward_{metric.name}", metric.meaning, labels=metric.labels
        )
        for labels, histogram in metric.series.items():
            timings.add_metric(labels, histogram.buckets(), histogram.total)
        families.append(timings)
    return generate_latest(SimpleNamespace(collect=lambda: families))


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


def _gauges(connection: Connection, now: float, destinations: set[str]) -> list[_Metric]:
    doubts: dict[Labels, int] = {}
    oldest = now
    for state in IN_DOUBT:
        wanted = search.Filter(state=state)
        doubts[state,] = search.count(connection, wanted)
        for record in search.find(connection, wanted, limit=EARLIEST, oldest_first=True).records:
            oldest = min([oldest, *(attempt.claimed_at for attempt in record.attempts_in_doubt)])
    waiting = overview.attention(connection)
    tripped = [destination for destination, _ in breakers.tripped(connection)]
    restores = [it for it in controls.in_force(connection) if it.kind is ControlKind.RESTORE]
    self_declared = sum(it.signature == SELF_DECLARED for it in restores)
    return [
        _Metric("open_doubts", "Effects in doubt.", ("state",), doubts),
        _Metric("oldest_doubt_seconds", "Since the oldest send in doubt.", (), {(): now - oldest}),
        _Metric(
            "needs_person",
            "Effects that wait.",
            ("reason",),
            {(reason,): waiting.get(reason, 0) for reason in Attention},
        ),
        _Metric(
            "breaker_open",
            "Open breakers.",
            ("destination",),
            {(name,): tripped.count(name) for name in destinations},
        ),
        _Metric(
            "restore",
            "Restores in force.",
            ("declared_by",),
            {("itself",): self_declared, ("operator",): len(restores) - self_declared},
        ),
        _Metric(
            "reconciler_last_pass_timestamp_seconds",
            "When the reconciler last finished a pass, or 0.",
            (),
            {(): job_runs.last_runs(connection).get(job_runs.RECONCILER, 0)},
        ),
    ]
