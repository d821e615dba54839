"""The configuration file. Its keys are listed in docs/configuration.md."""

import importlib
import sys
import tomllib
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from onceward.activities.routes import Routes
from onceward.core.effects import Effect
from onceward.core.errors import ConfigError
from onceward.destinations.base import Destination
from onceward.service.config_destinations import destination_of
from onceward.service.config_effects import effect_of
from onceward.service.config_tables import DURATION, TABLE, TEXT, Table, suggest

_INNER = ("fields", "rate_cap")


@dataclass(frozen=True)
class Config:
    routes: dict[type[Effect], Destination]
    destinations: dict[str, Destination]
    reconcile_every: float = 10
    sweep_every: float = 300


def load(path: Path) -> Config:
    """Read and check the file. A `ConfigError` names the file, the key and the cure."""
    try:
        root = Table("", tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=Decimal))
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
        return _config(root)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _config(root: Table) -> Config:
    root.read(dict.fromkeys(("effects", "destinations", "reconciler"), TABLE))
    destinations = _destinations(root.table("destinations"))
    periods = root.table("reconciler").read({"every": DURATION, "sweep_every": DURATION})
    return Config(
        _routes(root.table("effects"), destinations),
        destinations,
        periods.get("every", Config.reconcile_every),
        periods.get("sweep_every", Config.sweep_every),
    )


def _destinations(tables: Table) -> dict[str, Destination]:
    found: dict[str, Destination] = {}
    for name in tables.data:
        destination = destination_of(name, tables.table(name))
        if destination in found.values():
            raise tables.error(name, "another table names the same object; keep one")
        found[name] = destination
    return found


def _routes(tables: Table, destinations: dict[str, Destination]) -> dict[type[Effect], Destination]:
    if not tables.data:
        raise ConfigError('effects: none is declared; add a table like [effects."order.create"]')
    routes = {}
    for name in tables.data:
        table = tables.table(name)
        for key, inner in table.data.items():
            if isinstance(inner, dict) and "destination" not in table.data and key not in _INNER:
                raise table.error(key, f'a name with a dot needs quotes: [effects."{name}.{key}"]')
        model, target = effect_of(name, table), table.get("destination", TEXT)
        if target not in destinations:
            raise table.error(
                "destination", f"there is no destination {target}; {suggest(target, destinations)}"
            )
        routes[model] = destinations[target]
        with Table(Table("destinations", {}).key(target), {}).blamed():
            Routes({model: routes[model]})
    return routes
