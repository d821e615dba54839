"""Moving an effect's clock to the end of each wait that time alone would end.

Each effect has a clock of its own, so a jump ends no other effect's claim. What effects share
stays in real time, so the ledger can be used as before once the skipping is over.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from functools import partial
from typing import Any, ClassVar

from msgspec.structs import replace

from onceward.activities import calls
from onceward.activities.engine import Engine
from onceward.activities.sight_checker import SightChecker
from onceward.activities.waiting import Step, wait
from onceward.core.model.states import State
from onceward.core.protocol.next_actions import Result
from onceward.core.protocol.transaction import SharedState, Spent, Transaction
from onceward.destinations.base import Destination, Outbound
from onceward.guarded.destination import CALL
from onceward.ledger import Ledger
from onceward.testing.patching import Call, patched

# A probe that fails for good would otherwise be asked for ever.
_MOST_JUMPS = 100


class Skipper:
    _active: ClassVar[list["Skipper"]] = []

    def __init__(
        self, ledger: Ledger | None = None, may_skip: Callable[[str], bool] = lambda _: True
    ) -> None:
        """With no ledger it acts on all, and overrules the rest. `may_skip` takes effect ids."""
        self._ledger, self._may_skip = ledger, may_skip
        self._skipped, self._sending = defaultdict[str, float](float), Counter[str]()
        self._periods: dict[str, float] = {}
        """Of the rate caps, by effect type."""

    @contextmanager
    def skipping(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._active.append(self)
            stack.callback(self._active.remove, self)
            for verb in ("perform", "resume", "withdraw"):
                stack.enter_context(patched(Engine, verb, self._drive))
            stack.enter_context(patched(Ledger, "apply", self._apply))
            stack.enter_context(patched(SightChecker, "check", self._check_afresh))
            stack.enter_context(patched(calls, "send", self._send))
            yield

    def _covers(self, ledger: Ledger) -> bool:
        return self._ledger in (None, ledger)

    async def _drive(self, call: Call, engine: Engine, *args: Any, **named: Any) -> Result:
        step: Step = partial(call, *args, **named)
        jumps = itertools.count(1)
        overruled = self._ledger and any(it._ledger is None for it in self._active)
        if overruled or not self._covers(engine.ledger):
            return await step()
        types = (route.effect_type for route in engine.routes)
        self._periods |= {it.name: it.rate_cap.period for it in types if it.rate_cap}

        async def jump(result: Result) -> bool:
            outcome, effect_id = result.outcome, result.outcome.effect_id
            busy = outcome.state is State.DISPATCHED or self._sending[effect_id]
            if busy or not result.delay or (outcome.hold and outcome.hold.needs_person):
                return False
            if not self._may_skip(effect_id):
                return False
            self._skipped[effect_id] += result.delay
            if (call := CALL.get()) and call.error and outcome.state is State.PERSISTED:
                return False  # An exception in `not_sent` is for the activity's own retry policy.
            return next(jumps) < _MOST_JUMPS

        return await wait(step, jump)

    def _apply(
        self, call: Call, ledger: Ledger, effect_id: str, change: Call, *args: Any, **named: Any
    ) -> Any:
        def ahead(tx: Transaction) -> Any:
            if skipped := self._skipped.get(effect_id):
                tx.now += skipped
                tx.shared = self._aged(tx.shared, tx.now)
            result = change(tx)
            tx.breakers.clear()  # A breaker that had a time from this clock would stay open.
            return result

        return call(effect_id, ahead if self._covers(ledger) else change, *args, **named)

    def _aged(self, shared: SharedState, now: float) -> SharedState:
        """A rate cap or a budget that would have begun to free by now is taken as free."""
        sends = {
            name: (0, now) if oldest + self._periods.get(name, now) <= now else (count, oldest)
            for name, (count, oldest) in shared.recent_sends.items()
        }
        spent = {
            key: Spent(Decimal(0), None) if it.frees_at and it.frees_at <= now else it
            for key, it in shared.spent.items()
        }
        return replace(shared, recent_sends=sends, spent=spent)

    def _check_afresh(
        self, call: Call, checker: SightChecker, name: str, account: str, now: float, since: float
    ) -> Any:
        """A check that was kept would seem recent until real time had caught up with it."""
        if self._covers(checker._ledger):
            return checker._check(name, account, now)
        return call(name, account, now, since)

    async def _send(
        self, call: Call, _: None, destination: Destination, outbound: Outbound, *args: Any
    ) -> Any:
        """A send in a thread runs on after its claim has ended."""
        self._sending[outbound.effect_id] += 1
        try:
            return await call(destination, outbound, *args)
        finally:
            self._sending[outbound.effect_id] -= 1
