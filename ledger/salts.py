"""The secret of each effect type that a codec covers, stored as that codec encodes it.

The ledger tells a conflict, and keeps a budget, by hashes of fields. Unsalted, such a hash of an
account number is undone by trying them all. A process that can't decode a type's salt can store
nothing for it, so nothing gets in without the codec.
"""

import json
import secrets

from sqlalchemy import Connection

from onceward.ledger import facts
from onceward.ledger.codec import Codec, is_encoded
from onceward.ledger.database import Database

PREFIX = "salt of "


def known(codec: Codec, effect_type: str, stored: str | None) -> str | None:
    """Empty if the type has none. None if it must first be made, or decoded."""
    if stored is None:
        return None if codec.of_worker else ""
    body, salt = codec.salts.get(effect_type, ("", ""))
    return salt if body == stored else None


async def decode(codec: Codec, effect_type: str, stored: str) -> str:
    salt: str = json.loads(await codec.decode(stored))
    codec.salts[effect_type] = (stored, salt)
    return salt


def new() -> str:
    return json.dumps(secrets.token_hex(32))


def read(connection: Connection, effect_type: str) -> str | None:
    return facts.get(connection, PREFIX + effect_type)


def store(database: Database, effect_type: str, body: str, replacing: str | None) -> str:
    """The one that stands. An encoded one never gives way to a plain one."""
    with database.writing([f"fact:{PREFIX}{effect_type}"]) as (connection, _):
        held = read(connection, effect_type)
        if held and (held != replacing or not is_encoded(body)):
            return held
        return facts.put(connection, database, PREFIX + effect_type, body)
