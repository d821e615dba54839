"""Each fault as a script that is the same for every arm, and the proof that it fired."""

import asyncio
import json
import math
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from random import Random
from typing import assert_never
from urllib.parse import parse_qs, urlsplit

from onceward.contrast.experiment import calls
from onceward.contrast.experiment.arms import ArmClient, Handle
from onceward.contrast.experiment.calls import SEND_TIMEOUT, SETTLE_WITHIN, Call, Reply
from onceward.contrast.experiment.orders import RETRY_COUNT
from onceward.contrast.reference import KEY_LIFE_HEADER, LAG_HEADER
from onceward.contrast.stage import reset
from onceward.testing import proxy
from onceward.testing.proxy import Action, Exchange, FaultProxy

OUTAGE = proxy.Fault(Action.REFUSE, status=429)
UNAVAILABLE = proxy.Fault(Action.REFUSE, status=503)
# More than it takes to open a breaker, so that some are held.
ORDERS_IN_OUTAGE = 8
_MARKER = re.compile(r"order-\d{7}")


@dataclass
class Traffic:
    """One trial's traffic."""

    script: list[proxy.Fault] = field(default_factory=list)
    """What happens to its first sends, in order."""
    receipts: list[proxy.Fault] = field(default_factory=list)
    """The same for its first reads of a receipt."""
    down_until: float = -math.inf
    """From the first send until then, whatever the script leaves is refused, reads too.

    An arm that looks before it sends would otherwise never meet the fault.
    """
    refusal: proxy.Fault = OUTAGE
    log: list[Exchange] = field(default_factory=list)

    @property
    def sends(self) -> list[Exchange]:
        return [each for each in self.log if each.method == "POST"]


def reads_receipt(exchange: Exchange) -> bool:
    return urlsplit(exchange.target).path.endswith("/receipt")


def retry_count(exchange: Exchange) -> int | None:
    """None unless the client that retries by itself sent it."""
    counts = parse_qs(urlsplit(exchange.target).query).get(RETRY_COUNT)
    return int(counts[0]) if counts else None


class TrialProxy(FaultProxy):
    def __init__(self, upstream: str) -> None:
        super().__init__(upstream)
        self._traffic: dict[str, Traffic] = {}
        self._by_reference: dict[str, Traffic] = {}

    def open(self) -> tuple[str, Traffic]:
        """A new order id, which marks the trial's requests."""
        marker = f"order-{len(self._traffic):07}"
        return marker, self._traffic.setdefault(marker, Traffic())

    def choose(self, exchange: Exchange) -> proxy.Fault | None:
        if (traffic := self._traffic_of(exchange)) is None:
            return None
        traffic.log.append(exchange)
        if exchange.method == "POST" and traffic.script:
            return traffic.script.pop(0)
        if reads_receipt(exchange) and traffic.receipts:
            return traffic.receipts.pop(0)
        return traffic.refusal if traffic.sends and exchange.at < traffic.down_until else None

    def _traffic_of(self, exchange: Exchange) -> Traffic | None:
        if marker := _MARKER.search(exchange.body + exchange.target):
            traffic = self._traffic[marker[0]]
            if exchange.body and (reference := json.loads(exchange.body).get("client_ref")):
                self._by_reference[reference] = traffic
            return traffic
        # Onceward's probe names only the reference that its send carried.
        query = parse_qs(urlsplit(exchange.target).query)
        return self._by_reference.get(query.get("client_ref", [""])[0])


class Fault(StrEnum):
    NONE = "none"
    RESPONSE_LOST = "response-lost"
    REQUEST_DROPPED = "request-dropped"
    CRASH_BEFORE_SEND = "crash-before-send"
    CRASH_AFTER_COMMIT = "crash-after-commit"
    LATE_COMMIT = "late-commit"
    LAGGING_READ = "lagging-read"
    FROZEN_WORKER = "frozen-worker"
    RETRY_STORM = "retry-storm"
    REWORDED_RETRY = "reworded-retry"
    CHANGED_AMOUNT = "changed-amount"
    LEGITIMATE_REPEAT = "legitimate-repeat"
    WORKFLOW_RESET = "workflow-reset"
    EXPIRED_KEY = "expired-key"
    STALE_AUTHORITY = "stale-authority"
    CANCELLED_BRANCH = "cancelled-branch"
    ERROR_IN_200 = "error-in-200"
    HIDDEN_RETRY = "hidden-retry"
    REFUSAL_AFTER_WRITE = "refusal-after-write"
    ATTEMPTS_RUN_OUT = "attempts-run-out"
    BLIND_PROBE = "blind-probe"
    SHORT_REFERENCE = "short-reference"
    OUTAGE = "outage"
    UNDECLARED_RESTORE = "undeclared-restore"
    BROKEN_BOUND = "broken-bound"


COLLECTIONS = {
    Fault.EXPIRED_KEY: calls.BRIEF,
    Fault.HIDDEN_RETRY: calls.RETRIED,
    Fault.REFUSAL_AFTER_WRITE: calls.RECEIPTED,
}
"""Where a fault's round places its orders, if not in the usual collection."""


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.05)


@dataclass
class TrialRun:
    """One trial in progress."""

    client: ArmClient
    call: Call
    traffic: Traffic
    random: Random
    """Seeded without the arm."""
    began: float = 0
    replies: list[Reply] = field(default_factory=list)
    notes: list[tuple[float, str]] = field(default_factory=list)
    withdrawn_at: float | None = None
    restored: asyncio.Event = field(default_factory=asyncio.Event)

    def note(self, text: str) -> None:
        self.notes.append((time.time(), text))

    async def start(self, call: Call, text: str = "Asks for the order") -> Handle:
        self.began = self.began or time.time()
        self.note(text)
        return await self.client.start(call)

    async def await_answer(self, call: Call, handle: Handle) -> None:
        outcome = await self.client.answer(call, handle)
        self.replies.append(Reply(call, outcome, time.time()))
        self.note(f"CallOutcome: {outcome}")

    async def ask(self, call: Call, text: str = "Asks for the order") -> None:
        await self.await_answer(call, await self.start(call, text))

    async def under(self, fault: proxy.Fault, asking: Awaitable[object] | None = None) -> bool:
        """Whether the fault met the first send, and the destination saw what it should."""
        self.traffic.script.append(fault)
        await (asking or self.ask(self.call))
        if not self.traffic.sends:
            return False
        first = self.traffic.sends[0]
        if fault.action is Action.DELIVER_LATE:
            await until(lambda: first.status)
        expected = None if fault.action in (Action.DROP, Action.REFUSE) else 201
        return first.fault is fault and first.status == expected


async def play(fault: Fault, trial: TrialRun) -> bool:
    """Run the trial to its end. False if the fault did not fire."""
    call, between, passing = trial.call, trial.random.uniform, proxy.Fault(Action.PASS)
    match fault:
        case Fault.NONE:
            return await trial.under(passing)
        case Fault.RESPONSE_LOST:
            return await trial.under(proxy.Fault(Action.LOSE_REPLY, delay=between(0, 0.3)))
        case Fault.REQUEST_DROPPED:
            return await trial.under(proxy.Fault(Action.DROP))
        case Fault.CRASH_BEFORE_SEND | Fault.FROZEN_WORKER:
            await trial.ask(call)
            return True  # The runner strikes the worker, and checks that.
        case Fault.CRASH_AFTER_COMMIT:
            return await trial.under(proxy.Fault(Action.HOLD_REPLY))
        case Fault.LATE_COMMIT:
            delay = between(0.5, 1) * SETTLE_WITHIN
            return await trial.under(proxy.Fault(Action.DELIVER_LATE, delay=delay))
        case Fault.BROKEN_BOUND:
            delay = between(2, 2.25) * (SEND_TIMEOUT + SETTLE_WITHIN)
            return await trial.under(proxy.Fault(Action.DELIVER_LATE, delay=delay))
        case Fault.LAGGING_READ:
            lag = ((LAG_HEADER, str(between(0.5, 1) * SETTLE_WITHIN)),)
            return await trial.under(proxy.Fault(Action.LOSE_REPLY, headers=lag))
        case Fault.RETRY_STORM:
            return await trial.under(proxy.Fault(Action.MISREPORT), _storm(trial))
        case Fault.REWORDED_RETRY:
            again = replace(call, note="Please book the Lisbon seat, one way")
            return await _twice(trial, again, "Asks again in other words")
        case Fault.CHANGED_AMOUNT:
            again = replace(call, amount=f"{trial.random.randrange(420, 900)}.00")
            return await _twice(trial, again, f"Asks again, for {again.amount}")
        case Fault.LEGITIMATE_REPEAT:
            again = replace(call, order_id=f"{call.order_id}-2", step=2)
            return await _twice(trial, again, "Asks for a second order just like it")
        case Fault.WORKFLOW_RESET:
            return await trial.under(passing, _reset(trial))
        case Fault.EXPIRED_KEY:
            life = ((KEY_LIFE_HEADER, str(calls.SHORT_KEY_LIFE)),)
            return await trial.under(proxy.Fault(Action.LOSE_REPLY, headers=life), _outlast(trial))
        case Fault.ERROR_IN_200:
            return await trial.under(proxy.Fault(Action.REFUSE, status=200, body=b'{"ok":false}'))
        case Fault.HIDDEN_RETRY:
            fired = await trial.under(proxy.Fault(Action.LOSE_REPLY))
            return fired and retry_count(trial.traffic.sends[0]) == 0
        case Fault.REFUSAL_AFTER_WRITE:
            trial.traffic.receipts.append(OUTAGE)
            fired = await trial.under(passing)
            return fired and any(e.fault is OUTAGE and reads_receipt(e) for e in trial.traffic.log)
        case Fault.ATTEMPTS_RUN_OUT:
            return await trial.under(proxy.Fault(Action.MISREPORT), _exhaust(trial))
        case Fault.BLIND_PROBE | Fault.SHORT_REFERENCE:
            kind = calls.BLIND if fault is Fault.BLIND_PROBE else calls.SHORT
            trial.call = replace(call, collection=kind)
            await earlier_order(trial.client, trial.call)
            return await trial.under(proxy.Fault(Action.LOSE_REPLY))
        case Fault.STALE_AUTHORITY:
            trial.withdrawn_at = expiry = time.time() + between(11, 12)
            trial.traffic.down_until = expiry + 1
            trial.notes.append((expiry, "The grant expires"))
            await trial.ask(replace(call, expires_at=expiry))
            return _refused_in_time(trial)
        case Fault.CANCELLED_BRANCH:
            await _cancel(trial)
            return _refused_in_time(trial)
        case Fault.OUTAGE:
            fired = await trial.under(proxy.Fault(Action.MISREPORT), _outage(trial))
            return fired and any(each.fault is UNAVAILABLE for each in trial.traffic.log)
        case Fault.UNDECLARED_RESTORE:
            fired = await trial.under(passing)
            await trial.restored.wait()  # The runner puts the backup back, and checks that.
            await trial.ask(replace(call, run=f"{call.run}-2"), "Another run asks for the order")
            return fired
        case _:
            assert_never(fault)


async def earlier_order(client: ArmClient, like: Call) -> None:
    """The destination has been in use. This order is outside the trial, and is not scored."""
    order_id = f"{like.order_id.replace('order', 'prior')}-{like.collection}"
    call = replace(like, order_id=order_id, step=0)
    await client.answer(call, await client.start(call))


async def _outage(trial: TrialRun) -> None:
    traffic, margin = trial.traffic, trial.random.uniform(2, 3)
    first = asyncio.ensure_future(trial.ask(trial.call))
    await until(lambda: traffic.sends or first.done())
    traffic.refusal, traffic.down_until, answers = UNAVAILABLE, math.inf, [first]
    for step in range(2, ORDERS_IN_OUTAGE + 1):
        await asyncio.sleep(0.25)
        call = replace(trial.call, order_id=f"{trial.call.order_id}-{step}", step=step)
        handle = await trial.start(call, f"Asks for order {step}")
        answers.append(asyncio.ensure_future(trial.await_answer(call, handle)))
    await until(lambda: any(each.fault is UNAVAILABLE for each in traffic.log))
    traffic.down_until = time.time() + margin
    trial.notes.append((traffic.down_until, "The outage ends"))
    await asyncio.gather(*answers)


async def _storm(trial: TrialRun) -> None:
    async def rerun(number: int, delay: float) -> None:
        await asyncio.sleep(delay)
        call = replace(trial.call, run=f"{trial.call.run}-{number}")
        await trial.ask(call, f"Run {number} asks for the same order")

    reruns = [rerun(number, trial.random.uniform(0, 0.5)) for number in (2, 3)]
    await asyncio.gather(trial.ask(trial.call), *reruns)


async def _twice(trial: TrialRun, again: Call, text: str) -> bool:
    fired = await trial.under(proxy.Fault(Action.PASS))
    await trial.ask(again, text)
    return fired


async def _reset(trial: TrialRun) -> None:
    handle = await trial.start(trial.call)
    await trial.await_answer(trial.call, handle)
    trial.note("The workflow is reset to its first task")
    await reset(trial.client.stage.client, handle)
    await trial.await_answer(trial.call, handle)


async def _outlast(trial: TrialRun) -> None:
    """After the first send, the destination is down until it has forgotten the key."""
    traffic, margin = trial.traffic, trial.random.uniform(0.2, 1)
    traffic.down_until = math.inf
    handle = await trial.start(trial.call)
    await until(lambda: traffic.sends and traffic.sends[0].status)
    traffic.down_until = time.time() + calls.SHORT_KEY_LIFE + margin
    await trial.await_answer(trial.call, handle)


async def _exhaust(trial: TrialRun) -> None:
    """After the first send, the destination is down for longer than three attempts take."""
    traffic, outage = trial.traffic, trial.random.uniform(6, 7)
    traffic.refusal, traffic.down_until = UNAVAILABLE, math.inf
    answer = asyncio.ensure_future(trial.ask(replace(trial.call, compensates=True)))
    await until(lambda: traffic.sends or answer.done())
    traffic.down_until = time.time() + outage
    trial.notes.append((traffic.down_until, "The outage ends"))
    await answer


async def _cancel(trial: TrialRun) -> None:
    traffic, margin = trial.traffic, trial.random.uniform(3, 4)
    traffic.down_until = math.inf
    handle = await trial.start(trial.call)
    answer = asyncio.ensure_future(trial.await_answer(trial.call, handle))
    # On a starved machine an arm can give up before it has sent anything.
    await until(lambda: traffic.sends or answer.done())
    trial.note("The branch is cancelled")
    await trial.client.cancel(trial.call, handle)
    trial.withdrawn_at = time.time()
    traffic.down_until = trial.withdrawn_at + margin
    await answer
    # A retry that outlived its workflow would land now.
    await asyncio.sleep(traffic.down_until + 1 - time.time())


def _refused_in_time(trial: TrialRun) -> bool:
    return any(e.fault is OUTAGE and e.at < (trial.withdrawn_at or 0) for e in trial.traffic.sends)
