"""`scan` at 200 and at 2,000 workflows: its counts, its time and its memory."""

import asyncio
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from temporalio.client import Client
from temporalio.runtime import Runtime, TelemetryConfig

from onceward.local.temporal import dev_server
from tests.scan.shop import run_orders, truth
from tests.support.command import ONCEWARD
from tests.support.waiting import eventually

SMALL, LARGE, BETWEEN_KILLS = 200, 2000, 100
# A child's peak starts at its parent's size, so the parent must be a small process.
MEASURED = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "it = resource.getrusage(resource.RUSAGE_CHILDREN);"
    "print(it.ru_utime + it.ru_stime, it.ru_maxrss, file=sys.stderr)"
)


def scan(address, folder):
    env = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")}
    env |= {"TEMPORAL_ADDRESS": address, "TEMPORAL_CONFIG_FILE": os.devnull}
    command, began = [sys.executable, "-c", MEASURED, *ONCEWARD, "scan", "--json"], time.monotonic()
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    seconds = time.monotonic() - began
    if json.loads(done.stdout) != {"activities": truth(folder)}:
        sys.exit(f"The scan says {done.stdout}\nThe activities say {truth(folder)}")
    processor, peak = map(float, done.stderr.split()[-2:])
    return seconds, processor, peak / (2**20 if sys.platform == "darwin" else 2**10)


async def measure(address, folder, numbers):
    for first in numbers[::BETWEEN_KILLS]:
        await run_orders(address, "shop", folder, range(first, first + BETWEEN_KILLS))
    client = await Client.connect(address)

    async def all_listed():
        return (await client.count_workflows("CloseTime IS NOT NULL")).count == numbers.stop

    await eventually(all_listed)
    scans = [scan(address, folder) for _ in range(3)]
    seconds, processor, megabytes = map(statistics.median, zip(*scans, strict=True))
    runs, retried, suspect = (
        sum(row[key] for row in truth(folder)) for key in ("runs", "retried", "suspect")
    )
    print(
        f"{numbers.stop:,} workflows: {runs:,} runs, {retried:,} retried, {suspect:,} suspect, all "
        f"true; {seconds:.1f} s, {processor:.1f} s of processor, {megabytes:.0f} MB",
        flush=True,
    )
    return seconds, megabytes


async def main():
    logging.getLogger("temporalio").setLevel(logging.ERROR)
    # Its core would warn of each attempt that was left hanging.
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=None)))
    with tempfile.TemporaryDirectory() as name:
        async with dev_server(Path(name)) as address:
            small = await measure(address, Path(name), range(SMALL))
            large = await measure(address, Path(name), range(SMALL, LARGE))
    slower, larger = (after / before for before, after in zip(small, large, strict=True))
    print(f"{slower:.1f} times the time, and {larger:.2f} times the memory")
    sys.exit(slower > LARGE / SMALL or larger >= 1.5)


asyncio.run(main())
