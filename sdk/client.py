"""A typed client for `onceward serve`, sync and async. Repeating any call is safe."""

import dataclasses
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, Unpack
from urllib.parse import quote

import httpx
import msgspec

from onceward.core import values
from onceward.core.errors import ConfigError, InvalidEffect, OncewardError, within
from onceward.core.model.callers import CallerOptions
from onceward.core.model.effects import Effect, payload_of, type_of
from onceward.core.model.outcomes import Outcome
from onceward.core.model.states import FindingKind, Hold, OutcomeKind, Stage, State
from onceward.destinations.tls import trusting

_MARGIN = 30.0
NEVER_ACCEPTED = "never_accepted"
"""The `code` of the one 404 that says something of the effect. Any other may be a proxy's."""

_Fields = Mapping[str, Any]
_Given = Effect | tuple[str, _Fields]


class ServiceError(OncewardError):
    """The service gave no outcome. The request may still have been accepted, so ask again."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RequestOptions(CallerOptions, total=False):
    request_id: str
    """Repeat it when you ask again, to be told `committed` and not `duplicate`."""
    wait: float | timedelta
    """Seconds to wait for a final outcome. 10 by default."""


class _Scoped(RequestOptions):
    scope: str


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
    progress: Stage | None = None
    type: str = ""
    scope: str = ""
    identity: dict[str, str] = dataclasses.field(default_factory=dict)
    outcome: Outcome | None = None
    """What a request for it would be told."""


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
        self, effect: Effect | str, fields: _Fields | None = None, **options: Unpack[_Scoped]
    ) -> Outcome:
        """Ask for an effect, given as an instance or as a type's name and its fields."""
        with _reaching():
            return _outcome(_body(self._http.post(**_one(effect, fields, options)), "outcome"))

    def submit_many(self, effects: Iterable[_Given], **options: Unpack[_Scoped]) -> list[Outcome]:
        """An outcome for each instance or (name, fields) pair. If any is invalid, none is sent."""
        with _reaching():
            return _outcomes(self._http.post(**_many(effects, options)))

    def status(self, effect_id: str, wait: float = 0) -> EffectStatus | None:
        """None if no request for it was ever accepted. Waits so many seconds for it to settle."""
        with _reaching():
            return _status(self._http.get(**_get(effect_id, wait)))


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
        self, effect: Effect | str, fields: _Fields | None = None, **options: Unpack[_Scoped]
    ) -> Outcome:
        with _reaching():
            reply = await self._http.post(**_one(effect, fields, options))
        return _outcome(_body(reply, "outcome"))

    async def submit_many(
        self, effects: Iterable[_Given], **options: Unpack[_Scoped]
    ) -> list[Outcome]:
        with _reaching():
            return _outcomes(await self._http.post(**_many(effects, options)))

    async def status(self, effect_id: str, wait: float = 0) -> EffectStatus | None:
        with _reaching():
            return _status(await self._http.get(**_get(effect_id, wait)))


def _connection(url: str, token: str | None) -> dict[str, Any]:
    token = (token or os.environ.get("ONCEWARD_TOKEN", "")).strip()
    if not token or not (token.isascii() and token.isprintable()):
        raise ConfigError("pass a token or set ONCEWARD_TOKEN; `onceward token` prints it")
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    return {"base_url": url, "headers": headers, "timeout": _MARGIN, "verify": trusting()}


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise ServiceError(f"the service did not answer ({type(error).__name__})") from error


def _one(effect: Effect | str, fields: _Fields | None, options: _Scoped) -> dict[str, Any]:
    return _post("/v1/effects", _body_of(effect, fields, options), options)


def _many(effects: Iterable[_Given], options: _Scoped) -> dict[str, Any]:
    batch, bodies = options.get("request_id") or uuid.uuid4().hex, []
    for index, each in enumerate(effects):
        effect, fields = each if isinstance(each, tuple | list) else (each, None)
        with within(f"effects.{index}"):
            # An id of its own, or a repeat within the batch would be told `committed` too.
            bodies.append(_body_of(effect, fields, options) | {"request_id": f"{batch}-{index}"})
    return _post("/v1/batches", {"effects": bodies}, options)


def _body_of(effect: Effect | str, fields: _Fields | None, options: _Scoped) -> dict[str, Any]:
    if isinstance(effect, Effect):
        fields, effect = values.loads(payload_of(effect)), type_of(type(effect)).name
    if not isinstance(effect, str):
        raise InvalidEffect("effect", "must be an Effect, or the name of a type with its fields")
    for field, value in (fields or {}).items():
        values.check_value(field, value)
    said = {name: value for name, value in options.items() if name != "wait"}
    return {"type": effect, "fields": fields, "request_id": uuid.uuid4().hex, **said}


def _post(url: str, body: dict[str, Any], options: _Scoped) -> dict[str, Any]:
    content, wait = values.dumps(body), options.get("wait", 10)
    wait = wait.total_seconds() if isinstance(wait, timedelta) else wait
    return {"url": url, "params": {"wait": wait}, "content": content, "timeout": wait + _MARGIN}


def _get(effect_id: str, wait: float) -> dict[str, Any]:
    url = f"/v1/effects/{quote(effect_id, safe='')}"
    return {"url": url, "params": {"wait": wait} if wait else None, "timeout": wait + _MARGIN}


def _json(reply: httpx.Response) -> dict[str, Any]:
    try:
        return dict(reply.json())
    except (ValueError, TypeError):
        return {}


def _body(reply: httpx.Response, expected: str) -> dict[str, Any]:
    body = _json(reply)
    if expected in body:
        return body
    message = str(body.get("message", "not an answer from Onceward"))
    if field := body.get("field"):
        raise InvalidEffect(field, body.get("problem", message))
    raise ServiceError(f"HTTP {reply.status_code}: {message}", reply.status_code)


def _outcome(body: dict[str, Any]) -> Outcome:
    kind, receipt = OutcomeKind(body["outcome"]), None
    if body["reference"]:
        receipt = {**body, "duplicate": kind is OutcomeKind.DUPLICATE}
    return msgspec.convert({**body, "kind": kind, "receipt": receipt}, Outcome)


def _outcomes(reply: httpx.Response) -> list[Outcome]:
    return [_outcome(each) for each in _body(reply, "outcomes")["outcomes"]]


def _status(reply: httpx.Response) -> EffectStatus | None:
    if reply.status_code == 404 and _json(reply).get("code") == NEVER_ACCEPTED:
        return None
    body = _body(reply, "events")
    found = msgspec.convert(body, EffectStatus)
    return dataclasses.replace(found, outcome=_outcome(body["told"])) if "told" in body else found
