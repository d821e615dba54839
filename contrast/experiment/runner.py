"""Runs the trials in rounds. A round is one fault, once, for every arm on every tier."""

import asyncio
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import product
from random import Random
from typing import Any

from onceward.contrast import worker
from onceward.contrast.experiment import host, oracle
from onceward.contrast.experiment.arms import Arm, Desk
from onceward.contrast.experiment.faults import Fault, Play, play, until
from onceward.contrast.experiment.host import Point
from onceward.contrast.experiment.results import HARMS, Lane, Moment, Trial
from onceward.contrast.experiment.terms import Call
from onceward.contrast.experiment.wire import OUTAGE, Wire
from onceward.contrast.reference import Committed, Profile
from onceward.contrast.stage import Stage
from onceward.core.errors import OncewardError
from onceward.local.processes import Child
from onceward.testing.proxy import Action, Exchange

# Few enough that the load itself causes no timeouts on two cores.
ROUNDS_AT_ONCE = 4
START_EVERY = 0.15
UNSENT_AT_ONCE = 5
ROUND_PATIENCE = 150
REPORT_PATIENCE = 40


@dataclass(frozen=True)
class Plan:
    arms: Sequence[Arm] = tuple(Arm)
    faults: Sequence[Fault] = tuple(Fault)
    tiers: Sequence[Profile] = tuple(Profile)
    seeds: Sequence[int] = (1,)
    trials: int = 1

    @property
    def size(self) -> int:
        return len(self.arms) * len(self.faults) * len(self.tiers) * len(self.seeds) * self.trials


@dataclass
class Findings:
    trials: list[Trial] = field(default_factory=list)
    misfires: list[Trial] = field(default_factory=list)
    """Trials whose fault did not fire. They prove nothing, so they are not among `trials`."""

    def problems(self) -> list[str]:
        """Why the experiment fails, if it does."""
        found = [(trial, "the fault did not fire") for trial in self.misfires]
        for trial in self.trials:
            if trial.arm == Arm.ONCEWARD:
                harms = [harm for harm in HARMS if getattr(trial, harm)]
                if trial.fault == Fault.BROKEN_BOUND and trial.duplicates:
                    harms.remove("duplicates")
                    harms += [] if trial.reported else ["the duplicate was not reported"]
                found += [(trial, harm) for harm in harms]
        return [f"{t.arm}, {t.fault}, {t.tier}, seed {t.seed}: {what}" for t, what in found]


async def run(
    stage: Stage, plan: Plan, progress: Callable[[Fault, int], None] = lambda *_: None
) -> Findings:
    """`progress` hears of each finished round: its fault, and the trials finished so far."""
    findings, rounds = Findings(), product(plan.seeds, range(plan.trials), plan.faults)
    async with Wire(stage.reference.url) as wire:
        runner = _Runner(stage, plan, wire, stage.queue("contrast"))
        steady = await runner.spawn(runner.queue, reconcile=Arm.ONCEWARD in plan.arms)

        async def work() -> None:
            for seed, number, fault in rounds:
                try:
                    async with asyncio.timeout(ROUND_PATIENCE):
                        ended = await runner.round(fault, seed, number)
                except TimeoutError:
                    raise OncewardError(f"{fault} stalled under seed {seed}") from None
                for trial, fired in ended:
                    (findings.trials if fired else findings.misfires).append(trial)
                progress(fault, len(findings.trials) + len(findings.misfires))

        await _together([asyncio.create_task(work()) for _ in range(ROUNDS_AT_ONCE)])
        await steady.kill()
    findings.trials.sort(
        key=lambda t: (plan.faults.index(t.fault), t.tier, plan.arms.index(t.arm), t.seed)
    )
    return findings


async def _together(tasks: Sequence[asyncio.Task[Any]]) -> list[Any]:
    """Unlike a task group, this lets the first error through as it is."""
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _room(plays: list[Play], tasks: list[asyncio.Task[bool]]) -> None:
    """On a busy machine a backlog would outlast a grant, so the starts wait for the sends."""
    started = list(zip(plays, tasks, strict=False))
    await until(lambda: sum(not (p.line.sends or t.done()) for p, t in started) < UNSENT_AT_ONCE)


def _point(fault: Fault, turn: int) -> Point | None:
    return {
        Fault.CRASH_BEFORE_SEND: Point.CONNECTING,
        Fault.CRASH_AFTER_COMMIT: Point.COMMITTED,
        Fault.FROZEN_WORKER: Point.PICKED_UP if turn % 2 else Point.CONNECTING,
    }.get(fault)


@dataclass
class _Runner:
    stage: Stage
    plan: Plan
    wire: Wire
    queue: str
    starting: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def spawn(self, queue: str, **given: Any) -> Child:
        given |= {"ledger": self.stage.ledger_url, "base_url": self.wire.url}
        return await self.stage.spawn(queue, host.options, **given).ready(worker.READY)

    async def round(self, fault: Fault, seed: int, number: int) -> list[tuple[Trial, bool]]:
        point, random = _point(fault, seed + number), Random(f"{seed}/{fault}/{number}")
        queue = self.stage.queue(fault) if point else self.queue
        plays = []
        for tier, arm in product(self.plan.tiers, self.plan.arms):
            order_id, line = self.wire.open()
            call = Call(tier, order_id, run=f"run-{order_id}")
            desk = Desk(arm, self.stage.client, queue, self.stage.ledger)
            plays.append(Play(desk, call, line, Random(f"{seed}/{fault}/{tier}/{number}")))
        freeze = random.uniform(5, 7) if fault is Fault.FROZEN_WORKER else None
        # So that no arm is always the last in the queue.
        random.shuffle(plays)
        victim = await self.spawn(queue, point=point, trials=len(plays)) if point else None
        tasks, successor, struck = [], None, True
        try:
            async with self.starting:
                for each in plays:
                    tasks.append(asyncio.create_task(play(fault, each)))
                    await asyncio.sleep(START_EVERY)
                    if not point:
                        await _room(plays, tasks)
            if victim and point:
                successor, struck = await self._strike(victim, point, plays, freeze)
            fired = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        if victim and successor:
            await asyncio.gather(victim.stop(5), successor.stop(5))
        record = await self.stage.reference.committed()
        return [
            (await _judge(fault, seed, each, record), struck and it_fired)
            for each, it_fired in zip(plays, fired, strict=True)
        ]

    async def _strike(
        self, victim: Child, point: Point, plays: list[Play], freeze: float | None
    ) -> tuple[Child, bool]:
        """Kill or freeze the worker and start another. False if the blow missed its point."""
        sent = point is Point.COMMITTED
        if sent:
            await until(lambda: all(p.line.sends and p.line.sends[0].status for p in plays))
        else:
            await until(lambda: host.CUE in victim.output())
        blow = signal.SIGKILL if freeze is None else signal.SIGSTOP
        victim.signal(blow)
        struck = all(len(each.line.sends) == sent and not each.replies for each in plays)
        for each in plays:
            each.note(f"{blow.name} to the worker, which {point}")
        if freeze is None:
            struck &= await victim.exited() == -signal.SIGKILL
        else:
            struck &= await _stopped(victim)
        successor = await self.spawn(plays[0].desk.queue)
        for each in plays:
            each.note("Another worker is ready")
        if freeze is not None:
            await asyncio.sleep(freeze)
            victim.signal(signal.SIGCONT)
            for each in plays:
                each.note("SIGCONT: the first worker goes on")
            await asyncio.sleep(2)
        return successor, struck


async def _stopped(child: Child) -> bool:
    """Whether the kernel reports it stopped."""
    while child.status is None:
        if os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOHANG):
            return True
        await asyncio.sleep(0.01)
    return False


async def _judge(fault: Fault, seed: int, trial: Play, record: list[Committed]) -> Trial:
    made = [each for each in record if each.item["order_id"].startswith(trial.call.order_id)]
    score = oracle.score(trial.replies, made, trial.withdrawn_at)
    reported = score.duplicates and await trial.desk.raises_duplicate(trial.call, REPORT_PATIENCE)
    if reported:
        trial.note("Reports the duplicate")
    moments = [(at, Lane.CALLER, text) for at, text in trial.notes]
    moments += [(each.at, Lane.DESTINATION, _describe(each)) for each in trial.line.log]
    moments += [(each.at, Lane.DESTINATION, f"Commits {each.item['id']}") for each in made]
    settled = max(reply.at for reply in trial.replies) - trial.began
    return Trial(
        trial.desk.arm.value,
        trial.call.tier.value,
        fault.value,
        seed,
        **asdict(score),
        reported=reported,
        settle_seconds=None if score.parked else round(settled, 3),
        timeline=tuple(
            Moment(round(at - trial.began, 3), lane, text) for at, lane, text in sorted(moments)
        ),
    )


def _describe(exchange: Exchange) -> str:
    what = "Send" if exchange.method == "POST" else "Lookup"
    fates = {
        Action.LOSE_REPLY: "the reply is lost",
        Action.DROP: "dropped on the way",
        Action.HOLD_REPLY: "the reply is held back",
        Action.DELIVER_LATE: "cut off, and delivered later",
        Action.MISREPORT: "delivered, but answered 503",
        OUTAGE.action: f"refused with {OUTAGE.status}",
    }
    fate = exchange.fault and fates.get(exchange.fault.action)
    return f"{what}: {fate or f'answered {exchange.status}'}"
