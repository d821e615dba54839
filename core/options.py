"""Options, checked by pydantic alike in Python and in TOML. A mistake names its key and its cure.

An option is declared once, as an annotated key of a `TypedDict` or field of a dataclass. Type
checkers read that class. `model_of` makes the pydantic model from it, which checks constructors'
arguments and the configuration file, and gives the file's JSON Schema.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cache
from typing import (
    Annotated,
    Any,
    Protocol,
    Required,
    TypeVar,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

import pydantic
from pydantic import (
    AfterValidator,
    Field,
    GetPydanticSchema,
    Strict,
    ValidationError,
    ValidationInfo,
    WrapValidator,
)

from onceward.core.errors import ConfigError

T = TypeVar("T")
Validate = Callable[[object], Any]


class Mistake(ConfigError, ValueError):
    """A path of keys, and then a problem that quotes no secret value.

    It is a `ValueError` so that pydantic, and then `within`, add the keys that lead to it.
    """

    def __init__(self, *path_and_problem: str) -> None:
        super().__init__(*path_and_problem)
        *self.path, self.problem = path_and_problem

    def __str__(self) -> str:
        keys = (
            key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else json.dumps(key) for key in self.path
        )
        return f"{'.'.join(keys)}: {self.problem}" if self.path else self.problem


@contextmanager
def within(*path: str) -> Iterator[None]:
    """Raise whatever is wrong with these options as a `Mistake` under this path."""
    try:
        yield
    except ValidationError as invalid:
        raise Mistake(*path, *_path_and_problem(invalid)) from None
    except Mistake as mistake:
        raise Mistake(*path, *mistake.path, mistake.problem) from None
    except ConfigError as error:
        raise Mistake(*path, str(error)) from None


# By pydantic's error code. Its own wording is Python's, and would puzzle the author of a file.
_WANTED = {
    "string_type": "text in quotes",
    "int_type": "a whole number, without quotes",
    "bool_type": "true or false, without quotes",
    "list_type": "a list",
    "dict_type": "a table, such as {{ key = value }}",
    "model_type": "a table, such as {{ key = value }}",
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le}",
    "enum": "{expected}",
    "literal_error": "{expected}",
}


def _path_and_problem(invalid: ValidationError) -> list[str]:
    first = invalid.errors()[0]
    path, details = [str(key) for key in first["loc"]], first.get("ctx", {})
    if isinstance(cause := details.get("error"), Mistake):
        return [*path, *cause.path, cause.problem]
    if wanted := _WANTED.get(first["type"]):
        return [*path, "must be " + wanted.format_map(details).replace("'", '"')]
    return [*path, str(cause or first["msg"])]


def suggest(given: str, known: Iterable[str]) -> str:
    choices = list(known)
    if close := get_close_matches(given, choices, 1):
        return f"did you mean {close[0]}?"
    return f"use one of {', '.join(choices)}" if choices else "declare it first"


def refuse_unknown(keys: Iterable[str], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            raise Mistake(str(key), f"unknown key; {suggest(str(key), known)}")


class Table(pydantic.BaseModel, extra="forbid", strict=True, defer_build=True):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: object) -> object:
        """Unknown keys come first: a typo explains a missing key."""
        if isinstance(data, dict):
            refuse_unknown(data, cls.model_fields)
            for key, field in cls.model_fields.items():
                if field.is_required() and key not in data:
                    raise Mistake(key, f"is missing; add it. {field.description}")
        return data

    def written(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in self.model_fields_set}


def option(default: object, description: str) -> Any:
    return Field(default, description=description, validate_default=True)


def required(description: str) -> Any:
    return Field(description=description)


def optional(description: str) -> Any:
    """A key of a `Table` that reads as None unless it is written."""
    return Field(default_factory=lambda: None, description=description)


@cache
def model_of(declared: type, without: tuple[str, ...] = ()) -> type[Table]:
    """The pydantic model of a `TypedDict` or a dataclass."""
    fields: dict[str, Any] = {}
    for key, hint in get_type_hints(declared, include_extras=True).items():
        if key in without:
            continue
        if dataclasses.is_dataclass(declared):
            fields[key] = (hint, getattr(declared, key, ...))
        else:
            fields[key] = get_args(hint)[0] if get_origin(hint) is Required else hint
    return pydantic.create_model(
        declared.__name__, __base__=Table, __doc__=declared.__doc__, **fields
    )


def checked(declared: type[T], given: Mapping[str, object]) -> T:
    """Every option of a `TypedDict`, validated, with the defaults filled in."""
    with within():
        return cast(T, dict(model_of(cast(type, declared)).model_validate(given)))


def check_fields(instance: object) -> None:
    """For the `__post_init__` of a frozen dataclass of options."""
    vars(instance).update(checked(type(instance), vars(instance)))  # type: ignore[call-overload]


def checked_as(annotation: object) -> GetPydanticSchema:
    """In `Annotated`: pydantic goes by this annotation, and type checkers by the first."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(annotation))


def instance_or_table(declared: type) -> GetPydanticSchema:
    """An instance of a dataclass of options, a table of its fields, or None."""

    def build(given: object, validate: Validate) -> object:
        if given is None or isinstance(given, declared):
            return given
        return declared(**validate(given).written())

    return checked_as(Annotated[model_of(declared), WrapValidator(build)])


def list_of(item: Any, wanted: str) -> GetPydanticSchema:
    """A list, tuple or set, with one sentence for whatever is wrong with it or with its items."""

    def check(given: object, validate: Validate) -> object:
        try:
            return validate(given)
        except ValidationError as error:
            if error.errors()[0]["type"] == "value_error":
                raise
            raise ValueError(f"must be {wanted}") from None

    return checked_as(Annotated[list[item], Strict(False), WrapValidator(check)])


class Variables(Protocol):
    """Fills in `${NAME}`. A file is validated with this as its context, and Python with none."""

    def in_text(self, text: str) -> str: ...
    def in_url(self, url: str) -> str: ...
    def in_template(self, template: Any) -> Any: ...


def _text(text: str, info: "ValidationInfo[Variables | None]") -> str:
    return info.context.in_text(text) if info.context else text


def _url(url: str, info: "ValidationInfo[Variables | None]") -> str:
    return info.context.in_url(url) if info.context else url


def _template(template: Any, validate: Validate, info: "ValidationInfo[Variables | None]") -> Any:
    validate(template)  # The copy that this returns would lack the variables' values.
    return info.context.in_template(template) if info.context else template


Expanded = Annotated[str, AfterValidator(_text)]
Url = Annotated[str, AfterValidator(_url)]
Templated = WrapValidator(_template)
