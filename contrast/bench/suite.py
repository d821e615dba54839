"""Running the benchmarks."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from onceward import ConfigError
from onceward.contrast.bench import costs, databases, mcp_latency, ratios
from onceward.contrast.stage import staged

TARGETS = {
    ratios.single: 0.92,
    ratios.once: 0.92,
    ratios.local: 1.3,
    ratios.bulk: 6,
    ratios.service: 10,
    ratios.engine: 0.4,
    ratios.aged: 0.9,
    ratios.aged_postgresql: 0.9,
    ratios.dbos: 4,
}
COSTS = (
    costs.latency,
    costs.recovery,
    costs.footprint,
    databases.statements,
    databases.primary,
    costs.memory,
    costs.console,
    mcp_latency.mcp,
)
SLOW = (databases.primary, costs.memory, costs.console, ratios.aged_postgresql)
"""`--quick` leaves these out, unless they are named."""


async def run(quick: bool, only: list[str], say: Callable[[str], None]) -> dict[str, Any]:
    measures = {measure.__name__: measure for measure in (*TARGETS, *COSTS)}
    if unknown := set(only) - measures.keys():
        raise ConfigError(f"--only: {min(unknown)!r} is not one of {', '.join(measures)}")
    report: dict[str, Any] = {"ratios": {}, "comparisons": {}, "costs": {}}
    chosen = only or [key for key, measure in measures.items() if not (quick and measure in SLOW)]
    for key in dict.fromkeys(chosen):
        measure = measures[key]
        if measure is ratios.dbos and find_spec("dbos") is None:
            say("dbos: skipped, as it is not installed")
            continue
        began = time.monotonic()
        # A fresh server for each, so that none pays for the workflows that another left behind.
        async with staged() as stage:
            found = await measure(stage, quick)
        if measure in TARGETS:
            report["ratios"][key] = found["ratio"]["median"]
            report["comparisons"][key] = {**found, "target": TARGETS[measure]}
        else:
            report["costs"] |= found
        say(f"{key}: {report['ratios'].get(key, 'done')} ({time.monotonic() - began:.0f} s)")
    return report
