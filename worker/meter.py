"""Giving the metrics to Temporal's metric meter, so that they go wherever the worker's own go."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from temporalio.client import Client
from temporalio.common import MetricMeter
from temporalio.runtime import Runtime

from onceward.activities.engine import Engine
from onceward.core.model.events import Entry
from onceward.core.model.record import Record
from onceward.ledger import facts
from onceward.worker import metrics
from onceward.worker.metrics import Labels, Metric, Sample

READ_EVERY = 10.0
WRITE_EVERY = 60.0


class Meter:
    """One for all of a plugin's workers, so that nothing is counted twice."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._meter = engine, MetricMeter.noop
        self._series: dict[tuple[Metric, Labels], Callable[[Any], None]] = {}
        self._observing, self._turn = False, asyncio.Lock()
        self._read_at = self._write_at = 0.0

    async def attach(self, client: Client) -> bool:
        """False, and nothing is counted or read, if its runtime has no metrics."""
        meter = (client.service_client.config.runtime or Runtime.default()).metric_meter
        if meter is MetricMeter.noop:
            return False
        # Two plugins may share a runtime, and would otherwise set each other's gauges.
        ledger_id = await self._engine.ledger.read(facts.ledger_id)
        if self._meter is MetricMeter.noop:
            self._meter = meter.with_additional_attributes({"ledger": ledger_id})
        self._record(metrics.zeros(self._engine.routes))
        if not self._observing:
            self._observing = True
            self._engine.on_commit("metrics", self._committed)
        return True

    def detach(self) -> None:
        """The runtime, and its exporter, may outlive the last worker."""
        self._set_gauges([])
        self._meter, self._series, self._read_at = MetricMeter.noop, {}, 0

    async def read_gauges(self) -> None:
        """A job of each worker. The first to come in a period does it."""
        async with self._turn:
            if (now := time.monotonic()) < self._read_at:
                return
            write = now >= self._write_at
            read = await metrics.ledger_gauges(self._engine, write=write)
            self._read_at = now + READ_EVERY / 2
            if write or not read:  # Once it is down, only a commit shows that it is back.
                self._write_at = now + WRITE_EVERY * bool(read)
            own = metrics.process_gauges(self._engine.health, ledger_up=bool(read))
            self._set_gauges([*own, *read])

    def _set_gauges(self, known: Sequence[Sample]) -> None:
        """A gauge can't be taken back, so the rest become NaN, which `max` and `min` pass over."""
        gauges = {key for key in self._series if isinstance(key[0], metrics.Gauge)}
        unknown = gauges - {(metric, labels) for metric, labels, _ in known}
        self._record([*known, *((metric, labels, math.nan) for metric, labels in unknown)])

    def _committed(self, changes: Sequence[tuple[Record, list[Entry]]], seconds: float) -> None:
        self._record(metrics.committed(self._engine.routes, changes, seconds))

    def _record(self, samples: Iterable[Sample]) -> None:
        for metric, labels, value in samples if self._meter is not MetricMeter.noop else ():
            if (metric, labels) not in self._series:
                self._series[metric, labels] = self._instrument(metric, labels)
            self._series[metric, labels](value)

    def _instrument(self, metric: Metric, labels: Labels) -> Callable[[Any], None]:
        """With no unit, and not as a duration, or the runtime's settings would change it."""
        named = dict(zip(metric.labels, map(str, labels), strict=True))
        meter = self._meter.with_additional_attributes(named)
        if isinstance(metric, metrics.Counter):
            return meter.create_counter(metric.name, metric.meaning).add
        if isinstance(metric, metrics.Histogram):
            return meter.create_histogram_float(metric.name, metric.meaning).record
        return meter.create_gauge_float(metric.name, metric.meaning).set
