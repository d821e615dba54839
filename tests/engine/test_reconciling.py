from onceward.activities.reconciler import Reconciler
from onceward.core.callers import Caller
from onceward.core.effects import intent_of
from tests.support.counter import Till, counter_in
from tests.support.desk import Refund


async def test_an_effect_whose_visit_raises_holds_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr("onceward.activities.reconciler.PAGE", 1)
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

        async def faulty(effect_id, effect_type):
            if effect_id == counter.effect_id:
                raise RuntimeError("a defect")
            return await observe(effect_id, effect_type)

        engine.observe = faulty
        await Reconciler(engine, sweep_every=300).run_once(client=None, task_queue="unused")
        assert (await counter.ledger.history(later.subject.effect_id)).record.proof
