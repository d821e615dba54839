"""Metrics, and evidence in bulk."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from onceward.core.model.states import Attention, State
from onceward.ledger import Ledger
from onceward.ledger.search import Filter, instant, look
from onceward.operations import views
from onceward.operations.export import Format, export
from onceward.service.api.common import Access, Json, authenticated_router, node_of, principal_of
from onceward.service.runtime.metrics import MEDIA_TYPE
from onceward.service.runtime.node import Node

monitoring = authenticated_router(Access.CALLER)
evidence = authenticated_router(Access.OPERATOR)


@monitoring.get("/metrics", responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    principal_of(request).require_all()
    return await _metrics(request)


async def _metrics(request: Request) -> Response:
    return PlainTextResponse(await node_of(request).metrics.render(), media_type=MEDIA_TYPE)


def metrics_app(node: Node) -> FastAPI:
    """For a worker, which has no tokens and serves nothing else."""
    app = FastAPI(openapi_url=None)
    app.state.node = node
    app.get("/metrics")(_metrics)
    return app


def _filter(
    request: Request,
    q: Annotated[str | None, Query(description="A business, workflow or other id.")] = None,
    state: State | None = None,
    type: str | None = None,
    scope: str | None = None,
    destination: str | None = None,
    attention: Attention | None = None,
    needs_person: bool = False,
    since: Annotated[str | None, Query(description="First seen then or later. ISO 8601.")] = None,
    until: Annotated[str | None, Query(description="First seen before then. ISO 8601.")] = None,
) -> Filter:
    times = instant("since", since), instant("until", until)
    given = (q, state, type, scope, destination, attention, needs_person, *times)
    return Filter(*given, principal_of(request), or_workflow=True)


Wanted = Annotated[Filter, Depends(_filter)]


@evidence.get("/v1/effects")
async def list_effects(
    request: Request,
    wanted: Wanted,
    after: Annotated[int | None, Query(ge=0, lt=2**63)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> Response:
    """Newest first. Pass `next` as `after` for the following page. A miss offers `near` ids."""
    found = await node_of(request).ledger.read(look, wanted, after=after, limit=limit)
    return Json(views.page(found))


@evidence.get("/v1/export", responses={200: {"content": {each.media_type: {} for each in Format}}})
async def export_effects(
    request: Request, wanted: Wanted, format: Format = Format.JSONL
) -> Response:
    """The evidence of every matching effect, one to a line, oldest first."""
    return await download(node_of(request).ledger, wanted, format, "onceward")


async def download(ledger: Ledger, wanted: Filter, format: Format, name: str) -> Response:
    chunks = export(ledger, wanted, format)
    first = await anext(chunks)  # Before the status is sent, so that an outage is still a 503.

    async def body() -> AsyncIterator[str]:
        yield first
        async for chunk in chunks:
            yield chunk

    headers = {
        "Content-Disposition": f'attachment; filename="{name}.{format}"',
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(body(), media_type=format.media_type, headers=headers)
