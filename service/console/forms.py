"""Reading forms and queries."""

import hmac
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar
from urllib.parse import parse_qsl

from fastapi import Request
from starlette.exceptions import HTTPException

from onceward.core.errors import InvalidEffect, TooLarge
from onceward.core.model.callers import Signature
from onceward.core.model.states import Attention, State
from onceward.ledger.search import Filter, instant
from onceward.service.api.bodies import MAX_BODY, aside, read_body
from onceward.service.console.state import Session, recognise, signed_in

Choice = TypeVar("Choice", bound=StrEnum)
MAX_FIELDS = 20_000


@dataclass(frozen=True)
class Form:
    session: Session
    fields: dict[str, str]

    def get(self, name: str) -> str | None:
        return self.fields.get(name, "").strip() or None

    @property
    def ticked(self) -> dict[str, int]:
        """The effects that were ticked, each at the version that its row showed."""
        named = {name: re.fullmatch(r"tick-([0-9a-f]{64})", name) for name in self.fields}
        return {it[1]: number("version", self.get(name)) or 0 for name, it in named.items() if it}

    @property
    def signature(self) -> Signature:
        return self.session.principal.signs(self.session.name, self.fields.get("reason", ""))


async def fields_of(request: Request) -> dict[str, str]:
    if request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        raise HTTPException(403, "This form came from another site, so nothing was done.")
    if (body := await read_body(request, MAX_BODY)).count(b"&") >= MAX_FIELDS:
        raise TooLarge("body", f"has more than {MAX_FIELDS:,} fields")
    return dict(await aside(request, parse_qsl, body.decode(errors="replace")))


async def form_of(request: Request) -> Form:
    """The only way to read a form that changes something."""
    signed_in(request)
    fields = await fields_of(request)
    request.state.session = await recognise(request)  # Its token may have ended since the headers.
    session = signed_in(request)
    if not hmac.compare_digest(fields.get("csrf", "").encode(), session.csrf.encode()):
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


def filter_of(request: Request, given: Callable[[str], str | None]) -> Filter:
    return Filter(
        given("q"),
        choice("state", State, given("state")),
        given("type"),
        given("scope"),
        given("destination"),
        choice("attention", Attention, given("attention")),
        bool(given("needs_person")),
        instant("since", given("since")),
        instant("until", given("until")),
        signed_in(request).principal,
        or_workflow=True,
    )
