"""PostgreSQL and Temporal crash under load, and a ledger is restored from an older dump."""

import asyncio
import subprocess

import pytest

from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.states import Hold
from onceward.core.protocol.operator_actions import Verb
from onceward.local.postgres import Postgres
from onceward.local.processes import free_port
from onceward.local.temporal import start_dev_server
from onceward.testing.proxy import Action, Fault
from tests.processes.fleet import ON_CALL, fleet_on, results

WAVE = 16
ALL_ONCE = {str(number): 1 for number in range(2 * WAVE)}


async def wave(fleet, start):
    numbers = range(start, start + WAVE)
    return await asyncio.gather(*(fleet.ask(("keyed", "bounded")[n % 2], str(n)) for n in numbers))


async def under_load(fleet):
    """Return with sends in flight, some of which will lose their reply."""
    await fleet.workers(2, send_timeout=3, settle_within=3)
    fleet.proxy.add(
        Fault(Action.LOSE_REPLY, times=4, delay=1), Fault(Action.DELAY, times=WAVE, delay=1)
    )
    handles = await wave(fleet, 0)
    await fleet.proxy.until(lambda _: len(fleet.proxy.sends()) >= WAVE // 2)
    return handles


@pytest.mark.slow
async def test_postgresql_restarts_under_load(tmp_path, temporal_address, proxy, reference):
    postgres = await Postgres().start()
    try:
        url = postgres.new_database()
        async with fleet_on(tmp_path, temporal_address, url, proxy, reference) as fleet:
            handles = await under_load(fleet)
            await postgres.crash()
            handles += await wave(fleet, WAVE)
            # These receipts have nowhere to go until the server is back.
            await proxy.until(lambda _: sum(bool(e.status) for e in proxy.sends()) >= WAVE // 2)
            assert all(int(order_id) < WAVE for order_id in await fleet.made())
            await postgres.start()
            await results(handles)
            assert await fleet.made() == ALL_ONCE
    finally:
        await postgres.remove()


@pytest.mark.slow
async def test_temporal_restarts_under_load(tmp_path, postgres, proxy, reference):
    port, url = free_port(), postgres.new_database()
    async with (
        await start_dev_server(tmp_path, port) as first,
        fleet_on(tmp_path, f"127.0.0.1:{port}", url, proxy, reference) as fleet,
    ):
        handles = await under_load(fleet)
        await first.kill()
        async with await start_dev_server(tmp_path, port) as second:
            await results(handles + await wave(fleet, WAVE))
            await second.kill()
        assert await fleet.made() == ALL_ONCE


@pytest.mark.slow
async def test_a_ledger_restored_from_an_older_dump(fleet, postgres):
    async def run(program, *arguments):
        command = [postgres.bin / program, *arguments]
        await asyncio.to_thread(subprocess.run, command, check=True)

    async def ask_both(age):
        return [await fleet.ask(kind, f"{age}-{kind}") for kind in ("bounded", "blind")]

    dump = fleet.folder / "ledger.dump"
    worker = await fleet.worker(send_timeout=30)
    await results(await ask_both("kept"))
    await run("pg_dump", "--format=custom", "--file", dump, fleet.url)
    await results(await ask_both("forgotten"))
    await worker.kill()
    await run("pg_restore", "--clean", "--dbname", fleet.url, dump)
    assert await fleet.history("blind", "forgotten-blind") is None

    await fleet.operator.place(ControlKind.RESTORE, Target.ALL, "", ON_CALL)
    await fleet.worker()
    kept, forgotten, new = [await ask_both(age) for age in ("kept", "forgotten", "new")]
    await results([*kept, forgotten[0], new[0]])
    # With no probe, only a person can tell what was forgotten from what is new.
    for order_id, verb in [("forgotten-blind", Verb.MARK_DONE), ("new-blind", Verb.RELEASE)]:
        held = await fleet.until("blind", order_id, hold=Hold.RELEASE)
        assert "new-blind" not in await fleet.made()
        await fleet.decide(verb, held)
    await results(forgotten + new)
    assert list((await fleet.made()).values()) == [1] * 6
