"""Checking that an effect type has the fields that a ready-made destination sends."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from onceward.core.effects import Effect, type_of
from onceward.core.errors import ConfigError

_CALLED = {str: "a string", int: "an integer", bool: "a boolean", dict: "an object"}


def check_field(
    model: type[Effect], field: str, kind: type, meaning: str, *, required: bool = True
) -> None:
    name = type_of(model).name
    declared = {info.alias or key: info for key, info in model.model_fields.items()}
    wanted = f"{_CALLED[kind]}, {meaning}"
    if field not in declared:
        if required:
            raise ConfigError(f"{name} needs the field {field}: {wanted}")
        return
    kinds = _kinds(declared[field].annotation)
    if required and NoneType in kinds:
        raise ConfigError(f"{name}: {field} can't be optional; it is {wanted}")
    for each in kinds - {NoneType}:
        # To Python a bool is an int, but `True` is no amount.
        fits = isinstance(each, type) and issubclass(each, kind) and (each, kind) != (bool, int)
        if not fits:
            raise ConfigError(f"{name}: {field} must be {wanted}")


def _kinds(annotation: Any) -> set[Any]:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _kinds(parts[0])
    if origin is Literal:
        return {type(part) for part in parts}
    if origin in (Union, UnionType):
        return {kind for part in parts for kind in _kinds(part)}
    return {origin or annotation}
