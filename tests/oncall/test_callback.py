"""Who is told that an effect needs a person, and how often."""

import asyncio
import dataclasses
import json
import sys
import threading
from functools import partial

import pytest

from onceward import ConfigError, Onceward
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.model.alerts import alert_of
from onceward.core.model.states import Attention
from onceward.core.protocol.operator_actions import Verb
from onceward.ledger import Ledger, facts
from onceward.ledger import alerts as stored
from onceward.worker import alerts
from tests.service.books import Books
from tests.support.waiting import eventually

PROGRAM = """
import asyncio, os, signal, sys, threading
from onceward import Onceward
from onceward.ledger import alerts

alerts.LEASE = 0
plugin = Onceward(sys.argv[1], on_attention=lambda alert: {callback})

async def main():
    await plugin.engine.open()
    await plugin._alerter.deliver()
    await plugin._close()

asyncio.run(main())
"""


def alerter(ledger, callback):
    return alerts.Alerter(Engine(ledger, Routes({})), callback)


async def round_of(*workers):
    await asyncio.gather(*(each.deliver() for each in workers))
    await asyncio.gather(*(each.close() for each in workers))


async def park_again(books, record):
    async def parked():
        return (await books.send(record.subject.identity["order_id"])).attention

    await books.act(record, Verb.RESEND)
    await eventually(parked)


def logged(caplog, level="WARNING"):
    ours = (it for it in caplog.records if it.name == "onceward.attention")
    return [it.message for it in ours if it.levelname == level]


async def test_each_need_is_told_once_whichever_process_made_it(ledger_url, caplog):
    told = []
    async with Ledger(ledger_url) as one, Ledger(ledger_url) as other:
        books = Books(one)
        first, settled, *_ = [await books.send(str(order)) for order in range(6)]
        await books.act(settled, Verb.MARK_DONE)
        await round_of(alerter(one, None), alerter(other, None))
        assert len(logged(caplog)) == 5
        for _restart in range(2):
            await round_of(alerter(one, told.append), alerter(other, told.append))
            await books.act(first, Verb.PROBE)
        assert sorted(it.identity["order_id"] for it in told) == [*"02345"]

        await park_again(books, first)
        await round_of(alerter(one, told.append), alerter(other, told.append))
        assert (len({it.key for it in told}), told[-1].effect_id) == (6, first.effect_id)
        assert (len(told), len(logged(caplog))) == (6, 6)
        assert await one.read(facts.starting, "to ") == {}


async def test_a_need_that_comes_during_a_call_is_not_lost(books):
    record = await books.send("1")
    [old] = await books.ledger.run(stored.take, stored.Channel.CALLBACK, 9)
    assert await books.ledger.run(stored.take, stored.Channel.CALLBACK, 9) == []
    await park_again(books, record)
    await books.ledger.run(stored.delivered, [old])
    [new] = await books.ledger.run(stored.take, stored.Channel.CALLBACK, 9)
    assert new.alert.key != old.alert.key


@pytest.mark.parametrize(
    ("callback", "status"),
    [("os.kill(os.getpid(), signal.SIGKILL)", -9), ("threading.Event().wait()", 0)],
    ids=["killed", "hangs"],
)
async def test_a_process_ends_during_a_call_and_another_calls(books, sqlite_url, callback, status):
    record, told, program = await books.send("1"), [], PROGRAM.format(callback=callback)
    ending = await asyncio.create_subprocess_exec(sys.executable, "-c", program, sqlite_url)
    assert await ending.wait() == status
    assert [*(await books.ledger.read(facts.starting, "to log"))] == []
    await round_of(alerter(books.ledger, told.append))
    assert [it.effect_id for it in told] == [record.effect_id]


@pytest.mark.parametrize("error", [ConnectionError, SystemExit, asyncio.CancelledError])
@pytest.mark.parametrize("kind", ["sync", "async", "returns a coroutine"])
async def test_a_failure_is_reported_and_tried_again(books, monkeypatch, caplog, kind, error):
    monkeypatch.setattr(stored, "LEASE", 0)
    keys, secret = [], "hunter2"

    def page(alert):
        keys.append(alert.key)
        if len(keys) < 3:
            raise error(secret)

    async def page_later(alert):
        page(alert)

    engine = Engine(books.ledger, Routes({}))
    callback = {"sync": page, "async": page_later}.get(kind, lambda alert: page_later(alert))
    worker = alerts.Alerter(engine, callback)
    await books.send("1")
    await round_of(worker)
    await round_of(worker)
    [failure] = engine.health.failing
    assert (failure.job, error.__name__ in failure.cause) == ("on_attention", True)
    assert (len(logged(caplog, "ERROR")), secret in caplog.text + failure.cause) == (2, False)
    await round_of(worker)
    await round_of(worker)
    assert (keys, engine.health.failing) == ([keys[0]] * 3, [])


async def test_calls_that_hang_are_bounded_and_let_others_pass(books, monkeypatch, caplog):
    for name, value in {"AT_ONCE": 1, "TIMEOUT": 0.05, "MOST_STUCK": 4}.items():
        monkeypatch.setattr(alerts, name, value)
    monkeypatch.setattr(stored, "LEASE", 0)
    orders, freed = [], threading.Event()

    def page(alert):
        orders.append(order := alert.identity["order_id"])
        if order != "fine":
            freed.wait()

    worker = alerter(books.ledger, page)

    async def after_a_pass(condition):
        await worker.deliver()
        return condition()

    try:
        await books.send("bad")
        await eventually(partial(after_a_pass, lambda: len(logged(caplog, "ERROR")) == 3))
        await books.send("fine")
        await eventually(partial(after_a_pass, lambda: "fine" in orders))
        await books.send("worse")
        with pytest.raises(alerts.CallbackFailed, match="4 calls"):
            await eventually(partial(after_a_pass, lambda: False))
        assert [it for it in orders if it != "fine"] == ["bad"] * 3 + ["worse"]
    finally:
        freed.set()

    async def all_delivered():
        return not await books.ledger.read(facts.starting, "to call")

    await eventually(all_delivered)
    await worker.close()


async def test_an_async_call_that_hangs_is_cancelled(books, monkeypatch, caplog):
    monkeypatch.setattr(alerts, "TIMEOUT", 0.05)

    async def page(alert):
        await asyncio.Event().wait()

    await books.send("1")
    await round_of(alerter(books.ledger, page))
    [line] = logged(caplog, "ERROR")
    assert "did not return" in line
    assert len(await books.ledger.read(facts.starting, "to call")) == 1


async def test_an_alert_has_words_for_every_reason_and_stays_one_line(books):
    record = await books.send("1")
    made = [alert_of(record, reason, 1) for reason in Attention]
    assert len({it.why for it in made}) == len(Attention)
    assert json.loads(json.dumps(dataclasses.asdict(made[0])))["reason"] == "approval"
    assert str(dataclasses.replace(made[0], workflow_id="a\n\x1b[2J")).isprintable()


def generator(alert):
    yield


@pytest.mark.parametrize("wrong", ["page", False, [print], lambda: 0, lambda a, b: 0, generator])
def test_a_wrong_callback_is_refused(sqlite_url, wrong):
    with pytest.raises(ConfigError, match="on_attention: must"):
        Onceward(sqlite_url, on_attention=wrong)
