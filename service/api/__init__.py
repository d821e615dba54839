"""The HTTP API."""

from importlib.metadata import version

from fastapi import FastAPI

from onceward.service.api import actions, common, effects, reports, webhooks
from onceward.service.api import tokens as token_routes
from onceward.service.runtime.node import Node
from onceward.service.runtime.tokens import Tokens


def build_app(node: Node, tokens: Tokens) -> FastAPI:
    app = FastAPI(
        title="Onceward",
        version=version("onceward"),
        summary="Once-only effects. Repeating a request is always safe.",
        redoc_url=None,
    )
    app.state.node, app.state.tokens = node, tokens
    callers = (effects.public, effects.router, effects.batches, reports.monitoring, webhooks.router)
    for router in (*callers, actions.router, token_routes.router, reports.evidence):
        app.include_router(router)
    common.handle_errors(app)
    return app
