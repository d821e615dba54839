"""One effect through the real engine and an SQLite ledger, on a clock that is moved by hand."""

from contextlib import asynccontextmanager

from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import make_url

from onceward import Ambiguous, Destination, Indeterminate, Match, Ok, Rejected
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.model.callers import Caller
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.effects import intent_of
from onceward.core.protocol import operator_actions
from onceward.core.protocol.operator_actions import Detail
from onceward.destinations.base import probe_result_of
from onceward.ledger import Ledger, controls
from onceward.ledger.database import SQLite, copy_sqlite
from tests.support.pad import ANA, Refund

BOUNDED = {"probes": True, "settle_within": 30}
UNBOUNDED = {"probes": True}
BLIND = {"probes": False}
FIRST = Caller("first")


class Till(Destination):
    """It ignores keys, and goes on listing an object that was undone, as Stripe does a refund."""

    has_webhook = True

    def __init__(self, name="till", **options):
        super().__init__(name, **options)
        self.made, self.answers, self.failing = [], [], set()

    async def send(self, outbound):
        answer = self.answers.pop(0) if self.answers else Ok
        if answer is None:
            return Ambiguous("dropped")
        if answer is not Rejected:
            self.made.append(Match(f"obj_{len(self.made)}", reference=outbound.reference))
        return Ok(self.made[-1].id) if answer is Ok else answer("scripted")

    async def probe(self, outbound):
        if outbound.reference in self.failing:
            return Indeterminate("HTTP 429")
        return probe_result_of([each for each in self.made if each.reference == outbound.reference])

    def reject_next(self):
        self.answers.append(Rejected)

    def drop_next(self):
        self.answers.append(None)

    def lose_next_reply(self):
        self.answers.append(Ambiguous)


class Counter:
    def __init__(self, folder, till):
        self.now, self.till, self._copy = 1_800_000_000.0, till, folder / "backup.db"
        self.database = SQLite(make_url(f"sqlite:///{folder}/ledger.db"), lambda: self.now)
        self.ledger = Ledger(self.database)
        self.engine = Engine(self.ledger, Routes({Refund: till}))
        self.intent = intent_of(Refund(order_id="9410"), "acme")
        self.effect_id = self.intent.subject.effect_id

    async def record(self):
        return (await self.ledger.history(self.effect_id)).record

    async def act(self, verb, corrected=None):
        seen = (await self.record()).version
        return await self.ledger.apply(
            self.effect_id,
            lambda tx: operator_actions.act(tx, verb, ANA, seen, Detail(corrected=corrected)),
        )

    async def run(self, caller=None):
        """Wait as told, for up to ten minutes. With no caller, drive the accepted requests."""
        end = self.now + 600
        while True:
            if caller:
                rest = await self.engine.perform(self.intent, caller)
            else:
                rest = await self.engine.resume(self.effect_id, self.intent.subject.effect_type)
            if rest.outcome.kind.final or not rest.delay or self.now >= end:
                return rest.outcome
            self.now += rest.delay + 0.001

    async def other(self, order="witness", scope="acme"):
        """Another effect at the destination."""
        intent = intent_of(Refund(order_id=order), scope)
        return (await self.engine.perform(intent, Caller(order))).outcome

    def deploy(self, till, model=Refund):
        """Go on as a worker with another declaration."""
        self.engine = Engine(self.ledger, Routes({model: till}))

    def back_up(self):
        copy_sqlite(self.database.path, self._copy)

    def put_back(self):
        copy_sqlite(self._copy, self.database.path)
        self.now += 1

    def restore(self):
        self.put_back()
        controls.place(self.database, ControlKind.RESTORE, Target.ALL, "", ANA)

    def end_restore(self):
        self.now += 1
        assert controls.lift(self.database, ControlKind.RESTORE, Target.ALL, "", ANA)


@asynccontextmanager
async def counter_in(folder, till):
    counter = Counter(folder, till)
    await counter.engine.open()
    try:
        yield counter
    finally:
        await counter.engine.close()


def migrate_again(database, migration):
    """Run one migration's changes to the data once more."""
    with database.writing() as (sql, _), Operations.context(MigrationContext.configure(sql)):
        migration.upgrade()
