"""Signing in and out."""

import secrets

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from onceward.core.errors import TooLarge
from onceward.core.model.identity import clean_name
from onceward.service.console.forms import fields_of, form_of
from onceward.service.console.rendering import ROOT, redirect, render
from onceward.service.console.state import COOKIE, LIFETIME, state_of

router = APIRouter()

LONGEST_LOGIN = 100


async def ask_to_sign_in(request: Request, _: Exception) -> Response:
    """Shown in place of the wanted page, so that a link from an alert survives the sign-in."""
    wanted = f"{request.url.path}?{request.url.query}" if request.method == "GET" else ""
    return render(request, "sign_in", 401, wanted=wanted.rstrip("?"), name="", wrong=False)


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    state, fields = state_of(request), await fields_of(request)
    wanted, typed = fields.get("wanted", ""), fields.get("name", "")
    if len(typed) > LONGEST_LOGIN:
        raise TooLarge("name", f"is longer than {LONGEST_LOGIN} characters")
    principal = await state.tokens.principal(state.ledger, fields.get("token", ""))
    if not (principal and principal.operator):
        return render(request, "sign_in", 401, wanted=wanted, name=typed, wrong=True)
    name = principal.name or clean_name("name", typed)
    response = RedirectResponse(wanted if wanted.startswith(f"{ROOT}/") else f"{ROOT}/", 303)
    https = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    cookie = state.cookies.dumps(
        [name, secrets.token_hex(16), *[principal.made_at] * bool(principal.name)]
    )
    response.set_cookie(COOKIE, cookie, LIFETIME, path=ROOT, httponly=True, secure=https)
    return response


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    await form_of(request)
    response = redirect("/")
    response.delete_cookie(COOKIE, path=ROOT)
    return response
