"""An imitation of a bank that has no idempotency keys: each request that arrives moves money."""

import time
from dataclasses import dataclass
from typing import Self

from aiohttp import web


@dataclass
class Movement:
    id: str
    transfer_id: str
    kind: str
    at: float


class Bank:
    def __init__(self, balances: dict[str, int]) -> None:
        self.balances = balances
        self.movements: list[Movement] = []

    async def __aenter__(self) -> Self:
        app, path = web.Application(), "/transfers/{transfer_id}/{kind}"
        app.add_routes([web.post(path, self.move), web.get(path, self.search)])
        self._server = web.AppRunner(app)
        await self._server.setup()
        await web.TCPSite(self._server, "127.0.0.1", 0).start()
        self.url = "http://{}:{}".format(*self._server.addresses[0])
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._server.cleanup()

    def made(self, transfer_id: str, kind: str) -> list[Movement]:
        return [it for it in self.movements if (it.transfer_id, it.kind) == (transfer_id, kind)]

    async def move(self, request: web.Request) -> web.Response:
        asked = await request.json()
        if asked["account"] not in self.balances:
            return web.Response(status=422, text="no such account")
        self.balances[asked["account"]] += asked["cents"]
        made = Movement(f"mv_{len(self.movements) + 1}", **request.match_info, at=time.monotonic())
        self.movements.append(made)
        return web.json_response({"id": made.id})

    async def search(self, request: web.Request) -> web.Response:
        return web.json_response([it.id for it in self.made(**request.match_info)])
