import asyncio
import time
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from onceward import (
    Absent,
    Ambiguous,
    ConfigError,
    Effect,
    Identity,
    Indeterminate,
    NotSent,
    Ok,
    Outbound,
    Rejected,
    StripeRefunds,
    Wording,
)
from onceward.contrast import b5
from onceward.contrast.demos import seat
from onceward.contrast.stage import staged
from onceward.core.model.effects import intent_of
from onceward.destinations._http.wire import Reply
from onceward.destinations.stripe import API_VERSION
from onceward.service.config import load
from tests.docs.pages import blocks
from tests.support.pad import Pad
from tests.support.stripe import KEY, Refund, localstripe, routes


def outbound(payment="pi_1", reference="ow_1", amount=1250, **more):
    intent = intent_of(Refund(return_id="7", payment_intent=payment, amount=amount, **more), "s")
    return Outbound(intent.subject, reference, Refund, intent.payload, time.monotonic() + 30)


def error(status, headers=None, **details):
    return web.json_response({"error": details}, status=status, headers=headers)


@dataclass
class Imitation:
    """Stripe's documented key rules, which localstripe lacks."""

    refunds: list = field(default_factory=list)
    keys: dict = field(default_factory=dict)
    headers: list = field(default_factory=list)
    canned: web.Response | None = None
    stored_status: int = 200
    running: asyncio.Event = field(default_factory=asyncio.Event)
    release: asyncio.Event | None = None

    async def handle(self, request):
        self.headers.append(request.headers)
        if self.canned is not None:
            return self.canned
        form, key = dict(await request.post()), request.headers["Idempotency-Key"]
        if key not in self.keys:
            self.keys[key] = form, None
            self.running.set()
            if self.release:
                await self.release.wait()
            made = {"object": "refund", "id": f"re_{len(self.refunds)}", "status": "pending"}
            self.refunds.append(form)
            self.keys[key] = form, made if self.stored_status == 200 else {"error": {}}
        first, stored = self.keys[key]
        if stored is None:
            return error(409, code="idempotency_key_in_use")
        if first != form:
            return error(400, type="idempotency_error")
        return web.json_response(stored, status=self.stored_status)


@pytest.fixture
async def imitation():
    imitation, app = Imitation(), web.Application()
    app.router.add_route("*", "/v1/refunds", imitation.handle)
    async with Server(app, host="127.0.0.1") as server:
        url = str(server.make_url("/"))
        imitation.stripe = StripeRefunds(api_key=KEY, base_url=url, account="acct_1")
        yield imitation
        await imitation.stripe.close()


async def test_a_replay_gets_the_first_refund(imitation):
    answers = [await imitation.stripe.send(outbound(note="private")) for _ in range(2)]
    assert answers == [Ok("re_0", {"id": "re_0", "status": "pending"})] * 2
    sent = {"payment_intent": "pi_1", "amount": "1250", "metadata[onceward_ref]": "ow_1"}
    assert imitation.refunds == [sent]
    assert imitation.headers[0]["Stripe-Version"] == API_VERSION
    assert imitation.headers[0]["Stripe-Account"] == "acct_1"


async def test_a_stored_500_stays_in_doubt(imitation):
    imitation.stored_status = 500
    for _ in range(2):
        assert isinstance(await imitation.stripe.send(outbound()), Ambiguous)
    assert len(imitation.refunds) == 1


async def test_a_key_in_use_or_used_differently_is_in_doubt(imitation):
    imitation.release = asyncio.Event()
    first = asyncio.create_task(imitation.stripe.send(outbound()))
    await imitation.running.wait()
    assert isinstance(await imitation.stripe.send(outbound()), Ambiguous)
    imitation.release.set()
    assert isinstance(await first, Ok)
    assert isinstance(await imitation.stripe.send(outbound(amount=1)), Ambiguous)
    assert len(imitation.refunds) == 1


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        (error(429, {"Stripe-Rate-Limited-Reason": "global-rate"}), NotSent),
        (error(429, code="lock_timeout"), NotSent),
        (error(400, code="charge_already_refunded"), Rejected),
        (error(424), Ambiguous),
        (error(403), NotSent),
        (error(400, {"Stripe-Should-Retry": "true"}), NotSent),
        (web.Response(status=403, text="<html>A gateway</html>"), Ambiguous),
        (web.Response(status=200, text="<html>Sign in</html>"), Ambiguous),
        (web.Response(status=200), Ambiguous),
        (web.Response(status=200, text='{"object": "refund", "id": "re_1", "sta'), Ambiguous),
        (web.json_response({"object": "refund", "id": ""}), Ambiguous),
    ],
)
async def test_only_stripes_own_words_prove_anything(imitation, reply, verdict):
    imitation.canned = reply
    assert isinstance(await imitation.stripe.send(outbound()), verdict)
    assert len(imitation.headers) == 1


@pytest.mark.parametrize(
    "page",
    [
        "",
        '{"data": []}',
        '{"data": [], "has_more": true}',
        '{"has_more": false, "data": [',
        '{"has_more": false, "data": [{}]}',
        '{"has_more": false, "data": [{"object": "refund", "id": "re_1"}]}',
    ],
)
async def test_part_of_a_list_is_not_absence(imitation, page):
    imitation.canned = web.Response(text=page)
    assert isinstance(await imitation.stripe.probe(outbound()), Indeterminate)


@pytest.mark.parametrize(("call", "verdict"), [("send", NotSent), ("probe", Indeterminate)])
async def test_a_wrong_key_is_not_quoted(imitation, call, verdict):
    imitation.canned = error(401, message=f"Invalid API Key provided: sk_test_*2345, {KEY}")
    answer = await getattr(imitation.stripe, call)(outbound())
    assert isinstance(answer, verdict)
    assert "Invalid API Key" in answer.reason
    assert "2345" not in answer.reason


@pytest.mark.parametrize(
    "bad",
    [
        {"amount": 0},
        {"payment": ""},
        {"metadata": {"onceward_ref": "ow_2"}},
        {"metadata": {"onceward_ref][": "ow_2"}},
    ],
)
async def test_bad_fields_are_never_sent(imitation, bad):
    assert isinstance(await imitation.stripe.send(outbound(**bad)), Rejected)
    assert not imitation.headers


@pytest.mark.parametrize("kind", [Decimal, float, str, bool, int | None, Wording[int]])
def test_an_amount_is_never_guessed(kind):
    class Loose(Effect, name="loose"):
        charge: Identity[str]
        amount: kind

    with pytest.raises(ConfigError, match="amount"):
        StripeRefunds(api_key=KEY).check(Loose)


def test_a_full_refund_must_be_asked_for():
    class Whole(Effect, name="whole"):
        charge: Identity[str]

    StripeRefunds(api_key=KEY, full_refunds=True).check(Whole)
    with pytest.raises(ConfigError, match="needs the field amount"):
        StripeRefunds(api_key=KEY).check(Whole)


@pytest.mark.parametrize(("line", "tier"), [("", "C1"), ("key_window = false", "C2")])
def test_the_documented_toml_loads(tmp_path, monkeypatch, line, tier):
    [shown] = blocks("docs/reference/destinations.md", "toml", under="Stripe refunds")
    path = tmp_path / "onceward.toml"
    path.write_text(shown + line)
    monkeypatch.setenv("STRIPE_API_KEY", KEY)
    [stripe] = load(path).routes.values()
    assert stripe.declaration.tier == tier


async def test_the_probe_pages_through_localstripe(tmp_path):
    async with localstripe(tmp_path) as server:
        stripe = StripeRefunds(api_key=server.key, base_url=server.url, key_window=None)
        payment = await server.new_payment()
        for number in range(105):
            sent = await stripe.send(outbound(payment, f"ow_{number}", 5, metadata={"a": "é&="}))
            assert sent.result["status"] == "succeeded"
        made = await server.refunds(payment)
        assert len(made) == 105
        for refund in (made[0], made[-1]):
            assert (refund["amount"], refund["metadata"]["a"]) == (5, "é&=")
            seen = await stripe.probe(outbound(payment, refund["metadata"]["onceward_ref"]))
            assert [match.id for match in seen.matches] == [refund["id"]]
        assert await stripe.probe(outbound(payment, "ow_")) == Absent()
        assert isinstance(await stripe.send(outbound("pi_missing")), Rejected)
        await stripe.close()


@pytest.mark.slow
async def test_scenario_a_leaves_one_partial_refund_against_two(
    tmp_path, temporal_address, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    async with localstripe(tmp_path) as server, staged(tmp_path, address=temporal_address) as stage:
        payments = {arm: await server.new_payment() for arm in (seat.ONCEWARD, seat.B5)}

        async def count(arm):
            return len(await server.refunds(payments[arm]))

        facts = {"return_id": "7", "payment_intent": payments[seat.ONCEWARD], "amount": 1250}
        form = f"payment_intent={payments[seat.B5]}&amount=1250"
        target = seat.Target(
            server.url,
            routes,
            Refund(**facts, note="Arrived broken"),
            Refund(**facts, note="It was damaged"),
            b5.Operation("refund:7", "/v1/refunds", form, "application/x-www-form-urlencoded"),
            count,
            {"Authorization": f"Bearer {server.key}"},
        )
        summary = await seat.run(stage, target)
    assert [summary[arm]["destination_effects"] for arm in payments] == [1, 2]
    assert summary[seat.ONCEWARD]["duplicate_rejected"]


@pytest.mark.parametrize(
    ("replay", "told", "hold"),
    [
        (error(400, {"Idempotent-Replayed": "true"}), "failed", None),
        (error(500, {"Idempotent-Replayed": "true"}), "unknown", "parked"),
        (error(500, {"Stripe-Should-Retry": "false"}), "unknown", "parked"),
    ],
)
def test_a_stored_answer_is_not_asked_for_again(replay, told, hold):
    reply = Reply(replay.status, httpx.Headers(dict(replay.headers)), replay.body)
    pad = Pad(probes=True, key_window="24h")
    pad.answer(pad.ask(), Ambiguous("lost"))
    pad.answer(pad.run(Absent()), StripeRefunds(api_key=KEY).classify(reply))
    outcome = pad.run(Absent()).outcome
    assert (outcome.kind, outcome.hold, pad.record.last_claim.number) == (told, hold, 2)
