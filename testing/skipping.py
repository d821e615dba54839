"""An engine for tests, whose ledger's clock jumps to the end of each wait."""

import itertools
import time
from functools import partial
from typing import Any

from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.activities.waiting import Step, wait
from onceward.core.model.states import State
from onceward.core.protocol.next_actions import Result
from onceward.guarded.destination import CALL
from onceward.ledger import Ledger
from onceward.ledger.database import SQLite

# A probe that fails for good would otherwise be asked for ever.
_MOST_JUMPS = 100


class SkippingEngine(Engine):
    def __init__(self, ledger: Ledger, routes: Routes) -> None:
        self._skipped = 0.0
        clocked = SQLite(ledger.database.engine.url, lambda: time.time() + self._skipped)
        super().__init__(Ledger(clocked), routes)

    async def perform(self, *args: Any, **options: Any) -> Result:
        return await self._skipping(partial(super().perform, *args, **options))

    async def resume(self, *args: Any, **options: Any) -> Result:
        return await self._skipping(partial(super().resume, *args, **options))

    async def withdraw(self, *args: Any) -> Result:
        return await self._skipping(partial(super().withdraw, *args))

    async def _skipping(self, step: Step) -> Result:
        jumps = itertools.count(1)

        async def jump(result: Result) -> bool:
            outcome = result.outcome
            # A jump would end the claim of any send that is under way.
            busy = outcome.state is State.DISPATCHED or not all(it.done() for it in self._in_flight)
            if busy or not result.delay or (outcome.hold and outcome.hold.needs_person):
                return False
            self._skipped += result.delay
            if (call := CALL.get()) and call.error and outcome.state is State.PERSISTED:
                return False  # An exception in `not_sent` is for the activity's own retry policy.
            return next(jumps) < _MOST_JUMPS

        return await wait(step, jump)
