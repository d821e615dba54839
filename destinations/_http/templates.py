"""Putting an effect's fields into URLs and bodies, where they stay data, and reading replies."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any
from urllib.parse import quote, urlencode, urlsplit

from pydantic import AfterValidator

from onceward.core import values
from onceward.core.errors import InvalidEffect
from onceward.core.model.effects import EffectType
from onceward.core.options import Mistake, Templated, Url
from onceward.destinations.base import Outbound

BUILT_IN = frozenset({"reference", "scope", "effect_id"})
_PLACEHOLDER = re.compile(r"\{([^{}\s\"]+)\}")
_PLACEHOLDER_OR_VARIABLE = re.compile(rf"(\$?){_PLACEHOLDER.pattern}")
_MISSING = object()


class WithVariables(str):
    """A template as a file has it, with the value of each `${NAME}` in it."""

    variables: dict[str, str]


def placeholders(template: object) -> set[str]:
    match template:
        case WithVariables():
            found = _PLACEHOLDER_OR_VARIABLE.findall(template)
            return {name for sign, name in found if not (sign and name in template.variables)}
        case str():
            return set(_PLACEHOLDER.findall(template))
        case Mapping():
            return placeholders(list(template.values()))
        case list():
            return {name for part in template for name in placeholders(part)}
        case _:
            return set()


def check_placeholders(used: set[str], declared: EffectType) -> None:
    if unknown := used - declared.roles.keys() - BUILT_IN:
        raise Mistake(
            f"{{{min(unknown)}}} is not a field of {declared.name}; "
            f"use one of {', '.join([*declared.roles, *sorted(BUILT_IN)])}"
        )
    if clash := used & BUILT_IN & declared.roles.keys():
        raise Mistake(f"{{{min(clash)}}} is both built in and a field; rename the field")


def check_url(template: str) -> str:
    try:
        parts = urlsplit(template)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not template.isprintable():
        raise Mistake("must be a URL such as https://api.example.com/orders")
    if "{" in parts.netloc:
        raise Mistake("a field can't choose the host; put it in the path or query")
    if "@" in parts.netloc:
        raise Mistake("put credentials in a header, not in the URL")
    return template


def _check_body(body: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        values.check_value("body", body)
    except InvalidEffect as error:
        raise Mistake(f"a value in it {error.problem}") from None
    return body


HttpUrl = Annotated[Url, AfterValidator(check_url)]
Body = Annotated[Mapping[str, Any], AfterValidator(_check_body), Templated]
Text = Annotated[str, Templated]


def as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:f}" if isinstance(value, Decimal) else str(value)


def flattened(value: object) -> str:
    """For searching. Unlike `values.dumps`, it takes half an emoji."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def fields_of(outbound: Outbound, *, decimals_as_text: bool) -> dict[str, Any]:
    fields = dict(outbound.fields)
    if decimals_as_text:
        for field in outbound.decimals:
            if isinstance(fields.get(field), int | Decimal):
                fields[field] = as_text(fields[field])
    return fields


def built_in(outbound: Outbound) -> dict[str, str]:
    return {name: getattr(outbound, name) for name in BUILT_IN}


def id_at(made: Any, path: str) -> str | None:
    found = values.dig(made, path)
    return str(found) if type(found) in (str, int) and found != "" else None


def fill_url(template: str, known: Mapping[str, object]) -> str:
    def escape(found: re.Match[str]) -> str:
        text = quote(as_text(known.get(found[1], "")), safe="")
        # Clients resolve a bare dot segment, which would move the request to another path.
        return text.replace(".", "%2E") if text in (".", "..") else text

    return _PLACEHOLDER.sub(escape, template)


def fill_text(template: str, known: Mapping[str, object]) -> str:
    """In one pass, so that neither a field's value nor a variable's is read as a template."""
    variables = template.variables if isinstance(template, WithVariables) else {}

    def fill(found: re.Match[str]) -> str:
        sign, name = found.groups()
        if sign and name in variables:
            return variables[name]
        return sign + as_text(known.get(name, ""))

    return _PLACEHOLDER_OR_VARIABLE.sub(fill, template)


def fill_body(template: Any, known: Mapping[str, object]) -> Any:
    """A string that is one placeholder takes the field's own type, or is left out if unset."""
    match template:
        case str() if whole := _PLACEHOLDER.fullmatch(template):
            return known.get(whole[1], _MISSING)
        case str():
            return fill_text(template, known)
        case Mapping():
            filled = {key: fill_body(part, known) for key, part in template.items()}
            return {key: value for key, value in filled.items() if value is not _MISSING}
        case list():
            parts = (fill_body(part, known) for part in template)
            return [part for part in parts if part is not _MISSING]
        case _:
            return template


def leaves(table: Mapping[str, Any], parent: str = "") -> list[tuple[str, Any]]:
    """TOML reads a dotted key without quotes as a table within a table."""
    found = []
    for key, value in table.items():
        if isinstance(value, Mapping):
            found += leaves(value, f"{parent}{key}.")
        else:
            found.append((parent + key, value))
    return found


def with_value_at(body: Any, path: str, value: object) -> Any:
    """A copy of the body with a value at a dotted path."""
    key, _, rest = path.partition(".")
    if isinstance(body, list) and key.isdecimal() and int(key) < len(body):
        inner = with_value_at(body[int(key)], rest, value) if rest else value
        return [*body[: int(key)], inner, *body[int(key) + 1 :]]
    if not isinstance(body, dict | None):
        where = f"{key} can't be set inside a {type(body).__name__}"
        raise ValueError(f"the reference has no place in the body: {where}")
    body = body or {}
    return {**body, key: with_value_at(body.get(key), rest, value) if rest else value}


Encoder = Callable[[Any], tuple[dict[str, str], bytes]]


def as_json(body: Any) -> tuple[dict[str, str], bytes]:
    return {"Content-Type": "application/json"}, values.dumps(body).encode()


def as_form(body: Any) -> tuple[dict[str, str], bytes]:
    return {"Content-Type": "application/x-www-form-urlencoded"}, form_encode(body)


def form_encode(body: Mapping[str, object]) -> bytes:
    """Nested values go in brackets, as in `metadata[ref]=x` and `items[0][sku]=y`."""
    return urlencode([pair for key, value in body.items() for pair in _pairs(key, value)]).encode()


def _pairs(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _pairs(f"{name}[{key}]", item)
    elif value is not None:
        yield name, as_text(value)
