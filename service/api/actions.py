"""An operator's decisions about one effect."""

from typing import Any

from fastapi import Request, Response

from onceward.core.actions import Verb
from onceward.service import views
from onceward.service.api.effects import NewEffect
from onceward.service.api.plumbing import Json, SignedBody, guarded, node_of
from onceward.service.operator import Acted
from onceward.service.tokens import Access

router = guarded(Access.OPERATOR)


class Decision(SignedBody):
    version: int | None = None


class MarkDone(Decision):
    destination_id: str | None = None


class Reopen(Decision):
    fields: dict[str, Any] | None = None


class Accept(Decision):
    finding: int | None = None


class Compensate(Accept):
    effect: NewEffect


class CancelIdentity(SignedBody):
    type: str
    scope: str
    identity: dict[str, Any]


def _answer(acted: Acted) -> Response:
    return Json(views.acted(acted.result, acted.record))


def _add(verb: Verb, model: type[Decision]) -> None:
    async def decide(request: Request, effect_id: str, body: Decision) -> Response:
        extras = {name: value for name, value in body if name not in Decision.model_fields}
        operator = node_of(request).operator
        return _answer(await operator.act(verb, effect_id, body.signature, body.version, **extras))

    decide.__annotations__["body"] = model
    router.post(f"/v1/effects/{{effect_id}}/{verb}", name=verb, description=verb.meaning)(decide)


_BODIES: dict[Verb, type[Decision]] = {
    Verb.MARK_DONE: MarkDone,
    Verb.REOPEN: Reopen,
    Verb.ACCEPT: Accept,
}
for _verb in Verb:
    if _verb is not Verb.COMPENSATE:
        _add(_verb, _BODIES.get(_verb, Decision))


@router.post("/v1/effects/{effect_id}/compensate", description=Verb.COMPENSATE.meaning)
async def compensate(request: Request, effect_id: str, body: Compensate) -> Response:
    new = body.effect
    acted = await node_of(request).operator.compensate(
        effect_id, body.signature, body.version, body.finding, new.type, new.scope, new.fields
    )
    return _answer(acted)


@router.post("/v1/cancellations")
async def cancel_identity(request: Request, body: CancelIdentity) -> Response:
    """Cancel by business identity, whether or not a request has arrived yet."""
    operator = node_of(request).operator
    return _answer(
        await operator.cancel_identity(body.type, body.scope, body.identity, body.signature)
    )
