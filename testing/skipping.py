"""An engine for tests, whose ledger's clock jumps to the end of each wait."""

import itertools
import time
from functools import partial
from typing import Any

from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.activities.waiting import Step, wait
from onceward.core.model.states import State
from onceward.core.protocol.moves import Told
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

    async def perform(self, *args: Any, **options: Any) -> Told:
        return await self._skipping(partial(super().perform, *args, **options))

    async def resume(self, *args: Any, **options: Any) -> Told:
        return await self._skipping(partial(super().resume, *args, **options))

    async def withdraw(self, *args: Any) -> Told:
        return await self._skipping(partial(super().withdraw, *args))

    async def _skipping(self, step: Step) -> Told:
        jumps = itertools.count(1)

        async def jump(told: Told) -> bool:
            outcome = told.outcome
            # A jump would end the claim of any send that is under way.
            busy = outcome.state is State.DISPATCHED or not all(it.done() for it in self._in_flight)
            if busy or not told.delay or (outcome.hold and outcome.hold.needs_person):
                return False
            self._skipped += told.delay
            if (call := CALL.get()) and call.error and outcome.state is State.PERSISTED:
                return False  # An exception in `not_sent` is for the activity's own retry policy.
            return next(jumps) < _MOST_JUMPS

        return await wait(step, jump)
