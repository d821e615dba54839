"""Tokens, bounded and exact JSON, and errors: what every route has in common."""

import time
from collections.abc import Callable, Coroutine
from enum import Enum
from itertools import islice
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, model_validator
from starlette.exceptions import HTTPException

from onceward import InvalidEffect, LedgerUnavailable, OncewardError
from onceward.core import values
from onceward.core.errors import ActionRefused, Forbidden, NewerRelease, TooLarge, UnknownEffect
from onceward.core.model.callers import Signature
from onceward.core.model.principals import Principal
from onceward.operations.bulk import UnknownPlan
from onceward.operations.operator import Operator
from onceward.service.api.bodies import MAX_BODY, aside, parse_body, read_body
from onceward.service.runtime.node import Node
from onceward.service.runtime.tokens import SLOW_BODY

_MOST_KEYS = 32

STATUSES: dict[type[OncewardError], int] = {
    TooLarge: 413,
    InvalidEffect: 422,
    Forbidden: 403,
    UnknownEffect: 404,
    UnknownPlan: 404,
    ActionRefused: 409,
    LedgerUnavailable: 503,
}


class Access(Enum):
    CALLER = "caller"
    OPERATOR = "operator"


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _few_keys(cls, given: Any) -> Any:
        """Pydantic would describe every stray key, and only the first is reported."""
        if not isinstance(given, dict) or len(given) <= _MOST_KEYS:
            return given
        known = {key: given[key] for key in cls.model_fields if key in given}
        return dict(islice(given.items(), _MOST_KEYS)) | known


class SignedBody(Body):
    by: str | None = None
    """The name of the person who decided. A named token signs with its own."""
    reason: str

    def signature(self, request: Request) -> Signature:
        return principal_of(request).signs(self.by, self.reason)


class NamedBody(SignedBody):
    name: str


class Problem(BaseModel):
    message: str
    field: str | None = None
    problem: str | None = None
    code: str | None = None


class Json(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return values.dumps(content).encode()


def node_of(request: Request) -> Node:
    node: Node = request.app.state.node
    return node


def principal_of(request: Request) -> Principal:
    principal: Principal = request.state.principal
    return principal


def operator_of(request: Request) -> Operator:
    return node_of(request).operator.acting_as(principal_of(request))


def authenticated_router(
    needed: Access,
    max_body: int = MAX_BODY,
    parse: Callable[[bytes], object] = parse_body,
) -> APIRouter:
    """A router that checks the token before it reads a byte of the body."""

    class Route(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def checked(request: Request) -> Response:
                began = time.monotonic()
                await _authorise(request, needed)
                parsed = await _parsed(request, max_body, parse) if self.body_field else request
                if time.monotonic() - began > SLOW_BODY:
                    await _authorise(request, needed)
                return await handle(parsed)

            return checked

    problems: dict[int | str, dict[str, Any]] = {
        status: {"model": Problem} for status in (401, *STATUSES.values())
    }
    return APIRouter(route_class=Route, responses=problems, tags=[needed.value])


async def _authorise(request: Request, needed: Access) -> None:
    header = request.headers.get("authorization", "")
    if (
        principal := await request.app.state.tokens.bearer(node_of(request).ledger, header)
    ) is None:
        message = "send a valid token as 'Authorization: Bearer TOKEN'"
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
    if principal.bind:
        raise HTTPException(403, "a token with bound fields works only at /mcp")
    if needed is Access.OPERATOR and not principal.operator:
        raise HTTPException(403, "this needs the operator token")
    request.state.principal = principal


class _Parsed(Request):
    document: object

    async def body(self) -> bytes:
        return b"parsed"

    async def json(self) -> object:
        return self.document


async def _parsed(request: Request, limit: int, parse: Callable[[bytes], object]) -> Request:
    """FastAPI would round decimals through floats, and would ignore JSON sent by a bare curl."""
    parsed = _Parsed({**request.scope, "headers": [(b"content-type", b"application/json")]})
    parsed.document = await aside(request, parse, await read_body(request, limit))
    return parsed


def handle_errors(app: FastAPI) -> None:
    async def refused(_: Request, error: Exception) -> Response:
        status = next(code for kind, code in STATUSES.items() if isinstance(error, kind))
        if isinstance(error, LedgerUnavailable) and not isinstance(error, NewerRelease):
            message = "The ledger is unavailable, so this was not acknowledged. Ask again."
            return Json({"message": message}, status, {"Retry-After": "1"})
        body = {"message": values.brief(str(error), 2000)}
        if isinstance(error, InvalidEffect):
            body |= {"field": error.field, "problem": values.brief(error.problem, 2000)}
        return Json(body, status)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][1:] or first["loc"]))
        return await refused(request, InvalidEffect(field, first["msg"]))

    @app.exception_handler(HTTPException)
    async def plain(_: Request, error: HTTPException) -> Response:
        return Json({"message": error.detail}, error.status_code, error.headers)

    for kind in STATUSES:
        app.add_exception_handler(kind, refused)

    describe = app.openapi

    def with_tokens() -> dict[str, Any]:
        document = describe()
        schemes = {"token": {"type": "http", "scheme": "bearer"}}
        document["components"]["securitySchemes"], document["security"] = schemes, [{"token": []}]
        document["paths"]["/healthz"]["get"]["security"] = []
        return document

    app.openapi = with_tokens  # type: ignore[method-assign]
