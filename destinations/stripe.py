"""Refunds through Stripe's v1 API."""

import asyncio
import re
from typing import Any, Unpack
from urllib.parse import urlencode

from onceward.core.answers import (
    Ambiguous,
    Answer,
    Indeterminate,
    Match,
    NotSent,
    Ok,
    Rejected,
    Sighting,
)
from onceward.core.declaration import Terms
from onceward.core.effects import Effect, Role, type_of
from onceward.core.errors import ConfigError
from onceward.destinations.base import Destination, Outbound, sighting_of
from onceward.destinations.fields import check_field
from onceward.destinations.paging import Listing, scan
from onceward.destinations.templates import check_url, dig, form_encode
from onceward.destinations.wire import Reply, ScanFailed, Wire

API_VERSION = "2026-12-16.endive"
STAMP = "onceward_ref"
_KEY_LIFETIME = 86400
_PAYMENTS = ("payment_intent", "charge")
_FLAGS = ("refund_application_fee", "reverse_transfer")
_REPORTED = ("id", "status", "amount", "currency", *_PAYMENTS, "failure_reason", "pending_reason")
_QUOTED_KEY = re.compile(r"\b[sr]k_(?:test|live)_[\w*]+")


class _StripeWire(Wire):
    def reason(self, reply: Reply) -> str:
        # Stripe quotes a wrong key with only its middle masked, which no exact match would catch.
        return _QUOTED_KEY.sub("[secret]", super().reason(reply))


class StripeRefunds(Destination):
    """One refund for each effect. The fields and options are in docs/stripe.md."""

    def __init__(
        self,
        name: str = "stripe",
        *,
        api_key: str,
        base_url: str = "https://api.stripe.com",
        account: str | None = None,
        api_version: str = API_VERSION,
        full_refunds: bool = False,
        **terms: Unpack[Terms],
    ) -> None:
        terms.setdefault("key_window", _KEY_LIFETIME)
        super().__init__(name, probes=True, **terms)
        if (self.declaration.key_window or 0) > _KEY_LIFETIME:
            raise ConfigError("key_window: Stripe may forget a key after 24 hours; use no more")
        check_url("base_url", base_url)
        if re.search(r"[?#]|/v1/?$", base_url):
            raise ConfigError("base_url: end it before /v1, as in https://api.stripe.com")
        headers = {"Authorization": f"Bearer {_word('api_key', api_key)}"}
        headers["Stripe-Version"] = _word("api_version", api_version)
        if account is not None:
            headers["Stripe-Account"] = _word("account", account)
        self._wire = _StripeWire(headers)
        self._full_refunds = full_refunds
        self._url = f"{base_url.rstrip('/')}/v1/refunds"
        self._listing = Listing(self._url, "after:id:starting_after", "data", has_more="has_more")

    def check(self, model: type[Effect]) -> None:
        declared = type_of(model)
        payments = [field for field in _PAYMENTS if field in declared.roles]
        if len(payments) != 1:
            raise ConfigError(
                f"{declared.name} needs exactly one of the fields payment_intent and charge, "
                "to name the payment"
            )
        check_field(model, payments[0], str, "the id of the payment")
        unit = "in the currency's smallest unit (1250 for $12.50)"
        check_field(model, "amount", int, unit, required=not self._full_refunds)
        check_field(model, "reason", str, "one of Stripe's reasons", required=False)
        check_field(model, "metadata", dict, "kept on the refund", required=False)
        for flag in _FLAGS:
            check_field(model, flag, bool, "passed on to Stripe", required=False)
        for field in (payments[0], "amount"):
            if declared.roles.get(field) is Role.WORDING:
                raise ConfigError(f"{declared.name}: {field} moves money, so it can't be wording")

    async def send(self, outbound: Outbound) -> Answer:
        try:
            # Only payload and reference go in: Stripe refuses a key whose parameters changed.
            body = form_encode(self._form(outbound))
        except ValueError as error:
            return Rejected(str(error))
        headers = {
            "Content-Type": "application/x-www-form-urlencoded",
            "Idempotency-Key": outbound.reference,
        }
        reply = await self._wire.send(outbound, "POST", self._url, headers, body)
        return self._classify(reply) if isinstance(reply, Reply) else reply

    async def probe(self, outbound: Outbound) -> Sighting:
        # By id, because a page can repeat an item when the list shifts under the scan.
        matches: dict[str, Match] = {}
        try:
            url = f"{self._url}?{urlencode({**_payment(outbound), 'limit': 100})}"
            async with asyncio.timeout(outbound.remaining):
                async for refund in scan(self._wire, self._listing, url):
                    if dig(refund, f"metadata.{STAMP}") == outbound.reference:
                        if not _is_refund(refund):
                            raise ScanFailed("an item carries the reference but is no refund")
                        id_ = refund["id"]
                        matches[id_] = Match(id_, _report(refund), outbound.reference)
        except TimeoutError:
            return Indeterminate("the scan ran out of time")
        except (ScanFailed, ValueError) as failure:
            return Indeterminate(str(failure))
        return sighting_of([*matches.values()])

    async def close(self) -> None:
        await self._wire.close()

    def _form(self, outbound: Outbound) -> dict[str, object]:
        fields = outbound.fields
        amount, metadata = fields.get("amount"), fields.get("metadata") or {}
        in_full = amount is None and self._full_refunds
        if not in_full and (type(amount) is not int or amount < 1):
            raise ValueError("amount must be a positive integer, in the currency's smallest unit")
        # In a form, a bracket would let a key reach beyond its own entry and replace the stamp.
        if any(key == STAMP or not key or re.search(r"[\[\]]", key) for key in metadata):
            raise ValueError(f"a metadata key can't be empty, hold square brackets or be {STAMP}")
        return {
            **_payment(outbound),
            **{field: fields.get(field) for field in ("amount", "reason", *_FLAGS)},
            "metadata": {**metadata, STAMP: outbound.reference},
        }

    def _classify(self, reply: Reply) -> Answer:
        body = reply.json()
        if reply.status == 200 and _is_refund(body):
            # In any status: a refund that failed at the bank was still made.
            return Ok(body["id"], _report(body))
        reason, error = self._wire.reason(reply), dig(body, "error")
        if reply.status == 429 and (
            "stripe-rate-limited-reason" in reply.headers
            or dig(error, "code") in ("lock_timeout", "rate_limit")
        ):
            return NotSent(reason, reply.retry_after)
        # An idempotency error shows that the key was used before, perhaps with success.
        used = dig(error, "type") == "idempotency_error"
        if reply.status in (400, 401, 402, 403, 404) and isinstance(error, dict) and not used:
            return Rejected(reason)
        return Ambiguous(reason)


def _word(setting: str, value: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value.strip()):
        raise ConfigError(f"{setting}: must be one word of ASCII, and not empty")
    return value.strip()


def _payment(outbound: Outbound) -> dict[str, str]:
    for field in _PAYMENTS:
        if value := outbound.fields.get(field):
            return {field: value}
    raise ValueError("the payment's id is empty")


def _is_refund(body: Any) -> bool:
    return dig(body, "object") == "refund" and isinstance(body.get("id"), str)


def _report(refund: dict[str, Any]) -> dict[str, Any]:
    return {"status": None} | {key: refund[key] for key in _REPORTED if refund.get(key) is not None}
