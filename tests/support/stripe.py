"""localstripe, an imitation of Stripe. It is GPL, so it runs in a process of its own."""

import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx

from onceward import Effect, Identity, StripeRefunds, Wording
from onceward.local.processes import Child, free_port

KEY = "sk_test_12345"
# Its own command listens on every interface, and shares one state file between instances.
_LAUNCH = """
import sys
from aiohttp import web
from localstripe import server
server.store.dump_to_disk = lambda: None
web.run_app(server.app, host="127.0.0.1", port=int(sys.argv[1]))
"""


class Refund(Effect, name="refund.create"):
    return_id: Identity[str]
    payment_intent: str
    amount: int
    metadata: dict[str, str] | None = None
    note: Wording[str] = ""


def routes(base_url):
    """Declared as C2, because localstripe ignores keys."""
    return {Refund: StripeRefunds(api_key=KEY, base_url=base_url, key_window=None)}


@dataclass
class LocalStripe:
    url: str
    key: str
    http: httpx.AsyncClient

    async def new_payment(self, amount=100_000):
        """The id of a payment intent that has been paid."""
        form = {"amount": amount, "currency": "usd", "payment_method": "pm_card_visa"}
        reply = await self.http.post("/v1/payment_intents", data={**form, "confirm": "true"})
        return reply.raise_for_status().json()["id"]

    async def refunds(self, payment):
        reply = await self.http.get("/v1/refunds", params={"payment_intent": payment, "limit": 500})
        return reply.raise_for_status().json()["data"]


@asynccontextmanager
async def localstripe(folder):
    port = free_port()
    url, headers = f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {KEY}"}
    child = Child([sys.executable, "-c", _LAUNCH, port], folder / "localstripe.log")
    try:
        await child.ready(port)
        async with httpx.AsyncClient(base_url=url, headers=headers, timeout=30) as http:
            yield LocalStripe(url, KEY, http)
    finally:
        await child.kill()
