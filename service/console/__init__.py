"""The on-call console: pages rendered on the server, with no script and no outside asset."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from onceward.core.errors import LedgerUnavailable, OncewardError
from onceward.operations.operator import Operator
from onceward.service.api.common import STATUSES
from onceward.service.console import actions, auth, bulk_actions, pages
from onceward.service.console.rendering import ROOT, render
from onceward.service.console.state import ConsoleState, SignInNeeded, recognise
from onceward.service.runtime.tokens import Tokens

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def mount_console(app: FastAPI, operator: Operator, tokens: Tokens, home: Path) -> None:
    console = FastAPI(openapi_url=None)
    console.state.console = ConsoleState(operator, tokens, home)
    # Resolved, since an install may be made of links, and files behind those are not served.
    console.mount("/static", StaticFiles(directory=Path(__file__).resolve().parent / "static"))
    for module in (pages, auth, actions, bulk_actions):
        console.include_router(module.router)

    @console.middleware("http")
    async def guard(request: Request, call: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            request.state.session = await recognise(request)
        except LedgerUnavailable as error:
            response: Response = await refused(request, error)
        else:
            response = await call(request)
        response.headers.update(_HEADERS)
        return response

    @console.exception_handler(OncewardError)
    async def refused(request: Request, error: OncewardError) -> Response:
        status = next((code for kind, code in STATUSES.items() if isinstance(error, kind)), 422)
        return render(request, "problem", status, message=str(error))

    @console.exception_handler(HTTPException)
    async def failed(request: Request, error: HTTPException) -> Response:
        return render(request, "problem", error.status_code, message=error.detail)

    console.add_exception_handler(SignInNeeded, auth.ask_to_sign_in)
    app.mount(ROOT, console)
    app.get("/", include_in_schema=False)(lambda: RedirectResponse(f"{ROOT}/"))
