"""Records and events as stored text."""

import msgspec

from onceward.core.events import Event
from onceward.core.record import Record

_ENCODER = msgspec.json.Encoder()
decode_record = msgspec.json.Decoder(Record).decode
_EVENTS: "msgspec.json.Decoder[Event]" = msgspec.json.Decoder(Event)
decode_event = _EVENTS.decode


def encode(value: Record | Event) -> str:
    return _ENCODER.encode(value).decode()
