"""What an effect asks of the ledger's database, as the database itself counts it."""

import asyncio
import re
import resource
import signal

from onceward.contrast.bench.costs import Costs
from onceward.contrast.bench.flows import Many, One
from onceward.contrast.bench.ratios import engine_side
from onceward.contrast.bench.rig import own_postgres, rate, start_worker
from onceward.contrast.stage import Stage
from onceward.ledger import Ledger, ageing
from onceward.local.postgres import Postgres

_LOGGED = re.compile(r"LOG: +(statement|execute [^:]*):")


async def statements(stage: Stage, quick: bool) -> Costs:
    """For a lone effect in a running process, with each BEGIN and COMMIT."""
    with ageing.sqlite_statements() as run:
        async with engine_side(stage, stage.ledger_url) as side:
            await rate(stage, side, 1)
            run.clear()
            await rate(stage, side, 1)
            on_sqlite = len(run)
    async with own_postgres() as postgres:
        url = f"{postgres.new_database()}?options=-clog_statement%3Dall"
        async with engine_side(stage, url) as side:
            await rate(stage, side, 1)
            before = len(postgres.child.output())
            await rate(stage, side, 1)
            on_postgres = len(_LOGGED.findall(postgres.child.output()[before:]))
    return {
        "statements for a lone effect, SQLite": on_sqlite,
        "statements for a lone effect, PostgreSQL": on_postgres,
    }


async def primary(stage: Stage, quick: bool) -> Costs:
    """The CPU time of all of a PostgreSQL server's processes, with vacuum and a checkpoint."""
    costs = {}
    for way, flow, effects, together, width in (
        ("in batches", Many, 30_000, 500, 12),
        ("one to a workflow", One, 1500, 1, 8),
    ):
        for count in (1, 4):
            async with own_postgres() as postgres:
                url, queue = postgres.new_database(), stage.queue("bench")
                async with Ledger(url):
                    await _stop(postgres)  # So that creating the ledger does not count.
                await postgres.start()
                workers = [await start_worker(stage, url, queue=queue) for _ in range(count)]
                side = workers[0].side(flow, effects // (3 if quick else 1), together, width)
                await rate(stage, side)
                await asyncio.gather(*(worker.child.stop() for worker in workers))
                postgres.execute("VACUUM ANALYZE", url.rpartition("/")[2])
                seconds = await _stop(postgres)
            name = f"PostgreSQL's CPU for an effect, {way}, {count} worker{'s' * (count > 1)}, ms"
            costs[name] = round(1000 * seconds / side.effects, 2)
    return costs


async def _stop(postgres: Postgres) -> float:
    """Its CPU seconds. A process's are known, with those of its children, once it has ended."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    postgres.child.signal(signal.SIGINT)
    await postgres.child.exited()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
