"""Runs the trials in rounds. A round is one fault, once, for every arm on every tier."""

import asyncio
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

from onceward import OncewardError
from onceward.contrast.experiment import calls, faults, host, oracle
from onceward.contrast.experiment.arms import GUARDED, Arm, ArmClient
from onceward.contrast.experiment.calls import Call
from onceward.contrast.experiment.faults import (
    Fault,
    TrialProxy,
    TrialRun,
    earlier_order,
    play,
    until,
)
from onceward.contrast.experiment.host import Point
from onceward.contrast.experiment.results import HARMS, Lane, Moment, Trial
from onceward.contrast.reference import Committed, Profile
from onceward.contrast.stage import Stage, staged
from onceward.ledger import Ledger, breakers, watermarks
from onceward.ledger.database import copy_sqlite
from onceward.local.processes import Child
from onceward.testing.proxy import Action, Exchange

# Few enough that the load itself causes no timeouts on two cores, and fewer than the
# failures that open a breaker: see `_other_traffic`.
ROUNDS_AT_ONCE = 4
START_EVERY = 0.15
UNSENT_AT_ONCE = 5
ROUND_TIMEOUT = 150
REPORT_TIMEOUT = 40


@dataclass(frozen=True)
class Plan:
    arms: Sequence[Arm]
    faults: Sequence[Fault]
    tiers: Sequence[Profile]
    seeds: Sequence[int]
    trials: int

    @property
    def guarded(self) -> bool:
        return any(arm in GUARDED for arm in self.arms)

    @property
    def size(self) -> int:
        return len(self.arms) * len(self.faults) * len(self.tiers) * len(self.seeds) * self.trials


@dataclass
class Findings:
    trials: list[Trial] = field(default_factory=list)
    misfires: list[Trial] = field(default_factory=list)
    """Trials whose fault did not fire. They prove nothing, so they are not among `trials`."""
    breaker_opened: bool = False
    """A breaker opened while trials shared their destinations."""

    def problems(self) -> list[str]:
        """Why the experiment fails, if it does."""
        found = [(trial, "the fault did not fire") for trial in self.misfires]
        for trial in self.trials:
            if trial.arm in GUARDED:
                harms = [harm for harm in HARMS if getattr(trial, harm)]
                if trial.fault == Fault.BROKEN_BOUND and trial.duplicates:
                    harms.remove("duplicates")
                    if not trial.reported:
                        harms.append("the duplicate was not reported")
                found += [(trial, harm) for harm in harms]
        lines = [f"{t.arm}, {t.fault}, {t.tier}, seed {t.seed}: {what}" for t, what in found]
        if self.breaker_opened:
            lines.append("some trials' faults opened a breaker for others")
        return lines


async def run(plan: Plan, progress: Callable[[Fault, int], None]) -> Findings:
    """`progress` hears of each finished round: its fault, and the trials finished so far."""
    findings, planned = Findings(), list(product(plan.seeds, range(plan.trials), plan.faults))

    async def work(runner: _Runner, rounds: Iterator[tuple[int, int, Fault]]) -> None:
        for seed, number, fault in rounds:
            try:
                async with asyncio.timeout(ROUND_TIMEOUT):
                    ended = await runner.round(fault, seed, number)
            except TimeoutError:
                raise OncewardError(f"{fault} stalled under seed {seed}") from None
            for trial, fired in ended:
                (findings.trials if fired else findings.misfires).append(trial)
            progress(fault, len(findings.trials) + len(findings.misfires))

    async with staged() as stage:
        proxy = await stage.stack.enter_async_context(TrialProxy(stage.reference.url))
        runner = _Runner(stage, plan, proxy, stage.queue("contrast"))
        shared_worker = await runner.start_worker(runner.queue, reconcile=plan.guarded)
        shared = (each for each in planned if each[2] is not Fault.OUTAGE)
        opened = stage.start_task(until_a_breaker_opens(stage.ledger))
        await asyncio.gather(
            *(stage.start_task(work(runner, shared)) for _ in range(ROUNDS_AT_ONCE))
        )
        findings.breaker_opened = opened.done()
        opened.cancel()
        # An outage is meant to open the breaker, so it has the destinations to itself.
        await work(runner, (each for each in planned if each[2] is Fault.OUTAGE))
        await shared_worker.kill()
    findings.trials.sort(
        key=lambda t: (plan.faults.index(t.fault), t.tier, plan.arms.index(t.arm), t.seed)
    )
    return findings


async def until_a_breaker_opens(ledger: Ledger) -> None:
    while not await ledger.read(breakers.tripped):
        await asyncio.sleep(0.1)


async def _wait_for_sends(plays: list[TrialRun], tasks: list[asyncio.Task[bool]]) -> None:
    """On a busy machine a backlog would outlast a grant, so the starts wait for the sends."""
    started = list(zip(plays, tasks, strict=False))
    await until(lambda: sum(not (p.traffic.sends or t.done()) for p, t in started) < UNSENT_AT_ONCE)


@dataclass
class _Runner:
    stage: Stage
    plan: Plan
    proxy: TrialProxy
    queue: str
    starting: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def start_worker(self, queue: str, **given: Any) -> Child:
        given = {"ledger": self.stage.ledger_url, "base_url": self.proxy.url} | given
        return await self.stage.start_worker(queue, host.options, **given)

    async def round(self, fault: Fault, seed: int, number: int) -> list[tuple[Trial, bool]]:
        point = {
            Fault.CRASH_BEFORE_SEND: Point.CONNECTING,
            Fault.CRASH_AFTER_COMMIT: Point.COMMITTED,
            Fault.FROZEN_WORKER: Point.PICKED_UP if (seed + number) % 2 else Point.CONNECTING,
        }.get(fault)
        random = Random(f"{seed}/{fault}/{number}")
        restoring = fault is Fault.UNDECLARED_RESTORE
        queue = self.stage.queue(fault) if point or restoring else self.queue
        # A restore bears on every effect in a ledger, so such a round has its own.
        file = self.stage.folder.resolve() / f"{queue}.db"
        ledger = Ledger(f"sqlite:///{file}") if restoring else self.stage.ledger
        plays, collection = [], faults.COLLECTIONS.get(fault, calls.ORDERS)
        for tier, arm in product(self.plan.tiers, self.plan.arms):
            order_id, traffic = self.proxy.open()
            call = Call(tier, order_id, run=f"run-{order_id}", collection=collection)
            client = ArmClient(arm, self.stage, queue, ledger)
            plays.append(TrialRun(client, call, traffic, Random(f"{seed}/{fault}/{tier}/{number}")))
        freeze = random.uniform(5, 7) if fault is Fault.FROZEN_WORKER else None
        # So that no arm is always the last in the queue.
        random.shuffle(plays)
        await self._other_traffic(plays)
        first_worker = (
            await self.start_worker(queue, point=point, trials=len(plays)) if point else None
        )
        if restoring:
            first_worker = await self.start_worker(queue, ledger=f"sqlite:///{file}")
            self.stage.stack.push_async_callback(ledger.close)
            copy_sqlite(file, file.with_suffix(".backup"))
        tasks, next_worker, on_target = [], None, True
        async with self.starting:
            for each in plays:
                tasks.append(self.stage.start_task(play(fault, each)))
                await asyncio.sleep(START_EVERY)
                if not point:
                    await _wait_for_sends(plays, tasks)
        if first_worker and point:
            next_worker, on_target = await self._interrupt(first_worker, point, plays, freeze)
        elif first_worker:
            next_worker, on_target = await self._restore(first_worker, file, plays)
        fired = await asyncio.gather(*tasks)
        if first_worker and next_worker:
            await asyncio.gather(first_worker.stop(5), next_worker.stop(5))
        record = await self.stage.reference.committed()
        return [
            (await _scored(fault, seed, each, record), on_target and it_fired)
            for each, it_fired in zip(plays, fired, strict=True)
        ]

    async def _other_traffic(self, plays: list[TrialRun]) -> None:
        """An order that succeeds, lest the faults of unrelated rounds add up to an outage.

        It ends the breaker's count, which can then reach only one for each round under way.
        """
        ours = [each for each in plays if each.client.arm in GUARDED]
        clients = {
            arm: ArmClient(arm, self.stage, self.queue, self.stage.ledger) for arm in GUARDED
        }
        await asyncio.gather(*(earlier_order(clients[each.client.arm], each.call) for each in ours))

    async def _restore(
        self, first_worker: Child, ledger: Path, plays: list[TrialRun]
    ) -> tuple[Child, bool]:
        """Put the backup back between two workers. False if that lost nothing."""
        await until(lambda: all(each.replies for each in plays))
        await first_worker.stop()
        async with Ledger(url := f"sqlite:///{ledger}") as opened:
            before = await opened.read(watermarks.newest)
            copy_sqlite(ledger.with_suffix(".backup"), ledger)
            lost = before != await opened.read(watermarks.newest)
        next_worker = await self.start_worker(plays[0].client.queue, ledger=url)
        for each in plays:
            each.note("Another worker is ready, on the ledger's backup")
            each.restored.set()
        return next_worker, lost or not self.plan.guarded

    async def _interrupt(
        self, first_worker: Child, point: Point, plays: list[TrialRun], freeze: float | None
    ) -> tuple[Child, bool]:
        """Kill or freeze the worker and start another. False if the signal missed its point."""
        sent = point is Point.COMMITTED
        if sent:
            await until(lambda: all(p.traffic.sends and p.traffic.sends[0].status for p in plays))
        else:
            await until(lambda: host.AT_TRAP in first_worker.output())
        signal_sent = signal.SIGKILL if freeze is None else signal.SIGSTOP
        first_worker.signal(signal_sent)
        on_target = all(len(each.traffic.sends) == sent and not each.replies for each in plays)
        for each in plays:
            each.note(f"{signal_sent.name} to the worker, which {point}")
        if freeze is None:
            on_target &= await first_worker.exited() == -signal.SIGKILL
        else:
            on_target &= await _stopped(first_worker)
        next_worker = await self.start_worker(plays[0].client.queue)
        for each in plays:
            each.note("Another worker is ready")
        if freeze is not None:
            await asyncio.sleep(freeze)
            first_worker.signal(signal.SIGCONT)
            for each in plays:
                each.note("SIGCONT: the first worker goes on")
            await asyncio.sleep(2)
        return next_worker, on_target


async def _stopped(child: Child) -> bool:
    """Whether the kernel reports it stopped."""
    while child.status is None:
        if os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOHANG):
            return True
        await asyncio.sleep(0.01)
    return False


async def _scored(fault: Fault, seed: int, trial: TrialRun, record: list[Committed]) -> Trial:
    made = [each for each in record if each.item["order_id"].startswith(trial.call.order_id)]
    score = oracle.score(trial.replies, made, trial.withdrawn_at)
    reported = score.duplicates and await trial.client.raises_duplicate(trial.call, REPORT_TIMEOUT)
    if reported:
        trial.note("Reports the duplicate")
    moments = [(at, Lane.CALLER, text) for at, text in trial.notes]
    moments += [(each.at, Lane.DESTINATION, _describe(each)) for each in trial.traffic.log]
    moments += [(each.at, Lane.DESTINATION, _commit(each)) for each in made]
    settled = max(reply.at for reply in trial.replies) - trial.began
    return Trial(
        arm=trial.client.arm.value,
        tier=trial.call.tier.value,
        fault=fault.value,
        seed=seed,
        **asdict(score),
        reported=reported,
        settle_seconds=None if score.parked else round(settled, 3),
        timeline=tuple(
            Moment(round(at - trial.began, 3), lane, text) for at, lane, text in sorted(moments)
        ),
    )


def _commit(made: Committed) -> str:
    refund = "the refund " if made.collection.endswith(calls.REFUNDS) else ""
    return f"Commits {refund}{made.item['id']}"


def _describe(exchange: Exchange) -> str:
    if exchange.method != "POST":
        what = "Receipt" if faults.reads_receipt(exchange) else "Lookup"
    elif exchange.target.endswith(calls.REFUNDS):
        what = "Refund"
    else:
        what = "The client's own retry" if faults.retry_count(exchange) else "Send"
    fates = {
        Action.LOSE_REPLY: "the reply is lost",
        Action.DROP: "dropped on the way",
        Action.HOLD_REPLY: "the reply is held back",
        Action.DELIVER_LATE: "cut off, and delivered later",
        Action.MISREPORT: "delivered, but answered 503",
        Action.REFUSE: f"refused with {exchange.fault and exchange.fault.status}",
    }
    fate = exchange.fault and fates.get(exchange.fault.action)
    return f"{what}: {fate or f'answered {exchange.status}'}"
