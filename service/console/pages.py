"""The pages that only read."""

from urllib.parse import quote, urlencode

from fastapi import APIRouter, Depends, Request, Response

from onceward.core import values
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.origins import Origin, origin_of
from onceward.core.model.states import Attention
from onceward.core.protocol import steps
from onceward.core.protocol.operator_actions import Verb, legal
from onceward.ledger import breakers, controls, facts, job_runs, schema, waiters
from onceward.ledger.overview import overview
from onceward.ledger.search import Filter, find, look
from onceward.operations import bulk, export, views
from onceward.service.api import reports
from onceward.service.console.evidence import callers_in, facts_of, fields_in, steps_of
from onceward.service.console.forms import choice, filter_of, number
from onceward.service.console.rendering import redirect, render
from onceward.service.console.state import operator_of, signed_in, state_of
from onceward.service.runtime import cluster

router = APIRouter(dependencies=[Depends(signed_in)])

_FILTERS = ("q", "state", "type", "scope", "destination", "attention", "needs_person")
_TIMES = ("since", "until")


@router.get("/")
async def front(request: Request) -> Response:
    state = state_of(request)
    if signed_in(request).principal.limited:  # The overview is of the whole ledger.
        return redirect("/effects?needs_person=1")
    ledger, routes = state.ledger, state.operator.routes
    orders = await ledger.read(controls.in_force, 20)
    waiting = await ledger.read(find, Filter(needs_person=True), limit=10, oldest_first=True)
    return render(
        request,
        "overview",
        overview=await ledger.read(overview),
        waiting=waiting.records,
        controls=orders,
        breakers=await ledger.read(breakers.tripped),
        paused={(each.target, each.name) for each in orders if each.kind is ControlKind.PAUSE},
        everything=(Target.ALL, ""),
        destinations=routes.destinations if routes else {},
        reconciled=(await ledger.read(job_runs.last_runs)).get(job_runs.RECONCILER),
    )


@router.get("/effects")
async def search(request: Request) -> Response:
    state, query = state_of(request), request.query_params
    names = (*_FILTERS, *_TIMES)
    given = {name: query[name] for name in names if query.get(name, "").strip()}
    after = number("after", query.get("after"))
    found = await state.ledger.read(look, wanted := filter_of(request, given.get), after=after)
    return render(
        request,
        "search",
        found=found,
        fields=await operator_of(request).fields(found.records),
        near={each: urlencode(given | {"q": each}) for each in found.near},
        wanted=wanted,
        ticked=bool(query.get("ticked")),
        given=given,
        query=urlencode(given),
        after=after,
        types=sorted(filter(wanted.within.has_type, await state.ledger.read(schema.identities))),
        verbs=bulk.VERBS,
        unfinished=await bulk.unfinished(operator_of(request)),
    )


@router.get("/export")
async def download(request: Request) -> Response:
    query = request.query_params
    kind = choice("format", export.Format, query.get("format")) or export.Format.JSONL
    return await reports.download(
        state_of(request).ledger, filter_of(request, query.get), kind, "effects"
    )


@router.get("/approvals")
async def approvals(request: Request) -> Response:
    ledger, query = state_of(request).ledger, request.query_params
    wanted = Filter(attention=Attention.APPROVAL, within=signed_in(request).principal)
    after = number("after", query.get("after"))
    found = await ledger.read(find, wanted, after=after, limit=20, oldest_first=True)
    queue = []
    for listed in found.records:
        # The version on the form must be that of the payload shown, so both come from one read.
        seen = await operator_of(request).shown(listed.effect_id)
        if (binding := seen.record.binding) and Verb.APPROVE in legal(seen.record):
            why = next((each.rationale for each in callers_in(seen) if each.rationale), None)
            limits = await facts_of(operator_of(request), seen)
            queue.append((seen.record, fields_in(seen, binding.digest), why, limits))
    return render(request, "approvals", queue=queue, cursor=found.cursor)


@router.get("/effects/{effect}")
async def effect_page(request: Request, effect: str) -> Response:
    state = state_of(request)
    operator = operator_of(request)
    seen = await operator.shown(effect)
    record, routes = seen.record, state.operator.routes
    destination = routes.destinations.get(record.destination) if routes else None
    impossible = [] if state.operator.can_probe(record) else [Verb.PROBE]
    impossible += [] if routes else [Verb.COMPENSATE]
    drivers = await state.ledger.read(waiters.workflows_of, [record.effect_id])
    asked = [Origin(it.workflow_id, it.run_id) for it in callers_in(seen) if it.workflow_id]
    waiting = map(Origin, {*drivers[record.effect_id]} - {it.workflow_id for it in asked})
    origins = dict.fromkeys([origin_of(record, seen.entries), *waiting, *asked])
    workflows = [it for it in origins if it.workflow_id]
    ui = cluster.ui_url(state.home)
    # A settled effect's workflow is forgotten, but the service names its own after the effect.
    named = f"WorkflowId STARTS_WITH 'onceward-{record.effect_id[:32]}'"
    now = await state.ledger.now()
    verbs = [verb for verb in legal(record) if verb not in impossible]
    gone = any(verb.sends for verb in verbs) and await operator.gone_on(record)
    returns = await state.ledger.read(facts.result_schema, record.subject.effect_type)
    return render(
        request,
        "effect",
        gone=gone and await operator.other_effects(record),
        returns=None if returns is None else values.dumps(returns),
        record=record,
        outcome=await operator.outcome(seen),
        steps=steps_of(seen),
        fields=fields_in(seen, record.binding.digest if record.binding else None),
        why_not_shown=views.why_not_shown(seen),
        result=seen.payloads.get(record.result or ""),
        declared=destination.declaration if destination else None,
        next_probe=steps.next_probe_at(record, destination.declaration) if destination else None,
        now=now,
        verbs=verbs,
        types=[*filter(operator.principal.has_type, routes.names if routes else ())],
        limits=await facts_of(operator, seen),
        workflows={it: ui and _link(ui, it) for it in workflows[:5]}
        or ({Origin("Find it in Temporal"): f"{ui}/workflows?query={quote(named)}"} if ui else {}),
    )


def _link(ui: str, origin: Origin) -> str:
    """With no run, Temporal's UI shows the latest."""
    path = "/".join(quote(part, safe="") for part in origin if part)
    return f"{ui}/workflows/{path}{'/history' * bool(origin.run_id)}"
