"""An operator's decisions and controls."""

from functools import partial
from typing import Any, Literal

from fastapi import Request, Response

from onceward.core.model.controls import COMMANDS, LIFTING, ControlKind, Target
from onceward.core.protocol.operator_actions import Verb
from onceward.operations import views
from onceward.service.api.common import (
    Access,
    Json,
    NamedBody,
    SignedBody,
    authenticated_router,
    operator_of,
)
from onceward.service.api.effects import NewEffect

router = authenticated_router(Access.OPERATOR)


class Decision(SignedBody):
    version: int | None = None


class MarkDone(Decision):
    destination_id: str | None = None
    result: Any = None


class SendDecision(Decision):
    detached: bool = False


class Reopen(SendDecision):
    fields: dict[str, Any] | None = None


class Accept(Decision):
    finding: int | None = None


class Compensate(Accept):
    effect: NewEffect


class CancelIdentity(SignedBody):
    type: str
    scope: str
    identity: dict[str, Any]


def _add(verb: Verb, model: type[Decision]) -> None:
    async def decide(request: Request, effect_id: str, body: Decision) -> Response:
        given = (verb, effect_id, body.signature(request), body.version)
        # Not by `model_dump`, which would walk values whose size and depth are still unchecked.
        extras: dict[str, Any] = {
            name: dict(value) if isinstance(value, NewEffect) else value
            for name, value in body
            if name in body.model_fields_set and name not in Decision.model_fields
        }
        return Json(views.acted(await operator_of(request).act(*given, **extras)))

    decide.__annotations__["body"] = model
    router.post(f"/v1/effects/{{effect_id}}/{verb}", name=verb, description=verb.meaning)(decide)


_BODIES: dict[Verb, type[Decision]] = {
    Verb.MARK_DONE: MarkDone,
    Verb.REOPEN: Reopen,
    Verb.ACCEPT: Accept,
    Verb.COMPENSATE: Compensate,
}
for _verb in Verb:
    _add(_verb, _BODIES.get(_verb, SendDecision if _verb.sends else Decision))


@router.post("/v1/cancellations")
async def cancel_identity(request: Request, body: CancelIdentity) -> Response:
    """Cancel by business identity, whether or not a request has arrived yet."""
    given = (body.type, body.scope, body.identity, body.signature(request))
    return Json(views.acted(await operator_of(request).cancel_identity(*given)))


class ControlTarget(SignedBody):
    target: Literal["all", "type", "scope", "destination", "effect"] = "all"
    name: str = ""


class NewControl(ControlTarget):
    unseen: bool = False
    """Take a name that the ledger has never heard of."""


@router.get("/v1/controls")
async def list_controls(request: Request) -> Response:
    """The orders in force."""
    found = await operator_of(request).controls_in_force()
    return Json({"controls": [views.control(each) for each in found]})


@router.post("/v1/controls/close-breaker")
async def close_breaker(request: Request, body: NamedBody) -> Response:
    """Let a destination's held sends go, without waiting for a trial."""
    await operator_of(request).close_breaker(body.name, body.signature(request))
    return Json({"message": "Closed."})


def _add_order(name: str, kind: ControlKind, target: Target | None, meaning: str) -> None:
    async def give(request: Request, body: SignedBody) -> Response:
        operator, said = operator_of(request), dict(body)
        given = (
            kind,
            target or Target(said["target"]),
            said.get("name", ""),
            body.signature(request),
        )
        place = partial(operator.place, unseen=said.get("unseen", False))
        change = operator.lift if name in LIFTING else place
        return Json(views.control(await change(*given)))

    targeted = ControlTarget if name in LIFTING else NewControl
    give.__annotations__["body"] = {None: targeted, Target.ALL: SignedBody}.get(target, NamedBody)
    router.post(f"/v1/controls/{name}", name=name.replace("-", "_"), description=meaning)(give)


for _name, _order in COMMANDS.items():
    _add_order(_name, *_order)
