"""A stand-in for a provider, run as its own process. Its record is the judge of every contrast.

`POST /orders` (or any other collection) makes an object, and `GET /orders?FIELD=VALUE` lists them
a page at a time. A path that starts with `/c1`, `/c2` or `/c3` overrides the process's profile.
The collection `_short` keeps 30 characters of `client_ref`, and `_blind` lists nothing.
`GET /orders/ID/receipt` gives one object under every profile, since only a reply names its id.
"""

import asyncio
import gc
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

import httpx
from aiohttp import web
from msgspec import Struct

from onceward.core import values
from onceward.local.processes import Child, free_port

LAG_HEADER = "x-reference-lag"
"""Seconds for which reads will not show the object. The fault proxy sets it."""
KEY_LIFE_HEADER = "x-reference-key-life"
"""Seconds for which this request's key is remembered, in place of the usual window."""
KEY_LIFE = 86400
PAGE_SIZE = 100


class Profile(StrEnum):
    C1 = "C1"
    """Honours `Idempotency-Key`, and can be read."""
    C2 = "C2"
    """Accepts the key and ignores it. Can be read."""
    C3 = "C3"
    """Ignores the key, and can't be read."""


_BY_PREFIX = {profile.value: profile for profile in Profile}


class Committed(Struct, frozen=True):
    collection: str
    item: dict[str, Any]
    key: str | None
    at: float
    visible_at: float


@dataclass(frozen=True)
class _UsedKey:
    body: bytes
    made: Committed
    expires_at: float


class Reference:
    """It does as little as it can for a write, since benchmarks share their cores with it."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._clear()

    def _clear(self) -> None:
        self._record: list[Committed] = []
        self._index: dict[tuple[str, ...], list[Committed]] = defaultdict(list)
        self._indexed = 0
        self._keys: dict[tuple[str, str], _UsedKey] = {}
        self._replays: list[str] = []

    async def handle(self, request: web.BaseRequest) -> web.Response:
        try:
            status, reply = self._answer(request, await request.content.read())
        except (ValueError, ConnectionError) as error:
            status, reply = 400, {"error": str(error)}
        body = values.dumps(reply).encode()
        return web.Response(status=status, body=body, content_type="application/json")

    def _answer(self, request: web.BaseRequest, body: bytes) -> tuple[int, object]:
        method, path = request.method, request.path
        if path == "/_record":
            if method == "DELETE":
                self._clear()
            return 200, {"committed": self._record, "replayed_keys": self._replays}
        profile = _BY_PREFIX.get(path.split("/")[1].upper(), self._profile)
        if method == "POST":
            return self._create(profile, path, request.headers, body)
        if method == "GET" and path.endswith("/receipt"):
            collection, _, id_ = path.removesuffix("/receipt").rpartition("/")
            found = self._find(collection, "id", id_)
            return (200, found[0].item) if found else (404, {"error": "no such object"})
        if method == "GET" and profile is not Profile.C3:
            return 200, self._page(path, {name: it for name, it in request.query.items() if it})
        return 405, {"error": f"a {profile} destination does not answer {method}"}

    def _create(
        self, profile: Profile, path: str, headers: Mapping[str, str], body: bytes
    ) -> tuple[int, object]:
        fields, now, key = values.loads(body), time.time(), headers.get("idempotency-key")
        if not isinstance(fields, dict):
            raise ValueError("the body must be a JSON object")
        if key and (known := self._keys.get((path, key))) and now < known.expires_at:
            if known.body != body:
                return 422, {"error": "this key was used with another body"}
            self._replays.append(key)
            return 201, known.made.item
        if path.endswith("/_short") and "client_ref" in fields:
            fields["client_ref"] = fields["client_ref"][:30]
        item = {**fields, "id": f"obj_{len(self._record) + 1}"}
        made = Committed(path, item, key, now, now + float(headers.get(LAG_HEADER, 0)))
        self._record.append(made)
        if key and profile is Profile.C1:
            life = float(headers.get(KEY_LIFE_HEADER, KEY_LIFE))
            self._keys[path, key] = _UsedKey(body, made, now + life)
        return 201, item

    def _find(self, collection: str, *field_and_value: str) -> list[Committed]:
        """The index is brought up to date here, so that a write need not pay for it."""
        for made in self._record[self._indexed :]:
            self._index[made.collection,].append(made)
            for field, value in made.item.items():
                self._index[made.collection, field, str(value)].append(made)
        self._indexed = len(self._record)
        return self._index.get((collection, *field_and_value), [])

    def _page(self, path: str, query: dict[str, str]) -> object:
        size = max(int(query.get("limit", PAGE_SIZE)), 1)
        start = int(query.get("offset", 0))
        filters = [pair for pair in query.items() if pair[0] not in ("limit", "offset")]
        now = time.time()
        candidates = self._find(path, *filters[0]) if filters else self._find(path)
        items = [
            made.item
            for made in candidates
            if not path.endswith("/_blind")
            and made.visible_at <= now
            and all(str(made.item.get(f)) == v for f, v in filters)
        ]
        following = f"?{urlencode({**query, 'offset': start + size})}"
        return {
            "data": items[start : start + size],
            "next": following if start + size < len(items) else None,
        }


async def serve(profile: Profile, host: str, port: int) -> None:
    """Until it is cancelled."""
    gc.set_threshold(100_000)  # The record only grows, so the collector need not keep walking it.
    runner = web.ServerRunner(web.Server(Reference(profile).handle, access_log=None))
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=2048).start()
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()


@dataclass(frozen=True)
class ReferenceProcess:
    """A running reference destination, seen from outside."""

    child: Child
    url: str

    @classmethod
    async def start(cls, folder: Path) -> Self:
        port = free_port()
        child = Child([sys.executable, "-m", __name__, port], folder / "reference.log")
        try:
            return cls(await child.ready(port), f"http://127.0.0.1:{port}")
        except BaseException:
            await child.kill()
            raise

    async def committed(self, **wanted: object) -> list[Committed]:
        """The record of objects made, filtered by their fields."""
        record = [
            Committed(**made | {"at": float(made["at"]), "visible_at": float(made["visible_at"])})
            for made in (await self._record("GET"))["committed"]
        ]
        return [made for made in record if wanted.items() <= made.item.items()]

    async def replayed_keys(self) -> list[str]:
        return list((await self._record("GET"))["replayed_keys"])

    async def clear(self) -> None:
        await self._record("DELETE")

    async def _record(self, method: str) -> Any:
        # Plain HTTP on loopback, so there is no need to spend time on loading certificates.
        async with httpx.AsyncClient(verify=False, trust_env=False, timeout=60) as http:
            return values.loads((await http.request(method, f"{self.url}/_record")).content)


if __name__ == "__main__":
    asyncio.run(serve(Profile.C2, "127.0.0.1", int(sys.argv[1])))
