"""The comparisons. Both sides of each use one destination, one Temporal server and full syncs."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from onceward import OncewardError
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.contrast.bench import flows
from onceward.contrast.bench.flows import IN_FLIGHT, Many, One
from onceward.contrast.bench.plain import Plain, Unprotected, fields, post
from onceward.contrast.bench.rig import (
    AGED,
    AGED_QUICK,
    Side,
    compare,
    each,
    fill,
    own_postgres,
    rate,
    start_worker,
)
from onceward.contrast.shop import SCOPE, Order
from onceward.contrast.stage import Stage
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.core.model.events import Answered
from onceward.core.model.limits import Budget
from onceward.destinations._http.wire import Wire
from onceward.ledger import Ledger, ageing, search
from onceward.local.processes import free_port

Comparison = dict[str, Any]

_CONFIG = """
effects."order.create" = {{ destination = "shop", python = "onceward.contrast.shop:Order" }}

[destinations.shop]
kind = "http"
url = "{url}/c2/orders"
reference_field = "client_ref"
reference_header = "Idempotency-Key"
concurrency = {in_flight}
"""


def _rounds(quick: bool) -> int:
    return 3 if quick else 5


async def _against_plain(stage: Stage, quick: bool, ours: type) -> Comparison:
    worker = await start_worker(stage, stage.ledger_url)
    # Temporal's noise is larger than the difference, so this takes many short rounds.
    sides = [worker.side(flow, 32, 1, 8) for flow in (ours, Plain)]
    return await compare(stage, 2 * _rounds(quick) + 1, *sides)


async def single(stage: Stage, quick: bool) -> Comparison:
    return await _against_plain(stage, quick, One)


async def once(stage: Stage, quick: bool) -> Comparison:
    found = await _against_plain(stage, quick, flows.Once)
    page = await stage.ledger.read(search.find, search.Filter(), limit=1000)
    answers = [(await stage.recorded(each.effect_id, Answered))[1] for each in page.records]
    if {tuple(seen.status for seen in each.requests) for each in answers} != {(201,)}:
        raise OncewardError("once: the watch did not see each effect's one request")
    return found


async def local(stage: Stage, quick: bool) -> Comparison:
    worker = await start_worker(stage, stage.ledger_url)
    ours, bare, plain = (
        worker.side(flow, 32, 1, 8) for flow in (flows.Local, flows.PlainLocal, Plain)
    )
    found = await compare(stage, 2 * _rounds(quick) + 1, ours, plain)
    unprotected = await compare(stage, _rounds(quick), bare, plain)
    return found | {"beside": {"an unprotected local activity": unprotected}}


async def bulk(stage: Stage, quick: bool) -> Comparison:
    worker = await start_worker(stage, stage.ledger_url)
    shapes = (worker.side(Plain, 160, 20, 8), worker.side(Plain, 160, 80, 2))
    return await compare(stage, _rounds(quick), worker.side(Many, 1500, 500, 3), *shapes)


async def service(stage: Stage, quick: bool) -> Comparison:
    config, port = _CONFIG.format(url=stage.reference.url, in_flight=IN_FLIGHT), free_port()
    await stage.serve(config, f"sqlite:///{stage.folder}/service.db", stage.queue("service"), port)
    worker = await start_worker(stage, stage.ledger_url)
    wire = Wire({"Authorization": f"Bearer {stage.token}"})
    stage.stack.push_async_callback(wire.close)

    async def request(order_id: str) -> None:
        body = {"type": "order.create", "scope": SCOPE, "fields": fields(order_id)}
        await post(wire, f"http://127.0.0.1:{port}/v1/effects?wait=60", body)

    ours = Side(512, lambda ids: each(ids, IN_FLIGHT, request))
    return await compare(stage, _rounds(quick), ours, worker.side(Plain, 64, 1, IN_FLIGHT))


@asynccontextmanager
async def engine_side(stage: Stage, url: str, model: type[Order] = Order) -> AsyncIterator[Side]:
    engine = Engine(Ledger(url), Routes({model: flows.routes(stage.reference.url)[Order]}))

    async def perform(order_id: str) -> None:
        await engine.perform(intent_of(model(**fields(order_id)), SCOPE), Caller(order_id))

    await engine.open()
    try:
        yield Side(1000, lambda ids: each(ids, IN_FLIGHT, perform))
    finally:
        await engine.close()


async def engine(stage: Stage, quick: bool) -> Comparison:
    plain = Unprotected(stage.reference.url)
    stage.stack.push_async_callback(plain.wire.close)
    async with engine_side(stage, stage.ledger_url) as ours:
        baseline = Side(ours.effects, lambda ids: each(ids, IN_FLIGHT, plain.send))
        return await compare(stage, _rounds(quick) + 2, ours, baseline)


class Budgeted(
    Order, name="order.budgeted", budgets=[Budget(sum="amount", limit=10**12, per="24h")]
):
    pass


async def _aged(stage: Stage, quick: bool, old: str, young: str) -> Comparison:
    count, rounds = AGED_QUICK if quick else AGED, _rounds(quick) + 2
    await fill(old, count)
    async with (
        engine_side(stage, old, Budgeted) as spent,
        engine_side(stage, young, Budgeted) as fresh,
    ):
        await rate(stage, spent, 1)
        async with Ledger(old) as ledger:
            await ledger.run(ageing.spend, count)
            await ledger.run(ageing.settle)
        budgeted = await compare(stage, rounds, spent, fresh)
    async with engine_side(stage, old) as ours, engine_side(stage, young) as baseline:
        found = await compare(stage, rounds, ours, baseline)
    return found | {"beside": {"with as many in one budget": budgeted}}


async def aged(stage: Stage, quick: bool) -> Comparison:
    return await _aged(stage, quick, f"sqlite:///{stage.folder}/aged.db", stage.ledger_url)


async def aged_postgresql(stage: Stage, quick: bool) -> Comparison:
    postgres = await stage.stack.enter_async_context(own_postgres())
    return await _aged(stage, quick, postgres.new_database(), postgres.new_database())


async def dbos(stage: Stage, quick: bool) -> Comparison:
    """DBOS, with one workflow of one step for each effect."""
    from dbos import DBOS

    postgres = await stage.stack.enter_async_context(own_postgres())
    plain = Unprotected(stage.reference.url)
    stage.stack.push_async_callback(plain.wire.close)
    worker, database = await start_worker(stage, postgres.new_database()), postgres.new_database()
    DBOS(config={"name": "bench", "system_database_url": database, "log_level": "ERROR"})

    @DBOS.step()
    async def send(order_id: str) -> str:
        return await plain.send(order_id)

    @DBOS.workflow()
    async def place(order_id: str) -> str:
        return await send(order_id)

    DBOS.launch()
    try:
        theirs = [Side(192, partial(each, width=width, work=place)) for width in (16, IN_FLIGHT)]
        return await compare(stage, _rounds(quick), worker.side(Many, 1500, 500, 3), *theirs)
    finally:
        DBOS.destroy(destroy_registry=True)
        # DBOS made its own pool the loop's default, and has just shut that down.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())
