"""The ledger that a command works on."""

from onceward.ledger import Ledger
from onceward.ledger.codec import Codec
from onceward.service.config.settings import Settings


def ledger_of(settings: Settings) -> Ledger:
    if not settings.codec_endpoint:
        return Ledger(settings.ledger)
    from onceward.service.runtime import codec_server  # Slow to import.

    converter, _ = codec_server.converter(settings.codec_endpoint)
    return Ledger(settings.ledger, codec=Codec(converter.payload_codec))
