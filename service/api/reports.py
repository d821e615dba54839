"""Metrics, and evidence in bulk."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from onceward.core.states import Attention, State
from onceward.ledger.search import Filter
from onceward.service.api.plumbing import guarded, node_of
from onceward.service.export import Format, export
from onceward.service.metrics import MEDIA_TYPE
from onceward.service.node import Node
from onceward.service.tokens import Access

monitoring = guarded(Access.CALLER)
evidence = guarded(Access.OPERATOR)


@monitoring.get("/metrics", responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    return PlainTextResponse(await node_of(request).metrics.render(), media_type=MEDIA_TYPE)


def metrics_app(node: Node) -> FastAPI:
    """For a worker, which has no tokens and serves nothing else."""
    app = FastAPI(openapi_url=None)
    app.state.node = node
    app.get("/metrics")(metrics)
    return app


@evidence.get("/v1/export", responses={200: {"content": {each.media_type: {} for each in Format}}})
async def export_effects(
    request: Request,
    format: Format = Format.JSONL,
    q: Annotated[str | None, Query(description="A business, destination or effect id.")] = None,
    state: State | None = None,
    type: str | None = None,
    scope: str | None = None,
    destination: str | None = None,
    attention: Attention | None = None,
    needs_person: bool = False,
) -> Response:
    """The evidence of every matching effect, one to a line, oldest first."""
    wanted = Filter(q, state, type, scope, destination, attention, needs_person)
    chunks = export(node_of(request).ledger, wanted, format)
    first = await anext(chunks)  # Before the status is sent, so that an outage is still a 503.

    async def body() -> AsyncIterator[str]:
        yield first
        async for chunk in chunks:
            yield chunk

    headers = {
        "Content-Disposition": f'attachment; filename="onceward.{format}"',
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(body(), media_type=format.media_type, headers=headers)
