"""`[destinations.NAME.webhook]`: who signed an event, and which object it is about."""

import base64
import hmac
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

from onceward.core.errors import needs_extra
from onceward.core.model.answers import Match
from onceward.core.model.declaration import status_word
from onceward.core.model.identity import REFERENCE, stamp_pattern
from onceward.core.values import MAX_NAME, brief, dig, dig_all
from onceward.destinations.base import Destination
from onceward.destinations.stripe import STAMP, StripeRefunds
from onceward.destinations.tables import Expanded, Mistake, Table, optional, required

STRIPE_TOLERANCE = 300
"""Seconds for which Stripe's signature is good, so that an event can't be replayed later."""

Verifier = Callable[[bytes, Mapping[str, str]], bool]


class WebhookTable(Table):
    signature: Literal["standard", "stripe", "hmac-sha256"] = optional("How events are signed.")
    secret: Expanded = required("The signing secret.")
    header: str = optional('For "hmac-sha256": the header that holds the signature.')
    reference_field: str = optional("The path of the text that holds the reference.")
    id_field: str = optional("The path of the object's id. By default, beside the reference.")
    progress_field: str = optional("The path of its status. By default, beside the reference.")


class Webhook:
    def __init__(self, table: WebhookTable, destination: Destination) -> None:
        destination.has_webhook = True
        scheme, self._reference_path = table.signature, table.reference_field
        if isinstance(destination, StripeRefunds):
            scheme = scheme or "stripe"
            self._reference_path = self._reference_path or f"data.object.metadata.{STAMP}"
        for key, given in (("signature", scheme), ("reference_field", self._reference_path)):
            if not given:
                raise Mistake("webhook", key, "is missing")
        self.signed = _verifier(scheme, table.secret.strip(), table.header)

        # At the top, an id is likely the event's own, and each would count as another object.
        nested, progress = "." in self._reference_path, destination.declaration.progress
        self._id_path = table.id_field or self._sibling(destination.id_field if nested else None)
        self._status_path = table.progress_field or self._sibling(
            progress.field if progress else None
        )
        stamp = stamp_pattern(destination.declaration.reference_style)
        self._reference = re.compile(rf"(?<!\w)(?:{stamp}|{REFERENCE.pattern})(?!\w)", re.I | re.A)

    def about(self, event: Any) -> Match | None:
        """Its reference is in the form that was sent. A text that names several is nobody's."""
        text = " ".join(it for it in dig_all(event, self._reference_path) if isinstance(it, str))
        references = {found[0].lower() for found in self._reference.finditer(text)}
        if len(references) != 1:
            return None
        id_ = dig(event, self._id_path) if self._id_path else None
        status = dig(event, self._status_path) if self._status_path else None
        named = brief(str(id_), MAX_NAME) if isinstance(id_, str | int) and id_ != "" else None
        return Match(named, None, references.pop(), None if status is None else status_word(status))

    def _sibling(self, path: str | None) -> str | None:
        """The path of that field in the object that holds the reference."""
        parent = self._reference_path.rpartition(".")[0]
        return path and f"{parent}.{path.rpartition('.')[2]}"


def _verifier(scheme: str, secret: str, header: str) -> Verifier:
    if (scheme == "hmac-sha256") != bool(header):
        raise Mistake("webhook", "header", 'goes with signature = "hmac-sha256", which needs it')
    if not secret:
        raise Mistake("webhook", "secret", "is empty")
    if scheme == "standard":
        return _standard_verifier(secret)
    if scheme == "stripe":
        return partial(_signed_by_stripe, secret.encode())
    return partial(_signed_with_hmac, secret.encode(), header)


def _standard_verifier(secret: str) -> Verifier:
    with needs_extra("service"):
        import standardwebhooks

    # The library raises errors of many types, and their text hints at the secret.
    try:
        webhook = standardwebhooks.Webhook(secret)
    except Exception:
        raise Mistake("webhook", "secret", "is not whsec_ and base64") from None

    def signed(body: bytes, headers: Mapping[str, str]) -> bool:
        try:
            webhook.verify(body, dict(headers), json_parse=False)
        except Exception:
            return False
        return True

    return signed


def _signed_by_stripe(secret: bytes, body: bytes, headers: Mapping[str, str]) -> bool:
    """The header is `t=TIME,v1=MAC`, with a `v1` for each secret while one is being rotated."""
    items = [item.partition("=") for item in headers.get("stripe-signature", "").split(",")]
    timestamp = next((value for key, _, value in items if key == "t"), "")
    if not re.fullmatch(r"[0-9]{1,20}", timestamp):
        return False
    if int(timestamp) < time.time() - STRIPE_TOLERANCE:
        return False
    expected = hmac.digest(secret, f"{timestamp}.".encode() + body, "sha256").hex()
    return any(_equal(value, expected) for key, _, value in items if key == "v1")


def _signed_with_hmac(secret: bytes, header: str, body: bytes, headers: Mapping[str, str]) -> bool:
    mac = hmac.digest(secret, body, "sha256")
    given = headers.get(header, "").strip().removeprefix("sha256=")
    return _equal(given.lower(), mac.hex()) or _equal(given, base64.b64encode(mac).decode())


def _equal(given: str, expected: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, expected)
