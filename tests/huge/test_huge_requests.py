"""Bodies and fields that are as large as they may be, and wrong."""

import asyncio
import json
from decimal import Decimal
from typing import Any

import pytest
import pytest_asyncio

from onceward import Effect, Identity, InvalidEffect, effect_id
from onceward.core.values import MAX_FIELDS_BYTES
from onceward.guarded.signature import ArgumentFields
from tests.support.capped import capped, caps, needs_caps
from tests.support.service import SIGNED, fresh, serving

pytestmark = needs_caps
in_module = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def service(tmp_path_factory, reference_process, temporal_address):
    folder = tmp_path_factory.mktemp("service")
    async with serving(folder, reference_process, temporal_address) as running:
        assert (await running.post("blind", fresh())).status_code == 201  # It is warm.
        yield running


def effect(fields="", beside="", order="a"):
    given = f'"order_id": "{order}", "amount": 1{fields}'
    return f'{{"type": "blind", "scope": "huge", "fields": {{{given}}}{beside}}}'


def batch(*effects, end="]}"):
    return '{"effects": [' + ", ".join(effects) + end


def keys(count):
    return "".join(f',"k{number}":0' for number in range(count))


def decimals(count):
    return f', "extra": {{"v": [{"0.1," * count}0]}}'


PADDED = effect(f', "note": "{"x" * 200_000}"')
BATCHES = {
    "misplaced keys": (lambda: batch(*[effect(beside=keys(100))] * 10_000), 422, "effects.0.k0"),
    "decimals": (lambda: batch(effect(), effect(decimals(4_000_000))), 413, "effects.1"),
    "fewer decimals": (lambda: batch(effect(decimals(500_000))), 413, "effects.0.extra"),
    "one effect's keys": (lambda: batch(effect(beside=keys(150_000))), 422, "effects.0.k0"),
    "no effects": (lambda: batch("[]," * 5_000_000 + "[]"), 422, "effects.0"),
    "keys beside": (lambda: batch(end="]" + keys(1_000_000) + "}"), 422, "body"),
    "too many": (lambda: batch(*[effect(), " " * 200 + effect()] * 6000), 413, "effects"),
    "bad last": (lambda: batch(*[PADDED] * 11, effect(', "x": 1')), 422, "effects.11.x"),
    "not JSON": (lambda: batch(*[PADDED] * 11, "{,}", *[PADDED] * 11), 422, "effects.11"),
    "cut short": (lambda: batch(*[PADDED] * 11, end=""), 422, "body"),
}


@in_module
@pytest.mark.parametrize("name", BATCHES)
async def test_a_bad_batch_is_refused_at_its_first_fault_and_nobody_else_notices(service, name):
    make, status, field = BATCHES[name]
    body, orders = make(), [fresh() for _ in range(3)]
    with caps(service.child._process.pid, seconds=3, megabytes=300):
        *sent, refused = await asyncio.gather(
            *(service.post("blind", it) for it in orders),
            service.caller.post("/v1/batches", content=body),
        )
    assert (refused.status_code, refused.json()["field"]) == (status, field)
    assert [it.status_code for it in sent] == [201] * 3
    assert (await service.operator.get("/v1/effects?scope=huge")).json()["effects"] == []


@in_module
async def test_a_large_batch_that_is_sound_is_sent(service):
    orders = [fresh() for _ in range(12)]
    listed = [json.loads(PADDED) | {"scope": "large"} for _ in orders]
    for each, order in zip(listed, orders, strict=True):
        each["fields"]["order_id"] = order
    body = json.dumps({"effects": listed}, indent=2).encode("utf-8-sig")
    told = (await service.caller.post("/v1/batches?wait=60", content=body)).json()
    assert [it["outcome"] for it in told["outcomes"]] == ["committed"] * 12
    assert [await service.made(it) for it in orders] == [1] * 12


@in_module
async def test_the_other_bodies_are_bounded_too(service):
    done = (await service.post("blind", fresh())).json()["effect_id"]
    signed, deep = json.dumps(SIGNED)[1:-1], "[" * 500 + "]" * 500
    token = f'{{"scope": "s", "expires_in": 1, "types": [{"0," * 1_000_000}0]}}'
    with caps(service.child._process.pid, seconds=4, megabytes=300):
        for path, body, status in (
            ("/v1/effects", effect(decimals(500_000)), 413),
            ("/v1/effects", effect(keys(150_000)), 413),
            ("/v1/effects", effect(beside=keys(150_000)), 422),
            ("/v1/tokens", token, 422),
            (f"/v1/effects/{done}/reopen", f'{{{signed}, "fields": {{"extra": {deep}}}}}', 413),
            ("/console/sign-in", "a=1&" * 500_000, 413),
        ):
            reply = await service.operator.post(path, content=body)
            assert reply.status_code == status, (path, reply.text[:200])


class Loose(Effect, name="loose"):
    key: Identity[str]
    one: Any = None


def huge_fields():
    shared = ["x"]
    for _ in range(30):
        shared = [shared, shared]
    for value in ([Decimal("0.1")] * 4_000_000, shared, ["é" * 100_000] * 100_000):
        with pytest.raises(InvalidEffect, match="one: takes the fields past 256 KiB"):
            Loose.from_fields({"key": "a", "one": value})
    with pytest.raises(InvalidEffect, match="one: takes the fields past 256 KiB"):
        effect_id(Loose(key="a", one=[Decimal("0.1")] * 2_000_000), scope="s")


def test_fields_are_measured_before_they_are_walked():
    capped(huge_fields)


def huge_arguments():
    def pay(key: str, one: Any): ...

    deep, shape = [], ArgumentFields(pay, "pay", ["key"], [])
    for _ in range(500):
        deep = {"a": deep}
    for value, why in ((deep, "is nested more than 32 deep"), ([0] * 3_000_000, "takes the")):
        with pytest.raises(InvalidEffect, match=f"one: {why}"):
            shape.intent({"key": "a", "one": value}, "s")


def test_so_are_the_arguments_of_a_guarded_activity():
    capped(huge_arguments)


@pytest.mark.parametrize("item", [0, "", {"": 0}])
def test_fields_that_just_fit_are_taken(item):
    size = len(json.dumps(item, separators=(",", ":"))) + 1
    fitting = [item] * ((MAX_FIELDS_BYTES - len('{"key":"a","one":[}')) // size)
    assert effect_id(Loose.from_fields({"key": "a", "one": fitting}), scope="s")
    with pytest.raises(InvalidEffect, match="256 KiB"):
        effect_id(Loose.from_fields({"key": "a", "one": [*fitting, item]}), scope="s")
