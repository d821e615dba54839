"""Destinations from `[destinations.NAME]` tables."""

import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, quote

from onceward.core import values
from onceward.core.errors import InvalidEffect
from onceward.destinations.base import Destination
from onceward.destinations.http import Decimals, Encoding, HttpDestination, Idempotency
from onceward.destinations.paging import PAGING_FORMS, Listing
from onceward.service.config_forges import FORGE_KINDS
from onceward.service.config_providers import PROVIDER_KINDS
from onceward.service.config_tables import (
    BOOLEAN,
    DURATION,
    INTEGER,
    STATUSES,
    TABLE,
    TEXT,
    Shape,
    Table,
    one_of,
)

TERMS = {
    **dict.fromkeys(
        ("send_timeout", "key_window", "settle_within", "watch_for", "probe_timeout"), DURATION
    ),
    "max_resends": INTEGER,
    "concurrency": INTEGER,
    "probe_first": BOOLEAN,
}
_HTTP = {
    **dict.fromkeys(
        ("kind", "url", "method", "wrap", "reference_field", "reference_header", "id_field"), TEXT
    ),
    **dict.fromkeys(("headers", "body", "idempotency", "probe", "sweep"), TABLE),
    **dict.fromkeys(("ok", "rejected", "not_sent"), STATUSES),
    "encoding": one_of(Encoding),
    "decimals": one_of(Decimals),
    "secrets": Shape(
        'a list such as ["${TOKEN}"]',
        lambda value: type(value) is list and all(map(TEXT.fits, value)),
    ),
    **TERMS,
}
_IDEMPOTENCY = {"window": DURATION, "header": TEXT, "conflicts": STATUSES}
_LISTING = {
    **dict.fromkeys(("url", "items", "reference_field", "id_field", "has_more"), TEXT),
    "next_page": Shape(PAGING_FORMS, TEXT.fits),
    "max_pages": INTEGER,
}
_VARIABLE = re.compile(r"\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")


class Environment:
    """Expands `${VAR}` for one destination, and remembers which values to hide."""

    def __init__(self) -> None:
        self.secrets: list[str] = []

    def secret(self, table: Table, key: str, text: str) -> str:
        def expand(found: re.Match[str]) -> str:
            self.secrets.append(value := _variable(table, key, found[1]))
            return value

        return _VARIABLE.sub(expand, text)

    def url(self, table: Table) -> str:
        def expand(found: re.Match[str]) -> str:
            value = _variable(table, "url", found[1])
            if "?" in found.string[: found.start()]:
                self.secrets.append(value)
                return quote(value, safe="")
            self.secrets += [part for _, part in parse_qsl(value.partition("?")[2])]
            # Read as a placeholder, part of the value would be quoted in an error.
            return value.replace("{", "%7B").replace("}", "%7D")

        return _VARIABLE.sub(expand, table.get("url", TEXT))


def _variable(table: Table, key: str, name: str | None) -> str:
    if name is None:
        raise table.error(key, "write an environment variable as ${NAME}")
    if not (value := os.environ.get(name, "").strip()):
        raise table.error(key, f"the environment variable {name} is unset or empty; set it")
    return value


def _http(name: str, table: Table) -> Destination:
    options, environment = table.read(_HTTP, "url"), Environment()
    del options["kind"]
    options["url"] = environment.url(table)
    headers = table.table("headers")
    options["headers"] = {
        key: environment.secret(headers, key, headers.get(key, TEXT)) for key in headers.data
    }
    listed = [environment.secret(table, "secrets", each) for each in options.pop("secrets", ())]
    try:
        values.check_value("body", options.get("body"))
    except InvalidEffect as error:
        raise table.error("body", f"a value in it {error.problem}") from None
    if "idempotency" in options:
        if "key_window" in options:
            raise table.error("key_window", "idempotency.window already says this; remove it")
        keys = table.table("idempotency").read(_IDEMPOTENCY, "window")
        options["idempotency"] = Idempotency(**keys)
    for key in ("probe", "sweep"):
        if key in options:
            options[key] = _listing(table.table(key), environment)
    with table.blamed():
        return HttpDestination(name, secrets=[*listed, *environment.secrets], **options)


def _listing(table: Table, environment: Environment) -> Listing:
    options: dict[str, Any] = table.read(_LISTING, "url", "next_page")
    options["url"] = environment.url(table)
    with table.blamed():
        return Listing(**options)


def _python(name: str, table: Table) -> Destination:
    table.read({"kind": TEXT, "object": TEXT}, "object")
    destination = table.imported("object")
    if not isinstance(destination, Destination):
        raise table.error("object", "must name a Destination instance, like a FunctionDestination")
    destination.name = name
    return destination


KINDS: dict[str, Callable[[str, Table], Destination]] = {"http": _http, "python": _python}
KINDS.update(FORGE_KINDS | PROVIDER_KINDS)


def destination_of(name: str, table: Table) -> Destination:
    return KINDS[table.get("kind", one_of(KINDS))](name, table)
