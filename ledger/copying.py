"""Copying every row of a ledger, and comparing two ledgers, in constant memory."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, zip_longest
from typing import Any

from sqlalchemy import Connection, Text, func, inspect, select
from sqlalchemy import Table as SQLTable
from sqlalchemy.exc import SQLAlchemyError

from onceward.core.errors import ActionRefused
from onceward.ledger.database import Database
from onceward.ledger.tables import EffectRow, Table, TombstoneRow

Page = Sequence[Sequence[Any]]
Advance = Callable[[int], None]
# A row may hold a result of 2 MiB.
PAGE = 200
# A role's settings could round floats alike in the copy and in its check, or cut a long read short.
_SETTINGS = """
    SELECT set_config('extra_float_digits', '3', true), set_config('statement_timeout', '0', true),
        set_config('idle_in_transaction_session_timeout', '10min', true)
"""


@contextmanager
def reporting(database: Database, hint: str = "") -> Iterator[None]:
    """Say which of the two databases failed."""
    try:
        yield
    except (SQLAlchemyError, OSError, database.engine.dialect.loaded_dbapi.Error) as error:
        raise database.unavailable(error, hint) from None
    except UnicodeEncodeError as error:
        raise ActionRefused(
            f"the encoding of {database.label}, {error.encoding}, can't hold the ledger's text. "
            "Create the database with ENCODING 'UTF8'."
        ) from None


def count(source: Database) -> int:
    return sum(
        row[0]
        for name in Table.metadata.tables
        for page in _read(source, f"SELECT count(*) FROM {name}")
        for row in page
    )


def copy(source: Database, target: Connection, advance: Advance) -> None:
    """Within the target's transaction, in place of whatever its migrations have put there."""
    _prepare(target)
    for table in Table.metadata.sorted_tables:
        target.execute(table.delete())
        with closing(_read(source, f"SELECT {_columns(table)} FROM {table.name}")) as pages:
            for page in pages:
                _write(target, table, page)
                advance(len(page))
    if target.dialect.name != "sqlite":
        for table in Table.metadata.sorted_tables:
            _advance_sequence(target, table)
            target.exec_driver_sql(f"ANALYZE {table.name}")


def _columns(table: SQLTable) -> str:
    return ", ".join(f'"{column.name}"' for column in table.columns)


def _write(target: Connection, table: SQLTable, page: Page) -> None:
    driver: Any = target.connection.driver_connection
    into = f"{table.name} ({_columns(table)})"
    if target.dialect.name == "sqlite":
        driver.executemany(f"INSERT INTO {into} VALUES ({','.join('?' * len(page[0]))})", page)
        return
    # One for each page, since libpq would buffer whatever the server is slow to take.
    with driver.cursor() as cursor, cursor.copy(f"COPY {into} FROM STDIN") as stream:
        for row in page:
            if any(type(value) is str and "\x00" in value for value in row):
                key = [it for it, of in zip(row, table.columns, strict=True) if of.primary_key]
                raise ActionRefused(
                    f"the row {key} of {table.name} has a NUL character, which PostgreSQL can't "
                    "hold. Mend or delete that row while no move is under way."
                )
            stream.write_row(row)


def _advance_sequence(target: Connection, table: SQLTable) -> None:
    if (column := table.autoincrement_column) is None:
        return
    numbers = [column]
    if table.name == EffectRow.__tablename__:  # A tombstone takes its number back when it returns.
        numbers.append(Table.metadata.tables[TombstoneRow.__tablename__].c.number)
    if highest := max(target.scalar(select(func.max(it))) or 0 for it in numbers):
        sequence = func.pg_get_serial_sequence(table.name, column.name)
        target.execute(select(func.setval(sequence, highest)))


def compare(source: Database, target: Connection, advance: Advance) -> None:
    """By the tables and columns that the target has, and not by those that `copy` knows of."""
    catalog = inspect(target)
    for name in (it for it in catalog.get_table_names() if it.startswith("onceward_")):
        types = {it["name"]: it["type"] for it in catalog.get_columns(name)}
        key = catalog.get_pk_constraint(name)["constrained_columns"]
        columns = ", ".join(f'"{it}"' for it in [*key, *(it for it in types if it not in key)])
        queries = []
        for dialect in (source.engine.dialect, target.dialect):
            # By bytes, as SQLite sorts. Each PostgreSQL database has a collation of its own.
            by_bytes = "" if dialect.name == "sqlite" else ' COLLATE "C"'
            order = (f'"{it}"' + by_bytes * isinstance(types[it], Text) for it in key)
            queries.append(f"SELECT {columns} FROM {name} ORDER BY {', '.join(order)}")
        with closing(_read(source, queries[0])) as old, closing(_pages(target, queries[1])) as new:
            pairs = zip_longest(chain.from_iterable(old), chain.from_iterable(new), fillvalue=())
            seen = 0
            for seen, (ours, theirs) in enumerate(pairs, 1):
                if ours != theirs:
                    where = [*(ours or theirs)[: len(key)]]
                    raise ActionRefused(f"the copy differs at the row {where} of {name}.")
                if seen % PAGE == 0:
                    advance(PAGE)
            advance(seen % PAGE)


def _read(source: Database, query: str) -> Generator[Page, None, None]:
    with reporting(source), source.engine.connect() as connection:
        _prepare(connection)
        yield from _pages(connection, query)


def _pages(connection: Connection, query: str) -> Generator[Page, None, None]:
    with connection.exec_driver_sql(query, execution_options={"yield_per": PAGE}) as result:
        for page in result.partitions(PAGE):
            yield [tuple(row) for row in page]


def _prepare(connection: Connection) -> None:
    if connection.dialect.name != "sqlite":
        connection.exec_driver_sql(_SETTINGS)
