"""The ledger's asynchronous face, where concurrent changes come to share a commit."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError, SQLAlchemyError

from onceward.core.errors import LedgerUnavailable, NewerRelease, WrongLedger
from onceward.core.model.effects import EffectType
from onceward.core.model.events import Entry
from onceward.core.model.record import Record
from onceward.core.protocol.transaction import Transaction
from onceward.core.values import printable
from onceward.ledger import facts, fence, history, recount, salts, schema
from onceward.ledger.batch import Batch, Linked, Write
from onceward.ledger.codec import Codec, Memo, Needed, each, is_encoded, is_late
from onceward.ledger.database import Database, database_at
from onceward.ledger.shared import ReadSet
from onceward.ledger.watermarks import KnownWatermarks

log, alarms = logging.getLogger("onceward.settled"), logging.getLogger("onceward.ledger")

P = ParamSpec("P")
T = TypeVar("T")

Observer = Callable[[Sequence[tuple[Record, list[Entry]]], float], None]
"""Told what this process has just committed, and how many seconds that took."""

# Each effect in a transaction takes a slot in PostgreSQL's shared lock table.
MAX_SHARED = 200
# While Temporal gives no answer, commits go on between the attempts to ask it.
CONSULT_EVERY = 5.0
LARGE_COMMIT = 256 * 1024
_PLAIN = ReadSet()


class _Reconnected(Exception):
    pass


class Ledger:
    """Use one from one event loop. Any number of processes can share the database."""

    _clock = staticmethod(time.monotonic)

    def __init__(
        self, database: str | Database, schema: str | None = None, codec: Codec | None = None
    ) -> None:
        self.codec = codec or Codec()
        self._declared: dict[str, EffectType] = {}
        self.database = (
            database if isinstance(database, Database) else database_at(str(database), schema)
        )
        self._queue: deque[tuple[Write, asyncio.Future[Any]]] = deque()
        self._committer: asyncio.Task[None] | None = None
        self.observers: list[Observer] = []
        self.watermarks, self._consult_at = KnownWatermarks(), 0.0
        self._suspect = True
        """Nothing has shown that there is room for a large commit, since one last failed."""
        # Threads of its own: the host's blocking work must not be able to starve the ledger.
        self._writer = ThreadPoolExecutor(1, "onceward-commit")
        self._readers = ThreadPoolExecutor(4, "onceward-read")

    async def open(self, types: Iterable[EffectType] = ()) -> Self:
        """Migrate if need be. Refuse a moved ledger, and types whose identity fields changed."""
        await self.run(schema.migrate)
        await self.read(fence.require_none)
        if types := list(types):
            await self.register(types)
        return self

    async def register(self, types: Sequence[EffectType]) -> None:
        await self.run(schema.register, types)
        self._declared |= {it.name: it for it in types}
        memo = Memo()
        await self._supplied(partial(self.run, recount.register, types, self.codec, memo), memo)

    async def close(self) -> None:
        if self._committer:
            await asyncio.wait([self._committer])
        self.database.engine.dispose()

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @asynccontextmanager
    async def existing(self) -> AsyncIterator[Self]:
        """For commands, to which a wrong address must not look like an empty ledger."""
        try:
            await self.run(schema.require)
            await self.run(schema.migrate)
            if found := await self.read(fence.read):
                if found.stage is fence.Stage.RESERVED:
                    raise WrongLedger(found.refusal)
                alarms.warning("%s", printable(found.refusal))  # What it shows may be stale.
            yield self
        finally:
            await self.close()

    async def apply(
        self, effect_id: str, change: Callable[[Transaction], T], read_set: ReadSet = _PLAIN
    ) -> T:
        """Run a pure change on a locked effect, and return its result once that is durable.

        After `LedgerUnavailable` the change may or may not have been committed.
        """
        write = Write(effect_id, change, read_set)
        if read_set.intent and self.codec.of_worker:  # It spares a new effect a second run.
            await self.codec.supply(Needed(encode=[read_set.intent.payload]), write.memo)
        result: T = await self._supplied(partial(self._enqueue, write), write.memo)
        return result

    def _enqueue(self, write: Write) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        self._queue.append((write, future))
        if self._committer is None:
            self._committer = asyncio.create_task(self._commit_queue())
        return future

    async def _supplied(self, attempt: Callable[[], Awaitable[T]], memo: Memo) -> T:
        """A transaction can't wait for the codec, so it says what it needs, and runs again."""
        while True:
            try:
                return await attempt()
            except Needed as error:
                needed = error
            if needed.salt_of:
                memo.salt = await self.salt(needed.salt_of)
            await self.codec.supply(needed, memo)

    async def salt(self, effect_type: str, *, cover: bool = False) -> str:
        """Empty unless a codec covers the type. A worker's does from now on, or any to `cover`."""
        stored = await self.read(salts.read, effect_type)
        if stored is None and (self.codec.of_worker or (cover and self.codec.present)):
            # A restore may have forgotten both the salt and its type.
            made, _ = self.codec.salts.get(effect_type, ("", ""))
            made = made or await self.codec.encode_checked(salts.new())
            self.codec.passes_on = not is_encoded(made)
            if declared := self._declared.get(effect_type):
                await self.run(schema.register, [declared])
            stored = await self.run(salts.store, effect_type, made, None)
        return await salts.decode(self.codec, effect_type, stored) if stored else ""

    async def decoded(self, found: Sequence[history.History]) -> list[history.History]:
        """As they are, if this process has no codec."""
        bodies = [it for one in found for it in one.encoded.values() if not is_late(it)]
        if not (bodies and self.codec.present):
            return [*found]
        texts = await each(self.codec.decode, bodies)
        return [one.decoded(texts) for one in found]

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

    async def check_writable(self) -> None:
        """Raises unless a commit succeeds. A nearly full disk takes a small one, and no claim."""
        suspect, self._suspect = self._suspect, True
        await self.run(facts.write_and_delete, LARGE_COMMIT if suspect else 1)
        self._suspect = False

    async def now(self) -> float:
        return await self.read(self.database.now)

    async def _offload(self, threads: ThreadPoolExecutor, call: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(threads, call)

    async def _commit_queue(self) -> None:
        # No timer: a lone change goes at once, and those that arrive meanwhile go together.
        loop = asyncio.get_running_loop()
        try:
            while self._queue:
                taken = [self._queue.popleft() for _ in range(min(len(self._queue), MAX_SHARED))]
                changes: list[tuple[Record, list[Entry]]] = []
                commit = partial(self._commit, [write for write, _ in taken], changes)
                began = time.monotonic()
                try:
                    results = await self._after_restore_check(commit)
                except Exception as error:
                    results = [self._unavailable(error) for _ in taken]
                # Through the loop, so that one which raises can't stop the commits.
                for observer in self.observers if changes else ():
                    loop.call_soon(observer, changes, time.monotonic() - began)
                for (_, future), result in zip(taken, results, strict=True):
                    if future.cancelled():
                        continue
                    if isinstance(result, Exception):
                        future.set_exception(result)
                    else:
                        future.set_result(result)
        finally:
            self._committer = None

    async def _after_restore_check(self, commit: Callable[[], list[Any]]) -> list[Any]:
        """On a new connection, learn from Temporal what the ledger should hold, and begin again."""
        while True:
            try:
                return await self._offload(self._writer, commit)
            except _Reconnected as new:
                if not await self.watermarks.consult(new.args[0]):
                    self._consult_at = self._clock() + CONSULT_EVERY

    def _commit(
        self, writes: Sequence[Write], changes: list[tuple[Record, list[Entry]]]
    ) -> list[Any]:
        committing, linked = False, set[str]()

        def transact() -> tuple[Batch, list[Any]]:
            nonlocal committing
            while True:
                locks = (name for write in writes for name in write.locks)  # SQLite reads none.
                try:
                    with self.database.writing(chain(locks, linked)) as (connection, now):
                        batch = self._batch(connection, now, writes, linked)
                        results = batch.run()
                        committing = True
                    return batch, results
                except Linked as more:
                    linked.update(more.effect_ids)

        try:
            batch, results = _reconnecting(transact, lambda: not committing)
        except _Reconnected:
            raise
        except Exception as error:
            outage = committing or isinstance(error, OperationalError | InterfaceError)
            if outage or len(writes) == 1:
                return [self._unavailable(error) for _ in writes]
        else:
            changes.extend(batch.changes)
            self._committed(batch)
            return results
        # Nothing was committed and the database is up, so one write is bad. Spare the others.
        return [self._alone(write, changes) for write in writes]

    def _batch(
        self, connection: Connection, now: float, writes: Sequence[Write], linked: set[str]
    ) -> Batch:
        epoch, known = self.database.epoch, self.watermarks
        if known.must_consult(epoch) and self._clock() >= self._consult_at:
            raise _Reconnected(epoch)
        return Batch(self.database, connection, now, writes, sorted(linked), known, self.codec)

    def _committed(self, batch: Batch) -> None:
        if batch.shared.watermarks:
            self.watermarks.own = {**self.watermarks.own, **batch.shared.watermarks}
        for alarm in batch.shared.alarms:
            alarms.warning("%s", printable(alarm))
        for record in batch.settled if log.isEnabledFor(logging.INFO) else ():
            log.info("%s", _settled(record), extra={"effect_id": record.effect_id})

    def _alone(self, write: Write, changes: list[tuple[Record, list[Entry]]]) -> Any:
        try:
            return self._commit([write], changes)[0]
        except _Reconnected as error:  # Others may be committed, so all can't begin again.
            return self._unavailable(error)

    def _unavailable(self, error: Exception) -> LedgerUnavailable:
        if isinstance(error, NewerRelease):
            return error
        self._suspect = True
        return self.database.unavailable(error)


def _settled(record: Record) -> str:
    subject, proof, end = record.subject, record.proof, record.generation.end
    facts = " ".join(f"{field}={value}" for field, value in subject.identity.items())
    how = f"{record.failure.ending if record.failure else 'cancelled'} ({end and end.reason})"
    if proof:
        how = f"committed as {proof.destination_id or record.stamp(proof.reference)}"
    return printable(
        f"{subject.effect_type} {facts} in {subject.scope}: {how}, effect {record.effect_id[:12]}"
    )


def _reconnecting(call: Callable[[], T], safe: Callable[[], bool] = lambda: True) -> T:
    """A pooled connection may have died while it was idle, which is no outage."""
    try:
        return call()
    except DBAPIError as error:
        if error.connection_invalidated and safe():
            return call()
        raise
