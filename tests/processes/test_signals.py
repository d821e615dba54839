"""A worker is killed or frozen at each step, with an effect of each tier in its hands."""

from signal import SIGCONT, SIGKILL, SIGSTOP

import psycopg
import pytest

from onceward.core.model.states import Hold, State
from onceward.core.protocol.operator_actions import Verb
from tests.processes.fleet import results
from tests.processes.workers import KINDS, Point
from tests.support.waiting import eventually

ONE_EACH = dict.fromkeys(KINDS, 1)


@pytest.mark.parametrize(
    ("point", "state", "landed", "decision"),
    [
        (Point.BEFORE_CLAIM, None, {}, None),
        (Point.AFTER_CLAIM, State.DISPATCHED, {}, Verb.RESEND),
        (Point.AFTER_SEND, State.DISPATCHED, ONE_EACH, Verb.MARK_DONE),
        (Point.AFTER_RECEIPT, State.SETTLED_COMMITTED, ONE_EACH, None),
    ],
)
async def test_sigkill(fleet, point, state, landed, decision):
    victim, handles = await fleet.strike(point, SIGKILL)
    assert await victim.exited() == -SIGKILL
    for kind in KINDS:
        found = await fleet.history(kind, kind)
        assert (found and found.record.state) == state
    assert await fleet.made() == landed

    await fleet.worker()
    await results([handles["keyed"], handles["bounded"]])
    if decision:
        parked = await fleet.until("blind", "blind", hold=Hold.PARKED)
        assert (await fleet.made())["blind"] == landed.get("blind", 0)
        await fleet.decide(decision, parked)
    await results(handles.values())
    assert await fleet.made() == ONE_EACH


async def thaw_once_parked(fleet, victim):
    parked = await fleet.until("blind", "blind", hold=Hold.PARKED)
    victim.signal(SIGCONT)

    async def doubt_ended():
        return (await fleet.history("blind", "blind")).record.state is not State.AMBIGUOUS

    await eventually(doubt_ended)
    # This decides nothing. It spares the wait for the parked workflow's next poll.
    await fleet.operator.notify([parked])


@pytest.mark.slow
async def test_a_claim_that_thaws_after_its_deadline_sends_nothing(fleet):
    victim, handles = await fleet.strike(Point.AFTER_CLAIM, SIGSTOP)
    await fleet.worker()
    await results([handles["keyed"], handles["bounded"]])
    await thaw_once_parked(fleet, victim)
    # Its word that it sent nothing ends the doubt, with no person needed.
    await results(handles.values())
    assert await victim.stop() == 0
    assert await fleet.made() == ONE_EACH
    assert len(fleet.proxy.sends()) == len(KINDS)


@pytest.mark.slow
async def test_a_receipt_that_thaws_after_its_deadline_is_kept(fleet):
    victim, handles = await fleet.strike(Point.AFTER_SEND, SIGSTOP)
    await fleet.worker()
    await results([handles["keyed"], handles["bounded"]])
    await thaw_once_parked(fleet, victim)
    [receipt] = await results([handles["blind"]])
    assert await victim.stop() == 0
    [made] = await fleet.reference.committed(order_id="blind")
    assert receipt.destination_id == made.item["id"]
    assert await fleet.made() == ONE_EACH


@pytest.mark.slow
async def test_a_worker_frozen_inside_a_transaction_does_not_hold_up_the_others(fleet):
    victim, handles = await fleet.strike(Point.INSIDE_CLAIM, SIGSTOP)
    with psycopg.connect(fleet.url) as database:
        held = database.execute(
            "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)"
            " WHERE locktype = 'advisory' AND datname = current_database()"
        )
        assert held.fetchone()[0]
    await fleet.worker()
    await results(handles.values())
    victim.signal(SIGCONT)
    assert await victim.stop() == 0
    assert await fleet.made() == ONE_EACH
    assert len(fleet.proxy.sends()) == len(KINDS)
