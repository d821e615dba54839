"""Asking for an effect in the transaction that makes it necessary."""

import asyncio
import uuid
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, Unpack, overload

import msgspec
from temporalio.client import Client

from onceward.core.errors import ConfigError, InvalidEffect
from onceward.core.messages import Request
from onceward.core.model import outcomes
from onceward.core.model.callers import CallerOptions, caller_of
from onceward.core.model.effects import Effect, Intent, intent_of
from onceward.core.model.record import Record
from onceward.core.protocol.admit import differing
from onceward.ledger import outbox, salts
from onceward.ledger.codec import Codec, is_encoded
from onceward.workflows.errors import EffectConflict


class _Async(Protocol):
    async def run_sync(self, fn: Any, *args: Any, **kwargs: Any) -> Any: ...


class _Options(CallerOptions, total=False):
    schema: str | None
    """The ledger's PostgreSQL schema, if it is neither the default nor in `ONCEWARD_SCHEMA`."""
    client: Client
    """For its payload codec, if the workers have one."""


@overload
def accept(
    connection: _Async, effect: Effect, *, scope: str, **options: Unpack[_Options]
) -> Awaitable[str]: ...
@overload
def accept(
    connection: outbox.AppTransaction, effect: Effect, *, scope: str, **options: Unpack[_Options]
) -> str: ...
def accept(connection: Any, effect: Effect, *, scope: str, **options: Unpack[_Options]) -> Any:
    """Accept an effect in your SQLAlchemy transaction on the ledger's database. Returns its id.

    A rollback leaves nothing, and a commit is seen through. Await it if the connection is async.
    """
    if unknown := options.keys() - _Options.__annotations__.keys():
        raise InvalidEffect(min(unknown), "is not an option of accept")
    if not isinstance(effect, Effect):
        raise InvalidEffect("effect", f"must be an Effect, not {type(effect).__name__}")
    intent, caller = intent_of(effect, scope), caller_of(uuid.uuid4().hex, options)
    request = Request(intent.subject.effect_type, intent.subject.scope, intent.payload, caller)
    asked = _Asked(intent, request, options.get("schema"), options.get("client"))
    if hasattr(connection, "run_sync"):
        return _accept(connection, asked)
    record, salt = asked.read(connection)
    if salt is None:
        return asked.write(connection, record, "", asked.text)
    with ThreadPoolExecutor(1) as thread:  # This one may have a running loop.
        return asked.write(
            connection, record, *thread.submit(asyncio.run, asked.encode(salt)).result()
        )


async def _accept(connection: _Async, asked: "_Asked") -> str:
    record, salt = await connection.run_sync(asked.read)
    encoded = ("", asked.text) if salt is None else await asked.encode(salt)
    effect_id: str = await connection.run_sync(asked.write, record, *encoded)
    return effect_id


@dataclass
class _Asked:
    intent: Intent
    request: Request
    schema: str | None
    client: Client | None

    @property
    def text(self) -> str:
        return msgspec.json.encode(self.request).decode()

    def read(self, connection: outbox.AppTransaction) -> tuple[Record | None, str | None]:
        """The effect's record, and its type's salt as that is stored."""
        self.schema = outbox.schema_of(connection, self.schema)
        record = outbox.bound(connection, self.intent, self.schema)
        return record, outbox.salt(connection, self.request.effect_type, self.schema)

    async def encode(self, stored_salt: str) -> tuple[str, str]:
        """The salt, and the request as the codec encodes it."""
        client, effect_type = self.client, self.request.effect_type
        codec = Codec.of_client(client.data_converter, client.namespace) if client else Codec()
        if is_encoded(stored_salt) and not codec.present:
            raise ConfigError(
                f"a payload codec covers {effect_type}, so accept needs client=, a Temporal client "
                "that has that codec"
            )
        return await salts.decode(codec, effect_type, stored_salt), await codec.encode(self.text)

    def write(
        self, connection: outbox.AppTransaction, record: Record | None, salt: str, body: str
    ) -> str:
        if record and (fields := differing(record, self.intent, salt)):
            raise EffectConflict(outcomes.conflict(record, fields))
        outbox.put(connection, self.request.effect_type, body, self.schema)
        return self.intent.subject.effect_id
