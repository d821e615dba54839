"""A destination made from the user's own functions."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, Unpack

from onceward.core.answers import Ambiguous, Answer, Indeterminate, Match, NotSent, Ok, Sighting
from onceward.core.declaration import Terms
from onceward.core.errors import InvalidEffect
from onceward.destinations.base import Destination, Outbound, sighting_of

Function = Callable[[Any, str], Any]


class FunctionDestination(Destination):
    """Wraps `send(effect, reference)` and `probe(effect, reference)`, each sync or async.

    `send` makes one attempt and returns the new object, its id, or an `Answer`. Any exception
    means that it may have happened. `probe` returns a list of the objects that carry the
    reference (empty only after a complete scan), or a `Sighting`. Pass `probe=None` to say that
    the destination can't be asked.
    """

    def __init__(
        self, name: str, send: Function, *, probe: Function | None, **terms: Unpack[Terms]
    ) -> None:
        super().__init__(name, probes=probe is not None, **terms)
        self._send, self._probe = send, probe
        self._threads = ThreadPoolExecutor(2 * self.declaration.concurrency, f"onceward-{name}")

    async def send(self, outbound: Outbound) -> Answer:
        try:
            _ = outbound.effect
        except InvalidEffect as error:  # The class has changed since the payload was recorded.
            return NotSent(f"the recorded {error.field} no longer fits the effect's class")
        late = NotSent("the claim expired before the send began")
        returned = await self._call(self._send, outbound, late)
        if returned is False:
            return Ambiguous("the send returned False; return Rejected or NotSent to refuse")
        return returned if isinstance(returned, Answer) else Ok(*_identify(returned))

    async def probe(self, outbound: Outbound) -> Sighting:
        if self._probe is None:
            return await super().probe(outbound)
        found = await self._call(self._probe, outbound, Indeterminate("the probe ran out of time"))
        if isinstance(found, Sighting):
            return found
        if not isinstance(found, list | tuple):
            # A forgotten `return` must not read as absence.
            return Indeterminate(f"the probe returned {type(found).__name__}, not a list")
        if any(each is None or each is False for each in found):
            # Nor must `[lookup(reference)]` read as presence when the lookup found nothing.
            return Indeterminate("the probe's list holds None or False, which is not an object")
        return sighting_of([m if isinstance(m, Match) else Match(*_identify(m)) for m in found])

    async def _call(self, function: Function, outbound: Outbound, late: object) -> Any:
        def begin() -> Any:
            effect = outbound.effect
            return function(effect, outbound.reference) if outbound.remaining > 0 else late

        if inspect.iscoroutinefunction(function):
            returned = begin()
        else:
            loop = asyncio.get_running_loop()
            thread = loop.run_in_executor(self._threads, copy_context().run, begin)
            try:
                returned = await asyncio.shield(thread)
            except asyncio.CancelledError:
                # A thread can't be stopped, and what it returns after the deadline is evidence.
                returned = await thread
        if inspect.iscoroutine(returned) and outbound.remaining <= 0:
            returned.close()
            return late
        return await returned if inspect.isawaitable(returned) else returned


def _identify(made: object) -> tuple[str | None, object]:
    """An object's id and its JSON form."""
    if isinstance(made, str | int) and not isinstance(made, bool):
        return str(made), made
    found = made.get("id") if isinstance(made, Mapping) else getattr(made, "id", None)
    dump = getattr(made, "model_dump", None)
    return None if found is None else str(found), dump() if dump else made
