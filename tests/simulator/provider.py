"""The simulated destination and the network in front of it. Its record is the judge."""

import asyncio
from dataclasses import dataclass

from onceward import Ambiguous, Exists, Indeterminate, Match, NotSent, Ok, Rejected
from onceward.core.model.identity import reference_of
from onceward.destinations.base import probe_result_of
from tests.simulator.loop import PROCESS
from tests.simulator.plan import CHAOS, QUIET, SEND_TIMEOUT, WATCH_FOR


@dataclass
class Made:
    id: str
    effect_id: str
    account: str
    reference: str
    visible_at: float
    undone: bool = False
    note: str | None = None
    status: str = "pending"
    sender: str | None = None


class Provider:
    """It has an account for each destination's name. Keys and lookups don't cross them."""

    def __init__(self, world):
        self.world, self.plan, self.loop = world, world.plan, world.loop
        self.made, self.keys, self.in_flight, self.unreachable = [], {}, [], set()
        start = world.random.uniform(0, CHAOS / 2) if self.plan.blind == "for a while" else 0
        self.dark, self.blinded = (start, start + CHAOS), 0

    def beacon(self, claim):
        made = Made(f"beacon_{claim.reference}", "", "provider", claim.stamp, self.loop.now)
        self.made.append(made)
        return Ok(made.id)

    def sample(self, reference):
        self.made.append(Made("sample", "", "provider", reference, 0))

    def make(self, effect_id, stamp):
        self.made.append(made := Made("obj_first", effect_id, "provider", stamp, 0))
        return made

    def inherit(self, effect_id, lag):
        self.made.append(Made("obj_old", effect_id, "provider", reference_of(effect_id), lag))

    def _hidden(self, made):
        match self.plan.blind:
            case "for a while":
                return self.dark[0] <= self.loop.now < self.dark[1]
            case "frozen index":
                return made.effect_id or made.visible_at > 0
        return bool(self.plan.blind)

    def live(self, effect_id):
        return [each for each in self.made if each.effect_id == effect_id and not each.undone]

    def happened(self, effect_id):
        """It exists, or a request that will make it is on its way."""
        return bool(self.live(effect_id)) or self.arriving(effect_id)

    def arriving(self, effect_id):
        """A replay makes nothing if its key has a refusal, or an object that has failed since."""
        kept = [self.keys.get(key, [None])[0] for each, key in self.in_flight if each == effect_id]
        return any(not it or (isinstance(it, Made) and it.status != "failed") for it in kept)

    async def send(self, account, outbound):
        world, random, strikes = self.world, self.world.random, self.world.strikes
        world.judge.sent(outbound)
        # The delay also stands for a sender that freezes between its last check and the wire.
        room = min(max(outbound.remaining, 0), SEND_TIMEOUT) + self._room()
        delay = room * random.random() ** 0.3 if strikes("delay") else 0.01
        lag = (room - delay) * random.random() ** 0.3 if strikes("lag") else 0
        reply = self.loop.create_future()
        if self.plan.outage and self.loop.now < CHAOS:
            throttled = self.plan.outage == "throttled"
            world.judge.sent_into_outage(outbound.effect_id, QUIET * throttled)
            answer = NotSent("429", QUIET) if throttled else Ambiguous("503")
            self.loop.outside(0.01, self._reply, reply, answer)
        elif strikes("refuse"):
            refusal = random.choice([Rejected("no"), NotSent("later"), NotSent("later", 3)])
            self.loop.outside(delay, self._reply, reply, refusal)
        elif strikes("drop"):
            self.loop.outside(delay, self._reply, reply, Ambiguous("dropped"))
        else:
            if strikes("lose_reply"):  # The connection breaks while the request is on its way.
                self.loop.outside(0.01, self._reply, reply, Ambiguous("connection reset"))
            # Only a destination that honours keys can survive a network that repeats requests.
            keyed = account.declaration.key_window
            repeats = [random.uniform(delay, room)] if keyed and strikes("repeat") else []
            for arrival in (delay, *repeats):
                self.in_flight.append(
                    (outbound.subject.effect_id, (account.name, outbound.reference))
                )
                lag = min(lag, room - arrival)
                self.loop.outside(arrival, self._arrive, account, outbound, lag, reply)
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

    def _arrive(self, account, outbound, lag, reply):
        effect_id, now = outbound.subject.effect_id, self.loop.now
        self.in_flight.remove((effect_id, (account.name, outbound.reference)))
        key = account.declaration.key_window and (account.name, outbound.reference)
        made, expires_at = self.keys.get(key, (None, 0))
        repeat = now < expires_at
        if not repeat and key and self.plan.replays == "stored" and self.world.strikes("refuse"):
            made = Rejected("refused, and kept for the key")
            self.keys[key] = (made, now + self.plan.window * 0.95)
        elif not repeat:
            if lag and self.plan.window and not self.plan.bound:
                lag = self.world.random.uniform(0, WATCH_FOR / 2)
            name = f"obj_{len(self.made)}"
            made = Made(name, effect_id, account.name, outbound.reference, now + lag)
            made.note, made.sender = outbound.fields.get("note"), getattr(account, "sender", None)
            self.made.append(made)
            if self.plan.finishing:
                self._finish(made, "pending")
            if key:  # The destination's clock runs fast.
                self.keys[key] = (made, now + self.plan.window * 0.95)
            self.world.judge.landed(made)
        lost = self.world.strikes("lose_reply")
        if lost:
            answer = Ambiguous("reply lost")
        elif isinstance(made, Rejected):
            answer = Rejected(made.reason, stored=repeat)
        elif repeat and self.plan.replays == "exists":
            answer = Exists("taken")
        else:
            answer = Ok(made.id, {"id": made.id, "status": "pending"})
        late = self.world.random.choice([False, False, True]) and now < CHAOS
        self.loop.outside(3 if late else 0.01, self._reply, reply, answer)

    def _finish(self, made, status):
        random = self.world.random
        if made.undone:
            return
        made.status, made.undone = status, status == "failed"
        if not self.plan.by_id and (not self.plan.probes or random.random() < 0.3):
            self.world.background(self.world.webhook(made))
        following = {"pending": ["paid", "failed"], "paid": [None, "failed"]}.get(status, [None])
        if self.loop.now < CHAOS and (later := random.choice(following)):
            self.loop.outside(random.uniform(0, 12), self._finish, made, later)

    def failed(self, effect_id):
        return [it for it in self.made if it.effect_id == effect_id and it.status == "failed"]

    def _reply(self, reply, answer):
        if not reply.done():
            reply.set_result(answer)

    async def probe(self, account, outbound):
        # Read first and answered later, so that a sighting can be stale when it arrives.
        note = str(outbound.fields.get("note")) if self.plan.picky else None
        seen = [
            Match(each.id, {"id": each.id, "status": each.status})
            for each in self.made
            if (each.account, each.reference) == (account.name, outbound.reference)
            and each.visible_at <= self.loop.now
            and (note is None or each.note in (None, note))
        ]
        self.world.judge.probes += 1
        if wanted := outbound.destination_id:
            seen = [Match(it.id, {"status": it.status}) for it in self.made if it.id == wanted]
        if seen and self._hidden(next(it for it in self.made if it.id == seen[0].id)):
            seen, self.blinded = ([] if not wanted else seen), self.blinded + (not wanted)
        if not wanted and outbound.subject.effect_type == "payment":
            seen = self._confused(seen, outbound)
        await asyncio.sleep(self.world.random.uniform(0, 6) if self.world.strikes("lag") else 0.01)
        return Indeterminate("failed") if self._fails(outbound.reference) else probe_result_of(seen)

    def _confused(self, seen, outbound):
        match self.plan.confusion:
            case "another's":
                return [*seen, Match("obj_stranger")]
            case "void":
                return [*seen, Match("obj_void", {"status": "failed"})]
            case "container":
                return [Match(str(outbound.fields["amount"])) for _ in seen]
        return seen

    def _fails(self, reference):
        """Now and then, or for the rest of the faults, as when one shard is down."""
        failed = self.world.strikes("probe_fails")
        if failed and self.world.random.random() < 0.2:
            self.unreachable.add(reference)
        return failed or (reference in self.unreachable and self.loop.now < CHAOS)
