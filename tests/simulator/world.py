"""One seeded run: production engines and reconcilers over one ledger, under faults, then healed."""

import asyncio
import contextvars
import itertools
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from random import Random

from onceward import Authority, Effect, Identity, Wording
from onceward.activities.engine import Engine
from onceward.activities.reconciler import Reconciler
from onceward.activities.routes import Routes
from onceward.core.callers import Caller
from onceward.core.controls import Order, Target
from onceward.core.effects import intent_of
from onceward.ledger import Ledger, controls
from onceward.ledger.batch import Raised, Write
from tests.simulator.cluster import Cluster
from tests.simulator.judge import Judge
from tests.simulator.loop import Process, VirtualLoop
from tests.simulator.person import BY, Person
from tests.simulator.plan import CHAOS, WATCH_FOR, Plan
from tests.simulator.provider import Provider
from tests.simulator.store import EPOCH, SimulatedLedger, store


class Payment(Effect, name="payment"):
    key: Identity[int]
    note: Wording[str] = ""


@dataclass(frozen=True)
class Report:
    seed: int
    plan: Plan
    violations: list
    tally: dict

    def __str__(self):
        replay = f"python -m tests.simulator --seed {self.seed}"
        return f"{self.violations[0]} ({self.plan.tier}). Replay it with: {replay}"


class World:
    def __init__(self, seed):
        self.seed, self.random = seed, Random(seed)
        self.plan = Plan.draw(self.random)
        self.loop, self.store = VirtualLoop(), store()
        self.store.loop = self.loop
        self.store.restore(self.store.empty)
        self.loop.before_step = self._maybe_strike
        self.loop.set_exception_handler(lambda *_: None)  # Dead processes leave tasks behind.
        self.judge, self.provider, self.operator = Judge(self), Provider(self), Person(self)
        self.cluster, self.ledger = Cluster(self), Ledger(self.store)
        self.routes = Routes({Payment: self.provider})
        self.intents = [intent_of(Payment(key=key), "s") for key in range(self.plan.effects)]
        self.names, self.tasks = itertools.count(), []
        self.workers = [self._worker() for _ in range(self.plan.workers)]
        self.restores, self.promised = 0, set()
        self.struck = dict.fromkeys(self.plan.rates, 0)

    def strikes(self, fault):
        hit = self.loop.now < CHAOS and self.random.random() < self.plan.rates[fault]
        self.struck[fault] += hit
        return hit

    def clock(self):
        return EPOCH + self.loop.now

    def apply(self, effect_id, change):
        [result] = self.ledger._commit([Write(effect_id, change)], [])
        if isinstance(result, Raised):
            raise result.error
        return result

    def record(self, effect_id):
        return self.store.record(effect_id)

    def background(self, work):
        self.tasks.append(self.loop.create_task(work, context=contextvars.Context()))
        return self.tasks[-1]

    def _worker(self):
        worker = Process(skew=self.random.uniform(-1000, 1000))
        worker.engine = Engine(SimulatedLedger(self), self.routes, f"w{next(self.names)}")
        return worker

    def _maybe_strike(self, worker):
        if self.loop.now >= CHAOS:
            return
        if self.strikes("crash"):
            worker.dead = True
            self.workers[self.workers.index(worker)] = self._worker()
        elif self.strikes("freeze"):
            self.loop.freeze(worker, self.random.choice([0.5, 2.5, 7, 15]))

    def _caller(self):
        expiry = datetime.fromtimestamp(self.clock() + self.random.choice([2, 1000]), UTC)
        caller = Caller(
            f"request-{next(self.names)}",
            Authority("grant", expiry) if self.random.random() < 0.25 else None,
            "a/b" if self.random.random() < 0.15 else None,
        )
        self.judge.callers[caller.request_id] = caller
        return caller

    async def _perform(self, intents, caller, patience):
        steps = [lambda e, retried, i=i: e.perform(i, caller, retried=retried) for i in intents]
        outcomes = await self.cluster.drive(steps, patience)
        for told in outcomes:
            self.judge.answered(caller.request_id, told)
        return outcomes

    async def _request(self):
        random, caller = self.random, self._caller()
        keys = random.sample(range(self.plan.effects), random.randint(1, self.plan.effects))
        batch = [intent_of(Payment(key=key, note=random.choice("ab")), "s") for key in keys]
        if random.random() < 0.7:
            patience = random.choice([0, float("inf"), float("inf")])
            ids = [intent.subject.effect_id for intent in batch]
            self.cluster.start(caller.request_id, self._perform(batch, caller, patience), ids)
            return
        # The service acknowledges, and then dies before it starts a workflow.
        told = await self.cluster.attempt(lambda worker: worker.engine.accept(batch[0], caller))
        if told and not (told[0].kind.final or caller.authority or caller.branch):
            self.promised.add(batch[0].subject.effect_id)

    async def _terminate(self):
        if running := [each for each in self.cluster.workflows.values() if not each.done()]:
            self.random.choice(running).cancel()

    async def _restore(self):
        random = self.random
        for longest in random.choice([[CHAOS / 2], [CHAOS / 2], [CHAOS / 3] * 2]):
            with closing(self.store.backup()) as backup, self.operator.forgetting():
                await asyncio.sleep(random.uniform(0, longest))
                self.store.restore(backup)
            controls.place(self.store, Order.RESTORE, Target.ALL, "", BY)
            self.restores += 1
        if random.random() < 0.5:
            await asyncio.sleep(random.uniform(0, CHAOS - self.loop.now))
            self.operator.end_restore()

    async def _reconcile(self):
        while True:
            await asyncio.sleep(4 if self.loop.now < CHAOS else 24)
            if self.store.next_visit() <= self.loop.now:
                await self.cluster.attempt(
                    lambda worker: Reconciler(worker.engine, 1e9).run_once(self.cluster, "queue")
                )

    def _at_random(self, times, action, latest, earliness=2):
        for _ in range(times):
            when = self.random.random() ** earliness * latest
            self.loop.outside(when, lambda: self.background(action()))

    async def _run(self):
        self.background(self._reconcile())
        self._at_random(self.random.randint(1, 3), self._request, CHAOS * 0.8)
        self._at_random(self.random.choice([0, 0, 1]), self._terminate, CHAOS)
        self._at_random(self.random.choice([0, 3, 12]), self.operator.meddle, CHAOS, 1)
        self._at_random(self.plan.restore, self._restore, CHAOS / 4)
        await asyncio.sleep(CHAOS + 4)
        self.operator.resume()
        self.cluster.wake()
        await asyncio.sleep(WATCH_FOR * 2.5)
        ids = [intent.subject.effect_id for intent in self.intents]
        for effect_id in ids:
            promised = effect_id in self.promised and not self.record(effect_id).reopenings
            self.judge.healed(self.record(effect_id), promised)
        last = self.background(self._perform(self.intents, Caller("last"), 0))
        for _ in range(12):
            if all(
                told.kind.final or (told.hold and told.hold.needs_person) for told in await last
            ):
                break
            await asyncio.sleep(5)
            last = self.background(self._perform(self.intents, Caller("last"), 0))
        for effect_id, told in zip(ids, await last, strict=True):
            self.judge.finished(self.record(effect_id), told)
            self.judge.require(self.store.matches_its_events(effect_id), "a row is not its fold")

    def run(self):
        try:
            self.loop.run_until_complete(asyncio.wait_for(self._run(), 1000))
        except TimeoutError:
            self.judge.require(False, "the run never ended")
        finally:
            self.loop.close()
        for task in self.tasks:
            if task.done() and not task.cancelled() and task.exception():
                self.judge.require(False, f"raised {task.exception()!r}")
        duplicates = sum(len(self.provider.live(i.subject.effect_id)) > 1 for i in self.intents)
        tally = {
            "effects": self.plan.effects,
            "sends": self.judge.sends,
            "probes": self.judge.probes,
            "shared commits": self.judge.shared_commits,
            "restores": self.restores,
            "duplicates past a broken bound": duplicates,
            **self.struck,
        }
        return Report(self.seed, self.plan, self.judge.violations, tally)
