"""A guarded function as the engine sees it: one more destination."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from temporalio.common import RetryPolicy
from temporalio.converter import PayloadConverter
from temporalio.exceptions import ApplicationError

from onceward.core import values
from onceward.core.model.answers import (
    RAISED,
    Ambiguous,
    Answer,
    Match,
    NotSent,
    Ok,
    ProbeResult,
    Rejected,
)
from onceward.core.model.callers import Caller
from onceward.core.model.declaration import DestinationOptions, status_word
from onceward.core.model.effects import Intent
from onceward.destinations.base import Outbound, probe_result_of
from onceward.destinations.function import FunctionDestination, StalePayload, doubt_about, id_of
from onceward.destinations.watch.rules import WATCH, Watch
from onceward.guarded.decorator import Once
from onceward.guarded.results import Results
from onceward.guarded.signature import Arguments

# The worker's own limit on activities is the one that counts. The timeout is for a send that an
# operator hands to a driver, which has no activity of the user's to take one from.
_DEFAULTS = DestinationOptions(concurrency=1000, send_timeout=60)
_GENERIC_PACKAGES = (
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


class GuardedFunction(FunctionDestination):
    """Its functions take the activity's arguments, refuse by raising, and keep whole results."""

    quotes = False

    def __init__(self, spec: Once, owner: object, converter: PayloadConverter) -> None:
        super().__init__(spec.name, spec.function, probe=spec.probe, **(_DEFAULTS | spec.options))
        self.spec, self._owner = spec, owner
        self.results = Results(spec.shape.returns, converter)

    def _bind(self, function: Callable[..., Any], outbound: Outbound) -> Callable[[], Any]:
        call, shape = _call_for(outbound), self.spec.shape
        # A reference has one payload, so a request in other words sends the first.
        if call and call.intent.payload == outbound.payload and not outbound.withheld:
            return self.spec.call(function, call.owner, call.arguments)
        try:
            arguments = shape.arguments(values.loads(outbound.payload))
        except (LookupError, ValueError):
            raise StalePayload(
                "the recorded fields no longer fit the function's parameters"
            ) from None
        arguments = shape.withholding(arguments, outbound.withheld)
        return self.spec.call(function, call.owner if call else self._owner, arguments)

    def _executor(self, outbound: Outbound) -> Executor:
        call = _call_for(outbound)
        return call.threads if call and call.threads else super()._executor(outbound)

    def _answer_to_error(self, error: Exception, outbound: Outbound) -> Answer | None:
        if call := _call_for(outbound):
            call.error = error
        return _refusal(self.spec, error, call.policy if call else None, WATCH.get())

    def _answer(self, returned: Any, outbound: Outbound) -> Answer:
        call, watch = _call_for(outbound), WATCH.get()
        if call and not (watch and watch.stopped):
            call.returned.append(returned)
        made = self._match(returned)
        return Ok(made.id, made.result, made.status, made.bare)

    def _probe_result(self, found: Any, outbound: Outbound) -> ProbeResult:
        if doubt := doubt_about(found, needs_objects=self.results.needed):
            return doubt
        if call := _call_for(outbound):
            call.found += found
        return probe_result_of([*map(self._match, found)])

    def _match(self, made: Any) -> Match:
        stored, bare = self.results.stored(made), isinstance(made, str | int)
        return Match(id_of(made), stored, status=self._status(made), bare=bare)

    def _status(self, made: Any) -> str | None:
        if not (progress := self.declaration.progress):
            return None
        for step in progress.field.split("."):
            made = made.get(step) if isinstance(made, Mapping) else getattr(made, step, None)
        return None if made is None else status_word(made)


def _call_for(outbound: Outbound) -> Call | None:
    """None where no attempt of this effect's activity is running, as in the reconciler."""
    call = CALL.get()
    return call if call and call.intent.subject == outbound.subject else None


def _refusal(
    spec: Once, error: Exception, policy: RetryPolicy | None, watch: Watch | None
) -> Answer | None:
    """What an exception says of the send, if anything."""
    listed = _listed_class(spec, error)
    if listed is None and not non_retryable(error, policy):
        return None
    reason = RAISED + type_name(error)
    may_retry = listed in spec.not_sent and listed not in spec.rejected
    refusal = NotSent(reason) if may_retry else Rejected(reason)
    # "Don't retry" says less than "nothing happened". And a client raises the same class for a 402
    # as for a 502, or for a 200 that it can't parse.
    vague = listed is None or type(error).__module__.partition(".")[0] in _GENERIC_PACKAGES
    if vague and watch and not watch.nothing_taken:
        return Ambiguous(f"{reason}, after a write that got no 4xx", refusal=refusal)
    return refusal


def _listed_class(spec: Once, error: Exception) -> type | None:
    """Where `rejected` and `not_sent` both name one of its classes, the more particular decides."""
    listed = (*spec.rejected, *spec.not_sent)
    return next((kind for kind in type(error).__mro__ if kind in listed), None)


def non_retryable(error: Exception, policy: RetryPolicy | None) -> bool:
    if isinstance(error, ApplicationError) and error.non_retryable:
        return True
    return policy is not None and type_name(error) in (policy.non_retryable_error_types or ())


def type_name(error: Exception) -> str:
    """As Temporal names it."""
    return (error.type if isinstance(error, ApplicationError) else None) or type(error).__name__
