"""One worker process for all arms, and the traps that stop every arm at the same point."""

import asyncio
import signal
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from temporalio import worker
from temporalio.worker import ActivityInboundInterceptor

from onceward import Onceward
from onceward.activities.waiting import heartbeating
from onceward.contrast.experiment import arms
from onceward.contrast.experiment.orders import Orders

AT_TRAP = "every trial is at the trap"


class Point(StrEnum):
    PICKED_UP = "has taken the activity, and run none of it"
    CONNECTING = "is opening its connection, and has sent no byte"
    COMMITTED = "awaits the reply to a committed request"


def options(
    ledger: str, base_url: str, point: str | None = None, trials: int = 0, reconcile: bool = False
) -> Mapping[str, Any]:
    orders, every = Orders(base_url), "2s" if reconcile else None
    return {
        "plugins": [Onceward(ledger, arms.routes(base_url, orders), reconcile_every=every)],
        "workflows": [arms.BaselineWorkflow, arms.OncewardWorkflow],
        "activities": arms.activities(orders),
        "interceptors": [_Trap(Point(point), trials)] if point else [],
        # The sandbox would cost every arm the same, and much.
        "workflow_runner": worker.UnsandboxedWorkflowRunner(),
    }


class _Trap(worker.Interceptor):
    """Lines the trials up, so that one signal finds them all at one point."""

    def __init__(self, point: Point, trials: int) -> None:
        self._point, self._trials = point, trials
        self._arrived = self._held = 0
        self._lined_up, self._resumed = asyncio.Event(), asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCONT, self._resumed.set)
        if point is Point.CONNECTING:
            connect = loop.create_connection

            async def held(*args: Any, **named: Any) -> Any:
                await self._hold()
                return await connect(*args, **named)

            loop.create_connection = held  # type: ignore[method-assign]

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        line_up = self._line_up

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
                await line_up()
                return await super().execute_activity(input)

        return Inbound(next)

    async def _line_up(self) -> None:
        self._arrived += 1
        if self._arrived == self._trials:
            self._lined_up.set()
        async with heartbeating():
            await self._lined_up.wait()
            if self._point is Point.PICKED_UP:
                await self._hold()

    async def _hold(self) -> None:
        self._held += 1
        if self._held == self._trials:
            print(AT_TRAP, flush=True)
        await self._resumed.wait()
