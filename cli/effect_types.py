"""What `--type` names: a declared type, or a function with `once`."""

import pkgutil
import sys
from contextlib import suppress
from pathlib import Path

from onceward import ConfigError, Effect
from onceward.activities.routes import Routes
from onceward.core.model.declaration import declare
from onceward.core.model.effects import Route, type_of
from onceward.core.model.identity import clean_name
from onceward.guarded.decorator import Once, spec_of
from onceward.service.config import load


def model_of(effect_type: str | None, scope: str, config: Path) -> tuple[type[Effect], Route]:
    """The type and where it is sent. "module:function" names an activity with `once`.

    A scope in which the type is never sent is refused: its rows would prevent no repeat.
    """
    scope = clean_name("scope", scope)
    if effect_type and ":" in effect_type and not _declared(effect_type, config):
        spec = _guarded(effect_type)
        if isinstance(spec.scope, str) and clean_name("scope", spec.scope) != scope:
            raise ConfigError(f"--scope: {effect_type} is guarded in {spec.scope}, not {scope}")
        return spec.shape.model, Route(type_of(spec.shape.model), spec.name, declare(probes=False))
    if effect_type and not config.exists():
        raise ConfigError(
            f"{config}: no such file. For a function with @once, write MODULE:FUNCTION"
        )
    loaded = load(config)
    model = loaded.model(effect_type)
    route = Routes(loaded.routes)[type_of(model).name]
    route.account(scope)
    return model, route


def _declared(name: str, config: Path) -> bool:
    """A declared type's name may hold a colon too."""
    with suppress(ConfigError):  # A function needs no configuration, nor the secrets that it names.
        return any(type_of(model).name == name for model in load(config).routes)
    return False


def _guarded(name: str) -> Once:
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"--type: {name} can't be imported from here: {error}") from None
    if (spec := spec_of(found)) is None:
        raise ConfigError(f"--type: {name} is not a function with @once")
    return spec
