"""The metrics in Temporal's meter, and the alert rules on what is really scraped."""

import asyncio
import json
import math
import re
from contextlib import AsyncExitStack

import pytest
from temporalio.client import Client
from temporalio.worker import Worker

from onceward import LedgerUnavailable, Onceward
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.model import events
from onceward.core.model.callers import Caller
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.effects import intent_of
from onceward.core.model.states import FindingKind
from onceward.ledger import Ledger, controls, facts
from onceward.ledger.shared import SELF_DECLARED
from onceward.service.runtime.metrics import Metrics
from onceward.testing import Cue, MemoryDestination
from onceward.worker import meter, metrics
from tests.oncall.rig import Exporter
from tests.outages.test_alerts import RULES, promtool
from tests.service.books import Books
from tests.support.pad import Refund
from tests.support.service import fresh
from tests.support.waiting import eventually

ALERTS = set(re.findall(r"alert: (\w+)", RULES.read_text()))
EVERY_OPTION = {"counters_total_suffix": True, "unit_suffix": True, "durations_as_seconds": True}


def perform(engine, order):
    return engine.perform(intent_of(Refund(order_id=order), "acme"), Caller(fresh()))


async def attached(engine, exporter):
    made = meter.Meter(engine)
    await made.attach(await Client.connect("127.0.0.1:1", lazy=True, runtime=exporter.runtime))
    return made


def check_firing(folder, before, after, wanted):
    """For half an hour the gauges stay as scraped, and the counters go on growing as they did."""

    def samples(text):
        pairs = (it.rsplit(" ", 1) for it in text.splitlines() if it.startswith("onceward_"))
        return {series: float(value) for series, value in pairs}

    first, given = samples(before), []
    for series, value in samples(after).items():
        if re.match(r"\w+_(total|count|sum|bucket)\b", series):
            values = f"0+{value - first.get(series, 0):f}x30"
        else:
            values = " ".join(["NaN" if math.isnan(value) else f"{value:f}"] * 31)
        given.append({"series": series, "values": values})
    query = 'group by (alertname) (ALERTS{alertstate="firing"})'
    expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in wanted]
    case = {"expr": query, "eval_time": "30m", "exp_samples": expected}
    test = {"interval": "1m", "input_series": given, "promql_expr_test": [case]}
    (file := folder / "test.yml").write_text(
        json.dumps({"rule_files": [str(RULES)], "tests": [test]})
    )
    promtool("test", "rules", file)


async def unavailable():
    raise LedgerUnavailable("the disk is full")


@pytest.mark.parametrize("options", [None, {}, EVERY_OPTION], ids=["service", "meter", "suffixes"])
async def test_every_rule_fires_on_a_real_scrape(sqlite_url, tmp_path, monkeypatch, options):
    monkeypatch.setattr(meter, "READ_EVERY", 0)
    monkeypatch.setattr(meter, "WRITE_EVERY", 0)
    monkeypatch.setattr(metrics, "SLOW_COMMIT", 60)
    memory = MemoryDestination()
    async with Ledger(sqlite_url) as ledger:
        await (engine := Engine(ledger, Routes({Refund: memory}))).open()
        if options is None:
            served = Metrics(engine)
        else:
            ours = await attached(engine, exporter := Exporter(**options))

        async def scrape():
            if options is None:
                return (await served.render()).decode()
            await ours.read_gauges()
            return exporter.text()

        empty = await scrape()
        done = await perform(engine, "done")
        # No reconciler runs here.
        check_firing(tmp_path, empty, await scrape(), {"OncewardReconcilerStalled"})

        monkeypatch.setattr(metrics, "SLOW_COMMIT", 0)
        memory.cue(Cue.REJECT, *[Cue.DROP_REQUEST] * 20, *[Cue.FAIL_PROBE] * 99)
        for order in range(12):
            await perform(engine, f"bad {order}")
        await Books(ledger).send("parked")
        found = events.Found(FindingKind.DUPLICATE, "two objects")
        await ledger.apply(done.outcome.effect_id, lambda tx: tx.emit(found))
        await ledger.run(controls.place, ControlKind.RESTORE, Target.ALL, "", SELF_DECLARED)
        for _ in range(2):
            with engine.health.watching("watermarks"):
                await unavailable()
        later = await ledger.now() + 1000
        monkeypatch.setattr(ledger, "now", lambda: asyncio.sleep(0, later))
        bad = await scrape()
        check_firing(tmp_path, empty, bad, ALERTS - {"OncewardLedgerDown"})

        monkeypatch.setattr(ledger, "check_writable", unavailable)
        down = await scrape()
        check_firing(tmp_path, down, down, {"OncewardLedgerDown", "OncewardJobFailing"})


async def test_a_ledger_is_seldom_written_to_and_a_gauge_is_never_stale(books, monkeypatch):
    monkeypatch.setattr(meter, "READ_EVERY", 0)
    writes, write, exporter = [], facts.write_and_delete, Exporter()
    monkeypatch.setattr(facts, "write_and_delete", lambda *given: writes.append(write(*given)))
    ours = await attached(Engine(books.ledger, Routes({})), exporter)
    await books.send("1")

    async def read():
        await ours.read_gauges()
        return exporter.value("ledger_up"), f"{exporter.value('needs_person', reason='parked'):g}"

    assert ([await read() for _ in range(3)], len(writes)) == ([(1, "1")] * 3, 1)
    with monkeypatch.context() as hung:
        hung.setattr(metrics, "READ_TIMEOUT", 0.01)
        hung.setattr(books.ledger, "now", asyncio.Event().wait)
        assert await read() == (0, "nan")
    assert (await read(), len(writes)) == ((1, "1"), 2)


async def test_workers_count_once_and_ledgers_apart(temporal_address, tmp_path):
    exporter, routes = Exporter(), {Refund: MemoryDestination()}
    plugins = [Onceward(f"sqlite:///{tmp_path}/{name}.db", routes) for name in "abc"]
    runtimes = (exporter.runtime, exporter.runtime, None)
    async with AsyncExitStack() as stack:
        for plugin, runtime, workers in zip(plugins, runtimes, (2, 1, 1), strict=True):
            client = await Client.connect(temporal_address, plugins=[plugin], runtime=runtime)
            for queue in [fresh() for _ in range(workers)]:
                await stack.enter_async_context(Worker(client, task_queue=queue))
                jobs = plugin.engine.health.jobs
                await eventually(lambda: f"{queue}: binding" in jobs)  # noqa: B023
        counted, other, unmetered = (plugin.engine for plugin in plugins)
        await perform(counted, "1")
        for engine, count in ((counted, 1), (other, 0)):
            id_ = await engine.ledger.read(facts.ledger_id)
            assert exporter.value("outcomes_total", ledger=id_, outcome="committed") == count
        assert (unmetered.ledger.observers, "gauges" in unmetered.health.jobs) == ([], False)
