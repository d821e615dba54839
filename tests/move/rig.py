"""Ledgers to move, and what each end of a move lets a process do."""

import asyncio
import sqlite3
import uuid
from contextlib import closing, suppress

import psycopg

from onceward import Ambiguous, Destination, Ok, OncewardError
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.ledger import Ledger, move, pruning, search
from tests.support.pad import Refund


class Bank(Destination):
    """It can't be probed, and loses its reply to every tenth order."""

    def __init__(self):
        super().__init__("bank", probes=False, breaker=False, concurrency=200)
        self.paid = []

    async def send(self, outbound):
        self.paid.append(order := outbound.fields["order_id"])
        return Ambiguous("no reply") if order.endswith("7") else Ok(f"re_{order}")


async def refund(engine, order):
    intent = intent_of(Refund(order_id=order, note="é\\N\t'%s\"\n😀"), "acme")
    return (await engine.perform(intent, Caller(uuid.uuid4().hex))).outcome.kind


async def fill(url, count, schema=None):
    """Of the newest half, those that are not in doubt are pruned."""
    engine = Engine(Ledger(url, schema), Routes({Refund: Bank()}))
    await engine.open()
    # Letters of both cases, which each database sorts in its own way.
    orders = [f"{'aBé_'[n % 4]}{n}" for n in range(count)]
    for start in range(0, count, 1000):
        await asyncio.gather(*(refund(engine, it) for it in orders[start : start + 1000]))
    after, now = count // 2, await engine.ledger.now()
    while after is not None:
        found = await engine.ledger.read(pruning.find, now, now, after, 200)
        await engine.ledger.run(pruning.prune, found.ready)
        after = found.after
    # The newest are kept as witnesses, but the highest number may be a tombstone's too.
    [newest] = (await engine.ledger.read(search.find, search.Filter(), limit=1)).records
    query = "SELECT max(number) FROM onceward_effects"
    number = await engine.ledger.read(lambda it: it.exec_driver_sql(query).scalar())
    if count > 10 and newest.proof:
        await engine.ledger.run(pruning.prune, {number: newest})
    await engine.close()
    return orders


async def ask(url, *orders, schema=None):
    """As a process that starts now. Gives each outcome, and the orders that were sent."""
    engine = Engine(Ledger(url, schema), Routes({Refund: (bank := Bank())}))
    try:
        await engine.open()
        return [await refund(engine, it) for it in orders], bank.paid
    finally:
        await engine.close()


async def opens(url, schema=None):
    with suppress(OncewardError):
        return bool(await ask(url, schema=schema))
    return False


def moved(source, target, *, during=lambda step: None, schema=None, to_schema=""):
    with move.connected(source, schema) as old, move.connected(target, to_schema) as new:
        return move.move(old, new, lambda step, _: during(step) or (lambda _: None))


def cancelled(source):
    with move.connected(source) as old:
        return move.cancel(old, target_lost=False)


def sql(url, statement):
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
    else:
        connection = psycopg.connect(url, autocommit=True, options="-csearch_path=onceward")
    with closing(connection):
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None
