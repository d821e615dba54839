"""`onceward serve` as a real process, seen from outside."""

import asyncio
import socket
import uuid
from contextlib import asynccontextmanager, suppress

import httpx
from temporalio.client import Client
from temporalio.service import RPCError

from onceward.ledger import Ledger, waiters
from onceward.testing.proxy import FaultProxy
from onceward.worker.schedule import schedule_id
from tests.support.command import ONCEWARD, onceward
from tests.support.forked import ForkedChild
from tests.support.waiting import eventually

TOKEN, OPERATOR_TOKEN = "caller-token", "operator-token"
SIGNED = {"by": "on-call", "reason": "checked the provider's dashboard"}

# For each effect type: the reference destination's profile, and extra lines for type and route.
KINDS = {
    "keyed": ("c1", "", 'idempotency = { header = "Idempotency-Key", window = "1h" }'),
    "short-key": ("c2", "", 'idempotency = { header = "Idempotency-Key", window = "2s" }'),
    "bounded": ("c2", "", 'settle_within = "2s"'),
    "probed": ("c2", "", ""),
    "blind": ("c3", "", ""),
    "approved": ("c2", "approval = true", ""),
    "capped": ("c2", 'rate_cap = { sends = 2, per = "3s" }', ""),
    "swept": ("c2", "", ""),
}


def configuration(proxy_url, reference_url, every="1s"):
    text = f'[reconciler]\nevery = "{every}"\nsweep_every = "1s"\n'
    for kind, (profile, for_type, for_route) in KINDS.items():
        listed = 'items = "data"\nnext_page = "body:next"'
        path = f"/{profile}/{kind}"
        text += f"""
[effects."{kind}"]
destination = "{kind}"
fields = {{ order_id = "string", amount = "decimal", note = "string?", extra = "object?" }}
identity = ["order_id"]
wording = ["note"]
{for_type}

[destinations."{kind}"]
kind = "http"
url = "{proxy_url}{path}"
reference_field = "client_ref"
send_timeout = "3s"
rejected = [401, 422]
not_sent = [429]
{for_route}
"""
        if profile != "c3":
            # One item to a page, and no filter on the reference: matches sit on later pages.
            url = f"{proxy_url}{path}?order_id={{order_id}}&limit=1"
            text += f'[destinations."{kind}".probe]\nurl = "{url}"\n{listed}\n'
        if kind == "swept":
            text += f'[destinations.swept.sweep]\nurl = "{reference_url}{path}"\n{listed}\n'
    return text


def fresh():
    return uuid.uuid4().hex[:12]


def reserved_port():
    """A service starts seconds later, and a stranger on its port would pass for it.

    In TIME_WAIT the system gives the port to nobody else, and the service can still bind it.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        with socket.create_connection(address):
            server.accept()[0].close()
    return address[1]


class Service:
    child_type = ForkedChild

    def __init__(self, folder, proxy, reference, address, ledger=None, every="1s", more=""):
        self.folder, self.proxy, self.reference = folder, proxy, reference
        self.config = folder / "onceward.toml"
        self.config.write_text(configuration(proxy.url, reference.url, every) + more)
        self.queue = fresh()
        self.env = {
            "ONCEWARD_HOME": str(folder / "home"),
            "ONCEWARD_LEDGER": ledger or f"sqlite:///{folder}/ledger.db",
            "ONCEWARD_TASK_QUEUE": self.queue,
            "ONCEWARD_TOKEN": TOKEN,
            "ONCEWARD_OPERATOR_TOKEN": OPERATOR_TOKEN,
            "TEMPORAL_ADDRESS": address,
        }
        self.port = reserved_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.caller, self.operator = self._http(TOKEN), self._http(OPERATOR_TOKEN)
        self.children = []

    def _http(self, token):
        headers = {"Authorization": f"Bearer {token}"}
        limits = httpx.Limits(keepalive_expiry=1)
        return httpx.AsyncClient(base_url=self.url, headers=headers, timeout=90, limits=limits)

    async def spawn(self, *arguments, sign):
        command = [*ONCEWARD, *arguments, "--config", self.config]
        self.children.append(self.child_type(command, self.folder / f"{fresh()}.log", self.env))
        return await self.children[-1].ready(sign)

    async def start(self):
        self.child = await self.spawn("serve", "--port", self.port, sign=self.port)

    async def post(self, kind, order_id, *, wait=60, amount="180.00", note=None, **more):
        fields = {"order_id": order_id, "amount": amount, "note": note}
        body = {"type": kind, "scope": "acme/prod", "fields": fields, **more}
        return await self.caller.post("/v1/effects", params={"wait": wait}, json=body)

    async def accepted(self, kind, order_id, **more):
        reply = await self.post(kind, order_id, wait=0, **more)
        assert reply.status_code == 202, reply.text
        return reply.json()["effect_id"]

    async def effect(self, effect_id):
        return (await self.caller.get(f"/v1/effects/{effect_id}")).json()

    async def until(self, effect_id, **wanted):
        async def reached():
            found = await self.effect(effect_id)
            return found if wanted.items() <= found.items() else None

        return await eventually(reached)

    async def act(self, effect_id, verb, status=200, **more):
        body = {**SIGNED, "version": (await self.effect(effect_id)).get("version"), **more}
        reply = await self.operator.post(f"/v1/effects/{effect_id}/{verb}", json=body)
        assert reply.status_code == status, reply.text
        return reply.json()

    async def control(self, order, **more):
        reply = await self.operator.post(f"/v1/controls/{order}", json={**SIGNED, **more})
        assert reply.status_code == 200, reply.text

    async def made(self, order_id):
        return len(await self.reference.committed(order_id=order_id))

    async def cli(self, *arguments, **options):
        return await asyncio.to_thread(
            onceward, *arguments, cwd=self.folder, env=self.env, **options
        )

    async def temporal(self):
        return await Client.connect(self.env["TEMPORAL_ADDRESS"])

    async def pending_activity(self, effect_id):
        """The running workflow of an effect and its activity, once that waits to be retried."""
        client, ledger = await self.temporal(), Ledger(self.env["ONCEWARD_LEDGER"])

        async def asleep():
            for driver in await ledger.read(waiters.sleepers, [effect_id]):
                handle = client.get_workflow_handle(driver)
                for pending in (await handle.describe()).raw_description.pending_activities:
                    if pending.HasField("next_attempt_schedule_time"):
                        return handle, pending
            return None

        try:
            return await eventually(asleep)
        finally:
            await ledger.close()

    async def close(self, tidy=True):
        for child in self.children:
            await child.kill()
        await self.caller.aclose()
        await self.operator.aclose()
        if tidy:
            with suppress(RPCError):
                await (await self.temporal()).get_schedule_handle(schedule_id(self.queue)).delete()


@asynccontextmanager
async def serving(folder, reference, address, *, tidy=True, **options):
    async with FaultProxy(reference.url) as proxy:
        service = Service(folder, proxy, reference, address, **options)
        try:
            await service.start()
            yield service
        finally:
            await service.close(tidy)
