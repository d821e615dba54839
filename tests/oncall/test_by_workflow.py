"""Finding effects by the id of a workflow."""

from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.model.callers import Caller
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.effects import intent_of
from onceward.ledger import Ledger, search
from onceward.ledger.search import Filter
from onceward.operations import views
from onceward.testing import MemoryDestination
from onceward.worker import pruning
from tests.service.books import Books
from tests.support.pad import ANA, Refund

NAMES = ["Pay/ORD 7?#%_", " padded ", "Zoe\u0308", "x" * 1000, "<b>é</b>", "deadbeef"]


def ask(engine, order, name, activity="refund", number=1):
    caller = Caller(f"run-{order}.{number}", workflow_id=name, activity=activity)
    return engine.perform(intent_of(Refund(order_id=order), "acme"), caller)


async def found(ledger, text):
    page = views.page(await ledger.read(search.look, Filter(text, or_workflow=True)))
    listed = [(*it["identity"].values(), it["workflow_id"], it["run_id"]) for it in page["effects"]]
    return listed or page["near"]


async def test_ids_as_people_have_them(ledger_url):
    async with Ledger(ledger_url) as ledger:
        await (engine := Engine(ledger, Routes({Refund: MemoryDestination(probes=False)}))).open()
        for number, name in enumerate(NAMES):
            await ask(engine, f"o{number}", name)
            assert await found(ledger, name) == [(f"o{number}", name, f"run-o{number}")]
        assert await found(ledger, " Pay/ORD 7?#%_\n") == await found(ledger, NAMES[0])
        assert await found(ledger, "Zo\u00eb") == await found(ledger, NAMES[2])
        assert await found(ledger, "pay/ord 7") == [NAMES[0]]
        assert [await found(ledger, it) for it in ("work", "\x00", "\udc80")] == [[]] * 3
        # The protocol's own lookups are by business id alone.
        assert await ledger.read(search.count, Filter(NAMES[0])) == 0

        await ask(engine, "o0", "repeats", number=2)
        assert await found(ledger, "repeats") == await found(ledger, NAMES[0])
        await Books(ledger).operator.place(ControlKind.BLOCK, Target.ALL, "", ANA)
        await ask(engine, "denied", "guarded")
        await ask(engine, "refused", "performs", activity=None)
        assert await found(ledger, "guarded") == [("denied", "guarded", "run-denied")]
        assert await found(ledger, "performs") == [("refused", "performs", None)]

        assert sum([done async for done, _ in pruning.pages(ledger, 0, ANA)])
        assert await found(ledger, NAMES[0]) == [("o0", None, None)]
