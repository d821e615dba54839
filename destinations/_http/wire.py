"""Single HTTP exchanges, with a true deadline and an honest account of what was sent."""

import asyncio
import json
import re
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC
from decimal import Decimal
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any

import aiohttp
import httpx

from onceward.core import values
from onceward.core.model.answers import Ambiguous, NotSent
from onceward.core.options import Mistake
from onceward.destinations._http import reply_limits, templates
from onceward.destinations._http.transport import Stop, Transport, explain, tls
from onceward.destinations.base import Outbound
from onceward.destinations.secrets import Secrets

HEADER = "header:"
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")

Request = tuple[str, str, dict[str, str], bytes]
"""The method, URL, headers and body."""

EXCHANGES: ContextVar[list[str] | None] = ContextVar("exchanges", default=None)
"""Set by `verify`, which shows each request and reply, without their credentials."""


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    """By their names in lower case."""
    body: bytes

    @cached_property
    def _parsed(self) -> Any:
        try:
            return json.loads(self.body, parse_float=Decimal, parse_constant=str)
        except (ValueError, ArithmeticError, RecursionError):
            return None

    def json(self) -> Any:
        """The parsed body, or None if it is not JSON."""
        return self._parsed

    def at(self, path: str) -> list[Any] | None:
        """What stands at a dotted path or at "header:NAME". None if that can't be read."""
        if path.startswith(HEADER):
            return [self.headers.get(path.removeprefix(HEADER).strip().lower())]
        unreadable = self.json() is None and self.status != httpx.codes.NO_CONTENT
        return None if unreadable else values.dig_each(self.json(), path)

    def contains(self, text: str) -> bool | None:
        """None if the body can't be read as text."""
        if text.encode() in self.body:
            return True
        if self.json() is not None:  # Without its escapes and its layout.
            return text in templates.flattened(self.json())
        return None if re.search("[\x00\ufffd]", self.body.decode(errors="replace")) else False

    @property
    def retry_after(self) -> float | None:
        stated = self.headers.get("retry-after", "").strip()
        try:
            if stated.isdecimal():
                return float(stated[:12])
            date = parsedate_to_datetime(stated)
        except ValueError:
            return None
        # HTTP's dates are in UTC, even in the form that doesn't say so.
        return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time(), 0)


class ScanFailed(Exception):
    """A read of the destination proves nothing. The message is safe to store."""


class NoCredentials(Stop):
    """The message is safe to store."""


class Credentials:
    """These never change. Subclasses fetch theirs."""

    def __init__(self, headers: Mapping[str, str], secrets: Sequence[str] = ()) -> None:
        self._headers, self.secrets = headers, secrets

    async def headers(self) -> Mapping[str, str]:
        return self._headers

    def refused(self) -> None:
        """The destination answered 401."""

    async def close(self) -> None:
        pass


class Wire:
    """No retries and no redirects: either would be a second attempt under one claim."""

    def __init__(
        self,
        headers: Mapping[str, str],
        secrets: Iterable[str] | Secrets = (),
        credentials: Credentials | None = None,
        *,
        ca_file: str | None = None,
        shown: bool = True,
    ) -> None:
        """With `shown` false, `verify` leaves out its exchanges."""
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name) or not (value.isascii() and value.isprintable()):
                raise Mistake("headers", f"{name!r} must be one line of ASCII")
        self._headers = {"User-Agent": "onceward", "Accept": "application/json"}
        self._headers.update({name: value.strip() for name, value in headers.items()})
        self.secrets = secrets if isinstance(secrets, Secrets) else Secrets(secrets)
        self.secrets.keep(credentials.secrets if credentials else (), headers)
        self._credentials, self._shown = credentials, shown
        if ca_file is not None:
            try:
                tls(ca_file)
            except OSError:
                raise Mistake("ca_file", f"can't read PEM certificates from {ca_file}") from None
        self._transport = Transport(ca_file)

    async def send(
        self, outbound: Outbound, method: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> Reply | NotSent | Ambiguous:
        begun = False

        def begin() -> None:
            nonlocal begun
            if begun:
                raise Stop("the connection closed with no reply")
            if outbound.remaining <= 0:
                raise Stop("the claim expired")
            begun = True

        try:
            async with asyncio.timeout(outbound.remaining):
                return await self._exchange((method, url, await self._merged(headers), body), begin)
        except Exception as error:
            reason = self._explain(error)
            return Ambiguous(reason) if begun else NotSent(reason)

    async def read(self, request: Request) -> Reply:
        """A request that changes nothing. Any reply is returned; with none, `ScanFailed`."""
        method, url, headers, body = request
        try:
            merged = (await self._merged(headers)).items()
            # A condition such as "only if it is new" is for the send.
            kept = {name: value for name, value in merged if not name.lower().startswith("if-")}
            return await self._exchange((method, url, kept, body), None)
        except (aiohttp.ClientError, httpx.InvalidURL, zlib.error, OSError, Stop) as error:
            raise ScanFailed(self._explain(error)) from None

    async def get(self, url: str) -> Reply:
        reply = await self.read(("GET", url, {}, b""))
        if reply.status != httpx.codes.OK:
            raise ScanFailed(self.reason(reply))
        return reply

    def reason(self, reply: Reply) -> str:
        """The status and the provider's own words, without our credentials."""
        said = self.secrets.scrub(reply.body.decode(errors="replace"), 20_000)
        return values.brief(f"HTTP {reply.status}: {' '.join(said.split())}".rstrip(": "))

    async def close(self) -> None:
        await self._transport.close()
        if self._credentials:
            await self._credentials.close()

    async def _merged(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Of headers whose names differ only in case, the last stands."""
        credentials = await self._credentials.headers() if self._credentials else {}
        if credentials:
            self.secrets.note(credentials)
        latest = {}
        for name, value in (*self._headers.items(), *credentials.items(), *headers.items()):
            latest[name.lower()] = name, value
        return dict(latest.values())

    async def _exchange(self, request: Request, begin: Callable[[], None] | None) -> Reply:
        reply = Reply(*await self._transport.exchange(*request, begin))
        if reply.status == 401 and self._credentials:
            self._credentials.refused()
        reply_limits.check(reply.body)
        if self._shown and (seen := EXCHANGES.get()) is not None:
            asked = f"{request[0]} {request[1]} {request[3].decode(errors='replace')}"
            seen.append(f"request: {self.secrets.scrub(asked, 1000)}\nreply: {self.reason(reply)}")
        return reply

    def _explain(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return "no reply before the send deadline"
        return values.brief(self.secrets.scrub(explain(error)))


def word(value: object) -> str:
    """Checks a value that goes into a header."""
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value.strip()):
        raise Mistake("must be one word of ASCII, and not empty")
    return value.strip()


def header_name(name: str) -> str:
    if not _HEADER_NAME.fullmatch(name):
        raise Mistake("can't name a header; use letters, digits and -")
    return name
