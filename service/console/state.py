"""What the console knows between requests, and who is signed in."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fastapi import Request
from itsdangerous import BadData, URLSafeTimedSerializer

from onceward.core.model.principals import ANYONE, Principal
from onceward.ledger import tokens as stored
from onceward.operations.operator import Operator
from onceward.service.runtime.tokens import Tokens

COOKIE = "onceward_session"
LIFETIME = 12 * 3600


@dataclass(frozen=True, repr=False)
class Session:
    name: str
    csrf: str
    principal: Principal


class SignInNeeded(Exception):
    pass


@dataclass
class ConsoleState:
    operator: Operator
    tokens: Tokens
    home: Path
    tasks: set[asyncio.Task[None]] = field(default_factory=set)
    """The bulk actions that this process is running."""

    def __post_init__(self) -> None:
        self.ledger = self.operator.ledger
        # Signed cookies need no store, so any process that has the token can check one.
        self.cookies = URLSafeTimedSerializer(self.tokens.operator, salt="console sessions")


def state_of(request: Request) -> ConsoleState:
    state: ConsoleState = request.app.state.console
    return state


async def recognise(request: Request) -> Session | None:
    """A named token is looked up for each page, so that revoking it signs its holder out."""
    state = state_of(request)
    with suppress(BadData):
        name, csrf, *made_at = state.cookies.loads(request.cookies.get(COOKIE, ""), LIFETIME)
        if not made_at:
            return Session(name, csrf, ANYONE)
        principal = await state.ledger.read(stored.named, state.ledger.database, name)
        # In another ledger, or a restored one, the name may be another token's.
        if principal and made_at == [principal.made_at]:
            return Session(name, csrf, principal)
    return None


def session_of(request: Request) -> Session | None:
    return getattr(request.state, "session", None)


def operator_of(request: Request) -> Operator:
    return state_of(request).operator.acting_as(signed_in(request).principal)


def signed_in(request: Request) -> Session:
    if (session := session_of(request)) is None:
        raise SignInNeeded
    return session
