"""Stand-ins for a user's encryption codec."""

import asyncio
import hashlib
import os

from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec


class Reversing(PayloadCodec):
    """It takes no payload that it did not write."""

    async def encode(self, payloads):
        marked = {"encoding": b"binary/reversed"}
        return [Payload(metadata=marked, data=it.SerializeToString()[::-1]) for it in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(it.data[::-1]) for it in payloads]


class Scrambling(PayloadCodec):
    """Like most real ones, it never encodes alike twice, and passes on what it did not write.

    It encodes by its last key. `trouble` is an exception to raise, or "hang".
    """

    def __init__(self, *keys):
        self.keys, self.trouble, self.failures = keys or ("k1",), None, 0

    async def encode(self, payloads):
        await self._reach_the_key_service()
        marked, made = {"encoding": b"binary/scrambled", "key": self.keys[-1].encode()}, []
        for each in payloads:
            nonce = os.urandom(8)
            data = nonce + _mask(each.SerializeToString(), marked["key"] + nonce)
            made.append(Payload(metadata=marked, data=data))
        return made

    async def decode(self, payloads):
        await self._reach_the_key_service()
        return [self._decoded(it) if "key" in it.metadata else it for it in payloads]

    def _decoded(self, payload):
        if (key := payload.metadata["key"]).decode() not in self.keys:
            raise KeyError(key)
        return Payload.FromString(_mask(payload.data[8:], key + payload.data[:8]))

    async def _reach_the_key_service(self):
        if self.trouble:
            self.failures += 1
            if self.trouble != "hang":
                raise self.trouble
            await asyncio.Event().wait()


def _mask(data, seed):
    return bytes(
        a ^ b for a, b in zip(data, hashlib.shake_128(seed).digest(len(data)), strict=True)
    )
