"""An engine for tests, whose ledger's clock jumps to the end of each wait."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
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

    async def _skipping(self, turn: Callable[[], Awaitable[Told]]) -> Told:
        for _ in range(_MOST_JUMPS):
            told = await turn()
            outcome = told.outcome
            # A jump would end the claim of any send that is under way.
            busy = outcome.state is State.DISPATCHED or not all(it.done() for it in self._in_flight)
            if busy or not told.delay or (outcome.hold and outcome.hold.needs_person):
                break
            self._skipped += told.delay
            if (call := CALL.get()) and call.error and outcome.state is State.PERSISTED:
                break  # An exception in `not_sent` is for the activity's own retry policy.
        return told
