"""Single HTTP exchanges, with a true deadline and an honest account of what was sent."""

import asyncio
import re
import ssl
import time
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpx

from onceward.core import values
from onceward.core.answers import Ambiguous, NotSent
from onceward.core.errors import ConfigError
from onceward.destinations.base import Outbound
from onceward.destinations.secrets import Secrets

MAX_REPLY_BYTES = 8 * 1024 * 1024
LONGEST_RETRY_AFTER = 86400.0
_TOO_LARGE = f"the reply is larger than {MAX_REPLY_BYTES >> 20} MiB"

# Only these prove that no byte left. Their base classes also cover failures that prove nothing.
_UNSENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.UnsupportedProtocol)
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")


@dataclass(frozen=True)
class Reply:
    status: int
    headers: httpx.Headers
    url: httpx.URL
    body: bytes

    def json(self) -> Any:
        """The parsed body, or None if it is not JSON."""
        try:
            return values.loads(self.body)
        except ValueError:
            return None

    @property
    def retry_after(self) -> float | None:
        stated = self.headers.get("retry-after", "").strip()
        try:
            if stated.isdecimal():
                return min(float(stated), LONGEST_RETRY_AFTER)
            delay = parsedate_to_datetime(stated).timestamp() - time.time()
        except ValueError:
            return None
        return min(max(delay, 0), LONGEST_RETRY_AFTER)


class ScanFailed(Exception):
    """A read of the destination proves nothing. The message is safe to store."""


class _Stop(Exception):
    pass


class Wire:
    """No retries and no redirects: either would be a second attempt under one claim."""

    def __init__(self, headers: Mapping[str, str], secrets: Iterable[str] = ()) -> None:
        for name, value in headers.items():
            if not HEADER_NAME.fullmatch(name) or not (value.isascii() and value.isprintable()):
                raise ConfigError(f"headers: {name!r} must be one line of ASCII")
        self._headers = httpx.Headers({"User-Agent": "onceward", "Accept": "application/json"})
        self._headers.update({name: value.strip() for name, value in headers.items()})
        self.secrets = Secrets.of_headers(headers, secrets)
        # One shared client slows quadratically with its requests, so each serves one at a time.
        self._idle: list[httpx.AsyncClient] = []

    async def send(
        self, outbound: Outbound, method: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> Reply | NotSent | Ambiguous:
        begun = False

        async def trace(step: str, _: object) -> None:
            nonlocal begun
            # A forward proxy's CONNECT also passes here, which errs on the side of doubt.
            if step.endswith("send_request_headers.started"):
                if outbound.remaining <= 0:
                    raise _Stop("the claim expired")
                begun = True

        try:
            request = self._request(method, url, headers, body, {"trace": trace})
            async with asyncio.timeout(outbound.remaining):
                return await self._exchange(request)
        except Exception as error:
            reason = self._explain(error)
            unsent = isinstance(error, (*_UNSENT, httpx.InvalidURL)) or (
                not begun and isinstance(error, TimeoutError | _Stop)
            )
            return NotSent(reason) if unsent else Ambiguous(reason)

    async def get(self, url: str | httpx.URL) -> Reply:
        """A successful read, or `ScanFailed`."""
        try:
            reply = await self._exchange(self._request("GET", url, {}, b"", {}))
        except (httpx.HTTPError, httpx.InvalidURL, zlib.error, _Stop) as error:
            raise ScanFailed(self._explain(error)) from None
        if reply.status != httpx.codes.OK:
            raise ScanFailed(self.reason(reply))
        return reply

    def reason(self, reply: Reply) -> str:
        """The status and the provider's own words, without our credentials."""
        said = self.secrets.scrub(reply.body[:20_000].decode(errors="replace"))
        return values.brief(f"HTTP {reply.status}: {' '.join(said.split())}".rstrip(": "))

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def _request(
        self,
        method: str,
        url: str | httpx.URL,
        headers: Mapping[str, str],
        body: bytes,
        extensions: dict[str, Any],
    ) -> httpx.Request:
        merged = self._headers.copy()
        merged.update(headers)
        return httpx.Request(method, url, headers=merged, content=body, extensions=extensions)

    async def _exchange(self, request: httpx.Request) -> Reply:
        client = self._idle.pop() if self._idle else _client()
        try:
            response = await client.send(request, stream=True)
            try:
                body = bytearray()
                async for chunk in response.aiter_raw():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        raise _Stop(_TOO_LARGE)
            finally:
                await response.aclose()
            content = _inflated(bytes(body), response.headers.get("content-encoding", ""))
            return Reply(response.status_code, response.headers, request.url, content)
        finally:
            self._idle.append(client)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return "no reply before the send deadline"
        said = self.secrets.scrub(str(error))
        return values.brief(said if isinstance(error, _Stop) else f"{type(error).__name__} {said}")


def _inflated(body: bytes, encoding: str) -> bytes:
    """httpx would inflate a whole chunk, however large, before we could measure it."""
    if not body or encoding.lower() not in ("gzip", "deflate"):
        return body
    plain = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, MAX_REPLY_BYTES + 1)
    if len(plain) > MAX_REPLY_BYTES:
        raise _Stop(_TOO_LARGE)
    return plain


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _client() -> httpx.AsyncClient:
    return httpx.AsyncClient(
        verify=_tls(),
        timeout=None,
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        # A server that closes an idle connection as we reuse it makes a send ambiguous. Servers
        # commonly wait two seconds or more, so we give ours up first.
        limits=httpx.Limits(keepalive_expiry=1.0),
    )
