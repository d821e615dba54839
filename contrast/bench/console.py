"""How quickly the console's pages answer on a large ledger."""

import secrets
import sys
import time
from pathlib import Path
from statistics import median

import httpx

from onceward.contrast.bench import ageing
from onceward.ledger import Ledger, search
from onceward.local.processes import Child, free_port

ROUNDS = 15


async def measure(folder: Path, effects: int) -> dict[str, dict[str, float]]:
    """Milliseconds for each page, over HTTP from a real process: the median and the slowest."""
    url, port, token = f"sqlite:///{folder}/aged.db", free_port(), secrets.token_hex()
    await ageing.fill(url, effects)
    middle = ageing.order_id(effects // 2)
    async with Ledger(url) as ledger:
        [record] = (await ledger.read(search.find, search.Filter(middle))).records
    pages = {
        "overview": "/",
        "search by business id": f"/effects?q={middle}",
        "search with filters": f"/effects?q={middle}&type=order.create&state={record.state}",
        "search by reference": f"/effects?q={record.reference}",
        "newest": "/effects",
        "parked, by type": "/effects?attention=parked&type=order.create",
        "none in a state, by scope": f"/effects?state=CANCELLED&scope={record.subject.scope}",
        "approvals": "/approvals",
        "an effect": f"/effects/{record.effect_id}",
    }
    env = {"ONCEWARD_HOME": str(folder), "ONCEWARD_LEDGER": url, "ONCEWARD_OPERATOR_TOKEN": token}
    command = [sys.executable, "-m", "onceward.cli", "console", "--port", port]
    times: dict[str, list[float]] = {name: [] for name in pages}
    async with (
        Child(command, folder / "console.log", env) as server,
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}/console", timeout=60) as http,
    ):
        await server.ready(port)
        await http.post("/sign-in", data={"name": "bench", "token": token})
        for _ in range(ROUNDS):
            for name, path in pages.items():
                began = time.perf_counter()
                (await http.get(path)).raise_for_status()
                times[name].append(1000 * (time.perf_counter() - began))
    return {
        name: {"median": round(median(each), 1), "slowest": round(max(each), 1)}
        for name, each in times.items()
    }
