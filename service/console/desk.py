"""What every page of the console needs: who is signed in, their form, and a safe renderer."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.exceptions import HTTPException

from onceward.core import values
from onceward.core.callers import Signature, sign
from onceward.core.declaration import spell
from onceward.core.errors import InvalidEffect
from onceward.core.printable import printable
from onceward.core.states import Attention, State
from onceward.core.timeline import describe
from onceward.ledger.search import Filter
from onceward.service.api.plumbing import MAX_BODY, read_body
from onceward.service.bulk import Plan, Progress
from onceward.service.console.sessions import Session, Sessions, same
from onceward.service.operator import Operator
from onceward.service.tokens import Tokens

ROOT = "/console"
COOKIE = "onceward_session"

Choice = TypeVar("Choice", bound=StrEnum)

_STATES = {
    State.PERSISTED: "Waiting",
    State.DISPATCHED: "Sending",
    State.AMBIGUOUS: "In doubt",
    State.SETTLED_COMMITTED: "Done",
    State.SETTLED_FAILED: "Failed",
    State.CANCELLED: "Cancelled",
    None: "Not accepted",
}
_ATTENTION = {
    Attention.APPROVAL: "Needs approval",
    Attention.RELEASE: "Needs release",
    Attention.PARKED: "Parked",
    Attention.RESENDS_SPENT: "Out of resends",
    Attention.FINDING: "Open finding",
}


class SignInNeeded(Exception):
    pass


@dataclass
class Job:
    """A bulk action: first its dry run, then its progress. Kept in this process only."""

    plan: Plan
    progress: Progress | None = None
    task: asyncio.Task[None] | None = None
    error: str | None = None


@dataclass
class Desk:
    operator: Operator
    tokens: Tokens
    temporal_ui: Callable[[], str | None]
    """The address of the namespace in Temporal's UI, if it is known."""
    jobs: dict[str, Job] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.ledger, self.sessions = self.operator.ledger, Sessions(self.tokens.operator)


@dataclass(frozen=True)
class Form:
    session: Session
    fields: dict[str, str]

    def get(self, name: str) -> str | None:
        return self.fields.get(name, "").strip() or None

    @property
    def signature(self) -> Signature:
        return sign(self.session.name, self.fields.get("reason", ""))


def desk_of(request: Request) -> Desk:
    desk: Desk = request.app.state.desk
    return desk


def session_of(request: Request) -> Session | None:
    return desk_of(request).sessions.read(request.cookies.get(COOKIE, ""))


def signed_in(request: Request) -> Session:
    if (session := session_of(request)) is None:
        raise SignInNeeded
    return session


async def fields_of(request: Request) -> dict[str, str]:
    if request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        raise HTTPException(403, "This form came from another site, so nothing was done.")
    return dict(parse_qsl((await read_body(request, MAX_BODY)).decode(errors="replace")))


async def form_of(request: Request) -> Form:
    """The only way to read a form that changes something."""
    session, fields = signed_in(request), await fields_of(request)
    if not same(fields.get("csrf", ""), session.csrf):
        raise HTTPException(403, "This form is not from your session, so nothing was done.")
    return Form(session, fields)


def choice(name: str, kind: type[Choice], text: str | None) -> Choice | None:
    if text and text not in list(kind):
        raise InvalidEffect(name, f"must be one of {', '.join(kind)}")
    return kind(text) if text else None


def number(name: str, text: str | None) -> int | None:
    if text and not (text.isdecimal() and len(text) < 18):
        raise InvalidEffect(name, "must be a whole number")
    return int(text) if text else None


def filter_of(given: Callable[[str], str | None]) -> Filter:
    return Filter(
        given("q"),
        choice("state", State, given("state")),
        given("type"),
        given("scope"),
        given("destination"),
        choice("attention", Attention, given("attention")),
        bool(given("needs_person")),
    )


def redirect(path: str, **query: object) -> RedirectResponse:
    return RedirectResponse(f"{ROOT}{path}" + (f"?{urlencode(query)}" if query else ""), 303)


def render(request: Request, page: str, status: int = 200, **context: object) -> HTMLResponse:
    template = _TEMPLATES.get_template(f"{page}.html")
    html = template.render(page=page, request=request, session=session_of(request), **context)
    return HTMLResponse(html, status)


def _visible(value: object) -> object:
    """Spell out characters that show as nothing or reorder text: an approver must see them."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return "" if value is None else value
    return printable(value, keep="\n")


def _age(then: float) -> str:
    return spell(max(round(abs(time.time() - then)), 1))


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else values.dumps(value)


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_visible,
)
_TEMPLATES.globals.update(root=ROOT, states=_STATES, attentions=_ATTENTION, describe=describe)
_TEMPLATES.filters.update(
    age=_age,
    shown=_shown,
    utc=lambda at: f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC",
    count=lambda count: f"{count:,}",
)
