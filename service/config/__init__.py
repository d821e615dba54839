"""The configuration file. Its keys are listed in docs/reference/configuration.md."""

import importlib
import sys
import tomllib
from dataclasses import dataclass
from decimal import Decimal
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from onceward import ConfigError, Destination
from onceward.activities.routes import Routes
from onceward.core.model.effects import Effect, type_of
from onceward.core.options import Mistake, Table, optional, suggest, within
from onceward.service.config import tables
from onceward.service.config.destinations import (
    DESTINATION_MODELS,
    UPSTREAM_MODEL,
    destination_of,
    upstream_of,
)
from onceward.service.config.effects import DeclaredTable, ImportedTable, effect_table
from onceward.service.config.tables import Duration
from onceward.service.config.webhooks import Webhook

if TYPE_CHECKING:
    from onceward.destinations.upstream import Upstream

AnyEffect = Annotated[dict[str, Any], tables.described_by(DeclaredTable, ImportedTable)]
AnyUpstream = Annotated[dict[str, Any], tables.described_by(UPSTREAM_MODEL)]
AnyDestination = Annotated[dict[str, Any], tables.described_by(*DESTINATION_MODELS.values())]


class ReconcilerTable(Table):
    every: Duration = Field(10, description="How often unsettled effects are looked at.")
    sweep_every: Duration = Field(300, description="How often each `sweep` is listed.")
    prune_after: Duration = optional("Settled effects of this age are shrunk to tombstones.")


class File(Table, title="onceward.toml"):
    """What Onceward may do, and where."""

    effects: dict[str, AnyEffect] = Field({}, description="The effect types, by name.")
    destinations: dict[str, AnyDestination] = Field({}, description="Where effects go, by name.")
    upstreams: dict[str, AnyUpstream] = Field({}, description="MCP servers, by name.")
    reconciler: ReconcilerTable = optional("The background pass that settles doubts.")


@dataclass(frozen=True)
class Config:
    routes: dict[type[Effect], Destination]
    destinations: dict[str, Destination]
    reconcile_every: float
    sweep_every: float
    prune_after: float | None
    webhooks: dict[str, Webhook]
    upstreams: dict[str, "Upstream"]

    def model(self, name: str | None, destination: str | None = None) -> type[Effect]:
        """The effect type of this name. With none, the only one, or the first for a destination."""
        if destination is not None and destination not in self.destinations:
            raise ConfigError(f"the destinations are: {', '.join(self.destinations)}")
        models = {
            type_of(m).name: m for m, to in self.routes.items() if destination in (None, to.name)
        }
        if not name and (destination or len(models) == 1):
            name = next(iter(models), None)
        if name is None or name not in models:
            raise ConfigError(
                f"--type: name one of {', '.join(models) or 'none, as none goes there'}"
            )
        return models[name]


def schema() -> dict[str, Any]:
    """The file's JSON Schema, for editors."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **File.model_json_schema()}


def write_new(path: Path, text: str | None = None) -> None:
    """With no text, the starter."""
    if path.exists():
        raise ConfigError(f"{path} exists already, and was left as it is")
    path.write_text(text or (files(__name__) / "starter.toml").read_text("utf-8"), "utf-8")


def load(path: Path) -> Config:
    """Read and check the file. A `ConfigError` names the file, the key and the cure."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=Decimal)
    except FileNotFoundError:
        raise ConfigError(f"{path}: no such file; `onceward init` writes one") from None
    except OSError as error:
        raise ConfigError(f"{path}: can't be read: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path}: is not UTF-8; save it in that encoding") from None
    except ValueError as error:
        raise ConfigError(f"{path}: is not valid TOML: {error}") from None
    # The folder stays on the path, since the user's modules may import each other lazily.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        return _config(document, Path(folder))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _config(document: dict[str, Any], folder: Path) -> Config:
    with within():
        file = File.model_validate(document)
    upstreams = {name: upstream_of(name, it, folder) for name, it in file.upstreams.items()}
    targets = _effect_types(file)
    destinations: dict[str, Destination] = {}
    webhooks: dict[str, Webhook] = {}
    for name, table in file.destinations.items():
        fields = {it for model, to in targets.items() if to == name for it in type_of(model).roles}
        destination, webhook = destination_of(name, table, upstreams, fields)
        if destination in destinations.values():
            raise Mistake("destinations", name, "another table names the same object; keep one")
        destinations[name] = destination
        if webhook:
            webhooks[name] = webhook
    if not (file.effects or upstreams):
        raise Mistake("effects", 'none is declared; add a table like [effects."order.create"]')
    for model, target in targets.items():
        with within("destinations", target):
            Routes({model: destinations[target]})  # It refuses a type that can't be sent there.
    reconciler = file.reconciler or ReconcilerTable.model_validate({})
    return Config(
        routes={model: destinations[target] for model, target in targets.items()},
        destinations=destinations,
        reconcile_every=reconciler.every,
        sweep_every=reconciler.sweep_every,
        prune_after=reconciler.prune_after,
        webhooks=webhooks,
        upstreams=upstreams,
    )


def _effect_types(file: File) -> dict[type[Effect], str]:
    """Each with the name of its destination."""
    targets = {}
    for name, table in file.effects.items():
        with within("effects", name):
            effect = effect_table(name, table)
            model, target = effect.build(name), effect.destination
            if target not in file.destinations:
                problem = f"there is no destination {target}; {suggest(target, file.destinations)}"
                raise Mistake("destination", problem)
        targets[model] = target
    return targets
