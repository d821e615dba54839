"""What keeps both ends of a move from being written: a fact, and triggers on every table.

The triggers stop whoever does not read the fact: an older release, an application's outbox, and
a transaction that had already begun.
"""

from enum import StrEnum

import msgspec
from sqlalchemy import Connection

from onceward.core.errors import WrongLedger
from onceward.ledger import facts
from onceward.ledger.database import Database
from onceward.ledger.tables import Table

FACT = "move"
REFUSAL = "this ledger takes no writes"
_NAME = "onceward_moved"
# With the version, so that no release migrates it.
_TABLES = (*Table.metadata.tables, "onceward_version")


class Stage(StrEnum):
    RESERVED = "reserved"
    """The target, which is empty until the one commit that both fills and unfences it."""
    COPYING = "copying"
    """The source. The target can't be live, so the move can be cancelled."""
    HANDED_OVER = "handed over"
    """The source. Only the target knows whether it is live."""
    MOVED = "moved"


class Fence(msgspec.Struct, frozen=True):
    stage: Stage
    other: str
    """The address of the move's other end, with no password."""
    target_id: str
    """Random, since the ledger's id is the same at both ends, and an address has many spellings."""
    since: float

    @property
    def arrival(self) -> str:
        """The fact that the target gets in the commit that makes it live."""
        return f"moved in {self.target_id} {self.since!r}"

    @property
    def refusal(self) -> str:
        match self.stage:
            case Stage.RESERVED:
                why = f"a move from {self.other} into it has not finished"
            case Stage.COPYING:
                why = (
                    f"it is being moved to {self.other}. If that has stopped, run `onceward move` "
                    "again, or `onceward move --cancel` to go on using this one"
                )
            case Stage.HANDED_OVER:
                why = f"it is being moved to {self.other}. Run `onceward move` again to finish"
            case Stage.MOVED:
                why = f"it was moved to {self.other}. Use that address"
        return f"{REFUSAL}: {why}."


def read(connection: Connection) -> Fence | None:
    return _decoded(facts.get(connection, FACT))


def refuse(fact: str | None) -> None:
    if found := _decoded(fact):
        raise WrongLedger(found.refusal)


def require_none(connection: Connection) -> None:
    refuse(facts.get(connection, FACT))


def _decoded(fact: str | None) -> Fence | None:
    return msgspec.json.decode(fact, type=Fence) if fact else None


def put(connection: Connection, database: Database, fence: Fence) -> None:
    """Waits for the transactions that have written, so that none commits after this one."""
    first = read(connection) is None
    suspend(connection, database)
    facts.put(connection, database, FACT, msgspec.json.encode(fence).decode())
    if connection.dialect.name == "sqlite":
        refusal = fence.refusal.replace("'", "''")
        for table in _TABLES:
            for verb in ("insert", "update", "delete"):
                connection.exec_driver_sql(
                    f"CREATE TRIGGER {_NAME}_{table}_{verb} BEFORE {verb} ON {table} "
                    f"BEGIN SELECT RAISE(ABORT, '{refusal}'); END"
                )
        return
    [(refusal,)] = database.execute(connection, "SELECT quote_literal(%s::text)", fence.refusal)
    function = _define(connection, database, f"RAISE EXCEPTION USING MESSAGE = {refusal}")
    for table in _TABLES if first else ():
        _run(
            connection,
            f"CREATE TRIGGER {_NAME} BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON {table} "
            f"FOR EACH STATEMENT EXECUTE FUNCTION {function}",
        )


def suspend(connection: Connection, database: Database) -> None:
    """Let this transaction write. It must `put` or `remove` the fence before it commits."""
    if connection.dialect.name == "sqlite":
        query = f"SELECT name FROM sqlite_master WHERE type = 'trigger' AND name GLOB '{_NAME}_*'"
        for (name,) in database.execute(connection, query):
            connection.exec_driver_sql(f"DROP TRIGGER {name}")
    else:  # Dropping the triggers would lock readers out.
        _define(connection, database, "RETURN NULL")


def remove(connection: Connection, database: Database) -> None:
    suspend(connection, database)
    facts.remove(connection, FACT)
    if connection.dialect.name != "sqlite":
        _run(connection, f"DROP FUNCTION {_function(connection, database)} CASCADE")


def fenced_schemas(connection: Connection, database: Database) -> set[str]:
    """In a PostgreSQL database. This needs no right to read them."""
    query = """
        SELECT nspname FROM pg_proc JOIN pg_namespace ON pg_namespace.oid = pronamespace
        WHERE proname = %s
    """
    return {name for (name,) in database.execute(connection, query, _NAME)}


def _function(connection: Connection, database: Database) -> str:
    """Beside the tables, whose schema need not be the first on the search path."""
    query = "SELECT relnamespace::regnamespace FROM pg_class WHERE oid = 'onceward_facts'::regclass"
    return f"{database.execute(connection, query)[0][0]}.{_NAME}()"


def _define(connection: Connection, database: Database, statement: str) -> str:
    function, body = _function(connection, database), f"BEGIN {statement}; END"
    [(body,)] = database.execute(connection, "SELECT quote_literal(%s::text)", body)
    _run(
        connection,
        f"CREATE OR REPLACE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql AS {body}",
    )
    return function


def _run(connection: Connection, statement: str) -> None:
    """A % in an address or in a schema's name is no placeholder."""
    connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
