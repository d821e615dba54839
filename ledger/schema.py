"""Bringing a ledger to this release's schema, and holding effect types to their identities."""

import json
import logging
import threading
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from sqlalchemy import Connection, inspect
from sqlmodel import select

from onceward.core.errors import ConfigError, WrongLedger
from onceward.core.model.effects import EffectType
from onceward.ledger import job_runs, tables
from onceward.ledger.database import Database
from onceward.ledger.tables import TypeRow

log = logging.getLogger("onceward.ledger")

_MIGRATIONS = Path(__file__).parent / "migrations"
HEAD = max(each.name[1:5] for each in _MIGRATIONS.glob("versions/r*.py"))
LOCK = "schema"
# A running worker of any release notes the reconciler's time about twice in this long.
_IN_USE_WITHIN = 60.0
# Alembic keeps its context in a module, so a process can migrate only one ledger at a time.
_ALEMBIC = threading.Lock()


def revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("onceward_version"):
        return None
    return connection.exec_driver_sql("SELECT version_num FROM onceward_version").scalar()


def has_facts(connection: Connection) -> bool:
    """The first format had none."""
    return inspect(connection).has_table(tables.FactRow.__tablename__)


def migrate(
    database: Database,
    beside: Collection[str] = (),
    created: Callable[[Connection], None] = lambda _: None,
) -> bool:
    """Upgrade the schema if it is behind. Of several processes, one does it and the rest wait.

    `created` runs in the transaction that makes a new ledger.
    """
    with database.migrating():
        with database.engine.connect() as connection:
            if is_current(connection, database):
                return False
        # Alembic is slow to import and seldom needed.
        from alembic import command
        from alembic.config import Config

        with _ALEMBIC, database.writing([LOCK]) as (connection, _):
            if is_current(connection, database):
                return False
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
            if found := revision(connection):
                log.warning("upgrading the ledger from schema %s to %s", found, HEAD)
            else:
                database.make_room(connection, beside)
            command.upgrade(config, HEAD)
            if not found:
                created(connection)
            return True


def exists(database: Database) -> bool:
    if not database.exists():
        return False
    with database.engine.connect() as connection:
        return revision(connection) is not None


def require(database: Database) -> None:
    """For a command: refuse an address that holds no ledger, and one that it must not migrate."""
    if not exists(database):
        raise ConfigError(
            f"there is no ledger there: {database.label}. Check ONCEWARD_HOME, ONCEWARD_LEDGER, "
            "ONCEWARD_SCHEMA or --ledger. For a new installation, start a worker or run "
            "`onceward init`."
        )
    with database.engine.connect() as connection:
        if is_current(connection, database):
            return
        idle = database.now(connection) - job_runs.last_runs(connection).get(job_runs.RECONCILER, 0)
    if idle < _IN_USE_WITHIN:
        raise ConfigError(
            f"workers of an older release have just used the ledger {database.label}, and "
            "migrating it would stop them. Use their release's command, or stop them and then "
            "start a new worker, run `onceward init` or wait a minute."
        )


def is_current(connection: Connection, database: Database) -> bool:
    """False if the schema is behind."""
    refuse_newer(found := revision(connection), database)
    return found == HEAD


def refuse_newer(found: str | None, database: Database) -> None:
    if found is not None and found > HEAD:
        raise WrongLedger(
            f"the ledger {database.label} has schema {found}, from a newer release; this one "
            f"knows up to {HEAD}. Upgrade onceward. The ledger was not changed."
        )


def identities(connection: Connection) -> dict[str, tuple[str, ...]]:
    types = tables.load(connection, select(TypeRow))
    return {each.name: tuple(json.loads(each.identity)) for each in types}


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
            database.insert(connection, TypeRow, rows)
