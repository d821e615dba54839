"""A destination made from the user's own functions."""

import asyncio
import inspect
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any, Unpack
from uuid import UUID

from onceward.core.errors import InvalidEffect
from onceward.core.model import answers
from onceward.core.model.answers import (
    Ambiguous,
    Answer,
    Indeterminate,
    Match,
    NotSent,
    ProbeResult,
)
from onceward.core.model.declaration import DestinationOptions
from onceward.core.values import MAX_NESTING
from onceward.destinations.base import Destination, Outbound, probe_result_of

# An SDK's objects often carry their client, and its key.
_PRIVATE = re.compile(
    r"^_|^(client|session|auth|headers|key)$|secret|passw|api_?key|token|credential|authorization$",
    re.IGNORECASE,
)
# More lists and objects than a stored result has room for. One logger leads to all the others.
_MOST_VALUES = 50_000

Function = Callable[[Any, str], Any]
TOO_LATE = object()
"""In place of the result of a function that was never called."""


class StalePayload(Exception):
    """The user's code has changed, and the recorded fields no longer fit it."""


class FunctionDestination(Destination):
    """Wraps `send(effect, reference)` and `probe(effect, reference)`, each sync or async.

    `send` makes the effect happen, and returns the new object, its id, or an `Answer`. Any
    exception means that it may have happened. `probe` returns a list of the objects that carry the
    reference (empty only after a complete scan), or a `Sighting`. Pass `probe=None` to say that
    the destination can't be asked.
    """

    def __init__(
        self,
        name: str,
        send: Function,
        *,
        probe: Function | None,
        **options: Unpack[DestinationOptions],
    ) -> None:
        super().__init__(name, probes=probe is not None, **options)
        self._send, self._probe = send, probe
        self._threads = ThreadPoolExecutor(2 * self.declaration.concurrency, f"onceward-{name}")

    async def send(self, outbound: Outbound) -> Answer:
        try:
            function = self._bind(self._send, outbound)
        except StalePayload as error:
            return NotSent(str(error))
        try:
            returned = await _call_in_time(function, self._executor(outbound), outbound)
        except Exception as error:
            if answer := self._answer_to_error(error, outbound):
                return answer
            raise
        if returned is TOO_LATE:
            return NotSent("the claim expired before the send began")
        return self._answer(returned, outbound)

    async def probe(self, outbound: Outbound) -> ProbeResult:
        if self._probe is None:
            return await super().probe(outbound)
        try:
            function = self._bind(self._probe, outbound)
        except StalePayload as error:
            return Indeterminate(str(error))
        found = await _call_in_time(function, self._executor(outbound), outbound)
        if found is TOO_LATE:
            return Indeterminate("the probe ran out of time")
        return self._probe_result(found, outbound)

    # What follows is how the functions are called and understood, which `once` does otherwise.

    def _bind(self, function: Callable[..., Any], outbound: Outbound) -> Callable[[], Any]:
        try:
            return partial(function, outbound.effect, outbound.reference)
        except InvalidEffect as error:
            raise StalePayload(
                f"the recorded {error.field} no longer fits the effect's class"
            ) from None

    def _executor(self, outbound: Outbound) -> Executor:
        return self._threads

    def _answer_to_error(self, error: Exception, outbound: Outbound) -> Answer | None:
        """None if the exception proves nothing."""
        return None

    def _answer(self, returned: Any, outbound: Outbound) -> Answer:
        if returned is False:
            return Ambiguous("the send returned False; return Rejected or NotSent to refuse")
        return returned if isinstance(returned, Answer) else answers.Ok(*_identify(returned))

    def _probe_result(self, found: Any, outbound: Outbound) -> ProbeResult:
        if isinstance(found, ProbeResult):
            return found
        return doubt_about(found) or probe_result_of(
            [each if isinstance(each, Match) else Match(*_identify(each)) for each in found]
        )


def doubt_about(found: object, *, needs_objects: bool = True) -> Indeterminate | None:
    """Why what a probe function returned proves nothing."""
    if not isinstance(found, list | tuple):
        # A forgotten `return` must not read as absence.
        return Indeterminate(f"the probe returned {type(found).__name__}, not a list")
    if needs_objects and any(each is None or each is False for each in found):
        # Nor must `[lookup(reference)]` read as presence when the lookup found nothing.
        return Indeterminate("the probe's list holds None or False, which is not an object")
    return None


async def _call_in_time(function: Callable[[], Any], threads: Executor, outbound: Outbound) -> Any:
    """Sync or async. The result is `TOO_LATE` if the deadline passes before it can begin."""

    def begin() -> Any:
        return function() if outbound.remaining > 0 else TOO_LATE

    if inspect.iscoroutinefunction(function):
        returned = begin()
    else:
        thread = asyncio.get_running_loop().run_in_executor(threads, copy_context().run, begin)
        try:
            returned = await asyncio.shield(thread)
        except asyncio.CancelledError:
            # A thread can't be stopped, and what it returns after the deadline is evidence.
            returned = await thread
    if inspect.iscoroutine(returned) and outbound.remaining <= 0:
        returned.close()
        return TOO_LATE
    return await returned if inspect.isawaitable(returned) else returned


def id_of(made: object) -> str | None:
    if isinstance(made, str | int) and not isinstance(made, bool):
        return str(made)
    found = made.get("id") if isinstance(made, Mapping) else getattr(made, "id", None)
    return None if found is None else str(found)


def _identify(made: object) -> tuple[str | None, object]:
    try:
        return id_of(made), _plain(made, [_MOST_VALUES])
    except Exception:  # From the object's own code. The effect happened all the same.
        return id_of(made), {"truncated": True}


def _plain(made: Any, room: list[int], within: tuple[int, ...] = ()) -> object:
    """Any object as JSON's types, by its public attributes. A decimal keeps every digit.

    `room` holds how many more values may be walked, and `within` the ids of those around this one.
    """
    if hasattr(made, "model_dump"):
        made = made.model_dump()
    if isinstance(made, Decimal):
        text = str(made)
        exact = text.lstrip("-").isdecimal() or (made.is_finite() and repr(float(made)) == text)
        return made if exact else text
    if isinstance(made, str | int | float | bytes | Enum | date | time | timedelta | UUID | None):
        return made
    parts = made if isinstance(made, list | tuple | set | frozenset) else _attributes(made)
    if id(made) in within or len(within) > MAX_NESTING or len(parts) > room[0]:
        return {"truncated": True}
    room[0] -= len(parts)
    within = (*within, id(made))
    if isinstance(parts, Mapping):
        return {str(key): _plain(each, room, within) for key, each in parts.items()}
    return [_plain(each, room, within) for each in parts]


def _attributes(made: Any) -> Mapping[Any, Any]:
    if isinstance(made, Mapping):
        return made
    if is_dataclass(made):  # Its author chose these fields.
        return {it.name: getattr(made, it.name, None) for it in fields(made)}
    slots = [name for kind in type(made).__mro__ for name in getattr(kind, "__slots__", ())]
    names = [*getattr(made, "__dict__", ()), *slots]
    return {name: getattr(made, name, None) for name in names if not _PRIVATE.search(name)}
