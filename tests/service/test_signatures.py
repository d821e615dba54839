"""Webhooks' signatures, in each form that providers send them."""

import base64
import hmac
import time

import pytest
import stripe

from onceward.service.config.destinations import destination_of

MAC = hmac.digest(b"secret", b"{}", "sha256")


def webhook_of(**signing):
    table = {"kind": "http", "url": "http://127.0.0.1/refunds", "reference_field": "ref"}
    return destination_of("bank", table | {"webhook": signing | {"reference_field": "ref"}}, {})[1]


@pytest.mark.parametrize(
    "given", [MAC.hex(), MAC.hex().upper(), f"sha256={MAC.hex()}", base64.b64encode(MAC).decode()]
)
def test_a_signature_is_good_for_its_own_body_only(given):
    webhook = webhook_of(signature="hmac-sha256", header="x-mac", secret="secret")
    assert [webhook.signed(body, {"x-mac": given}) for body in (b"{}", b"[]")] == [True, False]


@pytest.mark.parametrize("headers", [{}, {"x-mac": ""}, {"x-mac": "é" * 64}])
def test_a_missing_or_garbled_signature_is_refused(headers):
    webhook = webhook_of(signature="hmac-sha256", header="x-mac", secret="secret")
    assert not webhook.signed(b"{}", headers)


@pytest.mark.parametrize(
    ("header", "age", "good"),
    [
        ("t={time},v1={mac}", 0, True),
        ("v1={mac},t={time}", 0, True),
        ("t={time},v1={other_secret},v1={mac},v0=abc", 0, True),
        ("t={time},v1={mac}", 240, True),
        ("t={time},v1={mac}", -600, True),
        ("t={time},v1={mac}", 302, False),
        ("t={now},v1={mac}", 600, False),
        ("t={time},t={now},v1={mac}", 600, False),
        ("t={now},t={time},v1={mac}", 600, False),
        ("t={time},v1={other_secret}", 0, False),
        ("t={time},v1={other_body}", 0, False),
        ("t={time},v0={mac}", 0, False),
        ("t={time},v1={mac}0", 0, False),
        ("t={time},v1=", 0, False),
        ("t={time},v1=é", 0, False),
        ("t={time}", 0, False),
        ("v1={mac}", 0, False),
        ("t=soon,v1={mac}", 0, False),
        ("t=²,v1={mac}", 0, False),
        pytest.param(f"t={'9' * 5000},v1={{mac}}", 0, False, id="a huge time"),
        ("", 0, False),
    ],
)
def test_stripes_signature_is_judged_as_its_own_library_judges_it(header, age, good):
    body, secret, now = '{"note": "café"}', "whsec_one", int(time.time())

    def mac(body, secret):
        made = stripe.WebhookSignature.generate_signature_header(body, secret, now - age)
        return made.partition("v1=")[2]

    header = header.format(
        time=now - age,
        now=now,
        mac=mac(body, secret),
        other_secret=mac(body, "whsec_two"),
        other_body=mac("{}", secret),
    )
    try:
        theirs = stripe.WebhookSignature.verify_header(body, header, secret, 300)
    except (stripe.SignatureVerificationError, TypeError):
        theirs = False
    webhook = webhook_of(signature="stripe", secret=secret)
    assert (webhook.signed(body.encode(), {"stripe-signature": header}), theirs) == (good, good)
