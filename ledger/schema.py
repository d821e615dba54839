"""Bringing a ledger to this release's schema, and holding effect types to their identities."""

import json
from collections.abc import Iterable
from pathlib import Path

from sqlalchemy import Connection, inspect, select

from onceward.core.effects import EffectType
from onceward.core.errors import ConfigError
from onceward.ledger import tables
from onceward.ledger.database import Database

HEAD = "0001"


def revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("onceward_version"):
        return None
    return connection.exec_driver_sql("SELECT version_num FROM onceward_version").scalar()


def migrate(database: Database) -> bool:
    """Upgrade the schema if it is behind. Of several processes, one does it and the rest wait."""
    with database.migrating():
        with database.engine.connect() as connection:
            if _current(database, connection):
                return False
        # Alembic is slow to import and seldom needed.
        from alembic import command
        from alembic.config import Config

        with database.writing(["schema"]) as (connection, _):
            if _current(database, connection):
                return False
            config = Config(attributes={"connection": connection})
            folder = str(Path(__file__).parent / "migrations")
            config.set_main_option("script_location", folder.replace("%", "%%"))
            command.upgrade(config, HEAD)
            return True


def _current(database: Database, connection: Connection) -> bool:
    found = revision(connection)
    if found is not None and found > HEAD:
        raise ConfigError(
            f"the ledger {database.label} has schema {found}, from a newer release; this one "
            f"knows up to {HEAD}. Upgrade onceward. The ledger was not changed."
        )
    return found == HEAD


def identities(connection: Connection) -> dict[str, tuple[str, ...]]:
    rows = connection.execute(select(tables.types.c.name, tables.types.c.identity))
    return {name: tuple(json.loads(identity)) for name, identity in rows}


def check_identities(connection: Connection, types: Iterable[EffectType]) -> list[EffectType]:
    """Refuse a type whose identity fields changed, and return those that are new."""
    known, new = identities(connection), []
    for declared in types:
        if declared.name not in known:
            new.append(declared)
        elif known[declared.name] != declared.identity:
            raise ConfigError(
                f"{declared.name} is identified by ({', '.join(declared.identity)}) here, but by "
                f"({', '.join(known[declared.name])}) in the ledger, so every old effect would "
                "look new. Restore those fields, or give the type a new name."
            )
    return new


def register(database: Database, types: Iterable[EffectType]) -> None:
    with database.writing(["types"]) as (connection, _):
        if new := check_identities(connection, types):
            rows = [{"name": each.name, "identity": json.dumps(each.identity)} for each in new]
            database.insert(connection, tables.types, rows)
