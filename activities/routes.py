"""Which destination serves which effect type."""

from collections.abc import Iterator, Mapping
from typing import Any

from onceward.core import values
from onceward.core.errors import ConfigError, InvalidEffect
from onceward.core.messages import Request
from onceward.core.model.effects import Effect, Intent, Route, intent_of, type_of
from onceward.destinations.base import Destination


class Routes:
    def __init__(self, routes: Mapping[type[Effect], Destination]) -> None:
        self._routes: dict[str, Route] = {}
        self.destinations: dict[str, Destination] = {}
        for model, destination in routes.items():
            self.add(model, destination)

    def add(self, model: type[Effect], destination: Destination) -> None:
        declared = type_of(model)
        if not isinstance(destination, Destination):
            raise ConfigError(
                f"{declared.name} needs a Destination; wrap a function in FunctionDestination"
            )
        if declared.name in self._routes:
            raise ConfigError(f"two effect types are named {declared.name}")
        if self.destinations.setdefault(destination.name, destination) is not destination:
            raise ConfigError(f"two destinations are named {destination.name}")
        progress, probes = destination.declaration.progress, destination.declaration.probes
        if progress and not (probes or progress.url or destination.has_webhook):
            raise ConfigError(
                f"progress: {destination.name} has nothing to follow it by; give it a probe, a "
                "webhook, or progress.url"
            )
        destination.check(model)
        self._routes[declared.name] = Route(
            declared, destination.name, destination.declaration, destination.quotes
        )

    def __iter__(self) -> Iterator[Route]:
        return iter(self._routes.values())

    def __getitem__(self, effect_type: str) -> Route:
        if effect_type not in self._routes:
            known = ", ".join(self._routes) or "none"
            raise InvalidEffect("type", f"{effect_type[:80]!r} is not declared (known: {known})")
        return self._routes[effect_type]

    @property
    def names(self) -> list[str]:
        return list(self._routes)

    def get(self, effect_type: str) -> Route | None:
        return self._routes.get(effect_type)

    def intent(self, effect_type: str, scope: object, fields: Mapping[str, Any]) -> Intent:
        """Validate an untrusted request against the host's own declaration."""
        return intent_of(self[effect_type].effect_type.model.from_fields(fields), scope)

    def read(self, request: Request) -> Intent:
        fields = values.parse_object("fields", request.payload)
        return self.intent(request.effect_type, request.scope, fields)
