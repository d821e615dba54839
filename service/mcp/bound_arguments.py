"""A conversation's bound fields, in the arguments of an upstream's own tools and prompts."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mcp import types


class BoundArguments:
    """An argument is named like a field if only case, `_` and `-` tell them apart."""

    def __init__(self, bind: Mapping[str, str]) -> None:
        self._values = {_plain(name): value for name, value in bind.items()}

    def __bool__(self) -> bool:
        return bool(self._values)

    def shown(self, tool: types.Tool) -> types.Tool:
        """The tool without its bound arguments."""
        schema = dict(tool.input_schema)
        if "properties" in schema:
            schema["properties"] = {k: it for k, it in schema["properties"].items() if self.free(k)}
        if "required" in schema:
            schema["required"] = [*filter(self.free, schema["required"])]
        return tool.model_copy(update={"input_schema": schema})

    def free(self, argument: str) -> bool:
        return _plain(argument) not in self._values

    def filled(
        self, given: dict[str, Any] | None, schema: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """A server may also take an argument that its schema leaves out."""
        declared = schema.get("properties", {})
        bound = {
            name: _typed(self._values[_plain(name)], declared.get(name))
            for name in (*declared, *schema.get("required", ()), *(given or ()))
            if not self.free(name)
        }
        return (given or {}) | bound if bound else given


def kinds_of(schema: Any) -> list[str]:
    """The JSON types that an argument's schema names."""
    options = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    named = [it.get("type", "object" * ("$ref" in it)) for it in options if isinstance(it, dict)]
    return [kind for each in named for kind in (each if isinstance(each, list) else [each]) if kind]


def _typed(text: str, schema: Any) -> object:
    """A binding is given as text. If it can't be of the wanted type, the server refuses it."""
    kinds = kinds_of(schema)
    if "string" in kinds or not kinds:
        return text
    if "array" in kinds and not text.startswith("["):
        return [_typed(text, schema.get("items"))]
    with suppress(ValueError):
        # A null would mean "any".
        return text if (parsed := json.loads(text)) is None else parsed
    return text


def _plain(name: str) -> str:
    return re.sub("[_-]", "", name).casefold()
