"""Real ledgers that lose commits, with nobody declaring anything."""

import asyncio
import subprocess
from collections import Counter
from contextlib import AsyncExitStack
from itertools import count

import psycopg
import pytest

from onceward.ledger.database import copy_sqlite
from onceward.local.postgres import UNPRIVILEGED, Postgres
from tests.outages.rig import DONE, batch, console, doctor, fleet, logged, metric
from tests.support.waiting import eventually

DECLARED, SERIES = "a restore has declared itself", 'restore{declared_by="itself"}'


@pytest.mark.slow
async def test_a_sqlite_file_put_back_while_stopped(tmp_path, reference, temporal_address):
    async with fleet(tmp_path, reference, temporal_address, None) as [service]:
        ledger, backup = service.folder / "ledger.db", tmp_path / "backup.db"
        await batch(service, "bounded", ["before"], wait=60)
        copy_sqlite(ledger, backup)
        assert await batch(service, "bounded", range(20), wait=60) == ["committed"] * 20
        assert await batch(service, "blind", ["unseen"], wait=60) == ["committed"]
        assert await service.child.stop() == 0
        for file in service.folder.glob("ledger.db*"):
            file.unlink()
        backup.rename(ledger)
        assert "has lost commits" in await doctor(service)

        await service.start()
        unseen = await service.accepted("blind", "unseen")
        told = await batch(service, "bounded", [*range(20), "new"], wait=60)
        assert told == ["duplicate"] * 20 + ["committed"]
        await service.until(unseen, hold="release")
        assert len(await reference.committed()) == 23

        assert len(logged(service, DECLARED)) == await metric(service, SERIES) == 1
        assert "onceward end-restore" in await doctor(service)
        async with console(service) as browser:
            assert "onceward end-restore" in (await browser.get("/")).text
        await service.control("end-restore")
        assert (await service.post("blind", "later")).status_code == 201
        assert await metric(service, SERIES) == 0


async def replica_of(primary):
    replica = Postgres()
    copy = [primary.bin / "pg_basebackup", "-d", primary.url(), "-D", replica.folder / "data"]
    copy += ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
    subprocess.run(copy, user=UNPRIVILEGED, check=True, cwd="/")
    return await replica.start()


def committed_on(server, name):
    with psycopg.connect(server.url(name)) as database:
        query = f"SELECT count(*) FROM onceward.onceward_effects WHERE {DONE}"
        return database.execute(query).fetchone()[0]


@pytest.mark.slow
async def test_a_lagging_replica_is_promoted_under_load(tmp_path, reference, temporal_address):
    async with AsyncExitStack() as stack:
        primary = await Postgres().start()
        stack.push_async_callback(primary.remove)
        name = primary.new_database().rpartition("/")[2]
        replica = await replica_of(primary)
        stack.push_async_callback(replica.remove)
        hosts = "&".join(f"host=127.0.0.1:{each.port}" for each in (primary, replica))
        url = f"postgresql://test@/{name}?{hosts}&target_session_attrs=read-write"
        pair = fleet(tmp_path, reference, temporal_address, url, url, every="1s")
        services, asked = await stack.enter_async_context(pair), []

        async def load(service, kind):
            """Every other request repeats a recent one, as a caller that retries would."""
            for number in count():
                asked.append((kind, f"{kind}-{number}"))
                for each in (asked[-1], asked[max(len(asked) - 8, 0)]):
                    await service.post(*each, wait=0)
                await asyncio.sleep(0.1)

        async def made(least):
            await asyncio.sleep(0.1)
            return len(await reference.committed()) >= least

        loads = [
            asyncio.create_task(load(*it))
            for it in zip(services, ("bounded", "blind"), strict=True)
        ]
        for each in loads:
            stack.callback(each.cancel)
        await eventually(lambda: made(10))
        replica.execute("ALTER SYSTEM SET primary_conninfo = ''")
        replica.execute("SELECT pg_reload_conf()")
        await eventually(lambda: committed_on(primary, name) >= committed_on(replica, name) + 20)
        await primary.crash()
        assert len(await reference.committed()) >= committed_on(replica, name) + 20
        replica.execute("SELECT pg_promote()")
        enough = len(asked) + 20
        await eventually(lambda: len(asked) >= enough)
        for each in loads:
            each.cancel()

        orders = {kind: [it for of, it in asked if of == kind] for kind in ("bounded", "blind")}
        unprovable = await batch(services[0], "blind", orders["blind"])
        told = await batch(services[1], "bounded", orders["bounded"], wait=60)
        assert set(told) <= {"committed", "duplicate"}
        assert "unknown" in unprovable
        record = Counter(each.item["order_id"] for each in await reference.committed())
        assert set(record.values()) == {1}
        assert record.keys() >= set(orders["bounded"])
        assert sum(len(logged(each, DECLARED)) for each in services) == 1
        assert await metric(services[0], SERIES) == 1
