"""A function's arguments as an effect's fields, and back."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Address
from pathlib import PurePath
from types import new_class
from typing import Annotated, Any, NamedTuple, get_type_hints

from pydantic import AnyUrl, BaseModel, Field, PydanticUserError, TypeAdapter
from pydantic_core import PydanticUndefined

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
from onceward.core.values import MAX_FIELDS_BYTES, MAX_NESTING

Arguments = dict[str, Any]
"""By parameter, without `self`."""

_ANY: TypeAdapter[Any] = TypeAdapter(Any)
_NO_DEFAULT: Any = inspect.Parameter.empty


class _Field(NamedTuple):
    hint: Any
    default: Any
    exact: bool


def takes_self(function: Callable[..., Any]) -> bool:
    return next(iter(inspect.signature(function).parameters), None) in ("self", "cls")


class ArgumentFields:
    """The effect type of a function. Its fields are the parameters or, where the only parameter is
    a dataclass or a pydantic model, that one's attributes."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        identity: Collection[str],
        wording: Collection[str],
        limits: TypeOptions | None = None,
    ) -> None:
        self.name, self.returns = name, get_type_hints(function).get("return", Any)
        parameters = [*inspect.signature(function).parameters.values()]
        self.parameters = parameters[1:] if takes_self(function) else parameters
        if any(it.kind in (it.VAR_POSITIONAL, it.VAR_KEYWORD) for it in self.parameters):
            raise ConfigError(f"{name}: *args and **kwargs name no fields; list the parameters")
        fields = _annotated_fields(function, {it.name: it.default for it in self.parameters})
        try:
            self._adapters = {key: TypeAdapter(field.hint) for key, field in fields.items()}
        except PydanticUserError:
            raise ConfigError(
                f"{name}: its arguments must be types that pydantic can read from JSON"
            ) from None
        self._holder: str | None = None
        """The only parameter, if its attributes are the fields."""
        if len(fields) == 1:
            [(only, field)] = fields.items()
            if only not in identity and (attributes := _attributes(field.hint)):
                self._holder, fields = only, attributes
        self.model = _model(name, fields, _roles(name, fields, identity, wording), limits or {})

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
        if self._holder:
            given = arguments[self._holder]
            arguments = {field: getattr(given, field) for field in type_of(self.model).roles}
        fields = _mapped(_storable, _ANY.dump_python(arguments))
        return intent_of(self.model.from_fields(fields), scope)

    def arguments(self, fields: Mapping[str, Any]) -> Arguments:
        """From the ledger's payload, for a probe or a send whose caller has gone."""
        fields = _mapped(_as_given, fields)
        given = {self._holder: fields} if self._holder else fields
        arguments: Arguments = {}
        for it in self.parameters:
            if it.name in given or it.default is _NO_DEFAULT:
                read = self._adapters[it.name].validate_python
                arguments[it.name] = read(given[it.name], by_name=True, strict=False)
            else:
                arguments[it.name] = it.default
        return arguments

    def withholding(self, arguments: Arguments, withheld: Mapping[str, object]) -> Arguments:
        if not self._holder:
            return {**arguments, **withheld}
        for field, stand_in in withheld.items():
            object.__setattr__(arguments[self._holder], field, stand_in)
        return arguments


def _mapped(change: Callable[[Any], Any], fields: Any) -> Any:
    """What is past a limit on fields is left as it is, to be refused."""
    room = MAX_FIELDS_BYTES // 2

    def mapped(value: Any, depth: int) -> Any:
        nonlocal room
        if not isinstance(value, list | tuple | Mapping):
            return change(value)
        room -= len(value)
        if room < 0 or depth > MAX_NESTING:
            return value
        if isinstance(value, Mapping):
            return {
                str(key) if type(key) is int else key: mapped(each, depth + 1)
                for key, each in value.items()
            }
        return [mapped(each, depth + 1) for each in value]

    return mapped(fields, 0)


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


def _annotated_fields(annotated: Any, defaults: Mapping[str, Any]) -> dict[str, _Field]:
    """A function's parameters, or a dataclass's attributes."""
    hints, marked = get_type_hints(annotated), get_type_hints(annotated, include_extras=True)
    return {
        key: _Field(
            hints.get(key, Any), default, "exact" in getattr(marked.get(key), "__metadata__", ())
        )
        for key, default in defaults.items()
    }


def _attributes(hint: Any) -> dict[str, _Field]:
    """Those of a pydantic model or a dataclass. Any other type has none."""
    if isinstance(hint, type) and issubclass(hint, BaseModel):
        return {
            key: _Field(
                it.annotation, _default(it.default, it.default_factory), "exact" in it.metadata
            )
            for key, it in hint.model_fields.items()
        }
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        fields = dataclasses.fields(hint)
        return _annotated_fields(
            hint, {it.name: _default(it.default, it.default_factory) for it in fields}
        )
    return {}


def _default(value: Any, factory: Any) -> Any:
    """Other factories, such as a clock, give no one value."""
    if factory in (list, dict, set, tuple, str):
        return factory()
    if callable(factory) or value is dataclasses.MISSING or value is PydanticUndefined:
        return _NO_DEFAULT
    return value


def _roles(
    name: str, fields: Collection[str], identity: Collection[str], wording: Collection[str]
) -> dict[str, Role]:
    roles = dict.fromkeys(fields, Role.MATERIAL)
    for role, keys in ((Role.IDENTITY, identity), (Role.WORDING, wording)):
        for key in keys:
            if key not in roles:
                raise ConfigError(f"{name}: {role.value}: {key} is not one of {', '.join(roles)}")
            if roles[key] is not Role.MATERIAL:
                raise ConfigError(f"{name}: {role.value}: {key} is named twice")
            roles[key] = role
    return roles


def _model(
    name: str, fields: Mapping[str, _Field], roles: Mapping[str, Role], limits: TypeOptions
) -> type[Effect]:
    """Its fields take any value: the program works today, whatever its annotations say."""
    namespace: dict[str, Any] = {"__module__": __name__, "__annotations__": {}}
    for index, (key, field) in enumerate(fields.items()):
        marks = (roles[key], "exact") if field.exact else (roles[key],)
        needed = field.default is _NO_DEFAULT or roles[key] is Role.IDENTITY
        namespace["__annotations__"][f"field_{index}"] = Annotated[Any, *marks]
        namespace[f"field_{index}"] = Field(... if needed else field.default, alias=key)
    model: type[Effect] = new_class(
        "Guarded", (Effect,), {"name": name, **limits}, lambda body: body.update(namespace)
    )
    kinds = {key: frozenset(kinds_of(field.hint) - {type(None)}) for key, field in fields.items()}
    model.__effect_type__ = dataclasses.replace(type_of(model), kinds=kinds)
    return model
