"""A guarded function as the engine sees it: one more destination."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from temporalio.common import RetryPolicy
from temporalio.converter import PayloadConverter
from temporalio.exceptions import ApplicationError

from onceward.core import values
from onceward.core.model.answers import (
    Ambiguous,
    Answer,
    Indeterminate,
    Match,
    NotSent,
    Ok,
    Rejected,
    Sighting,
)
from onceward.core.model.callers import Caller
from onceward.core.model.declaration import DestinationOptions, status_word
from onceward.core.model.effects import Intent
from onceward.destinations.base import Destination, Outbound, sighting_of
from onceward.destinations.function import call_in_time, id_of
from onceward.destinations.watch.rules import WATCH, Watch
from onceward.guarded.decorator import Once
from onceward.guarded.results import Results
from onceward.guarded.signature import Arguments

# The worker's own limit on activities is the one that counts. The timeout is for a send that an
# operator hands to a driver, which has no activity of the user's to take one from.
_DEFAULTS = DestinationOptions(concurrency=1000, send_timeout=60)
LATE = object()
_GENERIC = (
    "aiohttp",
    "http",
    "httpx",
    "httpx2",
    "json",
    "pydantic_core",
    "requests",
    "urllib",
    "urllib3",
)


@dataclass
class Call:
    """One attempt of the user's activity, and what its function did."""

    intent: Intent
    caller: Caller
    owner: object
    arguments: Arguments
    threads: Executor | None
    policy: RetryPolicy | None
    returned: list[Any] = field(default_factory=list)
    found: list[Any] = field(default_factory=list)
    error: Exception | None = None


CALL: ContextVar[Call | None] = ContextVar("call", default=None)


class Guarded(Destination):
    def __init__(self, spec: Once, owner: object, converter: PayloadConverter) -> None:
        super().__init__(spec.name, probes=spec.probe is not None, **(_DEFAULTS | spec.options))
        self.spec, self._owner = spec, owner
        self.results = Results(spec.shape.returns, converter)
        self._threads = ThreadPoolExecutor(64, f"onceward-{spec.name}")

    async def send(self, outbound: Outbound) -> Answer:
        spec, call, watch = self.spec, self._call(outbound), WATCH.get()
        try:
            function = self._bound(spec.function, outbound, call)
        except (LookupError, ValueError):
            return NotSent("the recorded fields no longer fit the function's parameters")
        try:
            result = await call_in_time(
                function, (call and call.threads) or self._threads, outbound, LATE
            )
        except Exception as error:
            if call:
                call.error = error
            if (refusal := _refusal(spec, error, call.policy if call else None, watch)) is None:
                raise
            return refusal
        if result is LATE:
            return NotSent("the claim expired before the send began")
        if call and not (watch and watch.stopped):
            call.returned.append(result)
        return Ok(id_of(result), self.results.stored(result), self._status(result))

    async def probe(self, outbound: Outbound) -> Sighting:
        if self.spec.probe is None:
            return await super().probe(outbound)
        call = self._call(outbound)
        function = self._bound(self.spec.probe, outbound, call)
        found = await call_in_time(
            function, (call and call.threads) or self._threads, outbound, LATE
        )
        if not isinstance(found, list | tuple):
            # A forgotten `return` must not read as absence.
            return Indeterminate(
                "the probe ran out of time" if found is LATE else "the probe returned no list"
            )
        if self.results.needed and any(it is None or it is False for it in found):
            return Indeterminate("the probe's list holds None or False, which is not an object")
        if call:
            call.found += found
        return sighting_of(
            [Match(id_of(it), self.results.stored(it), None, self._status(it)) for it in found]
        )

    def _status(self, made: Any) -> str | None:
        if not (progress := self.declaration.progress):
            return None
        for step in progress.field.split("."):
            made = made.get(step) if isinstance(made, Mapping) else getattr(made, step, None)
        return None if made is None else status_word(made)

    def _call(self, outbound: Outbound) -> Call | None:
        call = CALL.get()
        return call if call and call.intent.subject == outbound.subject else None

    def _bound(
        self, function: Callable[..., Any], outbound: Outbound, call: Call | None
    ) -> Callable[[], Any]:
        # A reference has one payload, so a request in other words sends the first.
        if call and call.intent.payload == outbound.payload and not outbound.withheld:
            return self.spec.call(function, call.owner, call.arguments)
        shape = self.spec.shape
        arguments = shape.withholding(
            shape.arguments(values.loads(outbound.payload)), outbound.withheld
        )
        return self.spec.call(function, call.owner if call else self._owner, arguments)


def _refusal(
    spec: Once, error: Exception, policy: RetryPolicy | None, watch: Watch | None
) -> Answer | None:
    """What an exception says of the send, if anything."""
    reason, declared = (
        f"raised {type_name(error)}",
        isinstance(error, (spec.rejected, spec.not_sent)),
    )
    if not (declared or non_retryable(error, policy)):
        return None
    later = isinstance(error, spec.not_sent) and not _nearer(error, spec.rejected, spec.not_sent)
    refusal = NotSent(reason) if later else Rejected(reason)
    # "Don't retry" says less than "nothing happened". And a client raises the same class for a 402
    # as for a 502, or for a 200 that it can't parse.
    vague = not declared or type(error).__module__.partition(".")[0] in _GENERIC
    if vague and watch and not watch.nothing_taken:
        return Ambiguous(f"{reason}, after a write that got no 4xx", refusal=refusal)
    return refusal


def non_retryable(error: Exception, policy: RetryPolicy | None) -> bool:
    named = (policy and policy.non_retryable_error_types) or ()
    return (isinstance(error, ApplicationError) and error.non_retryable) or type_name(
        error
    ) in named


def type_name(error: Exception) -> str:
    """As Temporal names it."""
    return (error.type if isinstance(error, ApplicationError) else None) or type(error).__name__


def _nearer(error: Exception, these: Any, those: Any) -> bool:
    """Where one list names a base class of the other's, the more particular decides."""
    return next(kind in these for kind in type(error).__mro__ if kind in (*these, *those))
