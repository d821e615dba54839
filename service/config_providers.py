"""Stripe and SMTP destinations from their tables."""

from collections.abc import Callable, Mapping
from typing import Any

from onceward.destinations.base import Destination
from onceward.destinations.smtp import Smtp, Tls
from onceward.destinations.stripe import StripeRefunds
from onceward.service.config_tables import BOOLEAN, DURATION, INTEGER, TEXT, Shape, Table, one_of

_STRIPE = {
    **dict.fromkeys(("api_key", "base_url", "account", "api_version"), TEXT),
    "full_refunds": BOOLEAN,
}
_SMTP = {
    **dict.fromkeys(("host", "sender", "ca_file", "username", "password"), TEXT),
    "port": INTEGER,
    "tls": one_of(Tls),
    "allow_plaintext_auth": BOOLEAN,
    "reply_timeout": DURATION,
}


def _options(table: Table, own: Mapping[str, Shape], *required: str) -> dict[str, Any]:
    # That module imports this one, for its table of kinds.
    from onceward.service.config_destinations import TERMS, Environment

    options = table.read({"kind": TEXT, **TERMS, **own}, *required)
    return {
        key: Environment().secret(table, key, value) if own.get(key) is TEXT else value
        for key, value in options.items()
        if key != "kind"
    }


def _stripe(name: str, table: Table) -> Destination:
    keyless = table.data.get("key_window") is False  # TOML has no null.
    options = _options(table, _STRIPE | ({"key_window": BOOLEAN} if keyless else {}), "api_key")
    if keyless:
        options["key_window"] = None
    with table.blamed():
        return StripeRefunds(name, **options)


def _smtp(name: str, table: Table) -> Destination:
    options = _options(table, _SMTP, "host", "sender")
    with table.blamed():
        return Smtp(name, **options)


PROVIDER_KINDS: dict[str, Callable[[str, Table], Destination]] = {"stripe": _stripe, "smtp": _smtp}
