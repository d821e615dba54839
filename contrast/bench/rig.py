"""Timing one side of a comparison, checking its work at the destination, and ageing a ledger."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from decimal import Decimal
from statistics import median
from typing import Any, TypeVar

from onceward import OncewardError
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.contrast.bench import flows
from onceward.contrast.shop import SCOPE, Order
from onceward.contrast.stage import Stage
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.ledger import Ledger, ageing
from onceward.local.postgres import Postgres
from onceward.local.processes import Child
from onceward.testing.memory import Cue, MemoryDestination

T = TypeVar("T")


@dataclass(frozen=True)
class Side:
    effects: int
    work: Callable[[list[str]], Awaitable[object]]


async def each(items: Sequence[T], width: int, work: Callable[[T], Awaitable[object]]) -> None:
    """Keep `width` items in progress until none is left."""
    pending = iter(items)

    async def drain() -> None:
        for item in pending:
            await work(item)

    await asyncio.gather(*(drain() for _ in range(width)))


async def timings(
    rounds: int, calls: Mapping[str, Callable[[], Awaitable[object]]]
) -> dict[str, list[float]]:
    """The milliseconds that each call took in each round. They take turns, one at a time."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            began = time.perf_counter()
            await call()
            times[name].append(1000 * (time.perf_counter() - began))
    return times


def order_ids(count: int) -> list[str]:
    return [uuid.uuid4().hex[:16] for _ in range(count)]


@dataclass(frozen=True)
class BenchWorker:
    """A worker process on a task queue of its own."""

    stage: Stage
    queue: str
    child: Child

    async def run(self, flow: Any, ids: list[str]) -> str:
        name = uuid.uuid4().hex
        await self.stage.client.execute_workflow(flow.run, ids, id=name, task_queue=self.queue)
        return name

    def side(self, flow: Any, effects: int, per_workflow: int, width: int) -> Side:
        async def work(ids: list[str]) -> None:
            groups = [ids[at : at + per_workflow] for at in range(0, len(ids), per_workflow)]
            await each(groups, width, lambda group: self.run(flow, group))

        return Side(effects, work)


async def start_worker(
    stage: Stage, ledger: str, base_url: str = "", queue: str = ""
) -> BenchWorker:
    queue, base_url = queue or stage.queue("bench"), base_url or stage.reference.url
    child = await stage.start_worker(queue, flows.worker_options, ledger=ledger, base_url=base_url)
    return BenchWorker(stage, queue, child)


async def rate(stage: Stage, side: Side, effects: int | None = None) -> float:
    """Effects a second, provided that the destination has each exactly once."""
    ids = order_ids(effects or side.effects)
    await stage.reference.clear()
    began = time.perf_counter()
    await side.work(ids)
    seconds = time.perf_counter() - began
    made = [each.item["order_id"] for each in await stage.reference.committed()]
    if sorted(made) != sorted(ids):
        raise OncewardError(f"asked for {len(ids)} effects, and the destination has {len(made)}")
    return len(ids) / seconds


async def compare(stage: Stage, rounds: int, ours: Side, *baselines: Side) -> dict[str, Any]:
    """Interleaved rounds after a warm-up. Of several baselines, the best is the one that counts."""
    sides = [ours, *baselines]
    rates: list[list[float]] = [[] for _ in sides]
    for side in sides:
        await rate(stage, side, side.effects // 4)
    for number in range(rounds):
        for index in sorted(range(len(sides)), reverse=bool(number % 2)):
            rates[index].append(await rate(stage, sides[index]))
    best = max(rates[1:], key=median)
    ratios = [mine / theirs for mine, theirs in zip(rates[0], best, strict=True)]
    return {"ours": _spread(rates[0], 1), "baseline": _spread(best, 1), "ratio": _spread(ratios, 2)}


def _spread(found: list[float], digits: int) -> dict[str, float]:
    figures = {"median": median(found), "least": min(found), "most": max(found)}
    return {name: round(value, digits) for name, value in figures.items()}


# Out of each 200 effects, one failed and one is parked. The rest are committed.
_MODELS = (Cue.REJECT, Cue.DROP_REQUEST, None)
_STEP = 100_000
AGED, AGED_QUICK = 1_000_000, 100_000
"""The effects in an aged ledger. A million take about 2 GB."""


async def fill(url: str, count: int) -> None:
    """Fill an empty ledger. The copies' ids are random, where real ones are hashes."""
    memory = MemoryDestination(probes=False)
    engine = Engine(Ledger(url), Routes({Order: memory}))
    await engine.open()
    for cue in _MODELS:
        if cue:
            memory.cue(cue)
        model = Order(order_id="aged-0", customer_ref=str(cue), amount=Decimal("180.00"))
        await engine.perform(intent_of(model, SCOPE), Caller("0" * 32))
    for first in range(len(_MODELS) + 1, count + 1, _STEP):
        await engine.ledger.run(ageing.copy, first, min(first + _STEP - 1, count))
    await engine.close()


@asynccontextmanager
async def own_postgres() -> AsyncIterator[Postgres]:
    postgres = await Postgres().start()
    try:
        yield postgres
    finally:
        await postgres.remove()
