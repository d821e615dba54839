"""A faulty network beneath each HTTP client that the watch covers.

Each client fails as it does when its server hangs up, or sends a 503 and then hangs up.
"""

import http.client
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import aiohttp
from aiohttp.http import RawResponseMessage

from onceward.destinations.watch import hooks
from onceward.destinations.watch.rules import Observer, Request
from onceward.testing.patching import Call, patched

_REASON = "Service Unavailable"
_HEADERS = {"Content-Length": "0", "Connection": "close"}
_RAW_HEADERS = tuple((name.encode(), value.encode()) for name, value in _HEADERS.items())
_REPLY = b"HTTP/1.1 503 %s\r\n%s\r\n" % (
    _REASON.encode(),
    b"".join(b"%s: %s\r\n" % header for header in _RAW_HEADERS),
)


class FaultKind(StrEnum):
    LOST_REPLY = "lost reply"
    """The server gets the request and answers, and the client hears nothing."""
    DROPPED = "dropped request"
    """The server gets nothing."""
    UNAVAILABLE = "503"
    """The server gets the request and answers, and the client hears a 503."""


@dataclass(eq=False)
class Exchange:
    """What really became of one write, whatever its client heard."""

    fault: FaultKind | None = None
    status: int | None = None
    failed: bool = False
    """By itself, with no answer."""
    ended: float | None = None
    """None while the server may be at work on it, as after the client's own timeout."""

    def end(self, status: int | None = None) -> None:
        self.status, self.ended = status, time.monotonic()

    @contextmanager
    def under_way(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.ended is None:
                self.failed, name = True, type(error).__name__
                gave_up = "Timeout" in name or "Cancelled" in name
                if not gave_up or name in ("ConnectTimeout", "PoolTimeout"):
                    self.end()
            raise


class Sender(Observer):
    """Whoever is making requests. `decide` is asked about each write, before its first byte."""

    def __init__(self, harmless: Sequence[str], decide: Callable[[Request], Exchange]) -> None:
        super().__init__(harmless)
        self._decide = decide

    def exchange(self, request: Request) -> Exchange:
        return self._decide(request) if request.write else Exchange()


@dataclass
class _Pieces:
    sender: Sender
    writing: hooks.Writing
    held: list[Callable[[], Any]] = field(default_factory=list)
    """Only the body shows whether it is a write, and nothing of a dropped one may leave."""
    exchange: Exchange | None = None

    def release(self) -> Exchange:
        request = self.writing.request
        if self.exchange is None:
            self.exchange = self.sender.exchange(request) if request else Exchange()
        held, self.held = self.held, []
        with self.exchange.under_way():
            for send in held if self.exchange.fault is not FaultKind.DROPPED else ():
                send()
        return self.exchange


class Network:
    def __init__(self, sender: Callable[[], Sender | None]) -> None:
        """`sender` gives None where requests are to be left alone."""
        self._sender = sender
        self._pieces = WeakKeyDictionary[Any, _Pieces]()
        self._replies = WeakKeyDictionary[Any, Exchange]()

    @contextmanager
    def faulty(self) -> Iterator[None]:
        wrapped: list[tuple[type, str, Call]] = [
            (http.client.HTTPConnection, "putrequest", self._putrequest),
            (http.client.HTTPConnection, "send", self._send),
            (http.client.HTTPConnection, "getresponse", self._getresponse),
            (http.client.HTTPConnection, "close", self._close),
            (aiohttp.ClientRequest, "send", self._aio_send),
            (aiohttp.ClientResponse, "start", self._aio_start),
        ]
        for name in ("httpcore", "httpcore2"):
            with suppress(ImportError):
                core = import_module(name)
                pool, async_pool = core.ConnectionPool, core.AsyncConnectionPool
                wrapped += [
                    (pool, "handle_request", partial(self._handle, core)),
                    (async_pool, "handle_async_request", partial(self._handle_async, core)),
                ]
        with ExitStack() as stack:
            for each in wrapped:
                stack.enter_context(patched(*each))
            yield

    # http.client

    def _putrequest(
        self, call: Call, connection: Any, method: str, url: str, *args: Any, **named: Any
    ) -> None:
        call(method, url, *args, **named)
        if sender := self._sender():
            self._pieces[connection] = _Pieces(sender, hooks.Writing.on(connection, method, url))

    def _send(self, call: Call, connection: Any, data: Any) -> Any:
        pieces = self._pieces.get(connection)
        # A proxy's tunnel is asked for through here too, before the request's own head.
        if not pieces or (not pieces.writing.request and bytes(data).startswith(b"CONNECT ")):
            return call(data)
        if connection.sock is None and connection.auto_open:
            connection.connect()
        hooks.report_piece(pieces.sender, pieces.writing, data)
        # A caller may fill the same buffer again.
        pieces.held.append(partial(call, bytes(data) if _is_buffer(data) else data))
        if pieces.writing.body is None:
            pieces.release()
        return None

    def _getresponse(self, call: Call, connection: Any) -> Any:
        if (pieces := self._pieces.pop(connection, None)) is None:
            return call()
        with (exchange := pieces.release()).under_way():
            if exchange.fault is None:
                response = call()
                exchange.end(response.status)
                return response
            if exchange.fault is FaultKind.DROPPED:
                exchange.end()
            else:
                with connection.response_class(connection.sock, method="POST") as real:
                    real.begin()
                    real.read()
                exchange.end(real.status)
        connection.sock.close()
        connection.sock, far_end = socket.socketpair()
        with far_end:
            far_end.sendall(_REPLY if exchange.fault is FaultKind.UNAVAILABLE else b"")
        return call()

    def _close(self, call: Call, connection: Any) -> Any:
        self._pieces.pop(connection, None)
        return call()

    # httpcore and httpcore2

    def _handle(self, core: Any, call: Call, _: Any, request: Any) -> Any:
        with (exchange := self._begin(request)).under_way():
            if exchange.fault is FaultKind.DROPPED:
                return _core_reply(core, exchange, None)
            response = call(request)
            if exchange.fault:
                try:
                    response.read()
                finally:
                    response.close()
            return _core_reply(core, exchange, response)

    async def _handle_async(self, core: Any, call: Call, _: Any, request: Any) -> Any:
        with (exchange := self._begin(request)).under_way():
            if exchange.fault is FaultKind.DROPPED:
                return _core_reply(core, exchange, None)
            response = await call(request)
            if exchange.fault:
                try:
                    await response.aread()
                finally:
                    await response.aclose()
            return _core_reply(core, exchange, response)

    def _begin(self, request: Any) -> Exchange:
        sender = self._sender()
        return sender.exchange(hooks.report_core(sender, request)) if sender else Exchange()

    # aiohttp

    async def _aio_send(self, call: Call, sent: Any, *args: Any, **named: Any) -> Any:
        if not (sender := self._sender()) or sent.method == "CONNECT":
            return await call(*args, **named)
        with (exchange := sender.exchange(await hooks.report_aio(sender, sent))).under_way():
            if exchange.fault is FaultKind.DROPPED:
                exchange.end()
                raise aiohttp.ServerDisconnectedError
            response = await call(*args, **named)
        self._replies[response] = exchange
        return response

    async def _aio_start(self, call: Call, response: Any, connection: Any) -> Any:
        if (exchange := self._replies.pop(response, None)) is None:
            return await call(connection)
        if exchange.fault:
            protocol = connection.protocol
            protocol.force_close()  # So no other request gets this `read`.
            protocol.read = partial(_aio_reply, protocol.read, exchange)
        with exchange.under_way():
            started = await call(connection)
        if not exchange.fault:
            exchange.end(response.status)
        return started


def _is_buffer(data: object) -> bool:
    return isinstance(data, bytearray | memoryview)


def _core_reply(core: Any, exchange: Exchange, real: Any) -> Any:
    exchange.end(real and real.status)
    if exchange.fault is None:
        return real
    if exchange.fault is not FaultKind.UNAVAILABLE:
        raise core.RemoteProtocolError("Server disconnected without sending a response.")
    said = {"http_version": b"HTTP/1.1", "reason_phrase": _REASON.encode()}
    return core.Response(503, headers=_RAW_HEADERS, content=b"", extensions=said)


async def _aio_reply(read: Call, exchange: Exchange) -> tuple[Any, Any]:
    message, body = await read()
    if message.code < 200:
        return message, body
    await body.read()
    exchange.end(message.code)
    if exchange.fault is FaultKind.LOST_REPLY:
        raise aiohttp.ServerDisconnectedError
    (headers := message.headers.copy()).clear()
    headers.update(_HEADERS)
    reply = RawResponseMessage(
        version=message.version,
        code=503,
        reason=_REASON,
        headers=type(message.headers)(headers),
        raw_headers=_RAW_HEADERS,
        should_close=True,
        compression=None,
        upgrade=False,
        chunked=False,
    )
    return reply, aiohttp.EMPTY_PAYLOAD
