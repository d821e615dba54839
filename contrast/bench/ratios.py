"""The comparisons. Both sides of each use one destination, one Temporal server and full syncs."""

import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.contrast.bench import ageing, flows
from onceward.contrast.bench.flows import IN_FLIGHT, Many, One, Plain
from onceward.contrast.bench.rig import Crew, Side, compare, each
from onceward.contrast.shop import SCOPE, Order
from onceward.contrast.stage import Stage
from onceward.core.callers import Caller
from onceward.core.effects import intent_of
from onceward.destinations.wire import Wire
from onceward.ledger import Ledger
from onceward.local.postgres import Postgres
from onceward.local.processes import Child, free_port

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


@dataclass(frozen=True)
class Size:
    rounds: int
    aged: int


QUICK, FULL = Size(3, 100_000), Size(5, 1_000_000)


async def single(stage: Stage, size: Size) -> Comparison:
    async with Crew(stage, stage.ledger_url) as crew:
        # Temporal's noise is larger than the difference, so this takes many short rounds.
        return await compare(
            stage, 2 * size.rounds + 1, *(crew.side(f, 32, 1, 8) for f in (One, Plain))
        )


async def bulk(stage: Stage, size: Size) -> Comparison:
    async with Crew(stage, stage.ledger_url) as crew:
        shapes = (crew.side(Plain, 160, 20, 8), crew.side(Plain, 160, 80, 2))
        return await compare(stage, size.rounds, crew.side(Many, 1500, 500, 3), *shapes)


async def service(stage: Stage, size: Size) -> Comparison:
    config, port, token = stage.folder / "onceward.toml", free_port(), secrets.token_hex()
    config.write_text(_CONFIG.format(url=stage.reference.url, in_flight=IN_FLIGHT))
    env = {
        "ONCEWARD_HOME": str(stage.folder),
        "ONCEWARD_LEDGER": f"sqlite:///{stage.folder}/service.db",
        "ONCEWARD_TASK_QUEUE": stage.queue("service"),
        "ONCEWARD_TOKEN": token,
        **stage.temporal_settings,
    }
    wire, url = (
        Wire({"Authorization": f"Bearer {token}"}),
        f"http://127.0.0.1:{port}/v1/effects?wait=60",
    )

    async def request(order_id: str) -> None:
        await flows.post(
            wire, url, {"type": "order.create", "scope": SCOPE, "fields": flows.fields(order_id)}
        )

    command = [sys.executable, "-m", "onceward.cli", "serve", "--config", config, "--port", port]
    async with (
        Child(command, stage.folder / "serve.log", env) as server,
        Crew(stage, stage.ledger_url) as crew,
    ):
        await server.ready(port)
        ours = Side(512, lambda ids: each(ids, IN_FLIGHT, request))
        try:
            return await compare(stage, size.rounds, ours, crew.side(Plain, 64, 1, IN_FLIGHT))
        finally:
            await wire.close()


@asynccontextmanager
async def engine_side(stage: Stage, name: str) -> AsyncIterator[Side]:
    ledger = Ledger(f"sqlite:///{stage.folder}/{name}.db")
    engine = Engine(ledger, Routes(flows.routes(stage.reference.url)))

    async def perform(order_id: str) -> None:
        await engine.perform(intent_of(Order(**flows.fields(order_id)), SCOPE), Caller(order_id))

    await engine.open()
    try:
        yield Side(1000, lambda ids: each(ids, IN_FLIGHT, perform))
    finally:
        await engine.close()


async def engine(stage: Stage, size: Size) -> Comparison:
    plain = flows.Unprotected(stage.reference.url)
    async with engine_side(stage, "engine") as ours:
        try:
            baseline = Side(ours.effects, lambda ids: each(ids, IN_FLIGHT, plain.send))
            return await compare(stage, size.rounds + 2, ours, baseline)
        finally:
            await plain.wire.close()


async def aged(stage: Stage, size: Size) -> Comparison:
    await ageing.fill(f"sqlite:///{stage.folder}/aged.db", size.aged)
    async with engine_side(stage, "aged") as old, engine_side(stage, "young") as young:
        return await compare(stage, size.rounds + 2, old, young)


async def dbos(stage: Stage, size: Size) -> Comparison:
    from onceward.contrast.bench import dbos_side

    postgres = await Postgres().start()
    try:
        async with (
            Crew(stage, postgres.new_database()) as crew,
            dbos_side.launched(postgres.new_database(), stage.reference.url) as send,
        ):
            theirs = [Side(192, partial(each, width=width, work=send)) for width in (16, IN_FLIGHT)]
            return await compare(stage, size.rounds, crew.side(Many, 1500, 500, 3), *theirs)
    finally:
        await postgres.remove()
