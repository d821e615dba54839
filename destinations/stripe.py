"""Refunds through Stripe's v1 API."""

import re
from typing import Annotated, Any, Required, Unpack
from urllib.parse import urlencode

from pydantic import AfterValidator

from onceward.core.errors import ConfigError
from onceward.core.model.answers import Ambiguous, Answer, Match, NotSent, Ok, Rejected
from onceward.core.model.declaration import AnyProgress, DestinationOptions, KeyWindow
from onceward.core.model.effects import Effect, Role, type_of
from onceward.core.options import Expanded, Mistake, checked, option, required
from onceward.core.values import dig
from onceward.destinations._http.auth import Token, Word, bearer
from onceward.destinations._http.destination import WireDestination
from onceward.destinations._http.paging import Listing, scan
from onceward.destinations._http.templates import check_url, fill_text, form_encode, placeholders
from onceward.destinations._http.wire import Reply, Request, ScanFailed, Wire
from onceward.destinations.base import Outbound, check_field

API_VERSION = "2026-12-16.endive"
STAMP = "onceward_ref"
_KEY_LIFETIME = 86400
_PAYMENTS = ("payment_intent", "charge")
# These refuse the account or its pace, whatever the refund.
_ABOUT_US = ("lock_timeout", "rate_limit", "livemode_mismatch", "testmode_charges_only")
_FLAGS = ("refund_application_fee", "reverse_transfer")
_REPORTED = (
    "id",
    "status",
    "amount",
    "currency",
    *_PAYMENTS,
    "failure_reason",
    "pending_reason",
    "next_action",
)
# A bank can send a refund back for up to 30 days.
_PROGRESS = {
    "field": "status",
    "succeeded": ["succeeded"],
    "failed": ["failed", "canceled"],
    "follow_for": "31d",
}


def _base_url(url: str) -> str:
    if re.search(r"[?#]|/v1/?$", check_url(url)):
        raise Mistake("end it before /v1, as in https://api.stripe.com")
    return url.rstrip("/")


def _key_window(window: float | None) -> float | None:
    if window is not None and window > _KEY_LIFETIME:
        raise Mistake("Stripe may forget a key after 24 hours; use no more")
    return window


class StripeOptions(DestinationOptions, total=False):
    api_key: Required[Annotated[Token, required("A key that may create and list refunds.")]]
    base_url: Annotated[
        Expanded,
        AfterValidator(_base_url),
        option("https://api.stripe.com", "The API's address, without /v1."),
    ]
    account: Annotated[
        Word | None, option(None, "A connected account, or a {field} or {scope} that names one.")
    ]
    api_version: Annotated[Word, option(API_VERSION, "Sent as Stripe-Version.")]
    full_refunds: Annotated[
        bool, option(False, "Lets `amount` be absent, which refunds all that is left.")
    ]
    key_window: Annotated[
        KeyWindow,
        AfterValidator(_key_window),
        option("24h", "At most 24 hours, or false for a server that ignores keys."),
    ]
    progress: Annotated[AnyProgress, option(_PROGRESS, "How a refund is followed.")]


class StripeRefunds(WireDestination):
    """One refund for each effect. The fields and options are in docs/reference/destinations.md."""

    def __init__(self, name: str = "stripe", **options: Unpack[StripeOptions]) -> None:
        options = checked(StripeOptions, options)
        wire = Wire({"Stripe-Version": options["api_version"]}, (), bearer(options["api_key"]))
        super().__init__(name, wire, options, probes=True)
        self._account, self._full_refunds = options["account"], options["full_refunds"]
        self._url = f"{options['base_url']}/v1/refunds"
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
        named = placeholders(self._account) - {"scope"}
        for field in named:
            check_field(model, field, str, "the id of the connected account")
        for field in (payments[0], "amount", *named):
            if declared.roles.get(field) is Role.WORDING:
                raise ConfigError(f"{declared.name}: {field} moves money, so it can't be wording")

    def request(self, outbound: Outbound) -> Request:
        headers = {
            "Content-Type": "application/x-www-form-urlencoded",
            "Idempotency-Key": outbound.reference,
            **self._on_behalf(outbound),
        }
        # Only payload and reference go in: Stripe refuses a key whose parameters changed.
        return "POST", self._url, headers, form_encode(self._form(outbound))

    async def _find(self, outbound: Outbound, matches: dict[str, Match]) -> None:
        url = f"{self._url}?{urlencode({**_payment(outbound), 'limit': 100})}"
        async for refund in scan(self._wire, self._listing, url, headers=self._on_behalf(outbound)):
            if not (_is_refund(refund) and "metadata" in refund):
                raise ScanFailed("an item in the list is not a whole refund")
            if dig(refund, f"metadata.{STAMP}") == outbound.reference:
                matches[refund["id"]] = Match(refund["id"], _report(refund), outbound.reference)

    def _on_behalf(self, outbound: Outbound) -> dict[str, str]:
        if not (account := self._account) or not placeholders(account):
            return {"Stripe-Account": account} if account else {}
        filled = fill_text(account, {**outbound.fields, "scope": outbound.scope})
        # Without the header, the refund would be looked for in the platform's own account.
        if len(named := re.findall(r"\bacct_\w+", filled, re.ASCII)) != 1:
            raise ValueError(f"{account} must name one connected account, such as acct_123")
        return {"Stripe-Account": named[0]}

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

    def classify(self, reply: Reply) -> Answer:
        body = reply.json()
        if reply.status == 200 and _is_refund(body):
            # In any status: a refund that failed at the bank was still made.
            return Ok(body["id"], _report(body))
        reason, error = self._wire.reason(reply), dig(body, "error")
        stored = reply.headers.get("idempotent-replayed") == "true"
        retry = reply.headers.get("stripe-should-retry")
        # An idempotency error shows that the key was used before, perhaps with success.
        theirs = isinstance(error, dict) and error.get("type") != "idempotency_error"
        refused = theirs and reply.status in (400, 402, 404)
        if refused and stored:
            return Rejected(reason, stored=True)
        limited = "stripe-rate-limited-reason" in reply.headers or dig(error, "code") in _ABOUT_US
        barred = reply.status in (401, 407) or (theirs and reply.status == 403)
        if barred or (limited and (refused or reply.status == 429)):
            return NotSent(reason, reply.retry_after)
        if refused:
            return NotSent(reason) if retry == "true" else Rejected(reason)
        return Ambiguous(reason, stored=retry == "false" or (stored and retry is None))


def _payment(outbound: Outbound) -> dict[str, str]:
    for field in _PAYMENTS:
        if value := outbound.fields.get(field):
            return {field: value}
    raise ValueError("the payment's id is empty")


def _is_refund(body: Any) -> bool:
    return dig(body, "object") == "refund" and isinstance(body.get("id"), str) and body["id"] != ""


def _report(refund: dict[str, Any]) -> dict[str, Any]:
    return {"status": None} | {key: refund[key] for key in _REPORTED if refund.get(key) is not None}
