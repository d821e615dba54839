"""Timing one side of a comparison, and checking its work at the destination."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, TypeVar

from onceward.contrast import worker
from onceward.contrast.bench import flows
from onceward.contrast.stage import Stage
from onceward.core.errors import OncewardError
from onceward.local.processes import Child

T = TypeVar("T")


@dataclass(frozen=True)
class Side:
    effects: int
    work: Callable[[list[str]], Awaitable[object]]


async def each(items: Sequence[T], width: int, work: Callable[[T], Awaitable[object]]) -> None:
    """Keep `width` items in progress until none is left."""
    pending = iter(items)

    async def lane() -> None:
        for item in pending:
            await work(item)

    await asyncio.gather(*(lane() for _ in range(width)))


def order_ids(count: int) -> list[str]:
    return [uuid.uuid4().hex[:16] for _ in range(count)]


class Crew:
    """A worker process on a task queue of its own."""

    child: Child

    def __init__(self, stage: Stage, ledger: str, base_url: str | None = None) -> None:
        self.stage, self.queue = stage, stage.queue("bench")
        self._given = {"ledger": ledger, "base_url": base_url or stage.reference.url}

    async def __aenter__(self) -> "Crew":
        await self.hire()
        return self

    async def hire(self) -> None:
        self.child = self.stage.spawn(self.queue, flows.worker_options, **self._given)
        await self.child.ready(worker.READY)

    async def __aexit__(self, *_: object) -> None:
        await self.child.stop(5)

    async def run(self, flow: Any, ids: list[str]) -> str:
        name = uuid.uuid4().hex
        await self.stage.client.execute_workflow(flow.run, ids, id=name, task_queue=self.queue)
        return name

    def side(self, flow: Any, effects: int, per_workflow: int, width: int) -> Side:
        async def work(ids: list[str]) -> None:
            groups = [ids[at : at + per_workflow] for at in range(0, len(ids), per_workflow)]
            await each(groups, width, lambda group: self.run(flow, group))

        return Side(effects, work)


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
