from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.ledger import waiters
from onceward.worker import workflow_calls
from onceward.worker.reconciler import Reconciler
from tests.support.counter import Till, counter_in
from tests.support.pad import Refund


async def test_an_effect_whose_visit_raises_holds_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr("onceward.worker.reconciler.PAGE", 1)
    till = Till(probes=True)
    async with counter_in(tmp_path, till) as counter:
        engine, later = counter.engine, intent_of(Refund(order_id="later"), "acme")
        till.failing = {f"ow_{each.subject.effect_id[:32]}" for each in (counter.intent, later)}
        for intent in (counter.intent, later):
            till.lose_next_reply()
            await engine.perform(intent, Caller("gone"))
            counter.now += 60
        till.failing.clear()
        observe = engine.observe

        async def faulty(effect_id, *rest):
            if effect_id == counter.effect_id:
                raise RuntimeError("a defect")
            return await observe(effect_id, *rest)

        engine.observe = faulty
        await Reconciler(engine, sweep_every=300).run_once(client=None, task_queue="unused")
        assert (await counter.ledger.history(later.subject.effect_id)).record.proof


async def test_a_driver_is_woken_only_when_its_last_effect_has_settled(tmp_path, monkeypatch):
    woken = []

    async def wake(_client, _ledger, workflow_ids):
        woken.extend(workflow_ids)

    monkeypatch.setattr(workflow_calls, "wake", wake)
    async with counter_in(tmp_path, Till(probes=False)) as counter:
        intents = [intent_of(Refund(order_id=order), "acme") for order in "ab"]
        ids, driver = [it.subject.effect_id for it in intents], "one" + workflow_calls.ACCEPTED
        for intent in intents:
            await counter.engine.accept(intent, Caller("asker"))
        for workflow_id in (driver, "a user's"):
            await counter.ledger.run(waiters.add_waiter, ids, workflow_id, True)
        reconciler = Reconciler(counter.engine, sweep_every=300)
        for intent, expected in zip(intents, [{"a user's"}, {"a user's", driver}], strict=True):
            woken.clear()
            await counter.engine.resume(intent.subject.effect_id, intent.subject.effect_type)
            await reconciler.run_once(client=None, task_queue="unused")
            assert set(woken) == expected
