"""Providers' events. The signature stands in for a token."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, BackgroundTasks, Request, Response
from starlette.exceptions import HTTPException

from onceward.core.errors import LedgerUnavailable
from onceward.core.model.record import Record
from onceward.service.api.bodies import aside, parse_body, read_body
from onceward.service.api.common import Json, Problem, node_of
from onceward.service.runtime.node import Node
from onceward.worker import notices

router = APIRouter(tags=["provider"])
MAX_EVENT = 1024 * 1024


@router.post(
    "/v1/webhooks/{destination}",
    responses={status: {"model": Problem} for status in (401, 404, 413, 422, 503)},
    openapi_extra={"security": []},
)
async def take_event(request: Request, destination: str, later: BackgroundTasks) -> Response:
    """An event about an object that is not ours is acknowledged, and changes nothing."""
    node = node_of(request)
    if (webhook := node.config.webhooks.get(destination)) is None:
        raise HTTPException(404, "no destination of this name takes webhooks")
    body = await read_body(request, MAX_EVENT)
    if not await asyncio.to_thread(webhook.signed, body, request.headers):
        raise HTTPException(401, "the signature is wrong, missing or too old")
    said = await aside(request, lambda: webhook.about(parse_body(body)))
    if said and (
        found := await notices.record(node.engine, said.reference or "", destination, said)
    ):
        later.add_task(_follow_up, node, found)
    return Json({"message": "Received."})


async def _follow_up(node: Node, record: Record) -> None:
    with suppress(LedgerUnavailable):  # The probe is on the reconciler's list too.
        await node.engine.observe(record.effect_id, record.subject.effect_type)
        await node.operator.wake([record.effect_id])
