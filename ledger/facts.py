"""Single values that all processes must agree on."""

import json
import secrets
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, delete, select, text
from sqlmodel import col

from onceward.core.model.states import OPEN, State
from onceward.ledger import search
from onceward.ledger.database import Database
from onceward.ledger.tables import FactRow

_STARTING = text(
    "SELECT name, value FROM onceward_facts WHERE name LIKE :pattern "
    "ORDER BY value DESC LIMIT :most"
)
REPLACING = "ON CONFLICT (name) DO UPDATE SET value = excluded.value"


def get(connection: Connection, name: str) -> str | None:
    found: str | None = connection.scalar(
        select(col(FactRow.value)).where(col(FactRow.name) == name)
    )
    return found


def remove(connection: Connection, *names: str) -> None:
    connection.execute(delete(FactRow).where(col(FactRow.name).in_(names)))


def put(connection: Connection, database: Database, name: str, value: str) -> str:
    database.insert(connection, FactRow, [{"name": name, "value": value}], REPLACING)
    return value


def starting(connection: Connection, prefix: str, most: int = 10**9) -> dict[str, str]:
    """Those with the greatest values first."""
    return dict(connection.execute(_STARTING, {"pattern": f"{prefix}%", "most": most}).all())


def ledger_id(connection: Connection) -> str:
    return get(connection, "id") or ""


def write_and_delete(database: Database, size: int) -> None:
    """A real commit of about so many bytes, which leaves nothing behind."""
    name = f"probe {secrets.token_hex(8)}"
    with database.writing() as (connection, _):
        connection.exec_driver_sql("UPDATE onceward_effects SET version = version WHERE number = 0")
        put(connection, database, name, secrets.token_hex(size // 2))
        remove(connection, name)


def first_time(database: Database, name: str) -> float:
    """When this was first asked."""
    with database.writing([f"fact:{name}"]) as (connection, now):
        return float(get(connection, name) or put(connection, database, name, str(now)))


def note_guarded(database: Database, activities: Iterable[tuple[str, str]]) -> None:
    """By task queue and name."""
    rows = [{"name": f"guarded {queue}\n{name}", "value": ""} for queue, name in sorted(activities)]
    with database.writing() as (connection, _):
        database.insert(connection, FactRow, rows, "ON CONFLICT DO NOTHING")


def guarded(connection: Connection, task_queue: str, activity: str) -> bool:
    return get(connection, f"guarded {task_queue}\n{activity}") is not None


def note_result(database: Database, effect_type: str, schema: dict[str, Any] | None) -> None:
    with database.writing() as (connection, _):
        put(connection, database, f"result of {effect_type}", json.dumps(schema))


def result_schema(connection: Connection, effect_type: str) -> dict[str, Any] | None:
    """The JSON Schema of what a guarded activity returns. None if it returns nothing."""
    found: dict[str, Any] | None = json.loads(get(connection, f"result of {effect_type}") or "null")
    return found


def sole_scope(database: Database, destination: str, account: str, scope: str) -> str:
    """The one scope that an account serves. One with no live effect, such as a typo, gives way."""
    name = f"scope of {destination} {account}"
    with database.writing([f"fact:{name}"]) as (connection, _):
        holder = get(connection, name)
        live = (
            search.Filter(state=it, scope=holder, destination=destination)
            for it in (*OPEN, State.SETTLED_COMMITTED)
        )
        if holder and any(search.count(connection, wanted, 1) for wanted in live):
            return holder
        return put(connection, database, name, scope)
