"""The ledger's asynchronous face, where concurrent changes come to share a commit."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError, SQLAlchemyError

from onceward.core.draft import Draft
from onceward.core.effects import EffectType
from onceward.core.errors import LedgerUnavailable
from onceward.core.events import Entry
from onceward.core.record import Record
from onceward.ledger import history, schema
from onceward.ledger.batch import Batch, Raised, Write
from onceward.ledger.database import Database, database_at

P = ParamSpec("P")
T = TypeVar("T")

Observer = Callable[[Sequence[tuple[Record, list[Entry]]], float], None]
"""Told what this process has just committed, and how many seconds that took."""

# Each effect in a transaction takes a slot in PostgreSQL's shared lock table.
MAX_SHARED = 200


class Ledger:
    """Use one from one event loop. Any number of processes can share the database."""

    def __init__(self, database: str | Database) -> None:
        self.database = database_at(database) if isinstance(database, str) else database
        self._queue: deque[tuple[Write, asyncio.Future[Any]]] = deque()
        self._committer: asyncio.Task[None] | None = None
        self.observers: list[Observer] = []
        # Threads of its own: the host's blocking work must not be able to starve the ledger.
        self._writer = ThreadPoolExecutor(1, "onceward-commit")
        self._readers = ThreadPoolExecutor(4, "onceward-read")

    async def open(self, types: Iterable[EffectType] = ()) -> Self:
        """Migrate if need be, and refuse types whose identity fields have changed."""
        await self.run(schema.migrate)
        if types := list(types):
            await self.run(schema.register, types)
        return self

    async def close(self) -> None:
        if self._committer:
            await asyncio.wait([self._committer])
        self.database.engine.dispose()

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def apply(
        self, effect_id: str, change: Callable[[Draft], T], effect_type: EffectType | None = None
    ) -> T:
        """Run a pure change on a locked effect, and return its result once that is durable.

        Pass the type if the change runs the gate. After `LedgerUnavailable` the change may or may
        not have been committed.
        """
        capped = effect_type if effect_type and effect_type.rate_cap else None
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.append((Write(effect_id, change, capped), future))
        if self._committer is None:
            self._committer = asyncio.create_task(self._commit_queue())
        return await future

    async def read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def connected(database: Database) -> T:
            with database.engine.connect() as connection:
                return query(connection, *args, **kwargs)

        return await self.run(connected)

    async def run(
        self, job: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a job that opens its own transaction and is safe to repeat."""
        call = partial(_reconnecting, partial(job, self.database, *args, **kwargs))
        try:
            return await self._offload(self._readers, call)
        except (SQLAlchemyError, OSError) as error:
            raise self._unavailable(error) from None

    async def history(self, effect_id: str) -> history.History | None:
        return await self.read(history.history, effect_id)

    async def now(self) -> float:
        return await self.read(self.database.now)

    async def _offload(self, threads: ThreadPoolExecutor, call: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(threads, call)

    async def _commit_queue(self) -> None:
        # No timer: a lone change goes at once, and those that arrive meanwhile go together.
        try:
            while self._queue:
                taken = [self._queue.popleft() for _ in range(min(len(self._queue), MAX_SHARED))]
                changes: list[tuple[Record, list[Entry]]] = []
                commit = partial(self._commit, [write for write, _ in taken], changes)
                began = time.monotonic()
                try:
                    results = await self._offload(self._writer, commit)
                except Exception as error:
                    results = [Raised(self._unavailable(error)) for _ in taken]
                for (_, future), result in zip(taken, results, strict=True):
                    if future.cancelled():
                        continue
                    if isinstance(result, Raised):
                        future.set_exception(result.error)
                    else:
                        future.set_result(result)
                for observer in self.observers if changes else ():
                    observer(changes, time.monotonic() - began)
        finally:
            self._committer = None

    def _commit(
        self, writes: Sequence[Write], changes: list[tuple[Record, list[Entry]]]
    ) -> list[Any]:
        committing = False

        def transact() -> list[Any]:
            nonlocal committing
            locks = [name for write in writes for name in write.locks]
            with self.database.writing(locks) as (connection, now):
                batch = Batch(self.database, connection, now, writes)
                results = batch.run()
                committing = True
            changes.extend(batch.changes)
            return results

        try:
            return _reconnecting(transact, lambda: not committing)
        except Exception as error:
            outage = committing or isinstance(error, OperationalError | InterfaceError)
            if outage or len(writes) == 1:
                return [Raised(self._unavailable(error)) for _ in writes]
        # Nothing was committed and the database is up, so one write is bad. Spare the others.
        return [self._commit([write], changes)[0] for write in writes]

    def _unavailable(self, error: Exception) -> LedgerUnavailable:
        cause = error.orig if isinstance(error, DBAPIError) else error
        reason = next(iter(str(cause).splitlines()), type(cause).__name__)
        return LedgerUnavailable(f"the ledger {self.database.label} is unavailable: {reason}")


def _reconnecting(call: Callable[[], T], safe: Callable[[], bool] = lambda: True) -> T:
    """A pooled connection may have died while it was idle, which is no outage."""
    try:
        return call()
    except DBAPIError as error:
        if error.connection_invalidated and safe():
            return call()
        raise
