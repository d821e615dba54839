"""Signing in with the operator token."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from onceward.core.errors import TooLarge
from onceward.core.identity import clean_name
from onceward.service.console.desk import (
    COOKIE,
    ROOT,
    desk_of,
    fields_of,
    form_of,
    redirect,
    render,
)
from onceward.service.console.sessions import LIFETIME
from onceward.service.tokens import Access

router = APIRouter()

LONGEST_NAME = 100


def ask(request: Request) -> Response:
    """Shown in place of the wanted page, so that a link from an alert survives the sign-in."""
    wanted = f"{request.url.path}?{request.url.query}" if request.method == "GET" else ""
    return render(request, "sign_in", 401, wanted=wanted.rstrip("?"), name="", wrong=False)


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    desk, fields = desk_of(request), await fields_of(request)
    wanted, name = fields.get("wanted", ""), clean_name("name", fields.get("name", ""))
    if len(name) > LONGEST_NAME:
        raise TooLarge("name", f"is longer than {LONGEST_NAME} characters")
    if desk.tokens.access(fields.get("token", "")) is not Access.OPERATOR:
        return render(request, "sign_in", 401, wanted=wanted, name=name, wrong=True)
    response = RedirectResponse(wanted if wanted.startswith(f"{ROOT}/") else f"{ROOT}/", 303)
    https = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    response.set_cookie(
        COOKIE, desk.sessions.issue(name), LIFETIME, path=ROOT, httponly=True, secure=https
    )
    return response


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    await form_of(request)
    response = redirect("/")
    response.delete_cookie(COOKIE, path=ROOT)
    return response
