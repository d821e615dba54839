"""Tables of settings, alike in TOML and in Python. Every mistake names its key and its cure."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Annotated, Any
from urllib.parse import quote

import pydantic
from pydantic import AfterValidator, Field, ValidationError, ValidationInfo

from onceward.core.errors import ConfigError
from onceward.destinations.secrets import note_variable

# In place of pydantic's wording, which is Python's and not TOML's.
_WANTED = {
    "string_type": "text in quotes",
    "int_type": "a whole number, without quotes",
    "bool_type": "true or false, without quotes",
    "dict_type": "a table, such as { key = value }",
    "model_type": "a table, such as { key = value }",
}


class Mistake(ValueError):
    """A path of keys from the table in hand, and then a problem that quotes no secret value."""

    def __init__(self, *path_and_problem: str) -> None:
        *self.path, problem = path_and_problem
        super().__init__(problem)


def required(description: str) -> Any:
    return Field(description=description)


def optional(description: str) -> Any:
    """A key that is passed on only if it is written, so its default stays with its owner."""
    return Field(default_factory=lambda: None, description=description)


class Table(pydantic.BaseModel, extra="forbid", strict=True, defer_build=True):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _keys(cls, data: object) -> object:
        """Unknown keys come first: a typo explains a missing key."""
        if isinstance(data, dict):
            for key in data:
                if key not in cls.model_fields:
                    raise Mistake(key, f"unknown key; {suggest(key, cls.model_fields)}")
            for key, field in cls.model_fields.items():
                if field.is_required() and key not in data:
                    raise Mistake(key, f"is missing; add it. {field.description}")
        return data

    def written(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in self.model_fields_set}


def suggest(given: str, known: Iterable[str]) -> str:
    choices = list(known)
    if close := get_close_matches(given, choices, 1):
        return f"did you mean {close[0]}?"
    return f"use one of {', '.join(choices)}" if choices else "declare it first"


def shaped(wanted: str) -> pydantic.WrapValidator:
    """One sentence for whatever is wrong with a list or with its items."""

    def check(value: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(value)
        except ValidationError as error:
            if error.errors()[0]["type"] == "value_error":
                raise
            raise ValueError(f"must be {wanted}") from None

    return pydantic.WrapValidator(check)


@contextmanager
def within(*path: str) -> Iterator[None]:
    """Turn what goes wrong with one table into a `ConfigError` that starts with the dotted key."""
    try:
        yield
    except ValidationError as invalid:
        first = invalid.errors()[0]
        facts = first.get("ctx", {})
        cause = facts.get("error")
        wanted = _WANTED.get(first["type"]) or facts.get("expected", "").replace("'", '"')
        keys = [str(key) for key in first["loc"]]
        where = _dotted(*path, *keys, *getattr(cause, "path", ()))
        problem = cause or (f"must be {wanted}" if wanted else first["msg"])
        raise ConfigError(f"{where}: {problem}") from None
    except Mistake as mistake:
        raise ConfigError(f"{_dotted(*path, *mistake.path)}: {mistake}") from None
    except ConfigError as error:  # A constructor's, which starts with its option if it has one.
        joint = "." if re.match(r"[a-z_]+(\.[^ ]+)?: ", str(error)) else ": "
        raise ConfigError(f"{_dotted(*path)}{joint}{error}") from None


def _dotted(*path: str) -> str:
    return ".".join(
        key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else json.dumps(key) for key in path
    )


# `${NAME}` comes from the environment, and is a secret. A file is validated with a context: the
# names that its placeholders may have. Python's own arguments have none, and are taken as they are.
_VARIABLE = re.compile(r"\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")


class WithVariables(str):
    """A template as it is written, with the value of each `${NAME}` in it."""

    variables: dict[str, str]


def _value(name: str | None) -> str:
    if name is None:
        raise ValueError("write an environment variable as ${NAME}")
    if not (value := os.environ.get(name, "").strip()):
        raise ValueError(f"the environment variable {name} is unset or empty; set it")
    note_variable(value)
    return value


def _text(text: str, info: "ValidationInfo[Any]") -> str:
    return text if info.context is None else _VARIABLE.sub(lambda it: _value(it[1]), text)


def _url(text: str, info: "ValidationInfo[Any]") -> str:
    def expand(found: re.Match[str]) -> str:
        value = _value(found[1])
        if "?" in text[: found.start()]:
            return quote(value, safe="")
        # Read as a placeholder, part of the value would be quoted in an error.
        return value.replace("{", "%7B").replace("}", "%7D")

    return text if info.context is None else _VARIABLE.sub(expand, text)


def _template(template: Any, info: "ValidationInfo[Any]") -> Any:
    """Where `amount` is a field, "${amount}" is a dollar sign and that field."""
    match template:
        case str() if info.context is not None:
            if names := [it for it in _VARIABLE.findall(template) if it and it not in info.context]:
                template = WithVariables(template)
                template.variables = {name: _value(name) for name in names}
        case dict():
            return {key: _template(part, info) for key, part in template.items()}
        case list():
            return [_template(part, info) for part in template]
    return template


Expanded = Annotated[str, AfterValidator(_text)]
Url = Annotated[str, AfterValidator(_url)]
Templated = AfterValidator(_template)
Statuses = Annotated[list[int], shaped("a list of HTTP statuses, such as [401, 422]")]
