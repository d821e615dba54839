"""Bulk actions: a dry run, and then a drain whose progress can be watched."""

import asyncio
import secrets
from contextlib import aclosing

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from onceward.core.errors import InvalidEffect, OncewardError
from onceward.core.model.callers import Signature
from onceward.core.protocol.actions import Verb
from onceward.ledger import search
from onceward.operations import bulk
from onceward.operations.operator import Operator
from onceward.service.console.forms import choice, filter_of, form_of, number
from onceward.service.console.rendering import redirect, render
from onceward.service.console.state import Job, operator_of, signed_in, state_of

router = APIRouter(prefix="/bulk")

KEPT = 5
# A page of the list, so that every ticked row is shown.
SHOWN = 50


@router.post("")
async def dry_run(request: Request) -> Response:
    form, state = await form_of(request), state_of(request)
    verb = choice("verb", Verb, form.get("verb"))
    if verb is None or verb not in bulk.VERBS:
        raise InvalidEffect("verb", f"must be one of {', '.join(bulk.VERBS)}")
    only = None if form.get("rows") == "all" else form.ticked or None
    if form.get("rows") == "ticked" and not only:
        raise HTTPException(422, "No effect is ticked. Go back and tick some, or take all.")
    wanted, detached = filter_of(request, form.get), bool(form.get("detached"))
    plan = await bulk.plan(operator_of(request), wanted, verb, only, detached)
    idle = [name for name, job in state.jobs.items() if job.task is None or job.task.done()]
    for name in idle[:-KEPT]:
        del state.jobs[name]
    state.jobs[name := secrets.token_hex(8)] = Job(form.session.holder.name, plan, len(only or ()))
    return redirect(f"/bulk/{name}")


@router.get("/{name}")
async def watch(request: Request, name: str) -> Response:
    signed_in(request)
    job = _job(request, name)
    shown, fields = [] if job.task else job.plan.records, job.plan.fields
    shown = shown if job.plan.verb.sends else shown[:SHOWN]
    if job.plan.verb is not Verb.APPROVE:
        fields = await state_of(request).ledger.read(search.fields, shown)
    running = job.task and not job.task.done()
    gone = [] if job.task else await bulk.why_gone(operator_of(request), job.plan)
    return render(
        request, "bulk", name=name, job=job, running=running, shown=shown, fields=fields, gone=gone
    )


@router.post("/{name}")
async def start_or_stop(request: Request, name: str) -> Response:
    form, job = await form_of(request), _job(request, name)
    if job.task is None:
        if not (rate := number("rate", form.get("rate"))):
            raise InvalidEffect("rate", "must be at least 1")
        job.task = asyncio.create_task(_drain(operator_of(request), job, form.signature, rate))
    elif form.get("stop") and job.task.cancel():
        job.error = f"Stopped by {form.session.name}."
    return redirect(f"/bulk/{name}")


def _job(request: Request, name: str) -> Job:
    job = state_of(request).jobs.get(name)
    if job is None or job.owner != signed_in(request).holder.name:
        raise HTTPException(404, "This dry run is no longer held here. Make it again.")
    return job


async def _drain(operator: Operator, job: Job, by: Signature, rate: int) -> None:
    try:
        async with aclosing(bulk.drain(operator, job.plan, by, rate)) as draining:
            async for progress in draining:
                job.progress = progress
    except OncewardError as error:
        job.error = f"Stopped: {error}"
