"""The few things that differ between SQLite and PostgreSQL."""

import hashlib
import os
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.schema import CreateSchema

from onceward.core.errors import ConfigError

Rows = Sequence[dict[str, Any]]
Found = list[tuple[Any, ...]]


class Database(ABC):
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
    def insert(self, connection: Connection, table: Table, rows: Rows, suffix: str = "") -> Found:
        """Write many rows in one statement."""

    @abstractmethod
    def select(
        self, connection: Connection, query: str, wanted: Sequence[str] | Sequence[int]
    ) -> Found:
        """Run a query in which `{wanted}` stands for a membership test."""

    @abstractmethod
    def durability(self, connection: Connection) -> dict[str, tuple[str, bool]]:
        """The settings on which an acknowledged commit depends: each value, and if it is safe."""

    def execute(self, connection: Connection, sql: str, *parameters: object) -> Found:
        """Straight to the driver: SQLAlchemy's result objects cost more than this SQL does."""
        driver: Any = connection.connection.driver_connection
        failure = self.engine.dialect.loaded_dbapi.Error
        try:
            cursor = driver.execute(sql, parameters)
            return cursor.fetchall() if cursor.description else []
        except failure as error:
            if broken := getattr(driver, "closed", False):
                connection.invalidate(error)
            raise DBAPIError.instance(
                None, None, error, failure, connection_invalidated=broken
            ) from None

    def migrating(self) -> AbstractContextManager[object]:
        return nullcontext()

    def make_room(self, connection: Connection) -> None:
        """Before a new ledger is created."""
        return

    @property
    def label(self) -> str:
        """The address without its credentials."""
        address = self.engine.url.set(query={}).render_as_string(hide_password=True)
        return f"{address} (schema {self.schema})" if self.schema else address


class SQLite(Database):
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
        event.listen(self.engine, "connect", self._configure)

    @staticmethod
    def _configure(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")  # On macOS a plain fsync is not durable.
        connection.execute("PRAGMA secure_delete = ON")
        # Ids are hashes, so writes scatter. With rarer checkpoints a page is copied less often.
        connection.execute("PRAGMA wal_autocheckpoint = 8000")
        connection.execute("PRAGMA cache_size = -16000")

    def lock(self, connection: Connection, names: Iterable[str]) -> float:
        self.execute(connection, "BEGIN IMMEDIATE")
        return self._clock()

    def now(self, connection: Connection) -> float:
        return self._clock()

    def insert(self, connection: Connection, table: Table, rows: Rows, suffix: str = "") -> Found:
        # Not executemany: that gives up the GIL for each row, and waits to get it back each time.
        marks = ",".join([f"({','.join('?' * len(rows[0]))})"] * len(rows))
        return self.execute(
            connection,
            f"INSERT INTO {table.name} ({','.join(rows[0])}) VALUES {marks} {suffix}",
            *[value for row in rows for value in row.values()],
        )

    def select(
        self, connection: Connection, query: str, wanted: Sequence[str] | Sequence[int]
    ) -> Found:
        test = "IN (SELECT value FROM json_each(?))"
        return self.execute(connection, query.format(wanted=test), _json(wanted))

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
            AND set_config('synchronous_commit', CASE current_setting('synchronous_commit')
                WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true) IS NOT NULL
    """

    def __init__(self, url: URL, schema: str | None = None) -> None:
        self.schema = schema
        patience = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10"}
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
        if schema:
            event.listen(self.engine, "engine_connect", self._enter_schema)

    def _dropped(self, *_: object) -> None:
        self._drops += 1

    def _enter_schema(self, connection: Connection) -> None:
        # For one transaction only, since a pooler may hand the connection to another program.
        self.execute(
            connection, "SELECT set_config('search_path', quote_ident(%s), true)", self.schema
        )

    def make_room(self, connection: Connection) -> None:
        if not self.schema:
            return
        self.execute(connection, "SET LOCAL search_path TO DEFAULT")
        if self.execute(connection, "SELECT to_regclass('onceward_version')")[0][0]:
            raise ConfigError(
                f"a ledger stands on the default search path, so none is made in {self.label}: it "
                "would know of no effect. Move its tables there, or leave the schema unset."
            )
        if not self.execute(
            connection, "SELECT 1 FROM pg_namespace WHERE nspname = %s", self.schema
        ):
            connection.execute(CreateSchema(self.schema))
        self._enter_schema(connection)

    def lock(self, connection: Connection, names: Iterable[str]) -> float:
        # Everyone locks in the same order, so no two writers can deadlock.
        hashes = (hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
        keys = sorted({int.from_bytes(value, signed=True) for value in hashes})
        [(now, _, server)] = self.execute(connection, self._LOCK, _json(keys))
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

    def insert(self, connection: Connection, table: Table, rows: Rows, suffix: str = "") -> Found:
        columns = ",".join(rows[0])
        return self.execute(
            connection,
            f"INSERT INTO {table.name} ({columns}) SELECT {columns} "
            f"FROM json_populate_recordset(NULL::{table.name}, %s::json) {suffix}",
            _json(rows),
        )

    def select(
        self, connection: Connection, query: str, wanted: Sequence[str] | Sequence[int]
    ) -> Found:
        kind = "bigint" if wanted and isinstance(wanted[0], int) else "text"
        test = f"= ANY(ARRAY(SELECT json_array_elements_text(%s::json)::{kind}))"
        return self.execute(connection, query.format(wanted=test), _json(wanted))

    def durability(self, connection: Connection) -> dict[str, tuple[str, bool]]:
        self.lock(connection, ())  # As our commits have them.
        names = ("fsync", "synchronous_commit", "full_page_writes")
        shown = {name: connection.exec_driver_sql(f"SHOW {name}").scalar_one() for name in names}
        return {name: (value, value != "off") for name, value in shown.items()}


def schema_named(given: str | None) -> str | None:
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
            return PostgreSQL(url, schema_named(schema))
        case _:
            raise ConfigError("the ledger's address must be sqlite:///FILE or postgresql://HOST/DB")


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
