"""The bank, the network and the workers, made to fail as the plans say."""

import asyncio
import time
from collections import Counter, defaultdict

from aiohttp import web

from examples.transfer.bank import Bank
from onceward.contrast.worker import READY
from onceward.testing.proxy import Action, Fault, FaultProxy
from tests.transfers import plans

OPENING_BALANCE = 10_000
_ACTIONS = {
    plans.LOST: Action.LOSE_REPLY,
    plans.DROPPED: Action.DROP,
    plans.BEFORE: Action.REFUSE,
    plans.AFTER: Action.MISREPORT,
    plans.REFUSED: Action.REFUSE,
    plans.KILL_BEFORE: Action.HOLD,
    plans.KILL_AFTER: Action.HOLD_REPLY,
}


class Script:
    """The plans, and what has come of them. Every worker's proxy shares one."""

    def __init__(self, planned):
        self.plans = {each.transfer.transfer_id: each for each in planned}
        self.tally = Counter()
        self._met = defaultdict(list)

    def next_fault(self, transfer_id, step):
        planned, met = self.plans[transfer_id].faults[step], self._met[transfer_id, step]
        if len(met) == len(planned):
            return None
        met.append(fault := planned[len(met)])
        self.tally[fault] += 1
        self.tally[plans.REFUSALS] += met == [plans.REFUSED] * plans.ATTEMPTS
        return fault


class LaggingBank(Bank):
    """Only its search lags. The judge and the operator read the movements themselves."""

    def __init__(self, script):
        planned = script.plans.values()
        sources = {each.transfer.source: OPENING_BALANCE for each in planned}
        super().__init__(sources | {it.transfer.target: 0 for it in planned if not it.declined})
        self._script = script

    async def move(self, request):
        reply = await super().move(request)
        self._script.tally[plans.DECLINED] += reply.status == 422
        return reply

    async def search(self, request):
        made = self.made(**request.match_info)
        lag = self._script.plans[request.match_info["transfer_id"]].lag
        shown = [it.id for it in made if it.at + lag <= time.monotonic()]
        self._script.tally[plans.LAGGED] += len(shown) < len(made)
        return web.json_response(shown)


class Post(FaultProxy):
    """One worker after another, behind a proxy of their own, which so knows whom to kill."""

    def __init__(self, upstream, script):
        super().__init__(upstream)
        self._script, self._cues = script, asyncio.Queue()
        self.manned = asyncio.Event()

    def choose(self, exchange):
        _, _, transfer_id, step = exchange.target.split("/")
        if exchange.method != "POST" or not (name := self._script.next_fault(transfer_id, step)):
            return None
        fault = Fault(_ACTIONS[name], status=429 if name == plans.REFUSED else 503)
        if name in (plans.KILL_BEFORE, plans.KILL_AFTER):
            self._cues.put_nowait((fault, transfer_id))
        return fault

    async def keep_manned(self, spawn, client):
        """Until cancelled."""
        while True:
            worker = spawn()
            try:
                await worker.ready(READY)
                self.manned.set()
                last = await self._last_attempt(client, *await self._cue(worker))
                while not self._cues.empty():  # One kill serves every request that it holds.
                    last += await self._last_attempt(client, *self._cues.get_nowait())
                self._script.tally.update({"workers killed": 1, plans.LAST_KILL: last})
            finally:
                await worker.kill()
            while not self._cues.empty():
                self._cues.get_nowait()

    async def _cue(self, worker):
        while worker.status is None:
            try:
                return await asyncio.wait_for(self._cues.get(), 1)
            except TimeoutError:
                continue
        raise RuntimeError(f"a worker died by itself: {worker.output()[-2000:]}")

    async def _last_attempt(self, client, fault, transfer_id):
        """By Temporal's own count, since other faults may have spent attempts too."""
        await self.struck(fault)
        described = await client.get_workflow_handle(transfer_id).describe()
        pending = described.raw_description.pending_activities
        return sum(it.attempt == it.maximum_attempts for it in pending)
