"""A proxy that stands in front of any HTTP destination, injects faults and records each request."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

import h11
import httpx

_HOP_BY_HOP = {b"connection", b"content-length", b"host", b"keep-alive", b"transfer-encoding"}


class Action(StrEnum):
    PASS = "pass"
    """Forward it, with the fault's extra headers."""
    LOSE_REPLY = "lose-reply"
    """Forward it, then hang up."""
    DROP = "drop"
    """Hang up without forwarding."""
    HOLD = "hold"
    """Neither forward nor answer. A cue to kill the sender."""
    HOLD_REPLY = "hold-reply"
    """Forward it, and never answer. A cue to kill the sender after the commit."""
    DELAY = "delay"
    """Forward it after `delay`, whether or not the sender still waits."""
    DELIVER_LATE = "deliver-late"
    """Hang up, and forward it after `delay`."""
    REFUSE = "refuse"
    """Answer with `status` without forwarding."""
    MISREPORT = "misreport"
    """Forward it, then answer with `status`."""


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
        self._upstream, self._address = httpx.URL(upstream), (host, port)
        self._fired: Counter[Fault] = Counter()
        self._changed = asyncio.Event()
        self._handlers: set[asyncio.Task[None]] = set()
        self._tls = httpx.create_ssl_context() if self._upstream.scheme == "https" else False
        self._idle: list[httpx.AsyncHTTPTransport] = []

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._connected, *self._address, backlog=1024)
        self.url = "http://{}:{}".format(*self._server.sockets[0].getsockname())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers, return_exceptions=True)
        for transport in self._idle:
            await transport.aclose()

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
        forwards = fault.action not in (Action.DROP, Action.HOLD, Action.REFUSE)
        return await self.until(lambda e: e.fault is fault and (e.status or not forwards))

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        handler = asyncio.create_task(self._serve(reader, writer))
        self._handlers.add(handler)
        handler.add_done_callback(self._handlers.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = h11.Connection(h11.SERVER)
        try:
            with suppress(OSError, h11.ProtocolError, httpx.HTTPError):
                while request := await _receive(peer, reader):
                    reply = await self._handle(*request, reader, writer)
                    if reply is None:
                        break
                    status, headers, body = reply
                    headers.append((b"content-length", b"%d" % len(body)))
                    head = h11.Response(status_code=status, headers=headers)
                    parts = (head, h11.Data(body), h11.EndOfMessage())
                    writer.write(b"".join(peer.send(part) or b"" for part in parts))
                    await writer.drain()
                    peer.start_next_cycle()
        finally:
            writer.close()

    async def _handle(
        self,
        head: h11.Request,
        body: bytes,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> tuple[int, list[tuple[bytes, bytes]], bytes] | None:
        # Of the headers only the key is recorded. The others may hold credentials.
        key = dict(head.headers).get(b"idempotency-key", b"").decode("latin-1") or None
        text = body.decode(errors="replace")
        exchange = Exchange(time.time(), head.method.decode(), head.target.decode(), key, text)
        exchange.fault = self.choose(exchange)
        fault = exchange.fault or Fault(Action.PASS)
        self.log.append(exchange)
        self._notify()
        injected = (fault.status, _encoded(fault.headers), b'{"error":"injected by the proxy"}')
        if fault.action is Action.REFUSE:
            return injected
        if fault.action in (Action.DROP, Action.DELIVER_LATE):
            writer.close()
        if fault.action not in (Action.DROP, Action.HOLD):
            await asyncio.sleep(fault.delay)
            reply = await self._forward(exchange, head, body, fault)
            if fault.action in (Action.PASS, Action.DELAY, Action.MISREPORT):
                return injected if fault.action is Action.MISREPORT else reply
        if fault.action in (Action.HOLD, Action.HOLD_REPLY):
            await reader.read()
        return None

    async def _forward(
        self, exchange: Exchange, head: h11.Request, body: bytes, fault: Fault
    ) -> tuple[int, list[tuple[bytes, bytes]], bytes]:
        headers = [*_end_to_end(head.headers), *_encoded(fault.headers)]
        url = self._upstream.copy_with(raw_path=head.target)
        limits = httpx.Limits(keepalive_expiry=1)
        transport = (
            self._idle.pop() if self._idle else httpx.AsyncHTTPTransport(self._tls, limits=limits)
        )
        try:
            request = httpx.Request(exchange.method, url, headers=headers, content=body)
            response = await transport.handle_async_request(request)
            content = b"".join([chunk async for chunk in response.aiter_raw()])
        finally:
            self._idle.append(transport)
        exchange.status, exchange.answered_at = response.status_code, time.time()
        self._notify()
        return response.status_code, _end_to_end(response.headers.raw), content


async def _receive(
    peer: h11.Connection, reader: asyncio.StreamReader
) -> tuple[h11.Request, bytes] | None:
    head, body = None, b""
    while True:
        event = peer.next_event()
        if event is h11.NEED_DATA:
            peer.receive_data(await reader.read(65536))
        elif isinstance(event, h11.Request):
            head = event
        elif isinstance(event, h11.Data):
            body += event.data
        else:
            return (head, body) if head and isinstance(event, h11.EndOfMessage) else None


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP]


def _encoded(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers]
