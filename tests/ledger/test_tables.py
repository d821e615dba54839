"""The table classes, against the migrations and against an application's own."""

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine, inspect
from sqlmodel import Field, Session, SQLModel, select

from onceward.core.model.controls import ControlKind, Target
from onceward.ledger import Ledger, controls, tables
from tests.support.pad import ANA
from tests.upgrade.declared import fixtures
from tests.upgrade.test_ledgers import execute


def differences(connection):
    options = {"version_table": "onceward_version", "compare_type": True}
    found = compare_metadata(
        MigrationContext.configure(connection, opts=options), tables.Table.metadata
    )
    # Alembic compares neither primary keys nor the conditions of indexes.
    built, where = inspect(connection), f"{connection.dialect.name}_where"
    for name, table in tables.Table.metadata.tables.items():
        if built.get_pk_constraint(name)["constrained_columns"] != table.primary_key.columns.keys():
            found.append(f"the primary key of {name}")
        partial = {
            it["name"] for it in built.get_indexes(name) if where in it.get("dialect_options", ())
        }
        if partial != {it.name for it in table.indexes if it.dialect_kwargs[where] is not None}:
            found.append(f"the partial indexes of {name}")
    return found


@pytest.mark.parametrize("release", [None, "format-1", "format-2"])
async def test_the_classes_equal_what_the_migrations_build(ledger_url, release):
    if release:
        dump = fixtures() / release / f"{ledger_url.partition(':')[0]}.sql"
        execute(ledger_url, dump.read_text(encoding="utf-8"))
    async with Ledger(ledger_url) as ledger:
        assert await ledger.read(differences) == []
        execute(ledger_url, "ALTER TABLE onceward_sends ADD COLUMN surplus TEXT")
        assert [kind for kind, *_ in await ledger.read(differences)] == ["remove_column"]


async def test_an_applications_tables_and_ours_do_not_see_each_other(sqlite_url, tmp_path):
    class ControlRow(SQLModel, table=True):  # The name of one of ours.
        id: int = Field(primary_key=True)

    async with Ledger(sqlite_url) as ledger:
        await ledger.run(controls.place, ControlKind.PAUSE, Target.ALL, "", ANA)
        assert len(await ledger.read(controls.in_force)) == 1
        ours = await ledger.read(lambda connection: inspect(connection).get_table_names())
    assert all(name.startswith("onceward_") for name in [*ours, *tables.Table.metadata.tables])

    theirs = create_engine(f"sqlite:///{tmp_path}/application.db")
    SQLModel.metadata.create_all(theirs)
    with Session(theirs) as session:
        session.add(ControlRow(id=7))
        assert session.exec(select(ControlRow)).one().id == 7
    assert "controlrow" in (names := inspect(theirs).get_table_names())
    assert not any(name.startswith("onceward_") for name in names)
    theirs.dispose()
