"""A function's arguments as an effect's fields, and back."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Address
from pathlib import PurePath
from types import new_class
from typing import Annotated, Any, get_type_hints

from pydantic import AnyUrl, BaseModel, Field, PydanticUserError, TypeAdapter

from onceward.core.errors import ConfigError
from onceward.core.model.effects import (
    Effect,
    Intent,
    Role,
    TypeOptions,
    intent_of,
    kinds_of,
    type_of,
)

Arguments = dict[str, Any]
"""By parameter, without `self`."""

_ANY: TypeAdapter[Any] = TypeAdapter(Any)
_NONE: Any = inspect.Parameter.empty


def takes_self(function: Callable[..., Any]) -> bool:
    return next(iter(inspect.signature(function).parameters), None) in ("self", "cls")


class Shape:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        identity: Collection[str],
        wording: Collection[str],
        limits: TypeOptions | None = None,
    ) -> None:
        self.name, hints = name, get_type_hints(function)
        self.parameters = [*inspect.signature(function).parameters.values()][takes_self(function) :]
        if any(it.kind in (it.VAR_POSITIONAL, it.VAR_KEYWORD) for it in self.parameters):
            raise ConfigError(f"{name}: *args and **kwargs name no fields; list the parameters")
        fields = {it.name: (hints.get(it.name, Any), it.default) for it in self.parameters}
        try:
            self._adapters = {field: TypeAdapter(hint) for field, (hint, _) in fields.items()}
        except PydanticUserError:
            raise ConfigError(
                f"{name}: its arguments must be types that pydantic can read from JSON"
            ) from None
        self.returns = hints.get("return", Any)
        [(only, (hint, _)), *others] = fields.items() or [("", (Any, _NONE))]
        inner = None if others or only in identity else _attributes(hint)
        self._whole = only if inner else None
        self.model = _model(name, inner or fields, identity, wording, limits or {})
        marked = _exact(hint if inner else function)
        self.model.__effect_type__ = dataclasses.replace(type_of(self.model), exact=marked)

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        bound = inspect.Signature(self.parameters).bind(*args, **kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)

    def unbind(self, arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
        named = {
            it.name: arguments[it.name] for it in self.parameters if it.kind is it.KEYWORD_ONLY
        }
        return [arguments[it.name] for it in self.parameters if it.name not in named], named

    def intent(self, arguments: Arguments, scope: str) -> Intent:
        if self._whole:
            given = arguments[self._whole]
            arguments = {field: getattr(given, field) for field in type_of(self.model).roles}
        fields = _mapped(_storable, _ANY.dump_python(arguments))
        return intent_of(self.model.from_fields(fields), scope)

    def arguments(self, fields: Mapping[str, Any]) -> Arguments:
        """From the ledger's payload, for a probe or a send whose caller has gone."""
        fields = _mapped(_as_given, fields)
        given = {self._whole: fields} if self._whole else fields
        return {
            it.name: self._adapters[it.name].validate_python(
                given[it.name], by_name=True, strict=False
            )
            if it.name in given or it.default is _NONE
            else it.default
            for it in self.parameters
        }

    def withholding(self, arguments: Arguments, withheld: Mapping[str, object]) -> Arguments:
        if not self._whole:
            return {**arguments, **withheld}
        for field, stand_in in withheld.items():
            object.__setattr__(arguments[self._whole], field, stand_in)
        return arguments


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            str(key) if type(key) is int else key: _mapped(change, each)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [_mapped(change, each) for each in value]
    return change(value)


def _storable(value: object) -> object:
    """Text for what pydantic reads back from text. The rest is stored, or refused by name."""
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    return str(value) if isinstance(value, AnyUrl | PurePath | IPv4Address | IPv6Address) else value


def _as_given(value: object) -> object:
    """The ledger reads fractions as decimals, and a plain `dict` had floats."""
    if isinstance(value, Decimal) and Decimal(repr(float(value))).as_tuple() == value.as_tuple():
        return float(value)
    return value


def _attributes(hint: Any) -> dict[str, tuple[Any, Any]] | None:
    if isinstance(hint, type) and issubclass(hint, BaseModel):
        described = hint.model_fields.items()
        return {
            k: (
                it.annotation,
                _NONE if it.is_required() else _default(it.default, it.default_factory),
            )
            for k, it in described
        }
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        hints, missing = get_type_hints(hint), dataclasses.MISSING
        return {
            it.name: (
                hints[it.name],
                _default(_NONE if it.default is missing else it.default, it.default_factory),
            )
            for it in dataclasses.fields(hint)
        }
    return None


def _exact(annotated: Any) -> frozenset[str]:
    """Of a function's parameters, or a class's attributes."""
    if isinstance(annotated, type) and issubclass(annotated, BaseModel):
        marks = {field: info.metadata for field, info in annotated.model_fields.items()}
    else:
        hints = get_type_hints(annotated, include_extras=True)
        marks = {field: getattr(hint, "__metadata__", []) for field, hint in hints.items()}
    return frozenset(field for field in marks if "exact" in marks[field])


def _default(value: Any, factory: Any) -> Any:
    """Other factories, such as a clock, give no one value."""
    if factory in (list, dict, set, tuple, str):
        return factory()
    return _NONE if callable(factory) else value


def _model(
    name: str,
    fields: Mapping[str, tuple[Any, Any]],
    identity: Collection[str],
    wording: Collection[str],
    limits: TypeOptions,
) -> type[Effect]:
    """Its fields take any value: the program works today, whatever its annotations say."""
    roles = dict.fromkeys(fields, Role.MATERIAL)
    for role, names in ((Role.IDENTITY, identity), (Role.WORDING, wording)):
        for field in names:
            if roles.get(field) is not Role.MATERIAL:
                problem = (
                    "is named twice" if field in roles else f"is not one of {', '.join(roles)}"
                )
                raise ConfigError(f"{name}: {role.value}: {field} {problem}")
            roles[field] = role
    namespace: dict[str, Any] = {"__module__": __name__, "__annotations__": {}}
    for index, (field, (_, default)) in enumerate(fields.items()):
        needed = default is _NONE or roles[field] is Role.IDENTITY
        namespace["__annotations__"][f"field_{index}"] = Annotated[Any, roles[field]]
        namespace[f"field_{index}"] = Field(... if needed else default, alias=field)
    model: type[Effect] = new_class(
        "Guarded", (Effect,), {"name": name, **limits}, lambda body: body.update(namespace)
    )
    kinds = {field: frozenset(kinds_of(hint) - {type(None)}) for field, (hint, _) in fields.items()}
    model.__effect_type__ = dataclasses.replace(type_of(model), kinds=kinds)
    return model
