"""Asking for effects, and reading them."""

import uuid
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import AwareDatetime, BaseModel

from onceward.core.callers import Authority, Caller, caller_of
from onceward.core.errors import UnknownEffect
from onceward.core.states import Attention, FindingKind, Hold, OutcomeKind, State
from onceward.ledger import history
from onceward.ledger.search import Filter, find
from onceward.service import views
from onceward.service.api.plumbing import Body, Json, guarded, node_of
from onceward.service.tokens import Access

public = APIRouter()
router = guarded(Access.CALLER)
search = guarded(Access.OPERATOR)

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


class Grant(Body):
    name: str
    expires_at: AwareDatetime


class NewEffect(Body):
    type: str
    scope: str
    fields: dict[str, Any]


class EffectRequest(NewEffect):
    authority: Grant | None = None
    branch: str | None = None
    rationale: str | None = None
    call_id: str | None = None
    request_id: str | None = None

    def caller(self) -> Caller:
        grant = self.authority
        return caller_of(
            self.request_id or uuid.uuid4().hex,
            authority=Authority(grant.name, grant.expires_at) if grant else None,
            branch=self.branch,
            rationale=self.rationale,
            call_id=self.call_id,
        )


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


class EffectBody(BaseModel, extra="allow"):
    effect_id: str
    state: State | None
    classification: FindingKind | None
    version: int
    findings: list[dict[str, Any]]
    events: list[dict[str, Any]]


@public.get("/healthz", responses={503: {"description": "The ledger is down."}})
async def health(request: Request) -> Response:
    """Ready means that requests can be accepted, for which the ledger is enough."""
    await node_of(request).ledger.now()
    return Json({"status": "ready"})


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
    node = node_of(request)
    intent = node.routes.intent(body.type, body.scope, body.fields)
    outcome = await node.intake.submit(intent, body.caller(), wait)
    return Json(views.outcome(outcome), STATUS[outcome.kind])


@router.get("/v1/effects/{effect_id}", responses={200: {"model": EffectBody}})
async def read_effect(request: Request, effect_id: str) -> Response:
    """An effect's state and evidence. 404 means that no request for it was ever accepted."""
    found = await node_of(request).ledger.read(history.resolve, effect_id)
    if found.record.state is None and not found.record.findings:
        raise UnknownEffect("every request for this effect was denied, so it was never accepted")
    return Json(views.detail(found))


@search.get("/v1/effects")
async def list_effects(
    request: Request,
    q: Annotated[str | None, Query(description="A business, destination or effect id.")] = None,
    state: State | None = None,
    type: str | None = None,
    scope: str | None = None,
    destination: str | None = None,
    attention: Attention | None = None,
    needs_person: bool = False,
    after: Annotated[int | None, Query(ge=0, lt=2**63)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> Response:
    """Newest first. Pass `next` as `after` for the following page."""
    wanted = Filter(q, state, type, scope, destination, attention, needs_person)
    page = await node_of(request).ledger.read(find, wanted, after=after, limit=limit)
    return Json(views.page(page))
