"""The secret of each effect type that a codec covers, stored as that codec encodes it.

The ledger tells a conflict, and keeps a budget, by hashes of fields. Unsalted, such a hash of an
account number is undone by trying them all. A process that can't decode a type's salt can store
nothing for it, so nothing gets in without the codec.
"""

import json
import secrets

from sqlalchemy import Connection, select, update
from sqlmodel import col

from onceward.core.errors import CodecFailed
from onceward.ledger.codec import Codec, is_encoded
from onceward.ledger.database import Database
from onceward.ledger.tables import TypeRow


def known(codec: Codec, effect_type: str, stored: str | None) -> str | None:
    """Empty if the type has none. None if it must first be made, or decoded."""
    if stored is None:
        return None if codec.of_worker and not codec.passes_on else ""
    body, salt = codec.salts.get(effect_type, ("", ""))
    return salt if body == stored else None


async def decode(codec: Codec, effect_type: str, stored: str) -> str:
    try:
        salt: str = json.loads(await codec.decode(stored))
    except CodecFailed as error:
        raise CodecFailed(f"the salt of {effect_type} can't be read: {error}") from None
    codec.salts[effect_type] = (stored, salt)
    return salt


def new() -> str:
    return json.dumps(secrets.token_hex(32))


def read(connection: Connection, effect_type: str) -> str | None:
    return connection.scalar(select(col(TypeRow.salt)).where(col(TypeRow.name) == effect_type))


def store(database: Database, effect_type: str, body: str, replacing: str | None) -> str | None:
    """The one that stands, if the type is declared. A plain one would be no secret."""
    with database.writing(["types"]) as (connection, _):
        if is_encoded(body) and read(connection, effect_type) in (None, replacing):
            same = col(TypeRow.name) == effect_type
            connection.execute(update(TypeRow).where(same).values(salt=body))
        return read(connection, effect_type)
