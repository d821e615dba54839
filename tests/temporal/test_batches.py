import asyncio
import string
from random import Random

import pytest
from temporalio.client import Client, WorkflowFailureError

from onceward import FunctionDestination
from onceward.contrast import worker
from onceward.contrast.reference import Profile
from onceward.contrast.shop import Order, shop
from onceward.ledger import Ledger, search
from onceward.testing import MemoryDestination
from onceward.testing.proxy import Action, Fault
from tests.support.batches import (
    IN_FLIGHT,
    CountResults,
    PlaceMany,
    PlaceManyAndAStray,
    batch_worker,
)
from tests.support.site import site
from tests.support.waiting import eventually


async def test_each_effect_gets_its_own_outcome(temporal_address, ledger_url, proxy, reference):
    proxy.add(
        Fault(Action.REFUSE, marker="bad", status=401), Fault(Action.LOSE_REPLY, marker="lost")
    )
    names = [{"order_id": "a"}, {"order_id": "a"}, {"order_id": "a", "amount": "1"}]
    names += [{"order_id": "bad"}, {"order_id": "lost"}]
    routes = {Order: shop(proxy.url, Profile.C2)}
    async with site(temporal_address, ledger_url, routes, [PlaceMany]) as user:
        told = await user.run(PlaceMany, names, 0, 0)
        with pytest.raises(WorkflowFailureError) as caught:
            await user.run(PlaceMany, [{"order_id": "never"}, {"note": "\x00"}], 0, 0)
    assert told == ["committed", "duplicate", "conflict", "failed", "committed"]
    assert caught.value.cause.message.startswith("effects.1.note: ")
    assert sorted(made.item["order_id"] for made in await reference.committed()) == ["a", "lost"]


async def test_a_batch_that_would_overflow_the_history_sends_nothing(
    temporal_address, sqlite_url, monkeypatch
):
    monkeypatch.setattr("onceward.workflows.batches._HISTORY_LIMIT", 20_000)
    routes, names = {Order: (memory := MemoryDestination())}, [{"order_id": it} for it in range(60)]
    async with site(temporal_address, sqlite_url, routes, [PlaceMany]) as user:
        with pytest.raises(WorkflowFailureError) as caught:
            await user.run(PlaceMany, names, 0, 0)
        assert await user.run(PlaceMany, names[:2], 0, 0) == ["committed"] * 2
    assert ("continue as new" in caught.value.cause.message, len(memory.effects)) == (True, 2)


async def test_a_straggler_holds_up_no_other_and_concurrency_is_bounded(
    temporal_address, sqlite_url
):
    class Slow(MemoryDestination):
        sending = most = 0

        async def send(self, outbound):
            self.sending += 1
            self.most = max(self.most, self.sending)
            await eventually(lambda: self.most >= 5)
            if outbound.fields["order_id"] == "0":
                await eventually(lambda: len(self.effects) == 599)
            await asyncio.sleep(0)
            self.sending -= 1
            return await super().send(outbound)

    slow = Slow(probes=False, concurrency=5, send_timeout=90)
    async with site(temporal_address, sqlite_url, {Order: slow}, [PlaceMany]) as user:
        handle = await user.start(PlaceMany, [], 600, 0)
        assert await handle.result() == ["committed"] * 600
        history = (await handle.fetch_history()).events
    assert (slow.effects[-1].order_id, slow.most) == ("0", 5)
    names = [e.activity_task_scheduled_event_attributes.activity_type.name for e in history]
    assert list(filter(None, names)) == ["onceward.check"] * 3 + ["onceward.perform"] * 3


async def test_large_effects_are_cut_to_fit_and_too_many_are_refused(temporal_address, sqlite_url):
    memory = MemoryDestination()
    async with site(temporal_address, sqlite_url, {Order: memory}, [PlaceMany]) as user:
        assert await user.run(PlaceMany, [], 30, 200_000) == ["committed"] * 30
        with pytest.raises(WorkflowFailureError) as caught:
            await user.run(PlaceMany, [], 10_001, 0)
    assert (caught.value.cause.type, len(memory.effects)) == ("TooLarge", 30)


@pytest.mark.slow
async def test_a_kill_in_a_batch_of_1000_puts_only_the_sends_in_flight_in_doubt(
    tmp_path, temporal_address, ledger_url, proxy, reference
):
    cue = Fault(Action.HOLD_REPLY)
    proxy.add(Fault(Action.PASS, times=400), cue)
    given = {"ledger": ledger_url, "base_url": proxy.url}
    client, queue = await Client.connect(temporal_address), tmp_path.name
    async with worker.spawn(
        tmp_path / "1.log", temporal_address, queue, batch_worker, **given
    ) as first:
        handle = await client.start_workflow(
            PlaceMany.run, args=[[], 1000, 0], id=queue, task_queue=queue
        )
        await proxy.struck(cue)
        await first.kill()
    async with Ledger(ledger_url) as ledger:
        assert 0 < await ledger.read(search.count, search.Filter(state="DISPATCHED")) <= IN_FLIGHT
    async with worker.spawn(tmp_path / "2.log", temporal_address, queue, batch_worker, **given):
        told = await handle.result()
    made = [each.item["order_id"] for each in await reference.committed()]
    assert len(made) == len(set(made))
    assert set(told) == {"committed", "unknown"}
    assert told.count("unknown") <= IN_FLIGHT
    assert {str(n) for n, kind in enumerate(told) if kind == "committed"} <= set(made)


async def test_one_effect_with_no_route_stops_the_whole_batch(temporal_address, sqlite_url):
    memory = MemoryDestination()
    async with site(temporal_address, sqlite_url, {Order: memory}, [PlaceManyAndAStray]) as user:
        with pytest.raises(WorkflowFailureError) as caught:
            await user.run(PlaceManyAndAStray, 250)
    assert caught.value.cause.message.startswith("effects.250.type: ")
    assert memory.attempts == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "letters", "length", "whole"),
    [
        (250, "".join(map(chr, range(0x410, 0x450))), 1900, 250),
        (10_000, string.ascii_letters, 4000, 0),
    ],
    ids=["cyrillic", "largest"],
)
async def test_large_results_come_back(temporal_address, sqlite_url, count, letters, length, whole):
    random, sent = Random(1), []

    async def send(effect, reference):
        sent.append(reference)
        return {"id": reference, "text": "".join(random.choices(letters, k=length))}

    routes = {Order: FunctionDestination("wordy", send, probe=None, send_timeout=90)}
    async with site(temporal_address, sqlite_url, routes, [CountResults]) as user:
        assert await user.run(CountResults, count) == [count, whole]
        record = await user.history(order_id=0)
    assert len(sent) == len(set(sent)) == count
    assert len(record.payloads[record.record.proof.result]) > length
