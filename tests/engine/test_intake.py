from onceward import LedgerUnavailable
from onceward.core.model.callers import Caller
from onceward.worker.dispatcher import Dispatcher
from onceward.worker.intake import Intake
from tests.support.counter import Till, counter_in


async def test_a_service_that_loses_its_ledger_does_not_repeat_an_old_pending(tmp_path):
    async with counter_in(tmp_path, Till(probes=False)) as counter:

        async def cut_off(*_):
            raise LedgerUnavailable("connection lost")

        counter.ledger.observers.append(lambda *_: setattr(counter.ledger, "apply", cut_off))
        intake = Intake(Dispatcher(counter.engine, lambda: None, "unused"))
        assert (await intake.submit(counter.intent, Caller("first"), wait=0.5)).kind == "unknown"
