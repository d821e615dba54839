"""The metrics as Prometheus text.

Every process counts, so only a scrape needs `prometheus_client`, which comes with the service.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from types import SimpleNamespace

from onceward.activities.engine import Engine
from onceward.core.model.events import Entry
from onceward.core.model.record import Record
from onceward.worker import metrics
from onceward.worker.metrics import Histogram, Labels, Metric, Sample

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass
class _Series:
    total: float = 0
    counts: Counter[int] = field(default_factory=Counter)
    """Of a histogram, by the index of the bucket."""

    def buckets(self, bounds: Sequence[float]) -> list[tuple[str, int]]:
        names = [*(str(float(bound)) for bound in bounds), "+Inf"]
        counts = accumulate(self.counts[index] for index in range(len(names)))
        return list(zip(names, counts, strict=True))


class _Tally(defaultdict[Metric, defaultdict[Labels, _Series]]):
    def __init__(self, samples: Iterable[Sample]) -> None:
        super().__init__(lambda: defaultdict(_Series))
        self.add(samples)

    def add(self, samples: Iterable[Sample]) -> None:
        for metric, labels, value in samples:
            series = self[metric][labels]
            series.total += value
            if isinstance(metric, Histogram):
                series.counts[bisect_left(metric.buckets, value)] += 1


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._counted = engine, _Tally(metrics.zeros(engine.routes))
        self._counted[metrics.COMMITS][()] = _Series()
        for name in engine.routes.destinations:
            self._counted[metrics.SENDS][name,] = _Series()
        engine.on_commit("metrics", self._committed)

    async def render(self) -> bytes:
        from prometheus_client import core, generate_latest

        read = await metrics.ledger_gauges(self._engine)
        gauges = _Tally([*metrics.process_gauges(self._engine.health, ledger_up=bool(read)), *read])
        families: list[core.Metric] = []
        for metric in metrics.ALL:
            if isinstance(metric, Histogram):
                timed = core.HistogramMetricFamily(
                    metric.name, metric.meaning, labels=metric.labels
                )
                for labels, series in self._counted[metric].items():
                    timed.add_metric(labels, series.buckets(metric.buckets), series.total)
                families.append(timed)
                continue
            counts = isinstance(metric, metrics.Counter)
            kind = core.CounterMetricFamily if counts else core.GaugeMetricFamily
            family = kind(metric.name, metric.meaning, labels=metric.labels)
            found = (self._counted if counts else gauges)[metric]
            for labels in sorted(found):
                family.add_metric(labels, found[labels].total)
            families.append(family)
        return generate_latest(SimpleNamespace(collect=lambda: families))

    def _committed(self, changes: Sequence[tuple[Record, list[Entry]]], seconds: float) -> None:
        self._counted.add(metrics.committed(self._engine.routes, changes, seconds))
