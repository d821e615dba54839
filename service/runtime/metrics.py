"""Prometheus metrics. Counters tell what this process committed; gauges are read from the ledger.

Labels come only from the configuration and from enums, so no caller can add a series.
"""

import asyncio
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily

from onceward import Indeterminate, LedgerUnavailable, Ok, Rejected
from onceward.activities.engine import Engine
from onceward.activities.probing import SKIPPED
from onceward.core.model import events
from onceward.core.model.answers import Exists, Match
from onceward.core.model.controls import Order
from onceward.core.model.events import Entry
from onceward.core.model.record import Fate, Record, Source
from onceward.core.model.states import IN_DOUBT, Attention, FindingKind, OutcomeKind, State
from onceward.ledger import Connection, agenda, breakers, controls, overview, search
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


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._ledger, self._health, routes = engine.ledger, engine.health, engine.routes
        self._types = set(routes.names)
        self._destinations = set(routes.destinations)
        self.registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"onceward_{name}", meaning, labels, registry=registry)

        def timer(name: str, meaning: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, buckets=buckets, registry=registry)

        # Cached, because `labels` takes a lock and this runs after every commit.
        self._outcome = cache(counter("outcomes", "Outcomes recorded.", "type", "outcome").labels)
        self._finding = cache(counter("findings", "Findings filed.", "destination", "kind").labels)
        self._probe = cache(counter("probes", "Probes made.", "destination").labels)
        self._probe_error = cache(
            counter("probe_errors", "Probes that proved nothing.", "destination").labels
        )
        meaning = "From a claim to its recorded answer."
        sends = timer("onceward_send_seconds", meaning, _SEND_BUCKETS, "destination")
        self._send = cache(sends.labels)
        self._commit = timer("onceward_commit_seconds", "One ledger transaction.", _COMMIT_BUCKETS)
        # `increase` misses the first event of a series that did not start at zero.
        for name in self._types:
            for outcome in OutcomeKind:
                self._outcome(name, outcome)
        for name in self._destinations:
            for series in (self._probe, self._probe_error, self._send):
                series(name)
            for kind in FindingKind:
                self._finding(name, kind)
        engine.on_commit("metrics", self._committed)

    async def render(self) -> bytes:
        try:
            async with asyncio.timeout(READ_TIMEOUT):
                await self._ledger.check_writable()
                now = await self._ledger.now()
                gauges = await self._ledger.read(_gauges, now, self._destinations)
        except (LedgerUnavailable, TimeoutError):
            gauges = []  # Left out: a zero would say that nothing is in doubt.
        up = GaugeMetricFamily(
            "onceward_ledger_up", "Whether the ledger can be written.", bool(gauges)
        )
        failing = GaugeMetricFamily(
            "onceward_job_failures", "Failures in a row of a background job.", labels=["job_name"]
        )
        streaks = {failure.job: failure.count for failure in self._health.failing}
        for job in sorted(self._health.jobs):
            failing.add_metric([job], streaks.get(job, 0))
        read = SimpleNamespace(collect=lambda: [up, failing, *gauges])
        return generate_latest(self.registry) + generate_latest(read)

    def _committed(self, changes: Sequence[tuple[Record, list[Entry]]], seconds: float) -> None:
        self._commit.observe(seconds)
        for record, entries in changes:
            name, destination = record.subject.effect_type, record.destination
            name = name if name in self._types else OTHER
            destination = destination if destination in self._destinations else OTHER
            for entry in entries:
                if outcome := _outcome(record, entry):
                    self._outcome(name, outcome).inc()
                match event := entry.event:
                    case events.Answered():
                        if (claimed_at := _claimed_at(record, event)) is not None:
                            self._send(destination).observe(max(entry.at - claimed_at, 0))
                    case events.Probed() if event.sighting != SKIPPED:
                        self._probe(destination).inc()
                        if isinstance(event.sighting, Indeterminate):
                            self._probe_error(destination).inc()
                    case events.Found():
                        self._finding(destination, event.finding).inc()


def _outcome(record: Record, entry: Entry) -> OutcomeKind | None:
    """`committed` and `failed` count when they come about, whether or not a caller still waits."""
    source = record.proof.source if record.proof else None
    match entry.event:
        case events.Decided(told=told) if told not in (OutcomeKind.COMMITTED, OutcomeKind.FAILED):
            return told
        case events.Answered(answer=Ok()) if source is Source.REPLY:
            first = sum(attempt.fate is Fate.OK for attempt in record.attempts) <= 1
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


def _gauges(connection: Connection, now: float, destinations: set[str]) -> list[GaugeMetricFamily]:
    doubts = GaugeMetricFamily("onceward_open_doubts", "Effects in doubt.", labels=["state"])
    oldest = now
    for state in IN_DOUBT:
        wanted = search.Filter(state=state)
        doubts.add_metric([state], search.count(connection, wanted))
        for record in search.find(connection, wanted, limit=EARLIEST, oldest_first=True).records:
            oldest = min([oldest, *(attempt.claimed_at for attempt in record.doubts)])
    counts = overview.attention(connection)
    people = GaugeMetricFamily("onceward_needs_person", "Effects that wait.", labels=["reason"])
    for reason in Attention:
        people.add_metric([reason], counts.get(reason, 0))
    tripped = [destination for destination, _ in breakers.tripped(connection)]
    held = GaugeMetricFamily("onceward_breaker_open", "Open breakers.", labels=["destination"])
    for name in sorted(destinations):
        held.add_metric([name], tripped.count(name))
    restores = [it for it in controls.in_force(connection) if it.order is Order.RESTORE]
    restored = GaugeMetricFamily("onceward_restore", "Restores in force.", labels=["declared_by"])
    own = sum(it.signature == SELF_DECLARED for it in restores)
    restored.add_metric(["itself"], own)
    restored.add_metric(["operator"], len(restores) - own)
    return [
        held,
        restored,
        doubts,
        people,
        GaugeMetricFamily(
            "onceward_oldest_doubt_seconds", "Since the oldest send in doubt.", now - oldest
        ),
        GaugeMetricFamily(
            "onceward_reconciler_last_pass_timestamp_seconds",
            "When the reconciler last finished a pass, or 0.",
            agenda.marks(connection).get(agenda.RECONCILER, 0),
        ),
    ]
