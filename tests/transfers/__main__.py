"""Put the example's transfer through seeded faults, and judge by the bank's record."""

import argparse
import asyncio
import shutil
import sys
import tempfile
import time
from pathlib import Path

from onceward.local.postgres import Postgres
from tests.transfers import plans
from tests.transfers.on_call import VERBS
from tests.transfers.rig import BREACHES, run_all

KILLS = (plans.KILL_BEFORE, plans.KILL_AFTER, plans.LAST_KILL)
FAULTS = (*plans.WIRE, plans.REFUSALS, plans.DECLINED, *KILLS)
# Without the decorator nothing probes, and there is no ledger to pause.
GUARDED_FAULTS = (plans.PAUSED, plans.LAGGED)


def show(report, guarded):
    """Print the figures, and return the reasons to fail."""
    runs, tally = report.runs, report.tally
    wrong = {
        "broke conservation": sum(bool(it.breaches) for it in runs),
        **{f"  {name}": sum(name in it.breaches for it in runs) for name in BREACHES},
        "gave an untrue answer": sum(it.answer is not None and not it.truthful for it in runs),
        "did not end": sum(it.answer is None for it in runs),
    }
    endings = {
        f'answered "{start}"': sum((it.answer or "").startswith(start) for it in runs)
        for start in ("deposited", "refunded", "not withdrawn")
    }
    suffered = {name: tally[name] for name in FAULTS + GUARDED_FAULTS * guarded}
    seen = {"workers killed": tally["workers killed"]}
    if guarded:
        suffered["runs with probe=None"] = sum(not it.plan.probe for it in runs)
        seen |= {f"operator: {verb}": tally[f"operator: {verb}"] for verb in VERBS}
    for name, figure in (wrong | endings | suffered | seen).items():
        print(f"{figure:>7}  {name}")
    reasons = [f"never fired: {name}" for name, figure in suffered.items() if not figure]
    if guarded:
        reasons += [str(it) for it in runs if it.breaches or not it.truthful]
    return reasons + report.complaints


async def arm(folder, planned, guarded):
    postgres = await Postgres().start() if guarded else None
    try:
        return await run_all(folder, planned, postgres)
    finally:
        if postgres:
            await postgres.remove()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.transfers", description=__doc__)
    parser.add_argument("--runs", type=int, default=300, help="transfers in all")
    parser.add_argument("--seed", type=int, default=1, help="picks the faults")
    parser.add_argument("--unguarded", action="store_true", help="take the decorator off")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be positive")
    folder, guarded = Path(tempfile.mkdtemp(prefix="onceward-transfers-")), not options.unguarded
    print(f"Logs are in {folder}, and are kept if the run fails.", file=sys.stderr)
    began, planned = time.monotonic(), [plans.plan(options.seed, n) for n in range(options.runs)]
    report = asyncio.run(arm(folder, planned, guarded))
    name = "guarded" if guarded else "unguarded"
    print(f"{options.runs} {name} runs, seed {options.seed}, {time.monotonic() - began:.0f} s")
    if reasons := show(report, guarded):
        sys.exit("\n".join([*reasons, "FAILED"]))
    shutil.rmtree(folder)
    print("Passed." if guarded else "Every kind of fault fired.")


if __name__ == "__main__":
    main()
