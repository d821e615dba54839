"""A payload codec whose key service goes down for a while, and the deploy that brings it."""

import asyncio
import json
from contextlib import suppress
from random import Random

from onceward.core.errors import CodecFailed
from onceward.ledger import salts
from onceward.ledger.codec import PREFIX, Codec, is_late
from tests.simulator.plan import CHAOS


class SimulatedCodec(Codec):
    def __init__(self, down=lambda: False, refuses=lambda text: False):
        super().__init__(object(), of_worker=True)
        self._down, self._refuses = down, refuses

    async def encode(self, text):
        self._reach()
        return encoded(text)

    async def decode(self, body):
        self._reach()
        if self._refuses(text := plain(body)):
            raise CodecFailed("the key service throttles")
        return text

    def _reach(self):
        if self._down():
            raise CodecFailed("the key service is down")


def encoded(text):
    return PREFIX + json.dumps({"payloads": [], "text": text})


def plain(body):
    if is_late(body):
        raise CodecFailed("its worker may yet store it")
    return json.loads(body.removeprefix(PREFIX))["text"] if body.startswith(PREFIX) else body


class Encryption:
    def __init__(self, world):
        self.world, self.random = world, Random(f"codec {world.seed}")
        self.deployed, self.down = world.plan.codec == "from the start", False

    def for_worker(self):
        return SimulatedCodec(lambda: self.down, self._throttles) if self.deployed else None

    def _throttles(self, text):
        """Only the fields of the later witnesses, which are those that show a frozen index."""
        later = ({"key": key} for key in range(1, 14))
        busy = self.world.plan.blind == "frozen index" and self.world.loop.now < CHAOS * 2
        return busy and json.loads(text) in later

    def supply(self, needed, memo):
        """For the operator, whose codec server never fails."""
        ledger = self.world.ledger
        if needed.salt_of:
            stored = salts.store(ledger.database, needed.salt_of, encoded(salts.new()), None)
            memo.salt = json.loads(plain(stored))
            ledger.codec.salts[needed.salt_of] = (stored, memo.salt)
        memo.decoded |= {it: plain(it) for it in needed.decode}
        memo.encoded |= {it: encoded(it) for it in needed.encode}

    async def run(self):
        world = self.world
        if not self.deployed:
            await asyncio.sleep(self.random.uniform(0, CHAOS / 4))
            self.deployed, world.ledger.codec = True, SimulatedCodec()
            for index in range(len(world.workers)):
                await asyncio.sleep(self.random.uniform(0, 1))
                world.restart(index)
        if self.random.random() < 0.3:
            return
        sends = world.judge.sends
        with suppress(TimeoutError):  # It goes down while a send is on its way, if one comes.
            async with asyncio.timeout(CHAOS / 4):
                while world.judge.sends == sends:
                    await asyncio.sleep(0.005)
        self.down = True
        await asyncio.sleep(3)
        heard = [*world.judge.receipts]
        await asyncio.sleep(2)
        if not (world.plan.rates["freeze"] or world.plan.rates["commit_fails"]):
            world.judge.had_time_to_record |= {made for made, by in heard if not by.dead}
        self.down = False
        if self.random.random() < 0.5:  # The cure is a deploy.
            for index in range(len(world.workers)):
                world.restart(index)
