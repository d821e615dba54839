"""A caller's routes."""

import asyncio
import uuid
from collections.abc import Iterator
from operator import length_hint
from typing import Annotated, Any, cast

from fastapi import APIRouter, Query, Request, Response
from msgspec.structs import replace
from pydantic import BaseModel, SkipValidation, ValidationError

from onceward.client import NEVER_ACCEPTED
from onceward.core.errors import InvalidEffect, TooLarge, UnknownEffect, within
from onceward.core.model.callers import Authority, Caller, CallerOptions, caller_of
from onceward.core.model.effects import Intent
from onceward.core.model.outcomes import flat
from onceward.core.model.states import FindingKind, Hold, OutcomeKind, Stage, State
from onceward.core.values import MAX_BATCH, MAX_BATCH_BYTES
from onceward.ledger import history, search
from onceward.operations import views
from onceward.service.api.bodies import aside, parse_batch
from onceward.service.api.common import (
    Access,
    Body,
    Json,
    authenticated_router,
    node_of,
    principal_of,
)

public = APIRouter()
router = authenticated_router(Access.CALLER)
batches = authenticated_router(Access.CALLER, MAX_BATCH_BYTES, parse_batch)

Wait = Annotated[float, Query(ge=0, le=300, description="Seconds to wait for a final outcome.")]

STATUS = {
    OutcomeKind.COMMITTED: 201,
    OutcomeKind.DUPLICATE: 200,
    OutcomeKind.PENDING: 202,
    OutcomeKind.UNKNOWN: 202,
    OutcomeKind.CONFLICT: 409,
    OutcomeKind.DENIED: 403,
    OutcomeKind.FAILED: 424,
}


class NewEffect(Body):
    type: str
    scope: str
    fields: dict[str, Any]


class EffectRequest(NewEffect):
    authority: Authority | None = None
    branch: str | None = None
    rationale: str | None = None
    call_id: str | None = None
    request_id: str | None = None

    def read(self, request: Request) -> tuple[Intent, Caller]:
        principal = principal_of(request)
        principal.require(self.type, self.scope)
        intent = node_of(request).routes.intent(self.type, self.scope, self.fields)
        caller = caller_of(self.request_id or uuid.uuid4().hex, cast(CallerOptions, dict(self)))
        return intent, replace(caller, token=principal.name) if principal.name else caller


class OutcomeBody(BaseModel):
    effect_id: str
    outcome: OutcomeKind
    state: State | None
    message: str
    result: Any
    destination_id: str | None
    reference: str | None
    differing: list[str]
    hold: Hold | None
    progress: Stage | None


class EffectBody(BaseModel, extra="allow"):
    effect_id: str
    state: State | None
    classification: FindingKind | None
    version: int
    findings: list[dict[str, Any]]
    events: list[dict[str, Any]]


@public.get("/healthz", responses={503: {"description": "The ledger or a job is failing."}})
async def health(request: Request) -> Response:
    """An outage of Temporal is only `degraded`, since requests are still accepted."""
    node = node_of(request)
    await node.ledger.check_writable()
    if not (failing := node.engine.health.failing):
        return Json({"status": "ready"})
    status, code = ("degraded", 200) if all(it.outage for it in failing) else ("failing", 503)
    return Json({"status": status, "jobs": [it.job for it in failing]}, code)


@router.post(
    "/v1/effects",
    status_code=201,
    responses={
        status: {
            "model": OutcomeBody,
            "description": " or ".join(kind for kind in STATUS if STATUS[kind] == status),
        }
        for status in STATUS.values()
    },
)
async def request_effect(request: Request, body: EffectRequest, wait: Wait = 10) -> Response:
    """Record a request and see it through. Any answer but an error means that it is durable."""
    intent, caller = await aside(request, body.read, request)
    outcome = await node_of(request).intake.submit(intent, caller, wait)
    return Json(flat(outcome), STATUS[outcome.kind])


@router.get("/v1/effects/{effect_id}", responses={200: {"model": EffectBody}})
async def read_effect(request: Request, effect_id: str, wait: Wait = 0) -> Response:
    """An effect's state and evidence. 404 means that no request for it was ever accepted."""
    node, principal = node_of(request), principal_of(request)
    try:
        found = await node.ledger.read(history.resolve, effect_id, principal)
    except UnknownEffect as error:
        # The start of several effects' ids says nothing of any of them.
        if await node.ledger.read(search.count, search.Filter(effect_id, within=principal), 2) > 1:
            raise
        return _never_accepted(str(error))
    if wait and found.record.open:
        await node.intake.settled(found.record.effect_id, wait)
        found = await node.ledger.read(history.resolve, found.record.effect_id)
    [found] = await node.ledger.decoded([found])
    outcome = await node.operator.outcome(found)
    forgotten = outcome.kind is OutcomeKind.UNKNOWN  # As it may be after a restore.
    if not (found.record.state or found.record.findings or forgotten):
        return _never_accepted("every request for this effect was denied, so it was never accepted")
    return Json(views.detail(found) | {"told": flat(outcome)})


def _never_accepted(message: str) -> Response:
    return Json({"message": message, "code": NEVER_ACCEPTED}, 404)


class BatchRequest(Body):
    effects: SkipValidation[list[EffectRequest]]

    def read(self, request: Request) -> list[tuple[Intent, Caller]]:
        """One effect at a time, up to the first that is refused."""
        if not isinstance(self.effects, list | Iterator):
            raise InvalidEffect("effects", "Input should be a valid list")
        checked = []
        for index, given in enumerate(self.effects):
            if max(index + 1, length_hint(self.effects)) > MAX_BATCH:
                raise TooLarge("effects", f"are more than {MAX_BATCH:,}")
            try:
                each = EffectRequest.model_validate(given)
            except ValidationError as error:
                first = error.errors()[0]
                field = ".".join(map(str, ("effects", index, *first["loc"])))
                raise InvalidEffect(field, first["msg"]) from None
            with within(f"effects.{index}"):
                checked.append(each.read(request))
        return checked


class BatchOutcomes(BaseModel):
    outcomes: list[OutcomeBody]


@batches.post("/v1/batches", responses={200: {"model": BatchOutcomes}})
async def request_batch(request: Request, body: BatchRequest, wait: Wait = 10) -> Response:
    """An outcome for each effect, in order. If any is invalid, none is accepted."""
    node, checked = node_of(request), await aside(request, body.read, request)
    for index, (intent, _) in enumerate(checked):
        with within(f"effects.{index}"):
            await node.engine.vet(intent.subject)
    outcomes = await asyncio.gather(*(node.intake.submit(*each, wait) for each in checked))
    return Json({"outcomes": [flat(outcome) for outcome in outcomes]})
