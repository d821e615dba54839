"""The forms that act on one effect, a pause or a breaker."""

from functools import partial

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from onceward.core import values
from onceward.core.model.controls import ControlKind, Target
from onceward.core.protocol.operator_actions import Acted, ActionResult, Verb
from onceward.operations import results
from onceward.operations.operator import ActionOptions
from onceward.service.console.forms import choice, form_of, number
from onceward.service.console.rendering import Banner, redirect
from onceward.service.console.state import operator_of

router = APIRouter()

DONE = {
    Verb.APPROVE: "Approved {}.",
    Verb.CANCEL: "Cancelled {}. It did not happen, and it will not be sent.",
    Verb.PROBE: "Asked for a probe of {}.",
    Verb.MARK_DONE: "Marked {} as done.",
    Verb.ABANDON: "Abandoned {}.",
    Verb.RESEND: "Allowed one resend of {}.",
    Verb.RELEASE: "Released {}.",
    Verb.REVERSE: "Recorded a reversal of {}.",
    Verb.REOPEN: "Reopened {}.",
    Verb.ACCEPT: "Accepted the finding on {}.",
    Verb.COMPENSATE: "Compensated for {} with a new effect.",
    Verb.ERASE: "Erased the payload of {}.",
}
_TOO_LATE = "Too late to cancel {}: it has happened, or may have. It will not be sent again."
_NEEDS_RESULT = "Marked {} as done. Its workflow still waits for the activity's result."
# Short enough for a cookie in any script.
_LONGEST_NAME = 200


@router.post("/effects/{effect}/{action}")
async def decide(request: Request, effect: str, action: str) -> Response:
    form, operator = await form_of(request), operator_of(request)
    verb = choice("action", Verb, action)
    version, typed = number("version", form.get("version")), form.get("fields")
    fields = values.parse_object("fields", typed) if typed else None
    if verb is None or version is None:
        raise HTTPException(422, "The form does not say which version you saw.")
    given: ActionOptions = {"destination_id": form.get("destination_id"), "fields": fields}
    given["detached"] = bool(form.get("detached"))
    if result := form.get("result"):
        given["result"] = results.parse(result)
    if verb is Verb.COMPENSATE:
        named = {key: form.get(key) or "" for key in ("type", "scope")}
        given = {"effect": {**named, "fields": fields or {}}}
    acted = await operator.act(verb, effect, form.signature, version, **given)
    back = "/approvals" if form.get("queue") else f"/effects/{acted.record.effect_id}"
    return redirect(back, _banner(verb, acted))


def _banner(verb: Verb, acted: Acted) -> Banner:
    subject, late = acted.record.subject, acted.result is ActionResult.TOO_LATE
    name = f"{' · '.join(subject.identity.values())} ({subject.effect_type} in {subject.scope})"
    if acted.result is ActionResult.NEEDS_RESULT:
        return Banner(_NEEDS_RESULT.format(name[:_LONGEST_NAME]), warning=True)
    return Banner((_TOO_LATE if late else DONE[verb]).format(name[:_LONGEST_NAME]), late)


@router.post("/pause")
async def pause(request: Request) -> Response:
    form, operator = await form_of(request), operator_of(request)
    target = choice("target", Target, form.get("target")) or Target.ALL
    if target in (Target.GRANT, Target.BRANCH):
        raise HTTPException(422, "A grant or a branch can't be paused.")
    place = partial(operator.place, unseen=bool(form.get("unseen")))
    give = operator.lift if form.get("resume") else place
    await give(ControlKind.PAUSE, target, form.get("name") or "", form.signature)
    return redirect("/")


@router.post("/close-breaker")
async def close_breaker(request: Request) -> Response:
    form = await form_of(request)
    await operator_of(request).close_breaker(form.get("name") or "", form.signature)
    return redirect("/", Banner("Closed the breaker. It opens again if sends go on failing."))
