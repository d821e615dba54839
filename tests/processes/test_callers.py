"""Callers that race, and workflows that are terminated or reset."""

import asyncio

import pytest

from onceward.contrast.stage import reset
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.states import Hold
from onceward.testing.proxy import Action, Fault
from tests.processes.fleet import ON_CALL, results
from tests.support.waiting import eventually


@pytest.mark.slow
async def test_a_hundred_callers_in_three_processes_make_one_effect(fleet):
    await fleet.workers(3, send_timeout=60)
    # The pause lines all of them up, and lifting it lets them go at once.
    await fleet.operator.place(ControlKind.PAUSE, Target.ALL, "", ON_CALL)
    handles = await asyncio.gather(*(fleet.ask("blind") for _ in range(100)))

    def waiting(connection):
        return connection.exec_driver_sql("SELECT count(*) FROM onceward_waiters").scalar()

    async def lined_up():
        return await fleet.ledger.read(waiting) == len(handles)

    await eventually(lined_up, patience=120)
    fleet.proxy.add(Fault(Action.DELAY, delay=1))
    await fleet.operator.lift(ControlKind.PAUSE, Target.ALL, "", ON_CALL)
    receipts = await results(handles)
    [made] = await fleet.reference.committed()
    assert {receipt.destination_id for receipt in receipts} == {made.item["id"]}
    assert sum(not receipt.duplicate for receipt in receipts) == 1


async def test_terminate_and_reset_around_a_send(fleet):
    await fleet.worker(settle_within=2)
    faults = {"landed": Action.HOLD_REPLY, "lost": Action.HOLD}
    handles = []
    for order_id, action in faults.items():
        fleet.proxy.add(fault := Fault(action, marker=order_id))
        handles.append(await fleet.ask("bounded", order_id))
        await fleet.proxy.struck(fault)
        await handles[-1].terminate()
    await fleet.operator.place(ControlKind.PAUSE, Target.ALL, "", ON_CALL)
    handles.append(await fleet.ask("bounded", "unsent"))
    await fleet.until("bounded", "unsent", hold=Hold.PAUSED)
    await handles[-1].terminate()
    await fleet.operator.lift(ControlKind.PAUSE, Target.ALL, "", ON_CALL)

    # First from the terminated runs, then from the completed ones.
    for _ in range(2):
        handles = [await reset(fleet.client, handle) for handle in handles]
        await results(handles)
        assert await fleet.made() == {"landed": 1, "lost": 1, "unsent": 1}
