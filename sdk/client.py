"""A typed client for `onceward serve`, sync and async. Repeating any call is safe."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypedDict, Unpack
from urllib.parse import quote

import httpx
import msgspec

from onceward.core import values
from onceward.core.callers import Authority
from onceward.core.effects import Effect, payload_of, type_of
from onceward.core.errors import ConfigError, InvalidEffect, OncewardError
from onceward.core.outcome import Outcome
from onceward.core.states import FindingKind, Hold, OutcomeKind, State

_MARGIN = 30.0


class ServiceError(OncewardError):
    """The service gave no outcome. The request may still have been accepted, so ask again."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RequestOptions(TypedDict, total=False):
    authority: Authority | None
    branch: str | None
    rationale: str | None
    call_id: str | None
    request_id: str
    """Repeat it when you ask again, to be told `committed` and not `duplicate`."""


@dataclass(frozen=True)
class EffectStatus:
    effect_id: str
    state: State | None
    hold: Hold | None
    classification: FindingKind | None
    version: int
    result: Any
    findings: list[dict[str, Any]]
    events: list[dict[str, Any]]


class OncewardClient:
    """The token defaults to `ONCEWARD_TOKEN`."""

    def __init__(self, url: str = "http://127.0.0.1:8080", token: str | None = None) -> None:
        self._http = httpx.Client(**_connection(url, token))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def submit(
        self,
        effect: Effect | str,
        fields: Mapping[str, Any] | None = None,
        *,
        scope: str,
        wait: float = 10,
        **options: Unpack[RequestOptions],
    ) -> Outcome:
        """Ask for an effect, given as an instance or as a type's name and its fields."""
        with _reaching():
            return _outcome(self._http.post(**_post(effect, fields, scope, wait, options)))

    def status(self, effect_id: str) -> EffectStatus | None:
        """None if no request for it was ever accepted."""
        with _reaching():
            return _status(self._http.get(_path(effect_id)))


class AsyncOncewardClient:
    """`OncewardClient`, for asyncio."""

    def __init__(self, url: str = "http://127.0.0.1:8080", token: str | None = None) -> None:
        self._http = httpx.AsyncClient(**_connection(url, token))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def submit(
        self,
        effect: Effect | str,
        fields: Mapping[str, Any] | None = None,
        *,
        scope: str,
        wait: float = 10,
        **options: Unpack[RequestOptions],
    ) -> Outcome:
        with _reaching():
            return _outcome(await self._http.post(**_post(effect, fields, scope, wait, options)))

    async def status(self, effect_id: str) -> EffectStatus | None:
        with _reaching():
            return _status(await self._http.get(_path(effect_id)))


def _connection(url: str, token: str | None) -> dict[str, Any]:
    token = (token or os.environ.get("ONCEWARD_TOKEN", "")).strip()
    if not token or not (token.isascii() and token.isprintable()):
        raise ConfigError("pass a token or set ONCEWARD_TOKEN; `onceward token` prints it")
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    return {"base_url": url, "headers": headers, "timeout": _MARGIN}


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise ServiceError(f"the service did not answer ({type(error).__name__})") from error


def _post(
    effect: Effect | str,
    fields: Mapping[str, Any] | None,
    scope: str,
    wait: float,
    options: RequestOptions,
) -> dict[str, Any]:
    if isinstance(effect, Effect):
        fields = values.loads(payload_of(effect))
        effect = type_of(type(effect)).name
    for field, value in (fields or {}).items():
        values.check_value(field, value)
    body = {"type": effect, "scope": scope, "fields": fields, "request_id": uuid.uuid4().hex}
    return {
        "url": "/v1/effects",
        "params": {"wait": wait},
        "content": values.dumps({**body, **options}),
        "timeout": wait + _MARGIN,
    }


def _path(effect_id: str) -> str:
    return f"/v1/effects/{quote(effect_id, safe='')}"


def _body(reply: httpx.Response, expected: str) -> dict[str, Any]:
    try:
        body = dict(reply.json())
    except (ValueError, TypeError):
        body = {}
    if expected in body:
        return body
    message = str(body.get("message", "not an answer from Onceward"))
    if field := body.get("field"):
        raise InvalidEffect(field, message.removeprefix(f"{field}: "))
    raise ServiceError(f"HTTP {reply.status_code}: {message}", reply.status_code)


def _outcome(reply: httpx.Response) -> Outcome:
    body = _body(reply, "outcome")
    kind, receipt = OutcomeKind(body["outcome"]), None
    if body["reference"]:
        receipt = {**body, "duplicate": kind is OutcomeKind.DUPLICATE}
    return msgspec.convert({**body, "kind": kind, "receipt": receipt}, Outcome)


def _status(reply: httpx.Response) -> EffectStatus | None:
    if reply.status_code == httpx.codes.NOT_FOUND:
        return None
    return msgspec.convert(_body(reply, "events"), EffectStatus)
