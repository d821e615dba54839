"""Pages and redirects, in which anybody's text stays text."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, unquote

from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from onceward.core import values
from onceward.core.model import possible_sends
from onceward.core.model.declaration import spell
from onceward.core.model.states import Attention, State
from onceward.core.model.timeline import describe
from onceward.service.console.state import session_of

ROOT = "/console"
_BANNER = "onceward_banner"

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
    Attention.BLIND: "Blind probe",
    Attention.LOOKALIKE: "Looks like another",
    Attention.RENAMED: "Type renamed",
    Attention.UNOWNED: "Its caller has gone",
    Attention.RESULT: "Needs its result",
    Attention.FINDING: "Open finding",
}


@dataclass(frozen=True)
class Banner:
    """What a form did. It travels in a cookie, so no link can make a page claim a decision."""

    text: str
    warning: bool = False


def redirect(path: str, banner: Banner | None = None) -> RedirectResponse:
    response = RedirectResponse(f"{ROOT}{path}", 303)
    if banner:
        kept = "!" * banner.warning + quote(banner.text, safe="")
        response.set_cookie(_BANNER, kept, 60, path=ROOT, httponly=True)
    return response


def render(request: Request, page: str, status: int = 200, **context: object) -> HTMLResponse:
    kept = request.cookies.get(_BANNER)
    banner = kept and Banner(unquote(kept.removeprefix("!")), kept.startswith("!"))
    html = _TEMPLATES.get_template(f"{page}.html").render(
        page=page, request=request, session=session_of(request), banner=banner, **context
    )
    response = HTMLResponse(html, status)
    if banner:
        response.delete_cookie(_BANNER, path=ROOT)
    return response


def _visible(value: object) -> object:
    """Spell out characters that show as nothing or reorder text: an approver must see them."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return "" if value is None else value
    return values.printable(value, keep="\n")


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
_TEMPLATES.globals.update(
    root=ROOT,
    states=_STATES,
    attentions=_ATTENTION,
    describe=describe,
    possible_sends=possible_sends.in_record,
)
_TEMPLATES.filters.update(
    age=_age,
    shown=_shown,
    utc=lambda at: f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC",
    field_time=lambda at: datetime.fromtimestamp(at, UTC).isoformat()[:19],
    count=lambda count: f"{count:,}",
)
