"""The few things that differ between SQLite and PostgreSQL."""

import hashlib
import os
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import msgspec
from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.schema import CreateSchema

from onceward.core.errors import ConfigError, LedgerUnavailable, needs_extra
from onceward.ledger import mounts
from onceward.ledger.tables import Table

Rows = Sequence[dict[str, Any]]
Found = list[tuple[Any, ...]]

# Ids are hashes, so writes scatter. With rarer checkpoints a page is copied less often.
WAL_BYTES = 32 * 1024 * 1024
AT_ONCE = 2000
"""Rows or values in one statement, since both databases limit its parameters."""
OWN_SCHEMA = "onceward"
# Each schema that holds a ledger, and whether the search path leads there.
_LEDGERS = """
    SELECT nspname, pg_table_is_visible(pg_class.oid)
    FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE relname = 'onceward_version' ORDER BY nspname
"""


class Insert(NamedTuple):
    table: type[Table]
    rows: Rows
    on_conflict: str = ""


class Database(ABC):
    PARAMETER: ClassVar[str]
    JSON_ARRAY: ClassVar[str]
    engine: Engine
    schema: str | None = None
    epoch: object = ""
    """Changes when the database may have been replaced, as of the latest lock."""

    @contextmanager
    def writing(self, names: Iterable[str] = ()) -> Iterator[tuple[Connection, float]]:
        """A transaction that holds a lock on each name, and the time at which it got them."""
        with self.engine.begin() as connection:
            yield connection, self.lock(connection, names)

    @abstractmethod
    def lock(self, connection: Connection, names: Iterable[str]) -> float: ...

    def lock_more(self, connection: Connection, names: Iterable[str]) -> None:
        """Once in a transaction, after its first locks, so that nobody waits in a circle."""
        return

    def writers(self, connection: Connection) -> set[str]:
        """Transactions that have read a fact and may yet commit, although it has changed."""
        return set()

    def exists(self) -> bool:
        return True

    @abstractmethod
    def now(self, connection: Connection) -> float: ...

    @abstractmethod
    def write(self, connection: Connection, *inserts: Insert) -> int:
        """In as few statements as it allows. Returns how many rows the first has written."""

    def insert(
        self, connection: Connection, table: type[Table], rows: Rows, on_conflict: str = ""
    ) -> int:
        return self.write(connection, Insert(table, rows, on_conflict))

    def select(
        self, connection: Connection, query: str, wanted: Sequence[str] | Sequence[int]
    ) -> Found:
        """Run a query in which `{wanted}` stands for a membership test."""
        test = self.one_of("bigint" if wanted and isinstance(wanted[0], int) else "text")
        return self.execute(connection, query.format(wanted=test), json_text(wanted))

    @staticmethod
    @abstractmethod
    def one_of(kind: str) -> str:
        """A test for membership of a JSON array, which is a parameter."""

    @staticmethod
    @abstractmethod
    def rows_as_json(columns: str, source: str) -> str:
        """A subquery for an array of arrays. SQLite would round a float."""

    @staticmethod
    @abstractmethod
    def new_numbers(count: str) -> str:
        """A subquery for an array of at least so many numbers for new effects."""

    @abstractmethod
    def durability(self, connection: Connection) -> dict[str, tuple[str, bool]]:
        """The settings on which an acknowledged commit depends: each value, and if it is safe."""

    def execute(self, connection: Connection, sql: str, *parameters: object) -> Found:
        """Straight to the driver: SQLAlchemy's result objects cost more than this SQL does."""
        return self._execute(connection, sql, parameters)[0]

    def _execute(
        self, connection: Connection, sql: str, parameters: Sequence[object]
    ) -> tuple[Found, int]:
        driver: Any = connection.connection.driver_connection
        failure = self.engine.dialect.loaded_dbapi.Error
        try:
            cursor = driver.execute(sql, parameters)
            return cursor.fetchall() if cursor.description else [], cursor.rowcount
        except failure as error:
            if broken := getattr(driver, "closed", False):
                connection.invalidate(error)
            raise DBAPIError.instance(
                None, None, error, failure, connection_invalidated=broken
            ) from None

    def migrating(self) -> AbstractContextManager[object]:
        return nullcontext()

    def drop_old_pages(self) -> None:
        """Clear the files of what has been overwritten, where that is up to us."""
        return

    def make_room(self, connection: Connection, beside: Collection[str] = ()) -> None:
        """Before a new ledger is created. Those in the schemas `beside` are not in its way."""
        return

    def unavailable(self, error: Exception, hint: str = "") -> LedgerUnavailable:
        cause = error.orig if isinstance(error, DBAPIError) else error
        reason = next(iter(str(cause).splitlines()), type(cause).__name__)
        return LedgerUnavailable(
            f"the ledger {self.label} is unavailable: {reason}\n{hint}".strip()
        )

    @property
    def label(self) -> str:
        """The address without its credentials."""
        address = self.engine.url.set(query={}).render_as_string(hide_password=True)
        return f"{address} (schema {self.schema})" if self.schema else address


class SQLite(Database):
    PARAMETER, JSON_ARRAY = "?", "json_array"

    def __init__(self, url: URL, clock: Callable[[], float] = time.time) -> None:
        if url.database in (None, "", ":memory:"):
            raise ConfigError("the ledger must be a file, as in sqlite:///ledger.db")
        self.path = Path(url.database or "").expanduser()
        # Everything that shares the file shares the host, and so this clock.
        self._clock = clock
        self.engine = create_engine(
            url.set(database=str(self.path)),
            hide_parameters=True,
            pool_use_lifo=True,  # The connection that wrote last has the only valid page cache.
            connect_args={"isolation_level": None, "timeout": 10},
        )
        self._wal = f"{os.path.realpath(self.path)}-wal"
        event.listen(self.engine, "do_connect", lambda *_: mounts.require_local(self.path))
        event.listen(self.engine, "connect", self._configure)

    @staticmethod
    def _configure(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")  # On macOS a plain fsync is not durable.
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute("PRAGMA wal_autocheckpoint = 0")  # See `_checkpoint`.
        # A log that starts again is cut back to this, so a longer one needs a checkpoint.
        connection.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
        connection.execute("PRAGMA cache_size = -16000")

    @contextmanager
    def writing(self, names: Iterable[str] = ()) -> Iterator[tuple[Connection, float]]:
        with suppress(FileNotFoundError):
            if os.path.getsize(self._wal) > WAL_BYTES:
                self._checkpoint()
        with super().writing(names) as opened:
            yield opened

    def _checkpoint(self) -> None:
        """Under the write lock, which SQLite's automatic checkpoints do without.

        Before 3.51.3, a commit that resets the log while a checkpoint starts can be lost
        (sqlite.org/wal.html#walresetbug). A FULL checkpoint would wait for readers, and goes on
        without the lock if it can't get it.
        """
        with self.engine.connect() as holder, self.engine.connect() as other:
            self.lock(holder, ())
            self.execute(other, "PRAGMA wal_checkpoint(PASSIVE)")

    def drop_old_pages(self) -> None:
        self._checkpoint()
        with self.engine.connect() as connection:
            # The next commit starts the log again, and cuts it back to the limit.
            self.execute(connection, "PRAGMA journal_size_limit = 0")
            try:
                self.lock(connection, ())
                # A write that changes nothing. The application may share the file, and own this.
                version = connection.exec_driver_sql("PRAGMA user_version").scalar()
                self.execute(connection, f"PRAGMA user_version = {version}")
                connection.commit()
            finally:
                self.execute(connection, f"PRAGMA journal_size_limit = {WAL_BYTES}")

    def lock(self, connection: Connection, names: Iterable[str]) -> float:
        self.execute(connection, "BEGIN IMMEDIATE")
        return self._clock()

    def now(self, connection: Connection) -> float:
        return self._clock()

    def write(self, connection: Connection, *inserts: Insert) -> int:
        counts = [self._insert(connection, *each) for each in inserts]
        return counts[0]

    def _insert(self, connection: Connection, table: type[Table], rows: Rows, suffix: str) -> int:
        # Not executemany: that gives up the GIL for each row, and waits to get it back each time.
        count = 0
        for start in range(0, len(rows), AT_ONCE):
            some = rows[start : start + AT_ONCE]
            slots = ",".join([f"({','.join('?' * len(rows[0]))})"] * len(some))
            sql = f"INSERT INTO {table.__tablename__} ({','.join(rows[0])}) VALUES {slots} {suffix}"
            count += self._execute(connection, sql, [*chain(*map(dict.values, some))])[1]
        return count

    @staticmethod
    def one_of(kind: str) -> str:
        return "IN (SELECT value FROM json_each(?))"

    @staticmethod
    def rows_as_json(columns: str, source: str) -> str:
        return f"json((SELECT json_group_array(json_array({columns})) FROM {source}))"

    @staticmethod
    def new_numbers(count: str) -> str:
        # By itself, SQLite would use a tombstone's number again.
        return f"""json((
            WITH RECURSIVE taken(last) AS (SELECT max(
                (SELECT coalesce(max(number), 0) FROM onceward_effects),
                (SELECT coalesce(max(number), 0) FROM onceward_stubs)
            )), free(number) AS (
                SELECT last + 1 FROM taken UNION ALL SELECT number + 1 FROM free LIMIT {count}
            ) SELECT json_group_array(number) FROM free
        ))"""

    def durability(self, connection: Connection) -> dict[str, tuple[str, bool]]:
        mode = connection.exec_driver_sql("PRAGMA journal_mode").scalar_one()
        level = connection.exec_driver_sql("PRAGMA synchronous").scalar_one()
        return {
            "journal_mode": (mode, mode == "wal"),
            "synchronous": (("OFF", "NORMAL", "FULL", "EXTRA")[level], level >= 2),
        }

    def exists(self) -> bool:
        return self.path.exists()

    def migrating(self) -> AbstractContextManager[object]:
        # Switching a new file to WAL fails at once, without waiting, if another process is at it.
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(f"{self.path}.lock", timeout=60)


def copy_sqlite(source: Path, target: Path) -> None:
    """A consistent copy, even while either file is in use."""
    with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target)) as other:
        one.backup(other)


class PostgreSQL(Database):
    PARAMETER, JSON_ARRAY = "%s", "json_build_array"
    _CLOCK = "extract(epoch FROM clock_timestamp())::float8"
    # The server ends the transaction of a worker that freezes, so its locks don't stop the others.
    _LOCK = f"""
        SELECT {_CLOCK}, held,
            concat(pg_postmaster_start_time(), to_regclass('onceward_facts')::oid)
        FROM (
            SELECT count(pg_advisory_xact_lock(key::bigint)) AS held
            FROM json_array_elements_text(%s::json) AS key
            WHERE set_config('lock_timeout', '15s', true) IS NOT NULL
        ) AS locks
        WHERE set_config('idle_in_transaction_session_timeout', '5s', true) IS NOT NULL
            AND set_config('search_path',
                coalesce(quote_ident(%s), current_setting('search_path')), true) IS NOT NULL
            AND set_config('synchronous_commit', CASE current_setting('synchronous_commit')
                WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true) IS NOT NULL
    """

    def __init__(self, url: URL, schema: str | None = None) -> None:
        self.schema = schema
        # Once a ledger is found it is kept to, whatever other may appear.
        self._located = schema is not None
        patience = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10"}
        with needs_extra("postgres"):
            import_module("psycopg")
        self.engine = create_engine(
            url.set(drivername="postgresql+psycopg", query={**patience, **url.query}),
            hide_parameters=True,
            # Each statement must see what was committed before its locks were granted.
            isolation_level="READ COMMITTED",
            # Behind a pooler, a statement prepared on one server connection is met on another.
            connect_args={"prepare_threshold": None},
        )
        self._drops = 0
        event.listen(self.engine, "invalidate", self._dropped)
        event.listen(self.engine, "engine_connect", self._connected)
        self._locking = self.engine.execution_options(locking=True)

    def _dropped(self, *_: object) -> None:
        self._drops += 1

    def _connected(self, connection: Connection) -> None:
        if not connection.get_execution_options().get("locking"):  # The lock does it for those.
            self._find(connection)

    @contextmanager
    def writing(self, names: Iterable[str] = ()) -> Iterator[tuple[Connection, float]]:
        with self._locking.begin() as connection:
            yield connection, self.lock(connection, names)

    def _find(self, connection: Connection) -> None:
        if not self._located and (found := _by_default(self.execute(connection, _LEDGERS))):
            self.schema, self._located = found[0], True
        if self.schema:
            self._enter(connection, self.schema)

    def _enter(self, connection: Connection, schema: str) -> None:
        # For one transaction only, since a pooler may hand the connection to another program.
        self.execute(connection, "SELECT set_config('search_path', quote_ident(%s), true)", schema)

    def make_room(self, connection: Connection, beside: Collection[str] = ()) -> None:
        self.execute(connection, "SET LOCAL search_path TO DEFAULT")
        # A search path in the address chooses a place, as a schema setting does.
        chosen = self.schema or "search_path" in str(self.engine.url.query.get("options"))
        for other, on_path in self.execute(connection, _LEDGERS):
            if other not in beside and (on_path or other == OWN_SCHEMA or not chosen):
                where = "on the default search path" if on_path else f"in the schema {other}"
                raise ConfigError(
                    f"a ledger stands {where}, so no other is made in {self.label}: it would know "
                    f"of no effect. To use that one, set ONCEWARD_SCHEMA={other}, with a role that "
                    "has USAGE on that schema."
                )
        if self.schema or not chosen:
            self._create(connection, self.schema or OWN_SCHEMA)

    def _create(self, connection: Connection, schema: str) -> None:
        [(role, in_database, in_schema)] = self.execute(
            connection,
            """SELECT current_user, has_database_privilege(current_database(), 'CREATE'), (
                SELECT has_schema_privilege(oid, 'CREATE') AND has_schema_privilege(oid, 'USAGE')
                FROM pg_namespace WHERE nspname = %s)""",
            schema,
        )
        if not (in_database if in_schema is None else in_schema):
            cure = f'GRANT USAGE, CREATE ON SCHEMA "{schema}" TO "{role}"'
            if in_schema is None:
                cure = f'CREATE SCHEMA "{schema}" AUTHORIZATION "{role}"'
            raise ConfigError(
                f"the role {role} may not create the ledger in the schema {schema} of {self.label}."
                f" Have the database's owner run `{cure}`, or name another in ONCEWARD_SCHEMA."
            )
        if in_schema is None:
            connection.execute(CreateSchema(schema))
        self._enter(connection, schema)

    def lock(self, connection: Connection, names: Iterable[str]) -> float:
        # Everyone locks in the same order, so no two writers can deadlock.
        hashes = (hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
        keys = sorted({int.from_bytes(value, signed=True) for value in hashes})
        located = self._located
        [(now, _, server)] = self.execute(connection, self._LOCK, json_text(keys), self.schema)
        if not located:  # Only now, since whoever held the lock may have created it.
            self._find(connection)
        # Behind a pooler no connection need break when the server changes.
        self.epoch = (self._drops, server)
        return float(now)

    def lock_more(self, connection: Connection, names: Iterable[str]) -> None:
        self.lock(connection, names)

    def writers(self, connection: Connection) -> set[str]:
        query = """
            SELECT virtualtransaction FROM pg_locks GROUP BY 1
            HAVING bool_or(relation = 'onceward_facts'::regclass) AND bool_or(locktype = 'advisory')
        """
        return {name for (name,) in self.execute(connection, query)}

    def now(self, connection: Connection) -> float:
        now: float = connection.exec_driver_sql(f"SELECT {self._CLOCK}").scalar_one()
        return now

    def write(self, connection: Connection, *inserts: Insert) -> int:
        if not (given := [each for each in inserts if each.rows]):
            return 0
        first, *others = (
            f"INSERT INTO {table.__tablename__} ({','.join(rows[0])}) SELECT {','.join(rows[0])} "
            f"FROM json_populate_recordset(NULL::{table.__tablename__}, %s::json) {suffix}"
            for table, rows, suffix in given
        )
        beside = ", ".join(f"also_{number} AS ({sql})" for number, sql in enumerate(others))
        parameters = [json_text(each.rows) for each in (*given[1:], given[0])]
        sql = f"WITH {beside} {first}" if beside else first
        count = self._execute(connection, sql, parameters)[1]
        return count if inserts[0].rows else 0

    @staticmethod
    def one_of(kind: str) -> str:
        return f"= ANY(ARRAY(SELECT json_array_elements_text(%s::json)::{kind}))"

    @staticmethod
    def rows_as_json(columns: str, source: str) -> str:
        return f"(SELECT coalesce(json_agg(json_build_array({columns})), '[]') FROM {source})"

    @staticmethod
    def new_numbers(count: str) -> str:
        series = f"generate_series(1, {count})"
        return f"to_json(ARRAY(SELECT nextval('onceward_effects_number_seq') FROM {series}))"

    def durability(self, connection: Connection) -> dict[str, tuple[str, bool]]:
        self.lock(connection, ())  # As our commits have them.
        names = ("fsync", "synchronous_commit", "full_page_writes")
        shown = {name: connection.exec_driver_sql(f"SHOW {name}").scalar_one() for name in names}
        return {name: (value, value != "off") for name, value in shown.items()}


def _by_default(ledgers: Iterable[Sequence[Any]]) -> list[str | None]:
    """The schemas whose ledgers need no setting, best first. None stands for the search path."""
    found = {row[0]: row[1] for row in ledgers}
    return [*[None] * any(found.values()), *[OWN_SCHEMA] * (OWN_SCHEMA in found)]


def schema_seen(connection: Connection, given: str | None) -> str | None:
    """The ledger's schema, as an application's own connection must name it."""
    if connection.dialect.name == "sqlite":
        return None
    return _schema_named(given) or next(
        iter(_by_default(connection.exec_driver_sql(_LEDGERS))), None
    )


def _schema_named(given: str | None) -> str | None:
    name = (os.environ.get("ONCEWARD_SCHEMA", "") if given is None else given).strip()
    if len(name.encode()) > 63 or not name.isprintable():
        raise ConfigError("schema: must be a name of at most 63 bytes")
    return name or None


def database_at(address: str, schema: str | None = None) -> Database:
    try:
        url = make_url(address.strip())
    except (ArgumentError, ValueError):
        url = URL.create("unknown")
    match url.get_backend_name():
        case "sqlite":
            if schema:
                raise ConfigError("schema: is for PostgreSQL; a SQLite ledger is a file of its own")
            return SQLite(url)
        case "postgresql" | "postgres":
            if "@" in f"{url.host}{url.database}":  # Part of the password, which errors would show.
                raise ConfigError("the ledger's address has a second @; write it as %40")
            return PostgreSQL(url, _schema_named(schema))
        case _:
            raise ConfigError("the ledger's address must be sqlite:///FILE or postgresql://HOST/DB")


def json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()
