"""For the benchmark: measuring a ledger, and growing one by copying its first three effects."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Pool, event, text

from onceward.ledger.database import Database

_NUMBERS = (
    "WITH RECURSIVE numbers(n) AS (SELECT {} UNION ALL SELECT n + 1 FROM numbers WHERE n < {})"
)


def copy(database: Database, first: int, last: int) -> None:
    """The n-th is named "aged-n", where its model is named "aged-0"."""

    def renamed(column: str) -> str:
        for old, new in (
            ("model.effect_id", "twin.id"),
            ("substr(model.effect_id, 1, 32)", "substr(twin.id, 1, 32)"),
            ("'aged-0'", "'aged-' || twin.n"),
        ):
            column = f"replace({column}, {old}, {new})"
        return column

    # PostgreSQL leaves gaps between the numbers of effects.
    with database.engine.connect() as connection:
        one, two, usual = connection.scalars(
            text("SELECT number FROM onceward_effects ORDER BY number LIMIT 3")
        )
        gap = connection.scalar(text("SELECT max(number) FROM onceward_effects")) + 1 - first
    sqlite = database.engine.dialect.name == "sqlite"
    random_id = "lower(hex(randomblob(32)))" if sqlite else "md5('a' || n) || md5('b' || n)"
    twins = "twin JOIN onceward_effects model ON model.number = twin.model"
    statements = (
        "PRAGMA cache_size = -1000000"
        if sqlite
        else f"SELECT setval('onceward_effects_number_seq', {last + gap})",
        f"""CREATE TEMP TABLE twin AS {_NUMBERS.format(first, last)}
        SELECT n, n + {gap} AS number, {random_id} AS id,
            CASE n % 200 WHEN 0 THEN {one} WHEN 1 THEN {two} ELSE {usual} END AS model
        FROM numbers""",
        f"""INSERT INTO onceward_effects (number, effect_id, version, effect_type, scope,
            destination, state, attention, created_at, witness, witness_at, record)
        SELECT twin.number, twin.id, version, effect_type, scope, destination, state, attention,
            created_at, witness, witness_at, {renamed("record")} FROM {twins} ORDER BY twin.n""",
        f"""INSERT INTO onceward_events (effect, version, at, state, body)
        SELECT twin.number, e.version, e.at, e.state, {renamed("e.body")}
        FROM {twins} JOIN onceward_events e ON e.effect = twin.model ORDER BY 1, 2""",
        f"""INSERT INTO onceward_payloads (effect, digest, body)
        SELECT twin.number, p.digest, {renamed("p.body")}
        FROM {twins} JOIN onceward_payloads p ON p.effect = twin.model ORDER BY 1""",
        """INSERT INTO onceward_keys (value, effect) SELECT 'aged-' || n, number FROM twin
        UNION ALL SELECT 'C-' || (n % 50000), number FROM twin
        UNION ALL SELECT 'alike aged-' || n || ' ' || substr(id, 1, 16), number FROM twin
        UNION ALL SELECT 'obj_' || id, number FROM twin""",
        "DROP TABLE twin",
    )
    _run(database, *statements)


def spend(database: Database, count: int) -> None:
    """Make the one budget that has been used hold this many more effects, each of no amount."""
    _run(
        database,
        f"""{_NUMBERS.format(1, count)}
        INSERT INTO onceward_spends (reference, budget, amount, until, counts)
        SELECT 'ow_aged_' || n, budget, '0', frees_at, true FROM numbers, onceward_budgets""",
    )


def settle(database: Database) -> None:
    """As a ledger that grew slowly would be, with no upkeep left to compete with what is timed."""
    if database.engine.dialect.name != "sqlite":
        with database.engine.execution_options(
            isolation_level="AUTOCOMMIT"
        ).connect() as connection:
            for statement in ("VACUUM ANALYZE", "CHECKPOINT"):
                connection.execute(text(statement))


def bytes_in_use(database: Database) -> int:
    """Of a SQLite ledger, with its indexes. Pages that are free for new effects are left out."""
    with database.engine.connect() as connection:
        size, pages, free = (
            int(connection.execute(text(f"PRAGMA {name}")).scalar_one())
            for name in ("page_size", "page_count", "freelist_count")
        )
    return size * (pages - free)


@contextmanager
def sqlite_statements() -> Iterator[list[str]]:
    """Those that SQLite runs on the connections that are opened meanwhile."""
    run: list[str] = []

    def trace(connection: object, _: object) -> None:
        if isinstance(connection, sqlite3.Connection):
            connection.set_trace_callback(run.append)

    event.listen(Pool, "connect", trace)
    try:
        yield run
    finally:
        event.remove(Pool, "connect", trace)


def _run(database: Database, *statements: str) -> None:
    with database.writing() as (connection, _):
        for statement in statements:
            connection.execute(text(statement))
