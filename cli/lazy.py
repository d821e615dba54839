"""The doorway to whatever is slow to import. Each name loads on first use, so `--help` is quick."""

# mypy: implicit-reexport
# ruff: noqa: F401
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from temporalio.client import Client

    from onceward import verification
    from onceward.activities import binding, health, pruning
    from onceward.activities.routes import Routes
    from onceward.ledger import Ledger, controls, facts, history, search
    from onceward.service import config, server
    from onceward.service.config.settings import Settings
    from onceward.service.mcp import drafting, serving
    from onceward.service.operations import (
        bulk,
        export,
        issuing,
        rehearsals,
        results,
        selection,
        settlement,
        views,
    )
    from onceward.service.operations.operator import Operator
    from onceward.service.runtime import cluster, doctor, logs, node, tokens
    from onceward.service.submit import adoption, sheets, statement, submission
else:
    _HOMES = {
        "temporalio.client": "Client",
        "onceward": "verification",
        "onceward.activities": "binding health pruning",
        "onceward.activities.routes": "Routes",
        "onceward.ledger": "Ledger controls facts history search",
        "onceward.service": "config server",
        "onceward.service.mcp": "drafting serving",
        "onceward.service.config.settings": "Settings",
        "onceward.service.operations": (
            "bulk export issuing rehearsals results selection settlement views"
        ),
        "onceward.service.operations.operator": "Operator",
        "onceward.service.runtime": "cluster doctor logs node tokens",
        "onceward.service.submit": "adoption sheets statement submission",
    }

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(__import__(home, fromlist=[name]), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
