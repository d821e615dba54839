"""A stand-in for a user's encryption codec."""

from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec


class Reversing(PayloadCodec):
    """It takes no payload that it did not write."""

    async def encode(self, payloads):
        marked = {"encoding": b"binary/reversed"}
        return [Payload(metadata=marked, data=it.SerializeToString()[::-1]) for it in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(it.data[::-1]) for it in payloads]
