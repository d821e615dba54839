"""Bringing a ledger to this release's schema, and holding effect types to their identities."""

import json
import logging
import threading
from collections.abc import Iterable
from pathlib import Path

from sqlalchemy import Connection, inspect, select

from onceward.core.errors import ConfigError
from onceward.core.model.effects import EffectType
from onceward.ledger import tables
from onceward.ledger.database import Database

log = logging.getLogger("onceward.ledger")

HEAD = "0004"
# Alembic keeps its context in a module, so a process can migrate only one ledger at a time.
_ALEMBIC = threading.Lock()


def revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("onceward_version"):
        return None
    return connection.exec_driver_sql("SELECT version_num FROM onceward_version").scalar()


def migrate(database: Database) -> bool:
    """Upgrade the schema if it is behind. Of several processes, one does it and the rest wait."""
    with database.migrating():
        with database.engine.connect() as connection:
            if is_current(connection, database):
                return False
        # Alembic is slow to import and seldom needed.
        from alembic import command
        from alembic.config import Config

        with _ALEMBIC, database.writing(["schema"]) as (connection, now):
            if is_current(connection, database):
                return False
            config = Config(attributes={"connection": connection, "now": now})
            folder = str(Path(__file__).parent / "migrations")
            config.set_main_option("script_location", folder.replace("%", "%%"))
            if found := revision(connection):
                log.warning("upgrading the ledger from schema %s to %s", found, HEAD)
            else:
                database.make_room(connection)
            command.upgrade(config, HEAD)
            return True


def exists(database: Database) -> bool:
    if not database.exists():
        return False
    with database.engine.connect() as connection:
        return revision(connection) is not None


def require(database: Database) -> None:
    """Refuse an address that holds no ledger, or one from a newer release."""
    if database.exists():
        with database.engine.connect() as connection:
            is_current(connection, database)
            if found := revision(connection):
                database.engine.update_execution_options(without_stubs=found == "0001")
                return
    raise ConfigError(
        f"there is no ledger there: {database.label}. Check ONCEWARD_HOME, ONCEWARD_LEDGER, "
        "ONCEWARD_SCHEMA or --ledger. Only a worker, the service and `onceward init` create one."
    )


def is_current(connection: Connection, database: Database) -> bool:
    """False if the schema is behind. One that is ahead is refused."""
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
        elif known[declared.name] != declared.identified_by:
            raise ConfigError(
                f"{declared.name} is identified by ({', '.join(declared.identified_by)}) here, but "
                f"by ({', '.join(known[declared.name])}) in the ledger, so every old effect would "
                "look new. Restore those fields, or give the type a new name: an effect that "
                "resembles one under the old name then waits for a person."
            )
    return new


def register(database: Database, types: Iterable[EffectType]) -> None:
    with database.writing(["types"]) as (connection, _):
        if new := check_identities(connection, types):
            rows = [{"name": each.name, "identity": json.dumps(each.identified_by)} for each in new]
            database.insert(connection, tables.types, rows)
