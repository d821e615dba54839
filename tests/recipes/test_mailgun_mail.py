"""The Mailgun recipe, against an imitation."""

import hmac
import json
import sys

import pytest
from aiohttp import web

from onceward import Onceward
from onceward.testing.proxy import Action, Fault
from tests.recipes.faults import Unkeyed
from tests.recipes.rig import Provider
from tests.recipes.serving import basic, serving


def webhook(event, key="signing-key"):
    signature = hmac.digest(key.encode(), b"1770920772" + b"a-token", "sha256").hex()
    signed = {"timestamp": "1770920772", "token": "a-token", "signature": signature}
    return json.dumps({"signature": signed, "event-data": event}).encode()


def happen(events, event, **more):
    """To the latest message."""
    events.append({**events[-1], "event": event, "severity": None, **more})
    return events[-1]


@pytest.fixture
def events():
    # More than a page of them are about other mail.
    return [{"event": "opened", "user-variables": []}] * 3


@pytest.fixture
async def provider(events):
    messages = []

    async def send(request):
        assert request.headers["Authorization"] == basic("api", "api-key")
        form = await request.post()
        if "@" not in form["to"]:
            return web.json_response({"message": "to is not a valid address"}, status=400)
        messages.append(f"{len(messages)}@mg.example.test")
        about = {"message": {"headers": {"message-id": messages[-1]}}}
        events.append(
            {"event": "accepted", "user-variables": {"onceward": form["v:onceward"]}} | about
        )
        return web.json_response({"id": f"<{messages[-1]}>", "message": "Queued. Thank you."})

    async def listing(request):
        end = int(request.match_info.get("page", 0)) + 2
        link = str(request.url.with_path(f"/v3/mg.example.test/events/{end}"))
        return web.json_response({"items": events[end - 2 : end], "paging": {"next": link}})

    async def ids():
        return [*messages]

    keys = {"MAILGUN_API_KEY": "api-key", "MAILGUN_SIGNING_KEY": "signing-key"}
    async with serving(
        web.post("/v3/mg.example.test/messages", send),
        web.get("/v3/mg.example.test/events", listing),
        web.get("/v3/mg.example.test/events/{page}", listing),
    ) as url:
        yield Provider(
            "mailgun_mail",
            url,
            {"MAILGUN_URL": "{url}", "MAILGUN_DOMAIN": "mg.example.test", **keys},
            "/messages",
            lambda name: {"topic": name, "to": "ada@example.test", "subject": "Hi", "text": "Sent"},
            ids,
        )


class TestMailgun(Unkeyed):
    @pytest.fixture
    async def post(self, rig):
        """The application's handler, with a plugin of its own on the same ledger."""
        plugin = Onceward(rig.url, rig.routes)
        await plugin.engine.open()
        yield lambda body: sys.modules["mailgun_mail"].on_event(plugin, body)
        await plugin.engine.close()

    async def test_a_bad_address_fails(self, rig):
        await rig.fails(to="ada")

    async def test_an_oversized_reply_is_not_believed(self, rig):
        rig.fault(Action.MISREPORT, status=400, body=b'{"message": "no"}' + b" " * 2**23)
        await rig.happens_once()

    async def test_a_rate_limit_is_tried_again(self, rig):
        rig.fault(Action.REFUSE, status=429)
        await rig.happens_once()

    async def test_a_signed_event_is_noticed_at_once(self, rig, events, post):
        await rig.happens_once()
        seen = []
        for event, severity in (
            ("failed", "temporary"),
            ("delivered", None),
            ("failed", "permanent"),
        ):
            assert await post(webhook(happen(events, event, severity=severity))) == 200
            outcome = await rig.outcome()
            seen.append(outcome.progress if outcome.kind == "committed" else outcome.kind)
        assert (seen, len(await rig.provider.ids())) == (["pending", "succeeded", "failed"], 1)

    async def test_a_signed_event_settles_a_lost_reply(self, rig, events, post):
        rig.fault(Action.LOSE_REPLY)
        rig.proxy.add(Fault(Action.REFUSE, "GET"))
        outcome, made = await rig.run(patience=0)
        assert outcome.kind == "unknown"
        assert await post(webhook(events[-1])) == 200
        outcome = await rig.outcome()
        assert (outcome.kind, [outcome.receipt.destination_id]) == ("committed", made)

    async def test_an_unsigned_event_is_refused_unheard(self, rig, events, post):
        await rig.happens_once()
        asked, bounce = len(rig.proxy.log), happen(events, "failed", severity="permanent")
        for body in (webhook(bounce, "another-key"), b"", b"[]", b'{"signature": null}'):
            assert await post(body) == 406
        assert len(rig.proxy.log) == asked

    async def test_what_a_signed_event_says_is_not_believed(self, rig, events, post):
        await rig.happens_once()
        for event in ({**events[-1], "event": "failed", "severity": "permanent"}, events[0]):
            assert await post(webhook(event)) == 200
        assert (await rig.outcome()).kind == "committed"
