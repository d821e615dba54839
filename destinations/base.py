"""The interface between the engine and a destination."""

import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Unpack

from onceward.core import values
from onceward.core.errors import ConfigError
from onceward.core.model.answers import Absent, Answer, Indeterminate, Match, Present, ProbeResult
from onceward.core.model.declaration import Declaration, DestinationOptions, declare
from onceward.core.model.effects import Effect, type_of
from onceward.core.model.identity import Subject
from onceward.core.options import Mistake
from onceward.destinations.secrets import Made, Secrets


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
    withheld: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """Stand-ins for fields, to learn after a restore whether a probe depends on them."""
    destination_id: str | None = None
    """For a probe where `progress` has a `url`: read this one object, in place of a scan."""

    @property
    def scope(self) -> str:
        return self.subject.scope

    @property
    def effect_id(self) -> str:
        return self.subject.effect_id

    @property
    def remaining(self) -> float:
        return self.deadline - self.clock()

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The fields exactly as first recorded. Fractions are `Decimal`."""
        fields: dict[str, Any] = values.loads(self.payload)
        return fields | dict(self.withheld)

    @cached_property
    def effect(self) -> Any:
        """The fields as an instance of the effect's class."""
        effect = self.model(**values.loads(self.payload))
        if not self.withheld:
            return effect
        names = {info.alias or name: name for name, info in self.model.model_fields.items()}
        return effect.model_copy(update={names[key]: it for key, it in self.withheld.items()})

    @property
    def decimals(self) -> frozenset[str]:
        """The fields that are declared as decimals."""
        return type_of(self.model).decimals


CURRENT: ContextVar[Callable[[], Outbound] | None] = ContextVar("current", default=None)


def current() -> Outbound:
    """In a send or a probe function: its `reference`, `scope`, `effect_id` and `remaining`."""
    if (outbound := CURRENT.get()) is None:
        raise ConfigError("current() is for use inside a send or a probe")
    return outbound()


class Destination(ABC):
    """Subclass this, or wrap a function with `FunctionDestination`."""

    id_field: str | None = "id"
    """Where an object has its id, for reading webhooks."""
    watched = True
    """False for Onceward's own destinations, which know what they put on the wire."""
    quotes = True
    """False if its reasons are all in Onceward's words, so that no codec need cover them."""
    reads_by_id = False
    """Its probe honours `Outbound.destination_id`."""
    has_webhook = False
    declares_id = False
    """Its `id_field` was given, so `verify` expects an id."""
    _known_secrets = Secrets()
    """Onceward's own destinations put their credentials here."""

    def __init__(
        self, name: str, *, probes: bool, lists: bool = False, **options: Unpack[DestinationOptions]
    ):
        if not name or not name.isprintable():
            raise ConfigError(f"{name!r} is not a usable name for a destination")
        self.name = name
        self.lists = lists
        self.declaration: Declaration = declare(probes=probes, **options)
        if (progress := self.declaration.progress) and progress.url and not self.reads_by_id:
            raise Mistake("progress", "url", "is for HTTP destinations; this one needs a probe")

    @abstractmethod
    async def send(self, outbound: Outbound) -> Answer:
        """Make the effect happen, in one attempt. An exception is `Ambiguous`."""

    async def probe(self, outbound: Outbound) -> ProbeResult:
        """Find every object that carries the reference. An exception is `Indeterminate`."""
        return Indeterminate(f"{self.name} has no probe")

    async def list(self) -> Sequence[Match] | Indeterminate:
        """The recent objects, each with its reference if it has one, for the sweep."""
        return Indeterminate(f"{self.name} can't be listed")

    @property
    def looks_at(self) -> str:
        """Where in a reply the probe expects the reference, for `verify` to show."""
        return ""

    def check(self, model: type[Effect]) -> None:
        """Raise `ConfigError` if effects of this type can't be sent here."""
        return

    def without_secrets(self, made: Made) -> Made:
        """An object that a send made or a probe found, as it may be stored."""
        return self._known_secrets.scrub_object(made, self.declaration.progress)

    async def close(self) -> None:
        """Release connections. The destination may be used again afterwards."""
        return


def probe_result_of(matches: Sequence[Match]) -> ProbeResult:
    """The result of a scan that was complete."""
    return Present(tuple(matches)) if matches else Absent()


def check_field(
    model: type[Effect], field: str, kind: type, meaning: str, *, required: bool = True
) -> None:
    """For a ready-made destination, which sends certain fields."""
    declared = type_of(model)
    called = {str: "a string", int: "an integer", bool: "a boolean", dict: "an object"}[kind]
    if required and field not in declared.kinds:
        raise ConfigError(f"{declared.name} needs the field {field}: {called}, {meaning}")
    if required and field in declared.nullable:
        raise ConfigError(f"{declared.name}: {field} can't be optional; it is {called}, {meaning}")
    for each in declared.kinds.get(field, ()):
        # To Python a bool is an int, but `True` is no amount.
        if not (isinstance(each, type) and issubclass(each, kind)) or (each, kind) == (bool, int):
            raise ConfigError(f"{declared.name}: {field} must be {called}, {meaning}")
