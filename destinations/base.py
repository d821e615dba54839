"""The interface between the engine and a destination."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Unpack

from onceward.core import values
from onceward.core.answers import Absent, Answer, Indeterminate, Match, Present, Sighting
from onceward.core.declaration import Declaration, Terms, declare
from onceward.core.effects import Effect, type_of
from onceward.core.errors import ConfigError
from onceward.core.identity import Subject


@dataclass(frozen=True)
class Outbound:
    """One effect under one reference, as a send or a probe sees it."""

    subject: Subject
    reference: str
    """Stamp this on the request. It is also the idempotency key, and what a probe looks for."""
    model: type[Effect]
    payload: str
    deadline: float
    """On `clock`. Check `remaining` as late as you can before the first byte."""
    since: float = 0
    """For a probe: nothing was sent before this time (seconds since the epoch; 0 if unknown)."""
    clock: Callable[[], float] = time.monotonic

    @property
    def remaining(self) -> float:
        return self.deadline - self.clock()

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The fields exactly as first recorded. Fractions are `Decimal`."""
        fields: dict[str, Any] = values.loads(self.payload)
        return fields

    @cached_property
    def effect(self) -> Any:
        """The fields as an instance of the effect's class."""
        return self.model(**self.fields)

    @property
    def decimals(self) -> frozenset[str]:
        """The fields that are declared as decimals."""
        return type_of(self.model).decimals


class Destination(ABC):
    """Subclass this, or wrap a function with `FunctionDestination`."""

    def __init__(self, name: str, *, probes: bool, lists: bool = False, **terms: Unpack[Terms]):
        if not name or not name.isprintable():
            raise ConfigError(f"{name!r} is not a usable name for a destination")
        self.name = name
        self.lists = lists
        self.declaration: Declaration = declare(probes=probes, **terms)

    @abstractmethod
    async def send(self, outbound: Outbound) -> Answer:
        """Make exactly one wire attempt: no retry, no redirect. An exception is `Ambiguous`."""

    async def probe(self, outbound: Outbound) -> Sighting:
        """Find every object that carries the reference. An exception is `Indeterminate`."""
        return Indeterminate(f"{self.name} has no probe")

    async def list(self) -> Sequence[Match] | Indeterminate:
        """The recent objects, each with its reference if it has one, for the sweep."""
        return Indeterminate(f"{self.name} can't be listed")

    def check(self, model: type[Effect]) -> None:
        """Raise `ConfigError` if effects of this type can't be sent here."""
        return

    async def close(self) -> None:
        """Release connections. The destination may be used again afterwards."""
        return


def sighting_of(matches: Sequence[Match]) -> Sighting:
    """The result of a scan that was complete."""
    return Present(tuple(matches)) if matches else Absent()
