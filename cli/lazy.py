"""The doorway to whatever is slow to import. Each name loads on first use, so `--help` is quick."""

# mypy: implicit-reexport
# ruff: noqa: F401
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from temporalio.client import Client

    from onceward import verification
    from onceward.activities import health
    from onceward.activities.routes import Routes
    from onceward.cli import effect_types
    from onceward.ledger import Ledger, controls, facts, history, move, queues, search
    from onceward.operations import (
        adoption,
        bulk,
        export,
        named_tokens,
        results,
        settlement,
        submission,
        views,
    )
    from onceward.operations.files import effects, selection, statement
    from onceward.operations.last_plan import LastPlan
    from onceward.operations.operator import Operator
    from onceward.operations.scan.counts import Counts, Doubts
    from onceward.operations.scan.namespace import Namespace
    from onceward.operations.scan.scanner import Scanner
    from onceward.service import config, server
    from onceward.service.config.settings import Settings
    from onceward.service.mcp import gateway, scaffold
    from onceward.service.runtime import cluster, doctor, logs, node, tokens
    from onceward.service.runtime.ledgers import ledger_of
    from onceward.worker import binding, pruning
else:
    _HOMES = {
        "temporalio.client": "Client",
        "onceward": "verification",
        "onceward.activities": "health",
        "onceward.activities.routes": "Routes",
        "onceward.cli": "effect_types",
        "onceward.ledger": "Ledger controls facts history move queues search",
        "onceward.operations": (
            "adoption bulk export named_tokens results settlement submission views"
        ),
        "onceward.operations.files": "effects selection statement",
        "onceward.operations.last_plan": "LastPlan",
        "onceward.operations.operator": "Operator",
        "onceward.operations.scan.counts": "Counts Doubts",
        "onceward.operations.scan.namespace": "Namespace",
        "onceward.operations.scan.scanner": "Scanner",
        "onceward.service": "config server",
        "onceward.service.config.settings": "Settings",
        "onceward.service.mcp": "gateway scaffold",
        "onceward.service.runtime": "cluster doctor logs node tokens",
        "onceward.service.runtime.ledgers": "ledger_of",
        "onceward.worker": "binding pruning",
    }

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(__import__(home, fromlist=[name]), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
