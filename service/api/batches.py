"""Asking for many effects in one request."""

import asyncio
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel, field_validator

from onceward.core.errors import InvalidEffect, TooLarge
from onceward.core.values import MAX_BATCH, MAX_BATCH_BYTES
from onceward.service import views
from onceward.service.api.effects import EffectRequest, OutcomeBody, Wait
from onceward.service.api.plumbing import Body, Json, guarded, node_of
from onceward.service.tokens import Access

router = guarded(Access.CALLER, MAX_BATCH_BYTES)


class BatchRequest(Body):
    effects: list[EffectRequest]

    @field_validator("effects", mode="before")
    @classmethod
    def _counted(cls, effects: Any) -> Any:
        if isinstance(effects, list) and len(effects) > MAX_BATCH:
            raise TooLarge("effects", f"are more than {MAX_BATCH:,}")
        return effects


class BatchOutcomes(BaseModel):
    outcomes: list[OutcomeBody]


@router.post("/v1/batches", responses={200: {"model": BatchOutcomes}})
async def request_batch(request: Request, body: BatchRequest, wait: Wait = 10) -> Response:
    """An outcome for each effect, in order. If any is invalid, none is accepted."""
    node, checked = node_of(request), []
    for index, each in enumerate(body.effects):
        try:
            checked.append((node.routes.intent(each.type, each.scope, each.fields), each.caller()))
        except InvalidEffect as error:
            raise error.within(f"effects.{index}") from None
        if index % 200 == 199:  # Heartbeats and sends share this event loop.
            await asyncio.sleep(0)
    outcomes = await asyncio.gather(*(node.intake.submit(*each, wait) for each in checked))
    return Json({"outcomes": [views.outcome(outcome) for outcome in outcomes]})
