"""Send an e-mail through Mailgun, and hear of a bounce. Shows a webhook that is signed in its body.

Tested against an imitation only: run `onceward verify` in a sandbox domain first.
It needs `pip install httpx2`.

MAILGUN_URL  https://api.mailgun.net, or https://api.eu.mailgun.net
MAILGUN_DOMAIN, MAILGUN_API_KEY, MAILGUN_SIGNING_KEY

Give the plugin `{Mail: mail}`, and call `on_event` from the route that takes Mailgun's webhooks.
"""

import hmac
import json
import os
from collections import defaultdict

import httpx2

from onceward import (
    Effect,
    FunctionDestination,
    Identity,
    NotSent,
    Onceward,
    Progress,
    Rejected,
    Wording,
    current,
)

URL, DOMAIN = os.environ["MAILGUN_URL"], os.environ["MAILGUN_DOMAIN"]
API_KEY, SIGNING_KEY = os.environ["MAILGUN_API_KEY"], os.environ["MAILGUN_SIGNING_KEY"]
LARGEST_REPLY = 8 * 1024 * 1024
TLS = httpx2.create_ssl_context()


class Mail(Effect, name="mail.send"):
    topic: Identity[str]
    to: Identity[str]  # One bare address, since the probe looks by it.
    subject: Wording[str]
    text: Wording[str]


async def on_event(plugin: Onceward, body: bytes) -> int:
    """The status to answer with. Mailgun does not retry after a 406.

    The signature covers a time and a token, but not the event. So the event is not believed: it
    only has the effect probed, and a replayed or altered one can cause nothing more.
    """
    try:
        sent = json.loads(body)
        signed = sent["signature"]
        text = f"{signed['timestamp']}{signed['token']}"
        expected = hmac.new(SIGNING_KEY.encode(), text.encode(), "sha256").hexdigest()
        if not hmac.compare_digest(signed["signature"], expected):
            return 406
        reference = reference_in(sent["event-data"])
    except (ValueError, KeyError, TypeError, AttributeError):
        return 406
    await plugin.notify(reference)
    return 200


def reference_in(event: dict) -> str:
    return str((event.get("user-variables") or {}).get("onceward", ""))


def client() -> httpx2.AsyncClient:
    auth = ("api", API_KEY)
    return httpx2.AsyncClient(base_url=URL, auth=auth, verify=TLS, timeout=current().remaining)


async def read(reply: httpx2.Response) -> dict:
    body = bytearray()
    async for chunk in reply.aiter_bytes():  # Inflated a piece at a time.
        body += chunk
        if len(body) > LARGEST_REPLY:
            raise ValueError("the reply is too large")
    return json.loads(body)


async def send(mail: Mail, reference: str) -> dict[str, str] | Rejected | NotSent:
    form = {"from": f"no-reply@{DOMAIN}", "to": mail.to, "subject": mail.subject, "text": mail.text}
    path, stamped = f"/v3/{DOMAIN}/messages", form | {"v:onceward": reference}
    try:
        async with client() as http, http.stream("POST", path, data=stamped) as reply:
            if reply.status_code in (401, 403, 429):
                return NotSent(f"HTTP {reply.status_code}")
            if reply.status_code == 400:
                return Rejected((await read(reply))["message"].replace(API_KEY, "[secret]"))
            said = await read(reply.raise_for_status())  # Any exception leaves the send in doubt.
    except (httpx2.ConnectError, httpx2.ConnectTimeout):
        return NotSent("could not connect")
    return {"id": said["id"].strip("<>"), "status": "accepted"}  # Events give no brackets.


async def get(http: httpx2.AsyncClient, url: httpx2.URL) -> dict:
    # Only the path of a link is followed, so that the key goes to no other host.
    async with http.stream("GET", url.raw_path.decode()) as reply:
        return await read(reply.raise_for_status())


async def probe(mail: Mail, reference: str) -> list[dict[str, str]]:
    seen = defaultdict[str, set[str]](set)
    url = httpx2.URL(f"/v3/{DOMAIN}/events", params={"recipient": mail.to, "limit": 300})
    async with client() as http:
        while (page := await get(http, url))["items"]:
            for event in page["items"]:
                if reference_in(event) == reference:
                    message = event["message"]["headers"]["message-id"]
                    seen[message].add(event.get("severity") or event["event"])
            url = httpx2.URL(page["paging"]["next"])
    return [{"id": message, "status": status_of(events)} for message, events in seen.items()]


def status_of(events: set[str]) -> str:
    if events & {"permanent", "rejected"}:  # A bounce can follow a delivery.
        return "failed"
    return "delivered" if "delivered" in events else "accepted"


# Mailgun takes no key and its events lag, so a request that never arrived waits for a person.
mail = FunctionDestination(
    "mailgun",
    send,
    probe=probe,
    progress=Progress("status", ["delivered"], ["failed"], follow_for="2d"),  # Events expire.
)
