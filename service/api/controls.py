"""An operator's standing orders."""

from typing import Literal

from fastapi import Request, Response

from onceward.core.controls import Order, Target
from onceward.ledger import controls
from onceward.service import views
from onceward.service.api.plumbing import Json, SignedBody, guarded, node_of
from onceward.service.tokens import Access

router = guarded(Access.OPERATOR)

_LIFTED = {"message": "Lifted."}


class Aimed(SignedBody):
    target: Literal["all", "type", "scope", "destination", "effect"] = "all"
    name: str = ""


class Named(SignedBody):
    name: str


async def _place(request: Request, order: Order, target: str, name: str, body: SignedBody) -> Json:
    operator = node_of(request).operator
    return Json(views.control(await operator.place(order, Target(target), name, body.signature)))


async def _lift(request: Request, order: Order, target: str, name: str, body: SignedBody) -> Json:
    await node_of(request).operator.lift(order, Target(target), name, body.signature)
    return Json(_LIFTED)


@router.get("/v1/controls")
async def list_controls(request: Request) -> Response:
    """The orders in force."""
    found = await node_of(request).ledger.read(controls.in_force)
    return Json({"controls": [views.control(each) for each in found]})


@router.post("/v1/controls/pause")
async def pause(request: Request, body: Aimed) -> Response:
    """Make sends wait. Requests are still accepted, and probes go on."""
    return await _place(request, Order.PAUSE, body.target, body.name, body)


@router.post("/v1/controls/resume")
async def resume(request: Request, body: Aimed) -> Response:
    return await _lift(request, Order.PAUSE, body.target, body.name, body)


@router.post("/v1/controls/block")
async def block(request: Request, body: Aimed) -> Response:
    """Deny requests, including those that already wait."""
    return await _place(request, Order.BLOCK, body.target, body.name, body)


@router.post("/v1/controls/unblock")
async def unblock(request: Request, body: Aimed) -> Response:
    return await _lift(request, Order.BLOCK, body.target, body.name, body)


@router.post("/v1/controls/revoke-grant")
async def revoke_grant(request: Request, body: Named) -> Response:
    return await _place(request, Order.BLOCK, Target.GRANT, body.name, body)


@router.post("/v1/controls/cancel-branch")
async def cancel_branch(request: Request, body: Named) -> Response:
    return await _place(request, Order.BLOCK, Target.BRANCH, body.name, body)


@router.post("/v1/controls/declare-restore")
async def declare_restore(request: Request, body: SignedBody) -> Response:
    """Say that the ledger may have lost its newest commits."""
    return await _place(request, Order.RESTORE, Target.ALL, "", body)


@router.post("/v1/controls/end-restore")
async def end_restore(request: Request, body: SignedBody) -> Response:
    """Trust the ledger for new effects. Held ones stay held."""
    return await _lift(request, Order.RESTORE, Target.ALL, "", body)
