"""The values that a field may take, in a form that travels with a tool."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from pydantic import GetJsonSchemaHandler
from pydantic_core import SchemaError, SchemaValidator, core_schema

from onceward.core import values
from onceward.core.model.limits import amount_of

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_TESTS = (operator.ge, operator.le, operator.gt, operator.lt)
_WORDS = ("at least", "at most", "more than", "less than")
# Letters and marks that show as nothing, besides control and format characters and odd spaces.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


@dataclass(frozen=True)
class Constraint:
    choices: list[Any] | None = None
    pattern: str | None = None
    minimum: str | None = None
    maximum: str | None = None
    above: str | None = None
    below: str | None = None
    numeric: bool = False
    """Whether a choice may be spelt in another way, as 10.00 for 10."""

    def __hash__(self) -> int:  # As an annotation it must have one.
        return hash(self.pattern)

    @classmethod
    def of(cls, schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> "Constraint":
        """What a JSON schema demands, unless it offers a choice of kinds."""
        options = [it for it in schema.get("anyOf", ()) if it.get("type") != "null"]
        if [it.get("type") for it in options] == ["number", "string"]:  # A decimal.
            options = options[:1]
        found = {**(options[0] if len(options) == 1 else {}), **schema}
        found = {**definitions.get(found.get("$ref", "").rpartition("/")[2], {}), **found}
        choices = [found["const"]] if "const" in found else found.get("enum")
        least, most, above, below = (str(found[key]) if key in found else None for key in _BOUNDS)
        return cls(choices, found.get("pattern"), least, most, above, below)

    @property
    def bounds(self) -> list[tuple[int, Decimal]]:
        given = enumerate((self.minimum, self.maximum, self.above, self.below))
        return [(which, Decimal(bound)) for which, bound in given if bound is not None]

    @property
    def range(self) -> str:
        return " and ".join(f"{_WORDS[which]} {bound}" for which, bound in self.bounds)

    def schema(self) -> dict[str, Any]:
        found = {"enum": self.choices, "pattern": self.pattern}
        bounds = {_BOUNDS[which]: values.plain(str(bound)) for which, bound in self.bounds}
        return {key: value for key, value in found.items() if value is not None} | bounds

    def __get_pydantic_json_schema__(self, inner: Any, handler: GetJsonSchemaHandler) -> Any:
        return {**handler(inner), **self.schema()}

    def problem(self, value: object) -> str | None:
        """Names the wanted form, so that a model can correct itself."""
        if (
            self.pattern
            and value is not None
            and not _matcher(self.pattern).isinstance_python(str(value))
        ):
            return f"must match {self.pattern}"
        number = amount_of(value)
        if self.choices is not None:
            spell = amount_of if self.numeric and number.is_finite() else _spelt
            if spell(value) not in map(spell, self.choices):
                listed = ("null" if it is None else str(it) for it in self.choices[:50])
                return f"must be one of {', '.join(listed)}" + ", ..." * (len(self.choices) > 50)
        if value is None:
            return None
        if not all(number.is_finite() and _TESTS[which](number, it) for which, it in self.bounds):
            return f"must be a number that is {self.range}"
        return None

    def checked(self, value: object) -> object:
        if problem := self.problem(value):
            raise ValueError(problem)
        return value


def invisible(text: str) -> str | None:
    """The first character that nobody could see, as its code point."""
    hidden = (it for it in text if not it.isprintable() or _BLANK.match(it))
    return next((f"U+{ord(it):04X}" for it in hidden), None)


def _spelt(value: object) -> str | None:
    return None if value is None else str(value)


@lru_cache(maxsize=256)
def _matcher(pattern: str) -> SchemaValidator:
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern))  # In linear time.
    except SchemaError:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="python-re"))
