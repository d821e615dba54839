"""Asking for an effect in the transaction that makes it necessary."""

import asyncio
import os
import threading
import uuid
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import cache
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
from onceward.ledger.codec import Codec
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
    client = options.get("client")
    codec = Codec.of_client(client.data_converter, client.namespace) if client else Codec()
    asked = _Asked(intent, request, options.get("schema"), codec)
    if hasattr(connection, "run_sync"):
        return _accept(connection, asked)
    record, salt = asked.read(connection)
    if salt is None and not asked.codec.present:
        return asked.write(connection, record, "", asked.text)
    encoded = asyncio.run_coroutine_threadsafe(asked.encode(salt), _codec_loop(os.getpid()))
    return asked.write(connection, record, *encoded.result())


@cache
def _codec_loop(_process: int) -> asyncio.AbstractEventLoop:
    """One for all calls, since a codec may keep connections. A fork has lost its thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="onceward-codec", daemon=True).start()
    return loop


async def _accept(connection: _Async, asked: "_Asked") -> str:
    record, salt = await connection.run_sync(asked.read)
    effect_id: str = await connection.run_sync(asked.write, record, *await asked.encode(salt))
    return effect_id


@dataclass
class _Asked:
    intent: Intent
    request: Request
    schema: str | None
    codec: Codec

    @property
    def text(self) -> str:
        return msgspec.json.encode(self.request).decode()

    def read(self, connection: outbox.AppTransaction) -> tuple[Record, str | None]:
        """The effect's record, and its type's salt as that is stored."""
        self.schema = outbox.schema_of(connection, self.schema)
        return outbox.bound(connection, self.intent, self.schema)

    async def encode(self, stored_salt: str | None) -> tuple[str, str]:
        """The salt, and the request as the codec encodes it."""
        codec, effect_type = self.codec, self.request.effect_type
        if stored_salt and not codec.present:
            raise ConfigError(
                f"a payload codec covers {effect_type}, so accept needs client=, a Temporal client "
                "that has that codec"
            )
        salt = await salts.decode(codec, effect_type, stored_salt) if stored_salt else ""
        return salt, await codec.encode(self.text)

    def write(self, connection: outbox.AppTransaction, record: Record, salt: str, body: str) -> str:
        if fields := differing(record, self.intent, salt):
            raise EffectConflict(outcomes.conflict(record, fields))
        outbox.put(connection, self.request.effect_type, body, self.schema)
        return self.intent.subject.effect_id
