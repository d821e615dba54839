"""Moving a ledger to another database, so that at no moment both can send.

Each step is one commit, and a kill between any two leaves at most one end unfenced:

1. The target is created, fenced and empty: `RESERVED`.
2. The source is fenced: `COPYING`.
3. A transaction on the target copies every row, and compares them. It stays open.
4. The source gives up its way back: `HANDED_OVER`.
5. The target's transaction commits, without its fence.
6. The source notes that: `MOVED`.
"""

import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum
from urllib.parse import unquote

from msgspec.structs import replace
from sqlalchemy import URL, Connection, select
from sqlalchemy.exc import SQLAlchemyError
from sqlmodel import col

from onceward.core.errors import ActionRefused, ConfigError, OncewardError
from onceward.core.model.callers import Signature
from onceward.core.model.controls import Control, ControlKind, Target
from onceward.core.model.states import State
from onceward.ledger import controls, copying, facts, fence, presence, rows, schema, search
from onceward.ledger.copying import Advance, reporting
from onceward.ledger.database import Database, SQLite, database_at
from onceward.ledger.fence import Fence, Stage
from onceward.ledger.tables import EffectRow

# The new clock goes on timing deadlines, key windows and absence that the old one began.
MOST_SKEW = 2.0
_LOCK = ["move"]
_LOST = Signature("onceward", "the ledger was moved, and its new database was lost")

Progress = Callable[[str, int], Advance]
"""Begins a step of so many rows."""


class Cancelled(StrEnum):
    NOTHING = "nothing"
    UNFINISHED = "unfinished"
    LOST = "lost"


@contextmanager
def connected(address: str, schema_name: str | None = None) -> Iterator[Database]:
    database = database_at(address, schema_name)
    try:
        yield database
    finally:
        database.engine.dispose()


def address(database: Database) -> str:
    """With no password, and the same from any folder."""
    if isinstance(database, SQLite):
        return str(URL.create("sqlite", database=str(database.path.resolve())))
    url = database.engine.url
    servers = {name: url.query[name] for name in ("host", "port") if name in url.query}
    shown = unquote(url.set(drivername="postgresql", query=servers).render_as_string())
    return f"{shown} (schema {database.schema})" if database.schema else shown


def move(source: Database, target: Database, progress: Progress) -> int | None:
    """How many rows were copied. None if an earlier command has done it."""
    with reporting(source):
        schema.require(source)
        ledger_id, ours = _identify(source)
        if ours and ours.stage is Stage.RESERVED:
            raise ActionRefused(ours.refusal)
        if ours and _has_arrived(ours, target):
            _reach(source, ours, Stage.MOVED)
            return None
        if ours and ours.stage is Stage.MOVED:
            raise ActionRefused(ours.refusal)
        if ledger_id and not ours:
            with source.engine.connect() as connection:
                _require_idle(connection, source.now(connection))
        ours = _fence(source, target, _reserve(source, target, ledger_id, ours))
        try:
            copied = _fill(source, target, ours, progress)
        except OncewardError as error:
            if (left := _identify(source)[1]) is None:
                raise
            raise ActionRefused(f"{error}\nAt {address(source)}, {left.refusal}") from None
        _reach(source, ours, Stage.MOVED)
        return copied


def cancel(source: Database, target_lost: bool) -> Cancelled:
    """Let the source send again."""
    with reporting(source):
        schema.require(source)
        with source.writing(_LOCK) as (connection, now):
            if (found := _fence_of(connection)) is None:
                return Cancelled.NOTHING
            if found.stage is Stage.RESERVED:
                raise ActionRefused(f"{found.refusal} Cancel it there.")
            if found.stage is not Stage.COPYING and not target_lost:
                raise ActionRefused(
                    f"it is too late to cancel, since {found.other} may have sent. "
                    + "Run `onceward move` again to finish. " * (found.stage is Stage.HANDED_OVER)
                    + "If that database is gone for good, add --target-lost."
                )
            fence.remove(connection, source)
            if found.stage is Stage.COPYING:
                return Cancelled.UNFINISHED
            # The target may come back. Under another id, Temporal lets only one serve a queue.
            facts.put(connection, source, "id", secrets.token_hex(8))
            controls.record(connection, Control(ControlKind.RESTORE, Target.ALL, "", _LOST, now))
            return Cancelled.LOST


def _fence_of(connection: Connection) -> Fence | None:
    return fence.read(connection) if schema.has_facts(connection) else None


def _is_empty(database: Database) -> bool:
    with suppress(SQLAlchemyError), database.engine.connect() as connection:  # It may be older.
        return not search.count(connection, search.Filter(), 1)
    return False


def _identify(database: Database) -> tuple[str | None, Fence | None]:
    """Its id and its fence. The id is None with no ledger, and empty in the first format."""
    with reporting(database):
        if not schema.exists(database):
            return None, None
        with database.engine.connect() as connection:
            known = schema.has_facts(connection)
            return facts.ledger_id(connection) if known else "", _fence_of(connection)


def _has_arrived(ours: Fence, target: Database) -> bool:
    """Not by the ledger's id, which a backup of the source has too."""
    if not _identify(target)[0]:
        return False
    with reporting(target), target.engine.connect() as connection:
        return facts.get(connection, ours.arrival) is not None


def _require_idle(connection: Connection, now: float) -> None:
    if leases := presence.current(connection, now):
        names = ", ".join(sorted({it.process for it in leases}))
        raise ActionRefused(
            f"workers are using the ledger: {names}. Stop every worker and service first. One "
            f"that was killed counts for {math.ceil(max(it.until for it in leases) - now)} s more."
        )
    if schema.revision(connection) != schema.HEAD:
        return
    query = select(*rows.RECORD_COLUMNS).where(col(EffectRow.state) == State.DISPATCHED.value)
    for page in connection.execute(query).partitions(copying.PAGE):
        for record in rows.records(connection, page).values():
            if (left := record.last_claim.deadline - now) > 0:
                raise ActionRefused(
                    f"effect {record.effect_id[:12]} is being sent, and a move would lose the "
                    f"answer. Its claim ends in {math.ceil(left)} s at the latest."
                )


def _require_same_time(source: Database, target: Database) -> None:
    def now(database: Database) -> float:
        with reporting(database), database.migrating(), database.engine.connect() as connection:
            return database.now(connection)

    now(target)  # Connecting takes time, which would hide a difference.
    before, theirs, after = now(source), now(target), now(source)
    if (skew := max(before - theirs, theirs - after)) > MOST_SKEW:
        raise ConfigError(
            f"the clocks of the two databases differ by {skew:.0f} s, and they time when a send "
            f"may be repeated. Set them to within {MOST_SKEW:.0f} s. SQLite's is this host's."
        )


def _reserve(source: Database, target: Database, ledger_id: str | None, ours: Fence | None) -> str:
    """Step 1, which returns the target's id. The source is migrated once the target will do."""
    found, theirs = _identify(target)
    if ours and not (theirs and theirs.stage is Stage.RESERVED):
        raise ActionRefused(ours.refusal)
    _require_same_time(source, target)
    if found is None:
        with (
            reporting(target),
            target.migrating(),
            target.writing([schema.LOCK]) as (connection, _),
        ):
            beside = _neighbours(source, target, connection)
            target.make_room(connection, beside)
            connection.rollback()
        schema.migrate(source)
        ledger_id = _identify(source)[0]

        def created(connection: Connection) -> None:
            facts.put(connection, target, "id", ledger_id or "")
            made = Fence(
                Stage.RESERVED, address(source), secrets.token_hex(8), target.now(connection)
            )
            fence.put(connection, target, made)

        with reporting(target):
            schema.migrate(target, beside, created)
        found, theirs = _identify(target)
    where = address(target)
    if not found or found != ledger_id:
        advice = "Move to a database that has none"
        if found and _is_empty(target):
            advice = "It has no effects. If a worker made it too early, stop that, and drop it"
        raise ActionRefused(f"{where} holds another ledger. {advice}.")
    if theirs is None:
        raise ActionRefused(
            f"{where} already holds this ledger: it is the same database, or a copy that is in "
            "use. For another schema of one database, give --to-schema."
        )
    if theirs.stage is not Stage.RESERVED:
        raise ActionRefused(
            f"{where} holds a copy of this ledger that was left behind by a move to "
            f"{theirs.other}. Delete that file or drop that schema first, or name another."
        )
    with reporting(target), target.engine.connect() as connection:
        if not schema.is_current(connection, target):
            raise ActionRefused(
                f"an older release began a move into {where}. Cancel that if it is under way, "
                "and delete that file or drop that schema, which holds no effect."
            )
    schema.migrate(source)
    return theirs.target_id


def _neighbours(source: Database, target: Database, connection: Connection) -> set[str]:
    """The schemas whose ledgers don't stand in the way: the source's, and those left by moves."""
    if isinstance(target, SQLite):
        return set()
    found = fence.fenced_schemas(connection, target)
    if not isinstance(source, SQLite):
        here = "extract(epoch FROM pg_postmaster_start_time()), current_database()"
        with reporting(source), source.engine.connect() as other:
            [(name, *place)] = source.execute(
                other,
                f"""SELECT nspname, {here} FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
                WHERE pg_class.oid = 'onceward_version'::regclass""",
            )
        if target.execute(connection, f"SELECT {here}") == [tuple(place)]:
            found.add(name)
    return found


def _fence(source: Database, target: Database, target_id: str) -> Fence:
    """Step 2."""
    hint = "A move needs the owner of its tables, and no open transaction that has written to them."
    with reporting(source, hint), source.writing(_LOCK) as (connection, now):
        if (found := fence.read(connection)) is None:
            found = Fence(Stage.COPYING, address(target), target_id, now)
            fence.put(connection, source, found)
            _require_idle(connection, now)  # Only now can no worker start, and no claim be made.
        if found.target_id != target_id:
            raise ActionRefused(found.refusal)
        return found


def _fill(source: Database, target: Database, ours: Fence, progress: Progress) -> int | None:
    """Steps 3 to 5."""
    total = copying.count(source)
    with reporting(target), ExitStack() as stack:
        with reporting(target, "Another `onceward move` may be writing to it."):
            connection, _ = stack.enter_context(target.writing([f"move to {ours.target_id}"]))
        if facts.get(connection, ours.arrival) is not None:
            return None  # Another command did it while this one waited.
        theirs = fence.read(connection)
        if not (theirs and theirs.stage is Stage.RESERVED and theirs.target_id == ours.target_id):
            raise ActionRefused(f"{address(target)} has been replaced.")
        fence.suspend(connection, target)
        copying.copy(source, connection, progress("Copying", total))
        try:
            copying.compare(source, connection, progress("Checking", total))
        except ActionRefused:
            _require_unbroken(_identify(source)[1], ours)
            raise
        fence.remove(connection, target)
        facts.put(connection, target, ours.arrival, address(source))
        _reach(source, ours, Stage.HANDED_OVER)
    return total


def _reach(source: Database, ours: Fence, stage: Stage) -> None:
    """Steps 4 and 6."""
    with reporting(source), source.writing(_LOCK) as (connection, _):
        found = _require_unbroken(fence.read(connection), ours)
        if found.stage is not Stage.MOVED:
            fence.put(connection, source, replace(found, stage=stage))
        elif stage is not Stage.MOVED:
            raise ActionRefused("another command has finished the move.")


def _require_unbroken(found: Fence | None, ours: Fence) -> Fence:
    """A fence that was lifted and put back may have let writes through, which the copy lacks."""
    if found is None or replace(found, stage=ours.stage) != ours:
        raise ActionRefused("the move was cancelled, so nothing was copied.")
    return found
