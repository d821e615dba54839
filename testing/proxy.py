"""A proxy that stands in front of any HTTP destination, injects faults and records each request."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

import aiohttp
from aiohttp import web
from yarl import URL

_HOP_BY_HOP = {"connection", "content-length", "host", "keep-alive", "transfer-encoding"}


class Action(StrEnum):
    PASS = "pass"
    """Forward it, with the fault's extra headers."""
    LOSE_REPLY = "lose-reply"
    """Forward it, then hang up."""
    DROP = "drop"
    """Hang up without forwarding."""
    HOLD = "hold"
    """Neither forward nor answer. The moment to kill the sender."""
    HOLD_REPLY = "hold-reply"
    """Forward it, and never answer. The moment to kill the sender after the commit."""
    DELAY = "delay"
    """Forward it after `delay`, whether or not the sender still waits."""
    DELIVER_LATE = "deliver-late"
    """Hang up, and forward it after `delay`."""
    REFUSE = "refuse"
    """Answer with `status` without forwarding."""
    MISREPORT = "misreport"
    """Forward it, then answer with `status`."""


_UNFORWARDED = (Action.DROP, Action.HOLD, Action.REFUSE)


@dataclass(frozen=True, eq=False)
class Fault:
    """Applies to the first `times` matching requests that no earlier fault has taken."""

    action: Action
    method: str | None = "POST"
    marker: str = ""
    """Text that the request's target or body must contain."""
    times: int = 1
    delay: float = 0
    status: int = 503
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes = b'{"error":"injected by the proxy"}'


@dataclass
class Exchange:
    at: float
    method: str
    target: str
    key: str | None
    body: str
    fault: Fault | None = None
    status: int | None = None
    """The destination's answer, if the request reached it."""
    answered_at: float | None = None

    def mentions(self, marker: str) -> bool:
        return marker in self.body or marker in self.target


class FaultProxy:
    """`faults` is read and never changed, so several proxies can share one schedule."""

    def __init__(
        self, upstream: str, faults: Iterable[Fault] = (), *, host: str = "127.0.0.1", port: int = 0
    ) -> None:
        self.faults = tuple(faults)
        self.log: list[Exchange] = []
        self._upstream, self._address = str(URL(upstream).origin()), (host, port)
        self._fired: Counter[Fault] = Counter()
        self._changed = asyncio.Event()
        self._closed = asyncio.Event()

    async def __aenter__(self) -> Self:
        # No connection is kept, since aiohttp repeats a request that meets a stale one.
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding", "Content-Type"),
            auto_decompress=False,
        )
        self._server = web.ServerRunner(web.Server(self._serve), shutdown_timeout=0.01)
        await self._server.setup()
        await web.TCPSite(self._server, *self._address, backlog=1024).start()
        self.url = "http://{}:{}".format(*self._server.addresses[0])
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed.set()  # The server would not end a held request whose sender has gone.
        await self._server.cleanup()
        await self._http.close()

    def add(self, *faults: Fault) -> None:
        self.faults += faults

    def choose(self, exchange: Exchange) -> Fault | None:
        for fault in self.faults:
            matches = fault.method in (None, exchange.method) and exchange.mentions(fault.marker)
            if matches and self._fired[fault] < fault.times:
                self._fired[fault] += 1
                return fault
        return None

    def sends(self, marker: str = "") -> list[Exchange]:
        return [each for each in self.log if each.method != "GET" and each.mentions(marker)]

    async def until(self, wanted: Callable[[Exchange], object]) -> Exchange:
        """The first exchange, past or future, that satisfies the test."""
        while (found := next(filter(wanted, self.log), None)) is None:
            await self._changed.wait()
        return found

    async def struck(self, fault: Fault) -> Exchange:
        """Wait until a fault has fired and, if it forwards the request, has done so."""
        return await self.until(
            lambda e: e.fault is fault and (e.status or fault.action in _UNFORWARDED)
        )

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            body = await request.content.read()
        except ConnectionError:  # The sender died halfway, so no request was made.
            return web.Response(status=400)
        # Of the headers only the key is recorded. The others may hold credentials.
        key = request.headers.get("Idempotency-Key")
        exchange = Exchange(
            time.time(), request.method, request.raw_path, key, body.decode(errors="replace")
        )
        exchange.fault = self.choose(exchange)
        fault, reply = exchange.fault or Fault(Action.PASS), None
        self.log.append(exchange)
        self._notify()
        if fault.action is Action.DELIVER_LATE:
            request.protocol.force_close()
        if fault.action not in _UNFORWARDED:
            await asyncio.sleep(fault.delay)
            with suppress(aiohttp.ClientError):
                reply = await self._forward(exchange, request, body, fault)
        if fault.action in (Action.REFUSE, Action.MISREPORT):
            return web.Response(status=fault.status, headers=fault.headers, body=fault.body)
        if fault.action in (Action.HOLD, Action.HOLD_REPLY):
            await self._closed.wait()
        if reply is None or fault.action not in (Action.PASS, Action.DELAY):
            request.protocol.force_close()
        return web.Response() if reply is None else reply

    async def _forward(
        self, exchange: Exchange, request: web.BaseRequest, body: bytes, fault: Fault
    ) -> web.Response:
        async with self._http.request(
            request.method,
            URL(self._upstream + request.raw_path, encoded=True),
            headers=[*_end_to_end(request.headers), *fault.headers],
            data=body or None,
            allow_redirects=False,
        ) as got:
            reply = web.Response(
                status=got.status, headers=_end_to_end(got.headers), body=await got.read()
            )
        exchange.status, exchange.answered_at = got.status, time.time()
        self._notify()
        return reply


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP]
