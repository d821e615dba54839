"""Payloads as a Temporal payload codec encodes them.

A codec may call a key service, so none is called while the ledger is locked. A change that needs
one raises `Needed`, leaves no trace, and is run again with what it lacked in its `Memo`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

import msgspec

from onceward.core.errors import CodecFailed

if TYPE_CHECKING:  # Slow to import, and most commands need neither.
    from temporalio.api.common.v1 import Payload
    from temporalio.converter import DataConverter, PayloadCodec

PREFIX = "encoded "
"""Before what a codec made. No JSON starts so, which is what a plain payload is."""
LATE = PREFIX + "late "
"""With the time of the last try, it stands for an answer's payload that could not be encoded."""
TIMEOUT = 5.0
# Its worker tries again a second after each failure, so after this long it is gone.
LATE_FOR = 2 * TIMEOUT
AT_ONCE = 16
MISSING = (
    "this is stored as a payload codec encodes it. Give the client that codec, or the command "
    "--codec-endpoint URL"
)
_JSON = {"encoding": b"json/plain"}


class _Payload(msgspec.Struct):
    metadata: dict[str, bytes] = {}
    data: bytes = b""


class Payloads(msgspec.Struct):
    """In JSON, this is what a codec server takes and gives."""

    payloads: list[_Payload]

    @classmethod
    def of(cls, payloads: Sequence["Payload"]) -> Self:
        return cls([_Payload(dict(it.metadata), it.data) for it in payloads])

    def temporals(self) -> list["Payload"]:
        from temporalio.api.common.v1 import Payload

        return [Payload(metadata=it.metadata, data=it.data) for it in self.payloads]


def is_encoded(body: str) -> bool:
    return body.startswith(PREFIX)


def is_late(body: str) -> bool:
    return body.startswith(LATE)


def is_lost(body: str, now: float) -> bool:
    return is_late(body) and abs(now - float(body.removeprefix(LATE))) > LATE_FOR


@dataclass
class Needed(Exception):
    encode: Sequence[str] = ()
    decode: Sequence[str] = ()
    salt_of: str | None = None


class Memo(msgspec.Struct, gc=False):
    encoded: dict[str, str] = {}
    decoded: dict[str, str] = {}
    salt: str | None = None


class Codec:
    def __init__(self, codec: "PayloadCodec | None" = None, *, of_worker: bool = False) -> None:
        self._codec = codec
        self.present = codec is not None
        self.of_worker = of_worker and self.present
        """A worker's begins to cover a type. A command's must not, or workers couldn't read it."""
        self.passes_on = False
        """It left a new salt plain, as one does that only decodes, or only compresses."""
        self.salts: dict[str, tuple[str, str]] = {}
        """By type: as it was last seen stored, and decoded."""

    @classmethod
    def of_client(cls, converter: "DataConverter", namespace: str) -> Self:
        """An effect outlives its workflows, so a codec that asks for one is given a fixed id."""
        from temporalio.converter import WorkflowSerializationContext

        context = WorkflowSerializationContext(namespace=namespace, workflow_id="onceward-ledger")
        return cls(converter.with_context(context).payload_codec, of_worker=True)

    async def encode(self, text: str) -> str:
        """The body to store, which is the text itself if the codec leaves it alone."""
        if self._codec is None:
            return text
        plain = Payloads([_Payload(_JSON, text.encode())])
        made = await self._call("encode", plain)
        return text if made == plain else PREFIX + msgspec.json.encode(made).decode()

    async def decode(self, body: str) -> str:
        if not is_encoded(body):
            return body
        if is_late(body):
            raise CodecFailed("the answer is recorded, and its result waits for the payload codec")
        stored = msgspec.json.decode(body.removeprefix(PREFIX), type=Payloads)
        match (await self._call("decode", stored)).payloads:
            case [only] if only.metadata.get("encoding") == _JSON["encoding"] and [only] != (
                stored.payloads
            ):
                return only.data.decode()
        # Most codecs pass on what they don't know.
        raise CodecFailed("the payload codec does not decode what the ledger holds; is it another?")

    async def encode_checked(self, text: str) -> str:
        """For what has no other copy."""
        if await self.decode(body := await self.encode(text)) != text:
            raise CodecFailed("the payload codec does not decode what it encodes")
        return body

    async def supply(self, needed: Needed, memo: Memo) -> None:
        memo.decoded |= await each(self.decode, needed.decode)
        memo.encoded |= await each(self.encode, needed.encode)

    async def _call(self, how: Literal["encode", "decode"], given: Payloads) -> Payloads:
        if self._codec is None:
            raise CodecFailed(MISSING)
        try:
            async with asyncio.timeout(TIMEOUT):
                made = Payloads.of(await getattr(self._codec, how)(given.temporals()))
        except CodecFailed:
            raise
        except Exception as error:  # Its message could hold the payload, or a key.
            raise CodecFailed(f"the payload codec's {how} raised {type(error).__name__}") from None
        if not made.payloads:
            raise CodecFailed(f"the payload codec's {how} returned no payload")
        return made


async def each(call: Callable[[str], Awaitable[str]], texts: Sequence[str]) -> dict[str, str]:
    """One call for each, since a codec may merge the payloads that it is given together."""
    made: dict[str, str] = {}
    for start in range(0, len(texts), AT_ONCE):
        some = texts[start : start + AT_ONCE]
        answers = [await call(*some)] if len(some) == 1 else await asyncio.gather(*map(call, some))
        made |= zip(some, answers, strict=True)
    return made
