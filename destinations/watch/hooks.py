"""Wrapping the HTTP clients that the application has imported. Outside a send, each just calls on.

They are wrapped beneath the methods that OpenTelemetry wraps, and beneath every retry loop.
"""

import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias
from weakref import WeakKeyDictionary

import wrapt

from onceward.destinations.watch.rules import WATCH, HiddenRetry, Observer, Request, Watch

Call: TypeAlias = Callable[..., Any]

# httpcore raises these only before any byte of the request is written.
_UNSENT = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol")
_LARGEST_BODY = 1024 * 1024
"""A longer one is not gathered from http.client, and counts as a stream."""


@contextmanager
def _watching(watch: Watch | None) -> Iterator[None]:
    token = WATCH.set(watch)
    try:
        yield
    finally:
        WATCH.reset(token)


@contextmanager
def _during(request: Request) -> Iterator[None]:
    """Part of a request. What the client does for it, such as a proxy's CONNECT, is not another."""
    try:
        with _watching(None):
            yield
    except BaseException as error:
        request.failed(left=type(error).__name__ not in _UNSENT)
        raise


def _submit(watch: Watch, call: Call, _: Any, function: Call, /, *args: Any, **named: Any) -> Any:
    """`run_in_executor` does not carry context variables into its thread."""

    def followed() -> Any:
        with _watching(watch):
            return function(*args, **named)

    return call(followed)


# http.client, and so urllib, urllib3, requests and botocore. It writes a request in pieces.


@dataclass
class Writing:
    method: str
    url: str
    request: Request | None = None
    """None until its head is written."""
    body: bytearray | None = None
    """None once the watch has been told of it."""
    length: int = 0

    @classmethod
    def on(cls, connection: Any, method: str, url: str) -> Self:
        through_proxy = url.startswith(("http://", "https://"))
        return cls(method, url if through_proxy else _origin(connection) + url)


_writing: WeakKeyDictionary[Any, Writing] = WeakKeyDictionary()


def _origin(connection: Any) -> str:
    host, port = connection.host, connection.port
    if tunnel := getattr(connection, "_tunnel_host", None):
        host, port = tunnel, connection._tunnel_port
    host = f"[{host}]" if ":" in host else host
    scheme = "https" if connection.default_port == 443 else "http"
    return f"{scheme}://{host}" if port == connection.default_port else f"{scheme}://{host}:{port}"


def _putrequest(
    _: Watch, call: Call, connection: Any, method: str, url: str, *args: Any, **named: Any
) -> Any:
    call(method, url, *args, **named)
    _writing[connection] = Writing.on(connection, method, url)


def _send(watch: Watch, call: Call, connection: Any, data: Any) -> Any:
    if (writing := _writing.get(connection)) is None:
        return call(data)
    try:
        request = report_piece(watch, writing, data)
    except HiddenRetry:
        connection.close()
        raise
    with _during(request):
        if connection.sock is None and connection.auto_open:
            connection.connect()
        request.left = True
        return call(data)


def report_piece(watch: Observer, writing: Writing, data: Any) -> Request:
    if writing.request is None:
        head, _, data = bytes(data).partition(b"\r\n\r\n")
        lines = (line.partition(":") for line in head.decode("latin-1").split("\r\n")[1:])
        headers = {name.lower(): value.strip() for name, _, value in lines}
        writing.request = watch.begin(writing.method, writing.url, headers)
        length = headers.get("content-length", "" if "transfer-encoding" in headers else "0")
        if length.isdecimal() and int(length) <= _LARGEST_BODY:
            writing.body, writing.length = bytearray(), int(length)
        else:
            watch.body(writing.request, None)
    if writing.body is not None:
        if plain := isinstance(data, bytes | bytearray | memoryview):
            writing.body += data
        if not plain or len(writing.body) >= writing.length:
            body, writing.body = writing.body, None
            watch.body(writing.request, bytes(body) if plain else None)
    return writing.request


def _getresponse(_: Watch, call: Call, connection: Any) -> Any:
    writing = _writing.pop(connection, None)
    if not (writing and (request := writing.request)):
        return call()
    with _during(request):
        response = call()
    request.answered(response.status)
    if response.fp is not None:
        response.fp = _File(response.fp, request, response.chunked or bool(response.length))
    return response


class _File(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A reply's body. urllib3 reads this itself, so only here does every broken one show."""

    def __init__(self, file: Any, request: Request, framed: bool) -> None:
        super().__init__(file)
        self._self_request, self._self_framed = request, framed

    def _read(self, name: str, *args: Any) -> Any:
        with _during(self._self_request):
            got = getattr(self.__wrapped__, name)(*args)
        if name == "readinto":
            asked, count = len(args[0]), got
        else:
            asked, count = args[0] if args else -1, len(got)
        # Those two return less only at the end. The others may do so at any time.
        at_end = count < asked if name in ("read", "readinto") else asked and not count
        if at_end and self._self_framed:
            self._self_request.failed()
        return got

    def read(self, *args: Any) -> Any:
        return self._read("read", *args)

    def read1(self, *args: Any) -> Any:
        return self._read("read1", *args)

    def readinto(self, buffer: Any) -> Any:
        return self._read("readinto", buffer)

    def readline(self, *args: Any) -> Any:
        return self._read("readline", *args)


def _connect_tls(watch: Watch, call: Call, connection: Any) -> Any:
    """urllib3 connects before it names its request. A failure still shows that one came after."""
    _writing.pop(connection, None)
    try:
        with _watching(None):
            return call()
    except Exception:
        watch.begin("CONNECT", _origin(connection), {}).failed()
        raise


# httpcore, and so httpx; httpcore2, and so httpx2.


def report_core(watch: Observer, sent: Any) -> Request:
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in sent.headers}
    request = watch.begin(sent.method.decode(), bytes(sent.url).decode("latin-1"), headers)
    in_memory = type(sent.stream).__name__ == "ByteStream"
    watch.body(request, b"".join(sent.stream) if in_memory else None)
    request.left = True
    return request


def _handle(watch: Watch, call: Call, _: Any, request: Any) -> Any:
    with _during(seen := report_core(watch, request)):
        return _answered(seen, call(request))


async def _handle_async(watch: Watch, call: Call, _: Any, request: Any) -> Any:
    with _during(seen := report_core(watch, request)):
        return _answered(seen, await call(request))


def _answered(request: Request, response: Any) -> Any:
    request.answered(response.status)
    response.stream = _Stream(response.stream, request)
    return response


class _Stream(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, stream: Any, request: Request) -> None:
        super().__init__(stream)
        self._self_request = request

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:  # Its reader wanted no more.
            raise
        except BaseException:
            self._self_request.failed()
            raise

    def __iter__(self) -> Iterator[bytes]:
        with self._reading():
            yield from self.__wrapped__

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._reading():
            async for part in self.__wrapped__:
                yield part


# aiohttp

_replies: WeakKeyDictionary[Any, Request] = WeakKeyDictionary()


async def _aio_connect(watch: Watch, call: Call, _: Any, req: Any, *args: Any, **named: Any) -> Any:
    try:
        with _watching(None):
            return await call(req, *args, **named)
    except BaseException:
        watch.begin(req.method, str(req.url), req.headers).failed()
        raise


async def report_aio(watch: Observer, sent: Any) -> Request:
    request = watch.begin(sent.method, str(sent.url), sent.headers)
    if isinstance(body := sent.body, sys.modules["aiohttp"].BytesPayload):
        body = await body.as_bytes()
    watch.body(request, body if isinstance(body, bytes) else None)
    request.left = True
    return request


async def _aio_send(watch: Watch, call: Call, sent: Any, *args: Any, **named: Any) -> Any:
    with _during(request := await report_aio(watch, sent)):
        response = await call(*args, **named)
    _replies[response] = request
    return response


async def _aio_receive(_: Watch, call: Call, response: Any, *args: Any, **named: Any) -> Any:
    """For the reply's head, and again for its body."""
    if (request := _replies.get(response)) is None:
        return await call(*args, **named)
    with _during(request):
        got = await call(*args, **named)
    if request.ended is None:
        request.answered(response.status)
        # Any other exception there says only that the reader has let the connection go.
        content = response.content
        broken = sys.modules["aiohttp"].ClientPayloadError, TimeoutError
        request.cut_short = lambda: isinstance(content.exception(), broken)
    return got


_CORE: dict[str, Call] = {
    "ConnectionPool.handle_request": _handle,
    "AsyncConnectionPool.handle_async_request": _handle_async,
}
_HOOKS: dict[str, dict[str, Any]] = {
    "concurrent.futures.thread": {"ThreadPoolExecutor.submit": _submit},
    "http.client": {
        "HTTPConnection.putrequest": _putrequest,
        "HTTPConnection.send": _send,
        "HTTPConnection.getresponse": _getresponse,
    },
    "urllib3.connection": {"HTTPSConnection.connect": _connect_tls},
    "httpcore": _CORE,
    "httpcore2": _CORE,
    "aiohttp": {
        "BaseConnector.connect": _aio_connect,
        "ClientRequest.send": _aio_send,
        "ClientResponse.start": _aio_receive,
        "ClientResponse.read": _aio_receive,
    },
}
_awaited: set[str] = set()


class Wrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    pass


def install() -> None:
    """Before each send, since a mocking library may have put back a method that it replaced."""
    for name in _HOOKS:
        if module := sys.modules.get(name):
            _wrap(module)
        elif name not in _awaited:
            _awaited.add(name)
            wrapt.register_post_import_hook(_wrap, name)


def _wrap(module: Any) -> None:
    _awaited.discard(module.__name__)
    for target, hook in _HOOKS[module.__name__].items():
        kind, _, name = target.partition(".")
        if (owner := getattr(module, kind, None)) is None:  # Another thread is importing it.
            continue
        method = inner = vars(owner).get(name)
        while inner is not None and not isinstance(inner, Wrapper):
            inner = getattr(inner, "__wrapped__", None)
        if method and inner is None:
            setattr(owner, name, Wrapper(method, partial(_dispatch, hook)))


def _dispatch(hook: Call, call: Call, instance: Any, args: Any, named: Any) -> Any:
    if (watch := WATCH.get()) is None or not watch.active:
        return call(*args, **named)
    return hook(watch, call, instance, *args, **named)
