"""One request on one connection, through aiohttp, which takes a third of httpx's time for it."""

import asyncio
import urllib.request
import zlib
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, lru_cache

import aiohttp
import httpx
from aiohttp.connector import Connection
from yarl import URL

from onceward.destinations.tls import trusting

MAX_REPLY_BYTES = 8 * 1024 * 1024
_TOO_LARGE = f"the reply is larger than {MAX_REPLY_BYTES >> 20} MiB"
tls = cache(trusting)
_LONGEST_HEADER = 64 * 1024
_BEFORE_WRITING: ContextVar[Callable[[], None] | None] = ContextVar("before writing", default=None)


class Stop(Exception):
    """The message is safe to store."""


class _Request(aiohttp.ClientRequest):
    async def send(self, conn: Connection) -> aiohttp.ClientResponse:
        # The connection is made, through TLS and any proxy's tunnel, and holds none of this yet.
        if check := _BEFORE_WRITING.get():
            check()
        return await super().send(conn)


class Transport:
    def __init__(self, ca_file: str | None) -> None:
        self._ca_file = ca_file
        self._session: aiohttp.ClientSession | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._proxies: dict[tuple[str, str], str | None] = {}

    async def exchange(
        self,
        method: str,
        address: str,
        headers: Mapping[str, str],
        content: bytes,
        before_writing: Callable[[], None] | None,
    ) -> tuple[int, dict[str, str], bytes]:
        """aiohttp repeats a PUT whose connection breaks, unless `before_writing` then raises."""
        url, token = _url(address), _BEFORE_WRITING.set(before_writing)
        try:
            response = await self._open().request(
                method,
                url,
                headers=headers,
                data=content or None,
                allow_redirects=False,
                proxy=self._proxy(url),
                ssl=tls(self._ca_file),
            )
        finally:
            _BEFORE_WRITING.reset(token)
        body = bytearray()
        try:
            while chunk := await response.content.readany():
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise Stop(_TOO_LARGE)
        except BaseException:
            response.close()
            raise
        response.release()
        said: dict[str, str] = {}
        for name, value in response.headers.items():
            key = name.lower()
            said[key] = f"{said[key]}, {value}" if key in said else value
        return response.status, said, _inflated(bytes(body), said.get("content-encoding", ""))

    async def close(self) -> None:
        session, self._session = self._session, None
        if session and self._loop is asyncio.get_running_loop():
            await session.close()

    def _open(self) -> aiohttp.ClientSession:
        loop = asyncio.get_running_loop()
        if self._session is None or self._loop is not loop:
            self._loop, self._proxies = loop, {}
            self._session = aiohttp.ClientSession(
                # A server that closes an idle connection as we reuse it makes a send ambiguous.
                # Servers commonly wait two seconds or more, so we give ours up first.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
                request_class=_Request,
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("Accept-Encoding", "Content-Type"),
                timeout=aiohttp.ClientTimeout(),
                auto_decompress=False,
                max_line_size=_LONGEST_HEADER,
                max_field_size=_LONGEST_HEADER,
            )
        return self._session

    def _proxy(self, url: URL) -> str | None:
        """From the environment. aiohttp would look again for each request, and in .netrc too."""
        if (origin := (url.scheme, url.host_port_subcomponent or "")) not in self._proxies:
            known = {} if urllib.request.proxy_bypass(origin[1]) else urllib.request.getproxies()
            found = known.get(url.scheme) or known.get("all")
            self._proxies[origin] = found and (found if "://" in found else f"http://{found}")
        return self._proxies[origin]


def explain(error: BaseException) -> str:
    if isinstance(error, Stop):
        return str(error)
    # Their own text holds the URL, which may hold a key.
    if isinstance(error, aiohttp.ClientResponseError):
        return f"{type(error).__name__} {error.status} {error.message}"
    return f"{type(error).__name__} {'' if isinstance(error, aiohttp.InvalidURL) else error}"


@lru_cache(maxsize=256)
def _url(address: str) -> URL:
    """Marked as encoded, or yarl would undo the escapes that keep a field inside its segment."""
    return URL(str(httpx.URL(address)), encoded=True)


def _inflated(body: bytes, encoding: str) -> bytes:
    """The client would inflate a whole chunk, however large, before we could measure it."""
    if not body or encoding.lower() in ("", "identity", "none", "utf-8"):
        return body
    if encoding.lower() not in ("gzip", "x-gzip", "deflate"):
        raise Stop("the reply is in an encoding that was not asked for")
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    if len(plain := stream.decompress(body, MAX_REPLY_BYTES + 1)) > MAX_REPLY_BYTES:
        raise Stop(_TOO_LARGE)
    if not stream.eof:
        raise Stop("the reply is cut short")
    return plain
