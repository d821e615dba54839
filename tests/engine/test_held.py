"""What waiting costs: the drivers that held effects have, and how often those ask the gate."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from onceward import Budget, Effect, Identity, Ok, RateCap, Rejected
from onceward.activities import not_before
from onceward.activities.waiting import together
from onceward.core.messages import CHUNK, Resume, unpack
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.effects import intent_of
from onceward.core.protocol import operator_actions
from onceward.core.protocol.operator_actions import Detail, Verb
from onceward.ledger import controls, waiters
from onceward.worker import dispatcher
from tests.support.counter import FIRST, Till, counter_in
from tests.support.pad import ANA


class Order(Effect):
    order_id: Identity[str]


class Plain(Order, name="plain"):
    pass


class Approved(Order, name="approved", approval=True):
    pass


class Budgeted(Order, name="budgeted", budgets=[Budget(limit=1, per="1h")]):
    pass


class Capped(Order, name="capped", rate_cap=RateCap(3, "10s")):
    pass


def intents(model, orders):
    return [intent_of(model(order_id=str(each)), "acme") for each in orders]


def pause(counter, change=controls.place, target=Target.ALL, name=""):
    change(counter.database, ControlKind.PAUSE, target, name, ANA)


async def hold(counter, model):
    """Make it so that every further effect of this type is held."""
    counter.deploy(counter.till, model)
    if model is Plain:
        pause(counter)
    for intent in intents(model, "abc"):
        await counter.engine.perform(intent, FIRST)
    counter.till.made.clear()


class Temporal:
    """An imitation that only lists the open drivers."""

    def __init__(self):
        self.open, self.down = {}, False

    async def start_workflow(self, _, message, *, id, **options):
        if self.down:
            raise ConnectionError
        self.open[id] = [it.effect_id for it in unpack(message, Resume).tickets]

    def get_workflow_handle(self, id):
        async def cancel(**options):
            del self.open[id]

        return SimpleNamespace(cancel=cancel)


@pytest.fixture
def temporal(monkeypatch):
    monkeypatch.setattr(dispatcher, "GATHER_HELD", 0)
    return Temporal()


async def arrive(intake, listed, temporal=None):
    """With `temporal`, its drivers then fall asleep, as they do after a first attempt."""
    await asyncio.gather(*(intake.accept(it, FIRST) for it in listed))
    await intake.serve()
    await intake.flush()
    for driver, ids in temporal.open.items() if temporal else ():
        await intake.engine.ledger.run(waiters.add_waiter, ids, driver, True)


@pytest.mark.parametrize("model", [Plain, Approved, Budgeted, Capped])
async def test_held_effects_fill_their_drivers_however_slowly_they_come(tmp_path, temporal, model):
    async with counter_in(tmp_path, Till(probes=False)) as counter:
        await hold(counter, model)
        intake = dispatcher.Dispatcher(counter.engine, lambda: temporal, "queue")
        listed = intents(model, range(CHUNK + 50))
        for start in range(0, len(listed), 30):
            await arrive(intake, listed[start : start + 30], temporal)
        assert [*map(len, temporal.open.values())] == [CHUNK, 50]
        ids = [it.subject.effect_id for it in listed]
        drivers = {id_: [driver] for driver, each in temporal.open.items() for id_ in each}
        assert await counter.ledger.read(waiters.workflows_of, ids) == drivers


async def test_a_driver_is_kept_until_another_has_its_effects(tmp_path, temporal):
    async with counter_in(tmp_path, Till(probes=False)) as counter:
        await hold(counter, Plain)
        intake = dispatcher.Dispatcher(counter.engine, lambda: temporal, "queue")
        await arrive(intake, intents(Plain, [1]), temporal)
        temporal.down = True
        with pytest.raises(ConnectionError):
            await arrive(intake, intents(Plain, [2]))
        temporal.down = False
        await intake.flush()
        driven = [id_ for each in temporal.open.values() for id_ in each]
        assert driven == [it.subject.effect_id for it in intents(Plain, [1, 2])]


async def test_a_driver_that_has_yet_to_run_is_not_replaced(tmp_path, temporal):
    async with counter_in(tmp_path, Till(probes=False)) as counter:
        await hold(counter, Capped)
        intake = dispatcher.Dispatcher(counter.engine, lambda: temporal, "queue")
        for order in (1, 2):
            await arrive(intake, intents(Capped, [order]))
        assert [*map(len, temporal.open.values())] == [1, 1]


async def test_behind_a_rate_cap_the_oldest_go_first(tmp_path, temporal):
    async with counter_in(tmp_path, Till(probes=False)) as counter:
        await hold(counter, Capped)
        intake = dispatcher.Dispatcher(counter.engine, lambda: temporal, "queue")
        listed = intents(Capped, range(12))
        for intent in listed:
            await arrive(intake, [intent], temporal)
            counter.now += 0.1
        [ids] = temporal.open.values()
        assert ids == [it.subject.effect_id for it in listed]
        for _ in range(3):
            counter.now += 10.01
            steps = {it: partial(counter.engine.resume, it, "capped") for it in ids}
            due = await not_before.skip_held(counter.engine, steps)
            await together([step() for step in due.values()])
        assert [it.reference[3:] for it in counter.till.made] == [it[:32] for it in ids[:9]]


class Driver:
    """The retries of a driver of 40 effects."""

    def __init__(self, counter, model):
        self.counter, self.listed, self.asked = counter, intents(model, range(40)), 0

    async def start(self):
        await asyncio.gather(*(self.counter.engine.accept(it, FIRST) for it in self.listed))
        for _ in range(2):
            await self.retry(0)
        return self

    async def _resume(self, subject):
        self.asked += 1
        return await self.counter.engine.resume(subject.effect_id, subject.effect_type)

    async def retry(self, later):
        self.counter.now += later
        self.asked = 0
        steps = {it.subject.effect_id: partial(self._resume, it.subject) for it in self.listed}
        due = await not_before.skip_held(self.counter.engine, steps)
        return [it for it in await together([step() for step in due.values()]) if not it.ends_wait]


@pytest.mark.parametrize("model", [Plain, Approved, Budgeted])
async def test_a_driver_asks_about_nothing_while_nothing_changes(tmp_path, model):
    async with counter_in(tmp_path, Till(probes=False)) as counter:
        await hold(counter, model)
        driver = await Driver(counter, model).start()
        await driver.retry(400)
        assert driver.asked == 40
        assert (len(await driver.retry(200)), driver.asked, counter.till.made) == (1, 0, [])


async def test_a_driver_that_no_signal_reaches_notices_an_order_at_its_next_retry(tmp_path):
    async with counter_in(tmp_path, Till(probes=False)) as counter:
        await hold(counter, Plain)
        driver = await Driver(counter, Plain).start()
        first = driver.listed[0].subject.effect_id
        pause(counter, controls.place, Target.EFFECT, first)
        pause(counter, controls.lift)
        assert (len(await driver.retry(1)), len(counter.till.made)) == (1, 39)
        pause(counter, controls.lift, Target.EFFECT, first)
        assert (await driver.retry(1), len(counter.till.made)) == ([], 40)


async def test_a_driver_that_no_signal_reaches_notices_an_approval_and_a_deploy(tmp_path):
    class Freed(Order, name="approved"):
        pass

    async with counter_in(tmp_path, Till(probes=False)) as counter:
        await hold(counter, Approved)
        driver = await Driver(counter, Approved).start()
        await counter.ledger.apply(
            driver.listed[7].subject.effect_id,
            lambda tx: operator_actions.act(tx, Verb.APPROVE, ANA, tx.record.version, Detail()),
        )
        await driver.retry(1)
        assert (driver.asked, len(counter.till.made)) == (1, 1)
        counter.deploy(counter.till, Freed)
        assert (await driver.retry(1), len(counter.till.made)) == ([], 40)


async def test_room_in_a_budget_is_noticed_when_it_comes(tmp_path):
    async with counter_in(tmp_path, Till(probes=False)) as counter:
        await hold(counter, Budgeted)
        driver = await Driver(counter, Budgeted).start()
        await driver.retry(3590)
        [waiting] = await driver.retry(1)
        assert (waiting.delay, counter.till.made) == (9, [])
        await driver.retry(9)
        assert len(counter.till.made) == 1


async def test_behind_a_rate_cap_a_driver_asks_about_few_more_than_it_sends(tmp_path):
    async with counter_in(tmp_path, Till(probes=False)) as counter:
        await hold(counter, Capped)
        driver = await Driver(counter, Capped).start()
        assert driver.asked == 1
        counter.till.answers = [Ok, Rejected]
        for _ in range(13):
            [waiting] = await driver.retry(10)
            assert (waiting.delay, driver.asked < 10) == (10, True)
        assert (await driver.retry(10), len(counter.till.made)) == ([], 39)
