"""Put many effects through workers under continual faults, and judge by the destination."""

import argparse
import asyncio
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from random import Random

from temporalio.client import Client

from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.contrast import worker
from onceward.contrast.reference import ReferenceProcess
from onceward.contrast.shop import SCOPE
from onceward.core.messages import Ticket
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.ledger import Ledger, controls, history
from onceward.local.postgres import Postgres
from onceward.local.temporal import dev_server
from onceward.testing.proxy import Action
from onceward.worker.workflow_calls import start_accepted
from tests.soak.faults import LossyProxy, outages, torment
from tests.soak.routes import Bounded, Keyed, routes

QUEUE, WORKERS, BATCH = "soak", 3, 50
# A run is stuck once no effect has settled for this long. A slow machine only takes longer.
PATIENCE = 240
OPEN = "state IN ('PERSISTED', 'DISPATCHED', 'AMBIGUOUS')"


def scalar(connection, query):
    return connection.exec_driver_sql(query).scalar_one()


async def effects_where(ledger, condition):
    return await ledger.read(scalar, f"SELECT count(*) FROM onceward_effects WHERE {condition}")


async def feed(engine, client, count, rate):
    """Accept effects as the service does, at a steady rate so that faults meet all of them."""
    began = time.monotonic()
    for start in range(0, count, BATCH):
        await asyncio.sleep(began + start / rate - time.monotonic())
        numbers = range(start, min(start + BATCH, count))
        intents = [intent_of((Keyed, Bounded)[n % 2](order_id=str(n)), SCOPE) for n in numbers]
        await asyncio.gather(*(engine.accept(each, Caller("soak")) for each in intents))
        tickets = [Ticket(each.subject.effect_id, each.subject.effect_type) for each in intents]
        await start_accepted(client, engine.ledger, QUEUE, tickets)
        if start % 1000 == 0:
            waiting = await effects_where(engine.ledger, OPEN)
            print(f"{start} accepted, {waiting} open", file=sys.stderr, flush=True)


async def drain(ledger):
    fewest, moved_at = float("inf"), time.monotonic()
    while (waiting := await effects_where(ledger, OPEN)) and time.monotonic() < moved_at + PATIENCE:
        if waiting < fewest:
            fewest, moved_at = waiting, time.monotonic()
        await asyncio.sleep(0.5)


async def judge(count, ledger, reference, proxies, tally):
    """The figures that must be zero, and those that must not be if the run is to mean anything."""
    made = Counter(each.item["order_id"] for each in await reference.committed())
    events = "SELECT count(DISTINCT effect) FROM onceward_events WHERE "
    kind = events + "body::json ->> 'kind' = "
    wrong = {
        "duplicates": made.total() - len(made),
        "lost": sum(str(number) not in made for number in range(count)),
        "left open": await effects_where(ledger, OPEN),
        "not committed in the ledger": count
        - await effects_where(ledger, "state = 'SETTLED_COMMITTED'"),
        "needing a person": await effects_where(ledger, "attention IS NOT NULL"),
        "rows that differ from their events": len((await ledger.read(history.drifted, None))[1]),
        # Nobody gives an order here, and the ledger loses nothing.
        "restores that declared themselves": len(await ledger.read(controls.in_force)),
    }
    suffered = {
        "kills": tally["kills"],
        "freezes": tally["freezes"],
        "lost replies": sum(bool(e.status) for p in proxies for e in p.fired(Action.LOSE_REPLY)),
        "dropped requests": sum(len(proxy.fired(Action.DROP)) for proxy in proxies),
        "requests refused in an outage": sum(len(p.fired(Action.REFUSE)) for p in proxies),
        "effects ever in doubt": await ledger.read(scalar, events + "state = 'AMBIGUOUS'"),
    }
    seen = {
        "outages": tally["outages"],
        "outages that ended with a breaker open": tally["breakers"],
        "effects with an expired claim": await ledger.read(scalar, kind + "'expired'"),
        "effects confirmed absent, then resent": await ledger.read(
            scalar, kind + "'found' AND body::json ->> 'finding' = 'LOST'"
        ),
        "replays absorbed by a key": len(await reference.replayed_keys()),
        "sends": sum(len(proxy.sends()) for proxy in proxies),
    }
    for name, figure in (wrong | suffered | seen).items():
        print(f"{figure:>7}  {name}")
    return not any(wrong.values()) and all(suffered.values())


async def soak(folder, count, seed, rate):
    async with AsyncExitStack() as stack:
        postgres = await Postgres().start()
        stack.push_async_callback(postgres.remove)
        address = await stack.enter_async_context(dev_server(folder))
        reference = await ReferenceProcess.start(folder)
        stack.push_async_callback(reference.child.kill)
        url, tally = postgres.new_database(), Counter()
        engine = Engine(Ledger(url), Routes(routes(reference.url)))
        await engine.open()
        stack.push_async_callback(engine.close)
        proxies = [LossyProxy(reference.url, Random(f"{seed} proxy {n}")) for n in range(WORKERS)]
        began = time.monotonic()
        async with asyncio.TaskGroup() as group:
            tormentors = []
            for n, proxy in enumerate(proxies):
                await stack.enter_async_context(proxy)
                spawn = partial(
                    worker.spawn,
                    *(folder / f"worker-{n}.log", address, QUEUE, worker.onceward_arm),
                    ledger=url,
                    routes=worker.name_of(routes),
                    base_url=proxy.url,
                )
                random = Random(f"{seed} worker {n}")
                tormentors.append(group.create_task(torment(spawn, proxy, random, tally)))
            weather = outages(proxies, engine.ledger, Random(f"{seed} outages"), tally)
            tormentors.append(group.create_task(weather))
            await feed(engine, await Client.connect(address), count, rate)
            await drain(engine.ledger)
            for task in tormentors:
                task.cancel()
        print(f"{count} effects, {WORKERS} workers, seed {seed}, {time.monotonic() - began:.0f} s")
        return await judge(count, engine.ledger, reference, proxies, tally)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="effects in all")
    parser.add_argument("--seed", type=int, default=1, help="picks the faults")
    parser.add_argument("--rate", type=float, default=70, help="effects accepted each second")
    options = parser.parse_args()
    if options.count < 1 or options.rate <= 0:
        parser.error("--count and --rate must be positive")
    folder = Path(tempfile.mkdtemp(prefix="onceward-soak-"))
    print(f"Logs are in {folder}, and are kept if the run fails.", file=sys.stderr)
    if not asyncio.run(soak(folder, options.count, options.seed, options.rate)):
        sys.exit("FAILED: an effect went wrong, or some kind of fault never fired.")
    shutil.rmtree(folder)
    print("Passed.")


if __name__ == "__main__":
    main()
