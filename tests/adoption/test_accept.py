"""An order and its effect are both there, or neither."""

import asyncio
import sys
import uuid
from contextlib import asynccontextmanager
from signal import SIGKILL

import pytest
from sqlalchemy import make_url, select, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from temporalio.client import Client
from temporalio.worker import Worker

from onceward import (
    ConfigError,
    Effect,
    EffectConflict,
    FunctionDestination,
    Identity,
    InvalidEffect,
    Onceward,
    accept,
    effect_id,
    execute_effect,
)
from onceward.ledger import outbox
from tests.adoption.shop import Charge, engine_for, metadata, orders, place
from tests.support.command import ROOT
from tests.support.flows import PlainActivity, nothing
from tests.support.waiting import eventually


class Shop:
    def __init__(self, address, url, schema=None):
        self.address, self.url, self.charged = address, url, []
        self.queue, self.database = uuid.uuid4().hex, engine_for(url)
        bank = FunctionDestination("bank", self._charge, probe=None)
        self.plugin = Onceward(url, {Charge: bank}, schema=schema, reconcile_every=None)
        self.ledger = self.plugin.engine.ledger

    async def _charge(self, charge, reference):
        self.charged.append(charge.order_id)
        return reference

    @asynccontextmanager
    async def working(self):
        client = await Client.connect(self.address, plugins=[self.plugin])
        work = {"workflows": [PlainActivity], "activities": [nothing]}
        async with Worker(client, task_queue=self.queue, **work):
            yield client

    async def charges(self, count, left=0):
        """What the bank has seen, once that many are done and the rest were taken."""

        async def done():
            return len(self.charged) >= count and await self.ledger.read(outbox.count) == left

        await eventually(done)
        return sorted(self.charged)

    def orders(self):
        with self.database.connect() as connection:
            return sorted(connection.scalars(select(orders.c.id)))


@asynccontextmanager
async def shop_on(*where):
    shop = Shop(*where)
    await shop.plugin.engine.open()
    metadata.create_all(shop.database)
    try:
        yield shop
    finally:
        shop.database.dispose()
        await shop.plugin.engine.close()


@pytest.fixture
async def shop(temporal_address, ledger_url):
    async with shop_on(temporal_address, ledger_url) as opened:
        yield opened


async def test_a_kill_on_either_side_of_the_commit(shop):
    for moment in ("before", "after"):
        program = (sys.executable, "-m", "tests.adoption.shop", shop.url, moment)
        assert await (await asyncio.create_subprocess_exec(*program, cwd=ROOT)).wait() == -SIGKILL
    async with shop.working():
        assert await shop.charges(1) == shop.orders() == ["after"]
    assert await shop.ledger.history(effect_id(Charge(order_id="before"), scope="acme")) is None


async def test_rollbacks_and_repeats(shop):
    with Session(shop.database) as session:
        place(session, "rolled back")
        session.rollback()
        first = place(session, "kept")
        with session.begin_nested() as savepoint:
            place(session, "nested")
            savepoint.rollback()
        assert accept(session, Charge(order_id="kept"), scope="acme") == first
        session.commit()
    assert await shop.ledger.read(outbox.count) == 2
    async with shop.working():
        assert await shop.charges(1) == shop.orders() == ["kept"]
    with Session(shop.database) as session, pytest.raises(EffectConflict, match="amount"):
        accept(session, Charge(order_id="kept", amount=6), scope="acme")


async def test_an_async_session(shop):
    url = make_url(shop.url)
    driver = "sqlite+aiosqlite" if url.drivername == "sqlite" else "postgresql+psycopg"
    engine = create_async_engine(url.set(drivername=driver))
    async with AsyncSession(engine) as session:
        for order_id, end in (("rolled back", session.rollback), ("kept", session.commit)):
            await session.execute(orders.insert().values(id=order_id))
            await accept(session, Charge(order_id=order_id), scope="acme")
            await end()
    await engine.dispose()
    async with shop.working():
        assert await shop.charges(1) == shop.orders() == ["kept"]


@pytest.mark.parametrize("schema", [None, "Once Ward"])
async def test_an_open_transaction_blocks_no_worker(temporal_address, postgres, schema):
    settings = text("SELECT name, setting FROM pg_settings")
    async with (
        shop_on(temporal_address, postgres.new_database(), schema) as shop,
        shop.working() as client,
    ):
        with shop.database.begin() as slow:
            before = slow.execute(settings).all()
            place(slow, "same", schema=schema)
            place(slow, "slow", schema=schema)
            assert slow.execute(settings).all() == before
            with shop.database.begin() as quick:
                place(quick, "quick", schema=schema)
            same = Charge(order_id="same")
            assert (await execute_effect(client, same, scope="acme", task_queue=shop.queue)).receipt
            assert await shop.charges(2) == ["quick", "same"]
        # Its rows are older than one that has been taken.
        assert await shop.charges(3) == ["quick", "same", "slow"]


async def test_a_row_that_this_release_cannot_read_holds_up_no_other(temporal_address, sqlite_url):
    async with shop_on(temporal_address, sqlite_url) as shop:
        with shop.database.begin() as connection:
            place(connection, "newer")
            newer = "UPDATE onceward_inbox SET request = json_set(request, '$.caller.later', 1)"
            connection.execute(text(newer))
            place(connection, "plain")
        async with shop.working():
            assert await shop.charges(1, left=1) == ["plain"]


class Undeclared(Effect, name="undeclared"):
    order_id: Identity[str]


async def test_what_would_never_be_sent_is_refused(sqlite_url, tmp_path):
    charge = Charge(order_id="1")
    async with shop_on(None, sqlite_url) as shop:
        with pytest.raises(ConfigError, match="not Engine"):
            accept(shop.database, charge, scope="acme")
        with shop.database.begin() as connection:
            with pytest.raises(InvalidEffect, match="no worker has declared"):
                accept(connection, Undeclared(order_id="1"), scope="acme")
            with pytest.raises(InvalidEffect, match="brunch: is not an option"):
                accept(connection, charge, scope="acme", brunch="plan-7")
            with pytest.raises(InvalidEffect, match="must be an Effect"):
                accept(connection, {"order_id": "1"}, scope="acme")
        assert await shop.ledger.read(outbox.count) == 0
    with (
        engine_for(f"sqlite:///{tmp_path}/other.db").begin() as connection,
        pytest.raises(ConfigError, match="no ledger"),
    ):
        accept(connection, charge, scope="acme")
