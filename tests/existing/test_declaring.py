"""`once` with no worker: mistakes, unit tests, type checkers, and values on their way back."""

import math
import re
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import HttpUrl
from temporalio import activity
from temporalio.converter import DataConverter
from temporalio.testing import ActivityEnvironment

from onceward import ConfigError, InvalidEffect, current, once
from onceward.core import values
from onceward.guarded.results import Results
from onceward.guarded.signature import ArgumentFields
from tests.support.command import ROOT

PLAIN = {"identity": ["order"], "scope": "s", "probe": None}


async def test_in_a_unit_test_it_is_the_plain_function():
    paid = []

    @activity.defn
    @once("pay", **PLAIN)
    async def pay(order: str) -> None:
        paid.append(current().reference)

    await pay("A")
    await ActivityEnvironment().run(pay, "A")
    assert paid == [paid[0]] * 2
    with pytest.raises(ConfigError, match="inside a send or a probe"):
        current()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"identity": ["ordr"]}, "ordr is not one of order"),
        ({"wording": ["order"]}, "named twice"),
        ({"rejected": ("Declined",)}, "classes of exceptions"),
        ({"settle_within": "2m"}, "without a probe"),
        ({}, "beneath @activity.defn"),
    ],
)
def test_mistakes_are_named(options, complaint):
    def pay(order: str) -> None: ...

    with pytest.raises(ConfigError, match=complaint):
        once("pay", **PLAIN | options)(pay if options else activity.defn(pay))


@dataclass
class Parcel:
    order: int
    amount: Decimal
    extra: dict
    counts: dict[int, float]
    label: bytes
    link: HttpUrl
    file: Path


def ship(parcel: Parcel) -> float: ...


def test_a_probe_with_no_caller_gets_the_same_arguments():
    shape = ArgumentFields(ship, "ship", ["order"], ())
    link = HttpUrl("https://example.com/a")
    parcel = Parcel(7, Decimal("1.50"), {"kg": [0.1]}, {1: 2.5}, b"to", link, Path("a"))
    fields = values.loads(shape.intent({"parcel": parcel}, "s").payload)
    assert repr(shape.arguments(fields)) == repr({"parcel": parcel})
    parcel.label = b"\xff"
    with pytest.raises(InvalidEffect, match="label"):
        shape.intent({"parcel": parcel}, "s")


def test_a_result_comes_back_the_same_or_not_at_all():
    results = Results(float, DataConverter.default.payload_converter)
    for result in (0.1, 5, None, {"truncated": True}, "\0é" * 5000, b"\xff", math.inf, 10**200):
        assert repr(results.restored(values.dumps(results.stored(result)))) == repr([result])
    assert results.stored(object()) is None


def test_results_that_format_2_stored_still_read():
    results = Results(Decimal, DataConverter.default.payload_converter)
    assert repr(results.restored('{"value":"0.10"}')) == "[Decimal('0.10')]"
    assert results.restored('{"json":{"id":5}}') == [{"id": 5}]
    assert results.restored('{"part":{"value":1},"truncated":true}') == results.restored(None) == []


def test_mypy_sees_the_signature():
    program = """
from onceward import current, once
@once("pay", identity=["order"], scope="s", probe=None, send_timeout="5s")
def pay(order: str) -> str:
    return current().reference
reveal_type(pay)
"""
    command = [sys.executable, "-m", "mypy", "--config-file=", "--strict", "-c", program]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert '"def (order: str) -> str"' in said.replace("builtins.", ""), said
    assert "error" not in said, said


def test_mypy_sees_each_destinations_options():
    program = """
from onceward import HttpDestination, Listing, Smtp, StripeRefunds
HttpDestination("a", "u", ok={200}, auth=lambda: "t", probe=Listing("u", "none"), watch_for="1h")
StripeRefunds(api_key="k", key_window=None)
HttpDestination("a", "u", send_timeuot=1)
Smtp(host="h", sender="s", port="25")
StripeRefunds()
"""
    command = [sys.executable, "-m", "mypy", "--config-file=", "--strict", "-c", program]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r":(\d+): error", said) == ["5", "6", "7"], said


@pytest.mark.parametrize("wrong", [{"scope": ""}, {"scope": None}, {"cutover": ""}, {"budget": []}])
def test_an_unset_variable_or_a_typo_stops_the_deploy(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        once("pay", **{"identity": ["order"], "scope": "s", "probe": None} | wrong)
