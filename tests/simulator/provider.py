"""The simulated destination and the network in front of it. Its record is the judge."""

import asyncio
from dataclasses import dataclass

from onceward import Ambiguous, Destination, Indeterminate, Match, NotSent, Ok, Rejected
from onceward.destinations.base import sighting_of
from tests.simulator.loop import PROCESS
from tests.simulator.plan import CHAOS, SEND_TIMEOUT, WATCH_FOR


@dataclass
class Made:
    id: str
    effect_id: str
    reference: str
    visible_at: float
    undone: bool = False


class Provider(Destination):
    def __init__(self, world):
        plan = world.plan
        super().__init__(
            "provider",
            probes=plan.probes,
            send_timeout=SEND_TIMEOUT,
            key_window=plan.window,
            settle_within=plan.bound,
            watch_for=WATCH_FOR,
            max_resends=world.random.choice([0, 1, 1, 3]),
            concurrency=world.random.choice([1, 8]),
        )
        self.world, self.plan, self.loop = world, plan, world.loop
        self.made, self.keys, self.in_flight, self.unreachable = [], {}, [], set()

    def live(self, effect_id):
        return [each for each in self.made if each.effect_id == effect_id and not each.undone]

    def happened(self, effect_id):
        """It exists, or a request that will make it is on its way."""
        return bool(self.live(effect_id)) or effect_id in self.in_flight

    async def send(self, outbound):
        world, random, strikes = self.world, self.world.random, self.world.strikes
        world.judge.sent(outbound)
        # The delay also stands for a sender that freezes between its last check and the wire.
        room = min(max(outbound.remaining, 0), SEND_TIMEOUT) + self._room()
        delay = room * random.random() ** 0.3 if strikes("delay") else 0.01
        lag = (room - delay) * random.random() ** 0.3 if strikes("lag") else 0
        reply = self.loop.create_future()
        if strikes("refuse"):
            refusal = random.choice([Rejected("no"), NotSent("later"), NotSent("later", 3)])
            self.loop.outside(delay, self._reply, reply, refusal)
        elif strikes("drop"):
            self.loop.outside(delay, self._reply, reply, Ambiguous("dropped"))
        else:
            if strikes("lose_reply"):  # The connection breaks while the request is on its way.
                self.loop.outside(0.01, self._reply, reply, Ambiguous("connection reset"))
            # Only a destination that honours keys can survive a network that repeats requests.
            repeats = (
                [random.uniform(delay, room)] if self.plan.window and strikes("repeat") else []
            )
            for arrival in (delay, *repeats):
                self.in_flight.append(outbound.subject.effect_id)
                self.loop.outside(arrival, self._arrive, outbound, min(lag, room - arrival), reply)
        try:
            answer = await asyncio.shield(reply)
        except asyncio.CancelledError:
            if random.random() < 0.5:
                raise
            answer = await reply  # As a thread does, it outlives its deadline.
        if isinstance(answer, Ok):
            world.judge.receipts.append((answer.id, PROCESS.get()))
        return answer

    def _room(self):
        """How long after its deadline a request can show."""
        plan = self.plan
        limits = [plan.window and plan.window / 20, None if plan.broken else plan.bound]
        return min(filter(None, limits), default=WATCH_FOR / 2) * 0.99

    def _arrive(self, outbound, lag, reply):
        effect_id, now = outbound.subject.effect_id, self.loop.now
        self.in_flight.remove(effect_id)
        made, expires_at = self.keys.get(outbound.reference, (None, 0))
        if now >= expires_at:
            if lag and self.plan.window and not self.plan.bound:
                lag = self.world.random.uniform(0, WATCH_FOR / 2)
            made = Made(f"obj_{len(self.made)}", effect_id, outbound.reference, now + lag)
            self.made.append(made)
            if self.plan.window:  # The destination's clock runs fast.
                self.keys[outbound.reference] = (made, now + self.plan.window * 0.95)
            self.world.judge.landed(made)
        lost = self.world.strikes("lose_reply")
        answer = Ambiguous("reply lost") if lost else Ok(made.id, {"id": made.id})
        late = self.world.random.choice([False, False, True]) and now < CHAOS
        self.loop.outside(3 if late else 0.01, self._reply, reply, answer)

    def _reply(self, reply, answer):
        if not reply.done():
            reply.set_result(answer)

    async def probe(self, outbound):
        # Read first and answered later, so that a sighting can be stale when it arrives.
        seen = [
            Match(each.id, {"id": each.id})
            for each in self.made
            if each.reference == outbound.reference and each.visible_at <= self.loop.now
        ]
        self.world.judge.probes += 1
        await asyncio.sleep(self.world.random.uniform(0, 6) if self.world.strikes("lag") else 0.01)
        return Indeterminate("failed") if self._fails(outbound.reference) else sighting_of(seen)

    def _fails(self, reference):
        """Now and then, or for the rest of the faults, as when one shard is down."""
        failed = self.world.strikes("probe_fails")
        if failed and self.world.random.random() < 0.2:
            self.unreachable.add(reference)
        return failed or (reference in self.unreachable and self.loop.now < CHAOS)
