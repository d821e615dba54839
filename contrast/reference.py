"""A stand-in for a provider, run as its own process. Its record is the judge of every contrast.

`POST /orders` (or any other collection) makes an object, and `GET /orders?FIELD=VALUE` lists them
a page at a time. A path that starts with `/c1`, `/c2` or `/c3` overrides the process's profile.
The collection `_short` keeps 30 characters of `client_ref`, and `_blind` lists nothing.
`GET /orders/ID/receipt` gives one object under every profile, since only a reply names its id.
"""

import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, urlencode

import httpx
import uvicorn
from starlette.types import Receive, Scope, Send

from onceward.core import values
from onceward.local.processes import Child, free_port

LAG_HEADER = "x-reference-lag"
"""Seconds for which reads will not show the object. The fault proxy sets it."""
KEY_LIFE_HEADER = "x-reference-key-life"
"""Seconds for which this request's key is remembered, in place of the usual window."""
PAGE_SIZE = 100


class Profile(StrEnum):
    C1 = "C1"
    """Honours `Idempotency-Key`, and can be read."""
    C2 = "C2"
    """Accepts the key and ignores it. Can be read."""
    C3 = "C3"
    """Ignores the key, and can't be read."""


@dataclass(frozen=True)
class Committed:
    collection: str
    item: dict[str, Any]
    key: str | None
    at: float
    visible_at: float


class Reference:
    """A bare ASGI application, since benchmarks share their cores with it."""

    def __init__(self, profile: Profile, key_window: float) -> None:
        self._profile, self._key_window = profile, key_window
        self._clear()

    def _clear(self) -> None:
        self._record: list[Committed] = []
        self._index: dict[tuple[str, ...], list[Committed]] = defaultdict(list)
        self._keys: dict[tuple[str, str], tuple[bytes, Committed, float]] = {}
        self._replays: list[str] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body", False)
        try:
            status, reply = self._answer(scope, body)
        except ValueError as error:
            status, reply = 400, {"error": str(error)}
        text = values.dumps(reply).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(text))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": text})

    def _answer(self, scope: Scope, body: bytes) -> tuple[int, object]:
        method, path = scope["method"], scope["path"]
        if path == "/_record":
            if method == "DELETE":
                self._clear()
            return 200, {"committed": self._record, "replayed_keys": self._replays}
        profile = Profile.__members__.get(path.split("/")[1].upper(), self._profile)
        if method == "POST":
            headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
            return self._create(profile, path, headers, body)
        if method == "GET" and path.endswith("/receipt"):
            collection, _, id_ = path.removesuffix("/receipt").rpartition("/")
            found = self._index.get((collection, "id", id_))
            return (200, found[0].item) if found else (404, {"error": "no such object"})
        if method == "GET" and profile is not Profile.C3:
            return 200, self._page(path, dict(parse_qsl(scope["query_string"].decode())))
        return 405, {"error": f"a {profile} destination does not answer {method}"}

    def _create(
        self, profile: Profile, path: str, headers: dict[str, str], body: bytes
    ) -> tuple[int, object]:
        fields, now, key = values.loads(body), time.time(), headers.get("idempotency-key")
        if not isinstance(fields, dict):
            raise ValueError("the body must be a JSON object")
        if key and (known := self._keys.get((path, key))) and now < known[2]:
            if known[0] != body:
                return 422, {"error": "this key was used with another body"}
            self._replays.append(key)
            return 201, known[1].item
        if path.endswith("/_short") and "client_ref" in fields:
            fields["client_ref"] = fields["client_ref"][:30]
        item = {**fields, "id": f"obj_{len(self._record) + 1}"}
        made = Committed(path, item, key, now, now + float(headers.get(LAG_HEADER, 0)))
        self._record.append(made)
        self._index[path,].append(made)
        for field, value in item.items():
            self._index[path, field, str(value)].append(made)
        if key and profile is Profile.C1:
            life = float(headers.get(KEY_LIFE_HEADER, self._key_window))
            self._keys[path, key] = (body, made, now + life)
        return 201, item

    def _page(self, path: str, query: dict[str, str]) -> object:
        size = max(int(query.get("limit", PAGE_SIZE)), 1)
        start = int(query.get("offset", 0))
        filters = [pair for pair in query.items() if pair[0] not in ("limit", "offset")]
        now = time.time()
        items = [
            made.item
            for made in self._index.get((path, *filters[0]) if filters else (path,), [])
            if not path.endswith("/_blind")
            and made.visible_at <= now
            and all(str(made.item.get(f)) == v for f, v in filters)
        ]
        following = f"?{urlencode({**query, 'offset': start + size})}"
        return {
            "data": items[start : start + size],
            "next": following if start + size < len(items) else None,
        }


def serve(profile: Profile, host: str, port: int, key_window: float = 86400) -> None:
    app = Reference(profile, key_window)
    uvicorn.run(app, host=host, port=port, log_level="warning", lifespan="off", proxy_headers=False)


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
    serve(Profile.C2, "127.0.0.1", int(sys.argv[1]))
