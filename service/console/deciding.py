"""The forms that change something."""

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from onceward.core import values
from onceward.core.actions import Verb
from onceward.core.controls import Order, Target
from onceward.service.console.desk import choice, desk_of, form_of, number, redirect

router = APIRouter()


@router.post("/effects/{effect}/{action}")
async def decide(request: Request, effect: str, action: str) -> Response:
    form, operator = await form_of(request), desk_of(request).operator
    verb = choice("action", Verb, action)
    version, typed = number("version", form.get("version")), form.get("fields")
    fields = values.parse_object("fields", typed) if typed else None
    if verb is None or version is None:
        raise HTTPException(422, "The form does not say which version you saw.")
    if verb is Verb.COMPENSATE:
        remedy = (form.get("type") or "", form.get("scope") or "", fields or {})
        acted = await operator.compensate(effect, form.signature, version, None, *remedy)
    else:
        found_as = form.get("destination_id")
        acted = await operator.act(
            verb, effect, form.signature, version, destination_id=found_as, fields=fields
        )
    back = "/approvals" if form.get("queue") else f"/effects/{acted.record.effect_id}"
    return redirect(back, done=acted.result)


@router.post("/pause")
async def pause(request: Request) -> Response:
    form, operator = await form_of(request), desk_of(request).operator
    target = choice("target", Target, form.get("target")) or Target.ALL
    if target in (Target.GRANT, Target.BRANCH):
        raise HTTPException(422, "A grant or a branch can't be paused.")
    give = operator.lift if form.get("resume") else operator.place
    await give(Order.PAUSE, target, form.get("name") or "", form.signature)
    return redirect("/")
