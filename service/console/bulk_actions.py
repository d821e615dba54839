"""Bulk actions: a dry run, and then a run whose progress any process can show."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from onceward.core.errors import InvalidEffect, OncewardError
from onceward.core.protocol.operator_actions import Verb
from onceward.ledger.plans import PlanState
from onceward.operations import bulk
from onceward.service.console.forms import choice, filter_of, form_of, number
from onceward.service.console.rendering import redirect, render
from onceward.service.console.state import operator_of, state_of

router = APIRouter(prefix="/bulk")

# A page of the list, so that every ticked row is shown.
SHOWN = 50


@router.post("")
async def dry_run(request: Request) -> Response:
    form, operator = await form_of(request), operator_of(request)
    verb = choice("verb", Verb, form.get("verb"))
    if verb is None:
        raise InvalidEffect("verb", f"must be one of {', '.join(bulk.VERBS)}")
    ticked = {} if form.get("rows") == "all" else form.ticked
    if form.get("rows") == "ticked" and not ticked:
        raise HTTPException(422, "No effect is ticked. Go back and tick some, or take all.")
    wanted, detached = filter_of(request, form.get), bool(form.get("detached"))
    plan = await bulk.plan(operator, wanted, verb, ticked or None, detached)
    stored = await bulk.save(operator, plan, len(ticked))
    return redirect(f"/bulk/{stored.row.id}")


@router.get("/{name}")
async def watch(request: Request, name: str) -> Response:
    operator = operator_of(request)
    stored = await bulk.load(operator, name)
    verb = Verb(stored.row.verb)
    if stored.state in (PlanState.RUNNING, PlanState.FINISHED):
        return render(request, "bulk", stored=stored, verb=verb, plan=None)
    plan = await bulk.remainder(operator, stored)
    shown = plan.records if verb.sends else plan.records[:SHOWN]
    return render(
        request,
        "bulk",
        stored=stored,
        verb=verb,
        plan=plan,
        shown=shown,
        fields=await operator.fields(shown, required=verb is Verb.APPROVE),
        gone=await bulk.why_gone(operator, plan),
    )


@router.post("/{name}")
async def start_or_stop(request: Request, name: str) -> Response:
    form, operator = await form_of(request), operator_of(request)
    stored = await bulk.load(operator, name)
    if form.get("stop"):
        await bulk.stop(operator, stored, f"Stopped by {form.session.name}.")
    elif stored.state in (PlanState.DRY_RUN, PlanState.STOPPED):
        if not (rate := number("rate", form.get("rate"))):
            raise InvalidEffect("rate", "must be at least 1")
        run = await bulk.Run(operator, stored, form.signature, rate).start()
        tasks = state_of(request).tasks
        tasks.add(task := asyncio.create_task(_finish(run)))
        task.add_done_callback(tasks.discard)
    return redirect(f"/bulk/{name}")


async def _finish(run: bulk.Run) -> None:
    with suppress(OncewardError):  # The plan's page says why it stopped.
        await run.finish()
