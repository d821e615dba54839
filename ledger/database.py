"""The few things that differ between SQLite and PostgreSQL."""

import hashlib
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from onceward.core.errors import ConfigError

Rows = Sequence[dict[str, Any]]
Found = list[tuple[Any, ...]]


class Database(ABC):
    engine: Engine

    @contextmanager
    def writing(self, names: Iterable[str] = ()) -> Iterator[tuple[Connection, float]]:
        """A transaction that holds a lock on each name, and the time at which it got them."""
        with self.engine.begin() as connection:
            yield connection, self.lock(connection, names)

    @abstractmethod
    def lock(self, connection: Connection, names: Iterable[str]) -> float: ...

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

    @property
    def label(self) -> str:
        """The address without its credentials."""
        return self.engine.url.set(query={}).render_as_string(hide_password=True)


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

    def migrating(self) -> AbstractContextManager[object]:
        # Switching a new file to WAL fails at once, without waiting, if another process is at it.
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(f"{self.path}.lock", timeout=60)


class PostgreSQL(Database):
    _CLOCK = "extract(epoch FROM clock_timestamp())::float8"
    # The server ends the transaction of a worker that freezes, so its locks don't stop the others.
    _LOCK = f"""
        SELECT {_CLOCK}, held FROM (
            SELECT count(pg_advisory_xact_lock(key::bigint)) AS held
            FROM json_array_elements_text(%s::json) AS key
            WHERE set_config('lock_timeout', '15s', true) IS NOT NULL
        ) AS locks
        WHERE set_config('idle_in_transaction_session_timeout', '5s', true) IS NOT NULL
    """

    def __init__(self, url: URL) -> None:
        patience = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10"}
        self.engine = create_engine(
            url.set(drivername="postgresql+psycopg", query={**patience, **url.query}),
            hide_parameters=True,
            # Each statement must see what was committed before its locks were granted.
            isolation_level="READ COMMITTED",
        )

    def lock(self, connection: Connection, names: Iterable[str]) -> float:
        # Everyone locks in the same order, so no two writers can deadlock.
        hashes = (hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
        keys = sorted({int.from_bytes(value, signed=True) for value in hashes})
        now: float = self.execute(connection, self._LOCK, _json(keys))[0][0]
        return now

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
        names = ("fsync", "synchronous_commit", "full_page_writes")
        shown = {name: connection.exec_driver_sql(f"SHOW {name}").scalar_one() for name in names}
        return {name: (value, value != "off") for name, value in shown.items()}


def database_at(address: str) -> Database:
    try:
        url = make_url(address.strip())
    except (ArgumentError, ValueError):
        url = URL.create("unknown")
    match url.get_backend_name():
        case "sqlite":
            return SQLite(url)
        case "postgresql" | "postgres":
            if "@" in f"{url.host}{url.database}":  # Part of the password, which errors would show.
                raise ConfigError("the ledger's address has a second @; write it as %40")
            return PostgreSQL(url)
        case _:
            raise ConfigError("the ledger's address must be sqlite:///FILE or postgresql://HOST/DB")


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
