"""Bulk actions: a dry run, and then a drain whose progress can be watched."""

import asyncio
import secrets
from contextlib import aclosing

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from onceward.core.actions import Verb
from onceward.core.callers import Signature
from onceward.core.errors import InvalidEffect, OncewardError
from onceward.service import bulk
from onceward.service.console.desk import (
    Desk,
    Job,
    choice,
    desk_of,
    filter_of,
    form_of,
    number,
    redirect,
    render,
    signed_in,
)

router = APIRouter(prefix="/bulk")

KEPT = 5


@router.post("")
async def dry_run(request: Request) -> Response:
    form, desk = await form_of(request), desk_of(request)
    verb = choice("verb", Verb, form.get("verb"))
    if verb is None or verb not in bulk.VERBS:
        raise InvalidEffect("verb", f"must be one of {', '.join(bulk.VERBS)}")
    plan = await bulk.plan(desk.operator, filter_of(form.get), verb)
    idle = [name for name, job in desk.jobs.items() if job.task is None or job.task.done()]
    for name in idle[:-KEPT]:
        del desk.jobs[name]
    desk.jobs[name := secrets.token_hex(8)] = Job(plan)
    return redirect(f"/bulk/{name}")


@router.get("/{name}")
async def watch(request: Request, name: str) -> Response:
    signed_in(request)
    job = _job(request, name)
    return render(request, "bulk", name=name, job=job, running=job.task and not job.task.done())


@router.post("/{name}")
async def start_or_stop(request: Request, name: str) -> Response:
    form, job = await form_of(request), _job(request, name)
    if job.task is None:
        if not (rate := number("rate", form.get("rate"))):
            raise InvalidEffect("rate", "must be at least 1")
        job.task = asyncio.create_task(_drain(desk_of(request), job, form.signature, rate))
    elif form.get("stop") and job.task.cancel():
        job.error = f"Stopped by {form.session.name}."
    return redirect(f"/bulk/{name}")


def _job(request: Request, name: str) -> Job:
    if (job := desk_of(request).jobs.get(name)) is None:
        raise HTTPException(404, "This dry run is no longer held here. Make it again.")
    return job


async def _drain(desk: Desk, job: Job, by: Signature, rate: int) -> None:
    try:
        async with aclosing(bulk.drain(desk.operator, job.plan, by, rate)) as draining:
            async for progress in draining:
                job.progress = progress
    except OncewardError as error:
        job.error = f"Stopped: {error}"
