"""The pages that only read."""

from urllib.parse import quote, urlencode

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse

from onceward.core import steps
from onceward.core.actions import Result, Verb, legal
from onceward.core.controls import Order, Target
from onceward.core.states import Attention
from onceward.ledger import agenda, controls, history, schema, waiters
from onceward.ledger.overview import overview
from onceward.ledger.search import Filter, find
from onceward.service import bulk, export
from onceward.service.console import story
from onceward.service.console.desk import choice, desk_of, filter_of, number, render, signed_in

router = APIRouter(dependencies=[Depends(signed_in)])

_FILTERS = ("q", "state", "type", "scope", "destination", "attention", "needs_person")


@router.get("/")
async def front(request: Request) -> Response:
    desk = desk_of(request)
    ledger, routes = desk.ledger, desk.operator.routes
    orders = await ledger.read(controls.in_force, 20)
    waiting = await ledger.read(find, Filter(needs_person=True), limit=10, oldest_first=True)
    return render(
        request,
        "overview",
        overview=await ledger.read(overview),
        waiting=waiting.records,
        orders=orders,
        paused={(each.target, each.name) for each in orders if each.order is Order.PAUSE},
        everything=(Target.ALL, ""),
        destinations=routes.destinations if routes else {},
        reconciled=(await ledger.read(agenda.marks)).get(agenda.RECONCILER),
    )


@router.get("/effects")
async def search(request: Request) -> Response:
    desk, query = desk_of(request), request.query_params
    given = {name: query[name] for name in _FILTERS if query.get(name, "").strip()}
    after = number("after", query.get("after"))
    return render(
        request,
        "search",
        found=await desk.ledger.read(find, filter_of(given.get), after=after),
        given=given,
        query=urlencode(given),
        later=after is not None,
        types=sorted(await desk.ledger.read(schema.identities)),
        verbs=bulk.VERBS,
    )


@router.get("/export")
async def download(request: Request) -> Response:
    query = request.query_params
    kind = choice("format", export.Format, query.get("format")) or export.Format.JSONL
    lines = export.export(desk_of(request).ledger, filter_of(query.get), kind)
    headers = {"Content-Disposition": f'attachment; filename="effects.{kind}"'}
    return StreamingResponse(lines, headers=headers, media_type="text/plain")


@router.get("/approvals")
async def approvals(request: Request) -> Response:
    ledger, query = desk_of(request).ledger, request.query_params
    wanted, after = Filter(attention=Attention.APPROVAL), number("after", query.get("after"))
    found = await ledger.read(find, wanted, after=after, limit=20, oldest_first=True)
    queue = []
    for listed in found.records:
        # The version on the form must be that of the payload shown, so both come from one read.
        seen = await ledger.read(history.resolve, listed.effect_id)
        if (binding := seen.record.binding) and Verb.APPROVE in legal(seen.record):
            callers = [getattr(entry.event, "caller", None) for entry in seen.entries]
            why = next((each.rationale for each in callers if each and each.rationale), None)
            queue.append((seen.record, story.fields_in(seen, binding.digest), why))
    done = choice("done", Result, query.get("done"))
    return render(request, "approvals", queue=queue, cursor=found.cursor, done=done)


@router.get("/effects/{effect}")
async def effect_page(request: Request, effect: str) -> Response:
    desk = desk_of(request)
    seen = await desk.ledger.read(history.resolve, effect)
    record, routes = seen.record, desk.operator.routes
    destination = routes.destinations.get(record.destination) if routes else None
    impossible = [] if desk.operator.can_probe(record) else [Verb.PROBE]
    impossible += [] if routes else [Verb.COMPENSATE]
    callers = (getattr(entry.event, "caller", None) for entry in seen.entries)
    drivers = await desk.ledger.read(waiters.workflows_of, [record.effect_id])
    workflows = [
        *drivers[record.effect_id],
        *(c.workflow_id for c in callers if c and c.workflow_id),
    ]
    ui, proof = desk.temporal_ui(), record.proof
    # A settled effect's workflow is forgotten, but the service names its own after the effect.
    named = f"WorkflowId STARTS_WITH 'onceward-{record.effect_id[:32]}'"
    return render(
        request,
        "effect",
        record=record,
        steps=story.steps_of(seen),
        fields=story.fields_in(seen, record.binding.digest if record.binding else None),
        result=seen.payloads.get(proof.result or "") if proof else None,
        declared=destination.declaration if destination else None,
        next_probe=steps.next_probe_at(record, destination.declaration) if destination else None,
        now=await desk.ledger.now(),
        verbs=[verb for verb in legal(record) if verb not in impossible],
        types=[route.rules.effect_type.name for route in routes or ()],
        workflows={name: ui and f"{ui}/workflows/{quote(name, safe='')}" for name in workflows[:5]}
        or ({"Find it in Temporal": f"{ui}/workflows?query={quote(named)}"} if ui else {}),
        done=choice("done", Result, request.query_params.get("done")),
    )
