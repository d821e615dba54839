"""Reading TOML tables so that every mistake names its key."""

import importlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from onceward.core.declaration import seconds
from onceward.core.errors import ConfigError


@dataclass(frozen=True)
class Shape:
    """What a value must look like. Errors never quote the value, which may be a secret."""

    wanted: str
    fits: Callable[[Any], bool]


def _list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is list and all(type(item) is kind for item in value)


def one_of(choices: Iterable[str]) -> Shape:
    listed = list(choices)
    return Shape(" or ".join(f'"{choice}"' for choice in listed), lambda value: value in listed)


TEXT = Shape("text in quotes", lambda value: type(value) is str)
INTEGER = Shape("a whole number, without quotes", lambda value: type(value) is int)
BOOLEAN = Shape("true or false, without quotes", lambda value: type(value) is bool)
TABLE = Shape("a table, such as { key = value }", lambda value: type(value) is dict)
NAMES = Shape('a list of field names, such as ["order_id"]', _list_of(str))
STATUSES = Shape("a list of HTTP statuses, such as [401, 422]", _list_of(int))
DURATION = Shape('a duration such as "30s"', lambda value: type(value) in (str, int, Decimal))


def suggest(given: str, known: Iterable[str]) -> str:
    choices = list(known)
    if close := get_close_matches(given, choices, 1):
        return f"did you mean {close[0]}?"
    return f"use one of {', '.join(choices)}" if choices else "declare it first"


@dataclass(frozen=True)
class Table:
    path: str
    data: Mapping[str, Any]

    def key(self, name: str) -> str:
        spelt = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name)
        return f"{self.path}.{spelt}" if self.path else spelt

    def error(self, name: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.key(name)}: {problem}")

    def get(self, name: str, shape: Shape) -> Any:
        if name not in self.data:
            raise self.error(name, f"is missing; add it as {shape.wanted}")
        value = self.data[name]
        if not shape.fits(value):
            raise self.error(name, f"must be {shape.wanted}")
        if shape is DURATION:
            return seconds(self.key(name), float(value) if isinstance(value, Decimal) else value)
        return value

    def read(self, shapes: Mapping[str, Shape], *required: str) -> dict[str, Any]:
        """The keys that are present. Unknown ones come first: a typo explains a missing key."""
        for name in self.data:
            if name not in shapes:
                raise self.error(name, f"unknown key; {suggest(name, shapes)}")
        return {name: self.get(name, shapes[name]) for name in (*required, *self.data)}

    def table(self, name: str) -> "Table":
        return Table(self.key(name), self.get(name, TABLE) if name in self.data else {})

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Place a constructor's error, which starts with the bare option if it concerns one."""
        try:
            yield
        except ConfigError as error:
            joint = "." if re.match(r"[a-z_.]+: ", str(error)) else ": "
            raise ConfigError(f"{self.path}{joint}{error}") from None

    def imported(self, name: str) -> object:
        module, _, attribute = self.get(name, TEXT).partition(":")
        if not module or not attribute:
            raise self.error(name, 'write it as "module:name"')
        try:
            found = importlib.import_module(module)
        except Exception as error:
            raise self.error(
                name,
                f"can't import {module} ({type(error).__name__}: {error}); "
                "it must be installed or beside this file, and run without error",
            ) from None
        if not hasattr(found, attribute):
            public = [each for each in vars(found) if not each.startswith("_")]
            raise self.error(name, f"{module} has no {attribute}; {suggest(attribute, public)}")
        return getattr(found, attribute)
