"""The decorator. It holds a declaration, and leaves the work to the plugin's guard."""

import inspect
import time
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, partial, wraps
from typing import Any, Protocol, TypeVar, Unpack, cast

from temporalio import activity, workflow

from onceward.core.errors import ConfigError, InvalidEffect
from onceward.core.model.declaration import DestinationOptions, Duration, declare, seconds
from onceward.core.model.effects import Intent, TypeOptions
from onceward.core.model.identity import clean_name, reference_of, stamp_of
from onceward.core.model.limits import Approval, Budget, RateCap
from onceward.core.options import refuse_unknown
from onceward.destinations.base import CURRENT, Outbound
from onceward.guarded.signature import ArgumentFields, Arguments, takes_self

F = TypeVar("F", bound=Callable[..., Any])
Errors = type[BaseException] | tuple[type[BaseException], ...]


@dataclass(frozen=True, eq=False)
class Once:
    """What `@once` was told about one function."""

    function: Callable[..., Any]
    name: str
    identity: Collection[str]
    wording: Collection[str]
    scope: str | Callable[..., str]
    probe: Callable[..., Any] | None
    rejected: tuple[type[Exception], ...]
    not_sent: tuple[type[Exception], ...]
    cutover: float
    options: DestinationOptions
    limits: TypeOptions

    @cached_property
    def shape(self) -> ArgumentFields:
        return ArgumentFields(self.function, self.name, self.identity, self.wording, self.limits)

    def call(
        self, function: Callable[..., Any], owner: object, arguments: Arguments
    ) -> Callable[[], Any]:
        """The activity, its probe or its scope, with these arguments."""
        args, kwargs = self.shape.unbind(arguments)
        if takes_self(function):
            args = [owner, *args]
        return partial(function, *args, **kwargs)

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[object, Arguments]:
        """A call's `self`, or None, and its other arguments."""
        if takes_self(self.function):
            return args[0], self.shape.bind(args[1:], kwargs)
        return None, self.shape.bind(args, kwargs)

    def intent(self, owner: object, arguments: Arguments) -> Intent:
        scope = self.call(self.scope, owner, arguments)() if callable(self.scope) else self.scope
        return self.shape.intent(arguments, scope)


class Runner(Protocol):
    def run(self, spec: Once, owner: object, arguments: Arguments) -> Coroutine[Any, Any, Any]: ...
    def run_here(self, spec: Once, owner: object, arguments: Arguments) -> Any: ...


RUNNER: ContextVar[Runner | None] = ContextVar("runner", default=None)


def once(
    name: str,
    *,
    identity: Collection[str],
    scope: str | Callable[..., str],
    probe: Callable[..., Any] | None,
    wording: Collection[str] = (),
    rejected: Errors = (),
    not_sent: Errors = (),
    cutover: Duration | None = "24h",
    approval: bool | Approval = False,
    budgets: Sequence[Budget] = (),
    rate_cap: RateCap | None = None,
    expires_after: Duration | None = None,
    **options: Unpack[DestinationOptions],
) -> Callable[[F], F]:
    """Make an activity happen once for each identity. Put it beneath `@activity.defn`.

    `probe` takes the activity's arguments and returns a list of its results, or is None if the
    destination can't be asked. An exception in `rejected` or `not_sent` proves that nothing
    happened; any other leaves the send in doubt. See docs/guides/once.md.
    """
    if not workflow.unsafe.in_sandbox():  # It was checked when the worker imported it.
        _, *keywords, _ = inspect.signature(once).parameters
        refuse_unknown(options, [*keywords, *DestinationOptions.__annotations__])
        declare(probes=probe is not None, **options)
    try:
        if not callable(scope):
            clean_name("scope", scope)
    except InvalidEffect as error:
        raise ConfigError(f"{name}: {error}") from None
    if not (probe is None or callable(probe)):
        raise ConfigError(f"{name}: probe must be a function, or None")
    cutover_seconds = _cutover_seconds(cutover)
    rejected_classes = _exception_classes(name, rejected)
    not_sent_classes = _exception_classes(name, not_sent)

    def decorate(function: F) -> F:
        if hasattr(function, "__temporal_activity_definition"):
            raise ConfigError(f"{name}: put @once beneath @activity.defn, or it is never run")
        spec = Once(
            function=function,
            name=name,
            identity=_field_names(identity),
            wording=_field_names(wording),
            scope=scope,
            probe=probe,
            rejected=rejected_classes,
            not_sent=not_sent_classes,
            cutover=cutover_seconds,
            options=options,
            limits=TypeOptions(
                approval=approval, budgets=budgets, rate_cap=rate_cap, expires_after=expires_after
            ),
        )
        if not workflow.unsafe.in_sandbox():
            with suppress(NameError):  # An annotation may name a class that comes later.
                _ = spec.shape

        @wraps(function)
        async def guarded(*args: Any, **kwargs: Any) -> Any:
            if _in_a_worker():
                return await _runner(spec).run(spec, *spec.split(args, kwargs))
            with _unguarded(spec, args, kwargs):
                return await function(*args, **kwargs)

        @wraps(function)
        def guarded_sync(*args: Any, **kwargs: Any) -> Any:
            if _in_a_worker():
                return _runner(spec).run_here(spec, *spec.split(args, kwargs))
            with _unguarded(spec, args, kwargs):
                return function(*args, **kwargs)

        wrapper = guarded if inspect.iscoroutinefunction(function) else guarded_sync
        wrapper.__dict__["__once__"] = spec
        return cast(F, wrapper)

    return decorate


def spec_of(function: object) -> Once | None:
    """Of a function, a method, or an object that is called."""
    method = getattr(function, "__call__", None)  # noqa: B004
    found: Once | None = getattr(function, "__once__", None) or getattr(method, "__once__", None)
    return found


def _cutover_seconds(cutover: Duration | None) -> float:
    if cutover is None or cutover in (0, timedelta(0)):
        return 0
    return seconds("cutover", cutover)


def _field_names(given: Collection[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _exception_classes(name: str, given: Any) -> tuple[type[Exception], ...]:
    errors = tuple(given) if isinstance(given, tuple | list | set) else (given,)
    if not all(isinstance(each, type) and issubclass(each, Exception) for each in errors):
        raise ConfigError(f"{name}: rejected and not_sent take classes of exceptions")
    return errors


def _in_a_worker() -> bool:
    """Unit tests use Temporal's `ActivityEnvironment`, whose token no server gives."""
    return activity.in_activity() and activity.info().task_token != b"test"


def _runner(spec: Once) -> Runner:
    if (runner := RUNNER.get()) is None:
        raise ConfigError(
            f"{spec.name} was not sent: this worker lacks the Onceward plugin, or runs its "
            "activities in other processes. Pass plugins=[Onceward(...)] to Client.connect."
        )
    return runner


@contextmanager
def _unguarded(spec: Once, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """In a unit test the function is called as it is, and may still ask for `current()`."""

    def outbound() -> Outbound:
        intent = spec.intent(*spec.split(args, kwargs))
        stamp = stamp_of(
            reference_of(intent.subject.effect_id), spec.options.get("reference_style")
        )
        return Outbound(
            intent.subject, stamp, spec.shape.model, intent.payload, time.monotonic() + 60
        )

    token = CURRENT.set(outbound)
    try:
        yield
    finally:
        CURRENT.reset(token)
