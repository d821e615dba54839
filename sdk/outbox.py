"""Asking for an effect in the transaction that makes it necessary."""

import uuid
from collections.abc import Awaitable
from typing import Any, Protocol, Unpack, overload

from onceward.core.errors import InvalidEffect
from onceward.core.messages import Request
from onceward.core.model import outcomes
from onceward.core.model.callers import CallerOptions, caller_of
from onceward.core.model.effects import Effect, intent_of
from onceward.core.protocol.admit import differing
from onceward.ledger import outbox
from onceward.workflows.errors import EffectConflict


class _Async(Protocol):
    async def run_sync(self, fn: Any, *args: Any, **kwargs: Any) -> Any: ...


class _Options(CallerOptions, total=False):
    schema: str | None
    """The ledger's PostgreSQL schema, if it is neither the default nor in `ONCEWARD_SCHEMA`."""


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
    if hasattr(connection, "run_sync"):
        return connection.run_sync(accept, effect, scope=scope, **options)
    intent, schema = intent_of(effect, scope), outbox.schema_of(connection, options.get("schema"))
    subject, caller = intent.subject, caller_of(uuid.uuid4().hex, options)
    if (record := outbox.bound(connection, intent, schema)) and (
        fields := differing(record, intent)
    ):
        raise EffectConflict(outcomes.conflict(record, fields))
    outbox.put(
        connection, Request(subject.effect_type, subject.scope, intent.payload, caller), schema
    )
    return subject.effect_id
