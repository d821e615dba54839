"""Credentials that are worked out for each request, before a byte of it has left."""

import asyncio
import inspect
import time
from base64 import b64encode
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias
from urllib.parse import parse_qsl, quote

from pydantic import AfterValidator, WrapValidator, model_validator

from onceward.core.options import Expanded, Mistake, Table, Validate, checked_as, optional, required
from onceward.destinations._http import templates
from onceward.destinations._http.wire import (
    Credentials,
    NoCredentials,
    Reply,
    ScanFailed,
    Wire,
    header_name,
    word,
)

Source: TypeAlias = Callable[[], str | Mapping[str, str] | Awaitable[str | Mapping[str, str]]]
"""Gives a bearer token, or headers. It is called for each request, so it does its own caching."""

_NEEDS = {"basic": ("username", "password"), "oauth2": ("token_url", "client_id", "client_secret")}
_TAKES = {"basic": (), "oauth2": ("scope", "client_in", "header")}


class Auth(Table):
    kind: Literal["basic", "oauth2"] = required("HTTP basic, or OAuth2's client credentials.")
    username: Expanded = optional("For basic.")
    password: Expanded = optional("For basic.")
    token_url: templates.HttpUrl = optional("For oauth2: where tokens are issued.")
    client_id: Expanded = optional("For oauth2.")
    client_secret: Expanded = optional("For oauth2.")
    scope: Expanded = optional("For oauth2: the scopes to ask for, separated by spaces.")
    client_in: Literal["header", "body"] = optional("For oauth2: where the id and secret go.")
    header: Annotated[str, AfterValidator(header_name)] = optional(
        "For oauth2: a header that takes the bare token, not Authorization."
    )

    @model_validator(mode="after")
    def _whole(self) -> Self:
        given, needed = self.model_fields_set - {"kind"}, _NEEDS[self.kind]
        if missing := [key for key in needed if key not in given]:
            raise Mistake(missing[0], f"is missing; {self.kind} needs it")
        if extra := given - {*needed, *_TAKES[self.kind]}:
            raise Mistake(min(extra), f"means nothing to {self.kind}; remove it")
        return self


def _or_a_function(given: object, validate: Validate) -> object:
    return given if callable(given) else validate(given)


Word = Annotated[Expanded, AfterValidator(word)]
Token = Annotated[str | Source, checked_as(Word), WrapValidator(_or_a_function)]
AnyAuth = Annotated[
    Auth | Mapping[str, Any] | Source | None, checked_as(Auth | None), WrapValidator(_or_a_function)
]


def credentials(given: AnyAuth, ca_file: str | None) -> Credentials | None:
    if given is None:
        return None
    if callable(given):
        return Called(given)
    auth = Auth.model_validate(given)
    if auth.kind == "basic":
        return Credentials(_basic(auth.username, auth.password), [auth.password])
    return ClientCredentials(auth, ca_file)


def bearer(token: Token) -> Credentials:
    return Called(token) if callable(token) else Credentials(_bearer_header(token))


class Called(Credentials):
    def __init__(self, source: Source) -> None:
        super().__init__({})
        self._source = source

    async def headers(self) -> Mapping[str, str]:
        try:
            given = await asyncio.to_thread(self._source)
            given = await given if inspect.isawaitable(given) else given
            if isinstance(given, Mapping):
                return given
            return _bearer_header(word(given))
        except Exception as error:
            # Only the class is kept: the message of a stranger's exception can hold a credential.
            raise NoCredentials(f"getting a credential raised {type(error).__name__}") from None


class ClientCredentials(Credentials):
    """OAuth2's client credentials grant: RFC 6749, section 4.4."""

    def __init__(self, auth: Auth, ca_file: str | None) -> None:
        super().__init__({}, [auth.client_secret])
        self._auth, self._good_until, self._lock = auth, 0.0, asyncio.Lock()
        in_body = auth.client_in == "body"
        login = _basic(quote(auth.client_id, safe=""), quote(auth.client_secret, safe=""))
        self._wire = Wire({} if in_body else login, self.secrets, ca_file=ca_file, shown=False)

    async def headers(self) -> Mapping[str, str]:
        async with self._lock:
            if time.monotonic() >= self._good_until:
                await self._renew()
        return self._headers

    def refused(self) -> None:
        self._good_until = 0

    async def close(self) -> None:
        await self._wire.close()

    async def _renew(self) -> None:
        auth, asked_at = self._auth, time.monotonic()
        form = {"grant_type": "client_credentials", "scope": auth.scope or None}
        if auth.client_in == "body":
            form |= {"client_id": auth.client_id, "client_secret": auth.client_secret}
        try:
            reply = await self._wire.read(("POST", auth.token_url, *templates.as_form(form)))
        except ScanFailed as failure:
            raise NoCredentials(f"no token: {failure}") from None
        if reply.status != 200:
            raise NoCredentials(f"no token: {self._wire.reason(reply)}")
        try:
            token, lifetime = _token_in(reply)
        except (TypeError, ValueError):
            # The reply is not quoted, since it may hold a token that we don't know to hide.
            raise NoCredentials("no token: the reply is unusable") from None
        self._headers = {auth.header: token} if auth.header else _bearer_header(token)
        self._good_until = asked_at + lifetime - min(lifetime / 2, 60)


def _token_in(reply: Reply) -> tuple[str, float]:
    """The token and its lifetime in seconds. Some issuers answer with a form, and not JSON."""
    body = reply.json()
    if not isinstance(body, dict):
        body = dict(parse_qsl(reply.body.decode(), max_num_fields=100))
    if "error" in body:
        raise ValueError("the issuer reports an error")
    return word(body.get("access_token")), float(body.get("expires_in") or 3600)


def _bearer_header(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}


def _basic(username: str, password: str) -> dict[str, str]:
    return {"Authorization": f"Basic {b64encode(f'{username}:{password}'.encode()).decode()}"}
