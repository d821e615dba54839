"""An operator's routes for callers' tokens."""

import uuid
from typing import Annotated

from fastapi import Request, Response
from pydantic import BeforeValidator

from onceward.core import values
from onceward.core.errors import ConfigError, InvalidEffect
from onceward.core.model.declaration import seconds
from onceward.core.model.principals import Principal
from onceward.operations import named_tokens, views
from onceward.service.api.common import (
    Access,
    Body,
    Json,
    NamedBody,
    authenticated_router,
    operator_of,
    principal_of,
)

router = authenticated_router(Access.OPERATOR)
_MOST = 10_000


def _few(given: object) -> object:
    """Before validation, which would describe every item that is wrong."""
    if isinstance(given, list | dict) and len(given) > _MOST:
        raise ValueError(f"has more than {_MOST:,} items")
    return given


class NewToken(Body):
    name: str | None = None
    scope: str
    types: Annotated[list[str], BeforeValidator(_few)] = []
    bind: Annotated[dict[str, str], BeforeValidator(_few)] = {}
    expires_in: str | float
    """Seconds, or a duration such as "1h"."""


@router.post("/v1/tokens", status_code=201)
async def make_token(request: Request, body: NewToken) -> Response:
    """A caller's token that expires, such as one for a conversation over MCP."""
    try:
        life = seconds("expires_in", body.expires_in)
    except ConfigError:
        problem = 'must be seconds or a duration like "1h", above zero and at most ten years'
        raise InvalidEffect("expires_in", problem) from None
    for field, value in body.bind.items():
        values.check_value("bind", [field, value])
    name, maker = body.name or uuid.uuid4().hex[:16], principal_of(request).name or "the API"
    wanted = Principal(name, False, (body.scope,), (*body.types,), body.bind, made_by=maker)
    secret, made = await named_tokens.create(operator_of(request), wanted, life)
    return Json({"token": secret, **views.token(made)}, 201)


@router.post("/v1/tokens/revoke")
async def revoke_token(request: Request, body: NamedBody) -> Response:
    revoked = await named_tokens.revoke(operator_of(request), body.name, body.signature(request))
    return Json(views.token(revoked))
