"""The HTTP API."""

from importlib.metadata import version

from fastapi import FastAPI

from onceward.service.api import actions, batches, controls, effects, plumbing, reports
from onceward.service.node import Node
from onceward.service.tokens import Tokens


def build_app(node: Node, tokens: Tokens) -> FastAPI:
    app = FastAPI(
        title="Onceward",
        version=version("onceward"),
        summary="Once-only effects. Repeating a request is always safe.",
        redoc_url=None,
    )
    app.state.node, app.state.tokens = node, tokens
    for router in (effects.public, effects.router, effects.search, actions.router, controls.router):
        app.include_router(router)
    for router in (batches.router, reports.monitoring, reports.evidence):
        app.include_router(router)
    plumbing.handle_errors(app)
    return app
