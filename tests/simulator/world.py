"""One seeded run: production workers and services over one ledger, under faults, then healed."""

import asyncio
import contextvars
import itertools
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from random import Random
from types import SimpleNamespace
from unittest.mock import patch
from uuid import UUID

from msgspec.structs import replace

from onceward import Authority
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.activities.temporal import Activities
from onceward.core.messages import Perform, Request, outcomes_of, pack
from onceward.core.model.answers import Match, Ok
from onceward.core.model.callers import Caller
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.effects import intent_of
from onceward.core.protocol import adoption, evidence, transitions, watermarks
from onceward.core.protocol.next_actions import Claim
from onceward.core.protocol.operator_actions import Verb
from onceward.core.protocol.watermarks import PREFIX
from onceward.ledger import Ledger, ReadSet, controls, salts, witnesses
from onceward.ledger.batch import Write
from onceward.ledger.codec import Needed
from onceward.worker import notices, supervisor
from onceward.worker.dispatcher import Dispatcher
from onceward.worker.intake import Intake
from onceward.worker.reconciler import Reconciler
from onceward.worker.restores import RestoreDetector
from onceward.worker.supervisor import Job, supervise
from tests.simulator import program
from tests.simulator.cluster import Cluster, Store
from tests.simulator.encryption import Encryption
from tests.simulator.judge import Judge
from tests.simulator.loop import Process, VirtualLoop
from tests.simulator.person import BY, Person
from tests.simulator.plan import CHAOS, WATCH_FOR, Plan
from tests.simulator.provider import Provider
from tests.simulator.store import EPOCH, SimulatedLedger, store
from tests.simulator.transfers import Transfers


@dataclass(frozen=True)
class Report:
    seed: int
    plan: Plan
    violations: list
    tally: dict

    def __str__(self):
        replay = f"python -m tests.simulator --seed {self.seed}"
        return f"{self.violations[0]} ({self.plan.tier}). Replay it with: {replay}"


class Worker(Process):
    def __init__(self, world, change):
        super().__init__(skew=world.random.uniform(-1000, 1000))
        self.world, self.change = world, change
        routes = Routes({}) if world.plan.guarded else program.routes(world, change)
        self.engine = Engine(SimulatedLedger(world), routes, f"w{next(world.names)}")
        self.guard = world.transfers.guard(self.engine) if world.plan.guarded else None
        self.activities = Activities(self.engine)
        if world.plan.restore or world.seed % 10 == 0:  # Elsewhere it can only be a false alarm.
            watching = self._watch_for_restores()
            world.tasks.append(world.loop.create_task(watching, context=self.context.copy()))

    async def _watch_for_restores(self):
        ledger = self.engine.ledger
        detector = RestoreDetector(ledger, Store(self.world.cluster, ledger), "")
        with detector.guarding():
            job = Job("watermarks", detector.sync, 3)
            running = asyncio.ensure_future(supervise([job], self.engine.health))
            await asyncio.sleep(CHAOS * 1.5 - self.world.loop.now)
            running.cancel()
        ledger.watermarks.uncopied = None

    @cached_property
    def intake(self):
        intake = Intake(Dispatcher(self.engine, lambda: self.world.cluster, "queue"))
        self.world.tasks.append(asyncio.ensure_future(supervise(intake.jobs, self.engine.health)))
        return intake


async def _notice(worker, made, said):
    await notices.record(worker.engine, made.reference, made.account, said)
    return True


def _submit(worker, intent, caller):
    return worker.intake.submit(intent, caller, 0)


class World:
    def __init__(self, seed):
        self.seed, self.random = seed, Random(seed)
        self.plan = Plan.draw(self.random, seed)
        self.loop, self.store = VirtualLoop(), store()
        self.store.loop, self.store.epoch = self.loop, ""  # The store outlives a seed.
        self.store.restore(self.store.empty)
        self.loop.before_step = self._maybe_strike
        self.loop.set_exception_handler(lambda *_: None)  # The dead retrieve no exception.
        self.judge, self.provider, self.operator = Judge(self), Provider(self), Person(self)
        self.cluster, self.encryption = Cluster(self), Encryption(self)
        self.ledger = Ledger(self.store, codec=self.encryption.for_worker())
        self.model = program.payment(self.plan)
        self.intents = [
            intent_of(self.model(key=key, amount=key + 2), "s") for key in range(self.plan.effects)
        ]
        self.transfers = Transfers(self)
        if self.plan.guarded:
            self.intents = self.transfers.intents()
        self.names, self.tasks = itertools.count(), []
        self.workers = [self._worker() for _ in range(self.plan.workers)]
        self.restores, self.unannounced, self.promised = 0, 0, set()
        self.pruned, self.terminated = 0, set()
        self.struck = dict.fromkeys(self.plan.rates, 0)

    def strikes(self, fault):
        hit = self.loop.now < CHAOS and self.random.random() < self.plan.rates[fault]
        self.struck[fault] += hit
        return hit

    def clock(self):
        return EPOCH + self.loop.now

    def apply(self, effect_id, change, route=None):
        write = Write(effect_id, change, ReadSet(route))
        while isinstance(result := self.ledger._commit([write], [])[0], Needed):
            self.encryption.supply(result, write.memo)
        if isinstance(result, Exception):
            raise result
        return result

    def record(self, effect_id):
        return self.store.record(effect_id)

    def background(self, work):
        self.tasks.append(self.loop.create_task(work, context=contextvars.Context()))
        return self.tasks[-1]

    def _worker(self):
        return Worker(self, self.random.choice([None, self.plan.change]))

    def restart(self, index):
        self.workers[index].dead, self.workers[index] = True, self._worker()

    def _maybe_strike(self, worker):
        if self.loop.now >= CHAOS:
            return
        if self.strikes("crash"):
            self.restart(self.workers.index(worker))
        elif self.strikes("freeze"):
            self.loop.freeze(worker, self.random.choice([0.5, 2.5, 7, 15]))

    def _caller(self, workflow):
        expiry = datetime.fromtimestamp(self.clock() + self.random.choice([2, 1000]), UTC)
        name = f"request-{next(self.names)}"
        caller = Caller(
            name,
            Authority("grant", expiry) if self.random.random() < 0.25 else None,
            "a/b" if self.random.random() < 0.15 else None,
            workflow_id=name if workflow else None,
        )
        self.judge.callers[name] = caller
        return caller

    def _perform(self, intents, caller, patience):
        requests = [Request("payment", "s", intent.payload, caller) for intent in intents]
        order = Perform(requests, None if patience is None else self.clock() + patience)

        async def workflow(run):
            reply = await run.activity("perform", pack(order))
            for told in (outcomes := outcomes_of(reply) if reply else []):
                self.judge.answered(caller.request_id, told)
            return outcomes

        return self.cluster.start(caller.workflow_id, workflow)

    async def _request(self):
        if self.plan.guarded:
            self.transfers.start()
            return
        random = self.random
        caller = self._caller(workflow=random.random() < 0.7)
        keys = random.sample(range(self.plan.effects), random.randint(1, self.plan.effects))
        memo = random.choice([None, "memo"]) if self.plan.change == "fewer fields" else None
        effects = [
            self.model(key=key, amount=key + 2, note=random.choice("ab"), memo=memo) for key in keys
        ]
        batch = [intent_of(effect, "s") for effect in effects]
        if caller.workflow_id:
            self._perform(batch, caller, random.choice([0, 3, None, None]))
            return
        wait = random.choice([0, 0, 3])
        told = await self.cluster.attempt(lambda it: it.intake.submit(batch[0], caller, wait))
        if told:
            self.judge.answered(caller.request_id, told)
            if not (told.kind.final or caller.authority or caller.branch):
                self.promised.add(batch[0].subject.effect_id)

    async def _misspell(self):
        while not self.record(self.intents[0].subject.effect_id).binding:
            await asyncio.sleep(1)
        twin, caller = intent_of(self.model(key=0, amount=2), "S"), Caller("twin")
        for _ in range(3):
            await self.cluster.attempt(lambda worker: worker.engine.perform(twin, caller))
            await asyncio.sleep(3)

    async def _block(self):
        order = (self.store, ControlKind.BLOCK, Target.ALL, "", BY)
        controls.place(*order)
        self.cluster.wake()
        await asyncio.sleep(self.random.choice([4, 8]))
        controls.lift(*order)
        self.cluster.wake()

    async def _withdraw(self):
        name = f"withdrawal-{next(self.names)}"
        payload, caller = self.random.choice(self.intents).payload, Caller(name, workflow_id=name)
        order = Perform([Request("payment", "s", payload, caller)], self.clock() + CHAOS)
        self.cluster.start(name, lambda run: run.activity("withdraw", pack(order)))

    def _note_cutover(self):
        """A retry crosses the deploy that brought Onceward. The old code kept to no bound."""
        intent, route = self.intents[0], program.routes(self)["payment"]
        if self.random.random() < 0.5:
            self.provider.inherit(intent.subject.effect_id, self.random.uniform(0, CHAOS))
        caller = Caller("inheritor", workflow_id="inheritor")
        self.apply(
            intent.subject.effect_id,
            lambda tx: transitions.request(tx, "", route, intent, caller, True, after_cutover=True),
            route,
        )
        self.restores += 1  # As after one, the ledger does not know of every send.
        self._perform([intent], caller, 3)

    async def webhook(self, made):
        """It may come twice, late, or before our own receipt."""
        said = Match(made.id, status=made.status)
        for _ in range(self.random.choice([1, 2])):
            await asyncio.sleep(self.random.choice([0, 0, 4]))
            while not await self.cluster.attempt(partial(_notice, made=made, said=said)):
                await asyncio.sleep(1)

    async def _prune(self):
        self.pruned += self.store.prune(keep_witnesses=self.plan.witness == "late")

    async def _terminate(self):
        if running := self.cluster.running():
            run = self.random.choice(running)
            self.terminated.add(run.name)
            run.task.cancel()

    async def _restore(self):
        random = self.random
        if self.plan.scripted:
            self.operator.cancel(self.intents[0].subject)
            self.loop.outside(0.1, lambda: self.background(self._ask_again()))
        for longest in random.choice([[CHAOS / 2], [CHAOS / 2], [CHAOS / 3] * 2]):
            with closing(self.store.backup()) as backup, self.operator.forgetting():
                await asyncio.sleep(random.uniform(0, longest))
                noticed = self.plan.undeclared and self._will_be_noticed(backup)
                self.store.restore(backup)
            self.restores += 1
            if noticed:
                self.unannounced += 1
                await self._until_declared()
            else:
                controls.place(self.store, ControlKind.RESTORE, Target.ALL, "", BY)
        if random.random() < 0.5:
            await asyncio.sleep(random.uniform(0, CHAOS - self.loop.now))
            self.operator.end_restore()

    async def _ask_again(self):
        await self.operator.redo()
        await self._request()

    def _live_once(self):
        intent, route = self.intents[0], program.routes(self)["payment"]
        effect_id = intent.subject.effect_id
        claim = self.apply(
            effect_id,
            lambda it: transitions.request(it, "", route, intent, Caller("b"), False),
            route,
        )
        if isinstance(claim, Claim):
            made = self.provider.make(effect_id, claim.stamp)
            self.apply(
                effect_id,
                partial(evidence.record_answer, route=route, claim=claim, answer=Ok(made.id)),
            )
            made.undone = True
            for verb in (Verb.REVERSE, Verb.REOPEN):
                self.operator.act(verb, self.record(effect_id))

    def _will_be_noticed(self, backup):
        """False within the window that the manual states, where only an operator can know."""
        held = self.store.facts(PREFIX, backup)

        def lacking(known):
            return any(
                at > max(held.get(name, 0), held.get(watermarks.FLOOR, 0))
                for name, at in known.items()
                if name.startswith(PREFIX)
            )

        if self.seed % 2:  # Every process stops in good order, and others start afterwards.
            self.cluster.log.append(self.store.facts(PREFIX))
            for index in range(len(self.workers)):
                self.restart(index)
            return lacking(watermarks.merged(*self.cluster.log))
        steady = not (self.plan.rates["crash"] or self.plan.rates["freeze"])
        if steady and all(lacking(it.engine.ledger.watermarks.own) for it in self.workers):
            return True
        self.store.epoch = f"server {next(self.names)}"
        return steady and lacking(watermarks.merged(*self.cluster.log))

    async def _until_declared(self):
        """The operator's commands don't ask Temporal, so they wait for a worker."""
        before, self.operator.away = self.store.restores(), True
        while self.store.restores() == before and self.loop.now < CHAOS:
            await asyncio.sleep(0.5)
        self.operator.away = False

    async def _arrivals(self):
        for intent in self.intents:
            caller = self._caller(workflow=self.random.random() < 0.5)
            self.judge.callers[caller.request_id] = caller = replace(
                caller, authority=None, branch=None
            )
            if caller.workflow_id:
                self._perform([intent], caller, None)
            else:
                await self.cluster.attempt(partial(_submit, intent=intent, caller=caller))
            await asyncio.sleep(0.3)

    def _verified(self):
        """As `onceward verify` leaves it."""
        intent = intent_of(self.model(key=99, amount=0), "s")
        sample = witnesses.Sample(intent.subject, "ow_sample", intent.payload, self.clock())
        self.provider.sample(sample.stamp)
        witnesses.keep_sample(self.store, "payment" if self.plan.guarded else "provider", sample)

    def _stranger(self):
        """Another effect of the type, whose object the probe finds for every effect."""
        intent, route = intent_of(self.model(key=98), "s"), program.routes(self)["payment"]
        adopt = partial(adoption.adopt, route=route, intent=intent, found_as="obj_stranger", by=BY)
        self.apply(intent.subject.effect_id, adopt)

    async def _race_for_one_object(self):
        """One send lands and another is dropped, at a destination whose probe confuses them."""
        ledger = SimulatedLedger(self)
        ledger._commit = partial(Ledger._commit, ledger)  # The judge follows only payments.
        engine = Engine(ledger, Routes({program.Beacon: program.Careless(self)}))
        intents = [intent_of(program.Beacon(key=key), "s") for key in (96, 97)]
        await asyncio.gather(*(engine.perform(it, Caller("b")) for it in intents))
        self.judge.raced([self.record(it.subject.effect_id) for it in intents])

    async def _beacons(self):
        """Witnesses for the sight check. A frozen index shows only beside newer ones."""
        if self.plan.witness == "late":
            await asyncio.sleep(CHAOS * 2)
        route = program.routes(self)["beacon"]
        for key in range(14 if self.plan.blind == "frozen index" else 1):
            intent = intent_of(program.Beacon(key=key), "s")
            ask = partial(
                transitions.request,
                token="",
                route=route,
                intent=intent,
                caller=Caller("b"),
                retried=False,
            )
            while not isinstance(claim := self.apply(intent.subject.effect_id, ask), Claim):
                # It is held, or probed for first, like any other.
                if self.plan.restore or self.plan.after_cutover or self.plan.confusion == "void":
                    self._verified()
                    return
                await asyncio.sleep(1)
            answer = self.provider.beacon(claim)
            self.apply(
                intent.subject.effect_id,
                partial(evidence.record_answer, route=route, claim=claim, answer=answer),
            )
            await asyncio.sleep(2)

    async def _reconcile(self):
        while True:
            await asyncio.sleep(4 if self.loop.now < CHAOS else 12)
            if self.store.next_visit() <= self.loop.now:
                await self.cluster.attempt(
                    lambda worker: Reconciler(worker.engine, 1e9).run_once(self.cluster, "queue")
                )

    def _at_random(self, times, action, latest, earliness=2):
        for _ in range(times):
            when = self.random.random() ** earliness * latest
            self.loop.outside(when, lambda: self.background(action()))

    async def _chaos(self):
        if self.plan.outage:
            self.background(self._arrivals())
        if self.plan.codec:
            self.background(self.encryption.run())
        requests = self.random.randint(1, 3) + 3 * self.plan.undeclared
        self._at_random(requests * (not self.plan.outage), self._request, CHAOS * 0.8)
        self._at_random(self.random.choice([0, 0, 1]), self._terminate, CHAOS)
        self._at_random(self.plan.misspelt, self._misspell, CHAOS, 1)
        self._at_random(self.plan.blocked, self._block, CHAOS / 4)
        self._at_random(self.plan.withdrawals, self._withdraw, CHAOS)
        self._at_random(self.plan.prunings, self._prune, CHAOS * 3)
        self._at_random(24 * self.plan.busy, self.operator.redo, CHAOS * 0.7, 1)
        meddling = self.random.choice([3, 12, 20] if self.plan.approval else [0, 3, 12])
        self._at_random(meddling * (not self.plan.calm), self.operator.meddle, CHAOS, 1)
        self._at_random(self.plan.restore, self._restore, CHAOS / 4)
        await asyncio.sleep(CHAOS + 4)
        for index, worker in enumerate(self.workers):
            if worker.change:  # The deploy ends.
                worker.dead, self.workers[index] = True, Worker(self, None)
        self.operator.resume()
        self.cluster.wake()

    async def _run(self):
        self.background(self._reconcile())
        if self.plan.second_life:
            self._live_once()
        if self.plan.after_cutover:
            self._note_cutover()
        if self.plan.confusion == "another's":
            self._stranger()
        if self.plan.witness == "early" and not self.plan.blind:
            self._verified()
        elif self.plan.witness != "never":
            self.background(self._beacons())
            await asyncio.sleep(0)
        await self._chaos()
        await asyncio.sleep(WATCH_FOR * 2.5)
        ids = [intent.subject.effect_id for intent in self.intents]
        for effect_id in ids:
            promised = effect_id in self.promised and not self.record(effect_id).reopenings
            self.judge.healed(self.record(effect_id), promised)
        if self.plan.guarded:
            await self.transfers.see_through()
        elif self.random.random() < 0.5 and (approved := self.operator.approve_all()):
            await asyncio.sleep(WATCH_FOR)
            for effect_id in approved:
                self.judge.let_go(self.record(effect_id))
        if self.plan.finishing and await self.operator.reopen_failures():
            await asyncio.sleep(15)
        for number in range(13):
            last = Caller("last", workflow_id=f"last-{number}")
            outcomes = await self._perform(self.intents, last, 0)
            ended = [each.kind.final or (each.hold and each.hold.needs_person) for each in outcomes]
            if all(ended) and not self.operator.approve_all():
                break
            await asyncio.sleep(5)
        if any(it.progress == "pending" and self.provider.failed(it.effect_id) for it in outcomes):
            # A replay gives the stored reply, and only the next probe can show what came of it.
            await asyncio.sleep(15)
            outcomes = await self._perform(self.intents, last, 0)
        for effect_id, told in zip(ids, outcomes, strict=True):
            self.judge.finished(self.record(effect_id), told)
            self.judge.require(self.store.restores() <= self.restores, "a false alarm of a restore")
            true = self.store.matches_its_events(self.store.record(effect_id))
            self.judge.require(true, "a row is not its fold")
        if self.plan.codec == "from the start":
            self.judge.require(not self.store.plain_payloads(), "a payload is stored plain")
        if self.plan.confusion == "another's":
            await self._race_for_one_object()

    def run(self):
        with (
            patch("uuid.uuid4", lambda: UUID(int=next(self.names) << 96)),
            patch.object(watermarks, "STORED", 2),
            patch.object(salts, "new", lambda: f'"salt {next(self.names)}"'),
            patch.object(supervisor, "time", SimpleNamespace(time=self.clock)),
            self.transfers.imitated(),
            closing(self),
        ):
            try:
                self.loop.run_until_complete(asyncio.wait_for(self._run(), 1000))
            except TimeoutError:
                self.judge.require(False, "the run never ended")
            return self._report()

    def close(self):
        """What dead processes write as they unwind is no part of the ledger's story."""
        with closing(self.store.backup()) as ledger:
            self.loop.close()
            self.store.restore(ledger)

    def _report(self):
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
            "restores that nobody declared": self.unannounced,
            "waits for a budget": self.judge.budgeted,
            "later failures": sum(it.status == "failed" for it in self.provider.made),
            "guarded activities": len(self.transfers.all),
            "compensations": sum(it.compensated for it in self.transfers.all),
            "prunings": self.pruned,
            "outages": int(bool(self.plan.outage)),
            "approvals": self.operator.approvals,
            "waits for a rate cap": self.judge.capped,
            "blind probes": self.provider.blinded,
            "holds for want of a witness": self.judge.unwitnessed,
            "ledgers under a codec": int(self.plan.codec is not None),
            "mixed deployments": int(self.plan.change is not None),
            "duplicates past a broken bound": duplicates,
            **self.struck,
        }
        return Report(self.seed, self.plan, [*self.judge.violations], tally)
