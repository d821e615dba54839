"""A PostgreSQL schema of the ledger's own."""

import asyncio

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import Connection, inspect, text

from onceward import ConfigError, accept
from onceward.core.model.effects import type_of
from onceward.ledger import Ledger, facts, outbox, schema
from tests.adoption.shop import Charge, engine_for, metadata
from tests.ledger.test_ledger import request
from tests.support.command import onceward
from tests.upgrade.declared import fixtures
from tests.upgrade.test_ledgers import execute


@pytest.fixture
def url(postgres):
    return postgres.new_database()


@pytest.fixture
def database(url):
    engine = engine_for(url)
    yield engine
    engine.dispose()


def schemas(database):
    """Those that hold a ledger."""
    query = "SELECT schemaname FROM pg_tables WHERE tablename = 'onceward_version' ORDER BY 1"
    with database.connect() as connection:
        return connection.scalars(text(query)).all()


@pytest.mark.parametrize("named", [None, "other", "public"])
async def test_autogenerate_leaves_it_alone_in_its_own_schema(url, database, named):
    metadata.create_all(database)
    async with Ledger(url, named):
        with database.connect() as connection:
            proposed = compare_metadata(MigrationContext.configure(connection), metadata)
    assert bool(proposed) == (named == "public")
    assert schemas(database) == [named or "onceward"]


@pytest.mark.parametrize("folder", ["format-1", "format-2", None])
async def test_it_is_found_where_it_is_with_no_setting(url, database, tmp_path, folder):
    if folder:
        execute(url, (fixtures() / folder / "postgresql.sql").read_text(encoding="utf-8"))
        assert "committed" in onceward("list", "--ledger", url, cwd=tmp_path).stdout
    async with Ledger(url) as ledger:
        await ledger.open([type_of(Charge)])
        with database.begin() as connection:
            accept(connection, Charge(order_id="1"), scope="acme")
        assert await ledger.read(outbox.count) == 1
    onceward("pause", "--reason", "incident", "--ledger", url, cwd=tmp_path)
    assert schemas(database) == ["public" if folder else "onceward"]


@pytest.mark.parametrize(("first", "second"), [("ours", None), (None, "ours")])
async def test_a_missing_or_stray_setting_makes_no_second_ledger(url, database, first, second):
    async with Ledger(url, first):
        with pytest.raises(ConfigError, match=f"set ONCEWARD_SCHEMA={first or 'onceward'}"):
            await Ledger(url, second).open()
    assert len(schemas(database)) == 1


async def test_ledgers_that_start_together_are_one(url, database):
    ledgers = await asyncio.gather(*(Ledger(url).open() for _ in range(4)))
    assert len({await each.read(facts.ledger_id) for each in ledgers}) == 1
    assert schemas(database) == ["onceward"]
    for each in ledgers:
        await each.close()


async def test_a_process_keeps_to_its_ledger_when_an_older_release_makes_another(url):
    async with Ledger(url) as ledger:
        ours = await ledger.read(facts.ledger_id)
        execute(url, (fixtures() / "format-2/postgresql.sql").read_text(encoding="utf-8"))
        assert await ledger.read(facts.ledger_id) == ours


async def test_a_role_that_may_not_create_it_is_told_the_cure(url, database):
    role = url.rpartition("/")[2]
    execute(url, f"CREATE ROLE {role} LOGIN; GRANT CREATE ON SCHEMA public TO {role}")
    ledger = Ledger(url.replace("test@", f"{role}@"))
    with pytest.raises(ConfigError, match=f"the role {role} may not create") as refusal:
        await ledger.open()
    execute(url, str(refusal.value).split("`")[1])
    async with ledger:
        assert schemas(database) == ["onceward"]


async def test_an_application_needs_only_the_grants_that_the_manual_names(url):
    role = url.rpartition("/")[2]
    async with Ledger(url) as ledger:
        await ledger.register([type_of(Charge)])
        grants = [
            "USAGE ON SCHEMA onceward",
            "SELECT ON onceward.onceward_types, onceward.onceward_effects",
            "SELECT, INSERT ON onceward.onceward_inbox",
            "USAGE ON ALL SEQUENCES IN SCHEMA onceward",
        ]
        execute(
            url, f"CREATE ROLE {role} LOGIN;" + "".join(f"GRANT {it} TO {role};" for it in grants)
        )
        application = engine_for(url.replace("test@", f"{role}@"))
        with application.begin() as connection:
            accept(connection, Charge(order_id="1"), scope="acme")
        application.dispose()
        assert await ledger.read(outbox.count) == 1


async def test_a_commit_takes_no_more_statements_in_a_schema(postgres, monkeypatch):
    sent, original = [], psycopg.Cursor.execute

    def counted(cursor, query, *more, **options):
        sent.append(query)
        return original(cursor, query, *more, **options)

    monkeypatch.setattr(psycopg.Cursor, "execute", counted)
    on_the_path = f"{postgres.new_database()}?options=-csearch_path%3Dpublic"
    counts = []
    for where in ((on_the_path,), (postgres.new_database(),), (postgres.new_database(), "ours")):
        async with Ledger(*where) as ledger:
            await ledger.apply(*request(0))
            sent.clear()
            await ledger.apply(*request(1))
            counts.append(len(sent))
            # The oid of one of its tables, by which a restore in place is noticed.
            query = text("SELECT 'onceward_facts'::regclass::oid")
            oid = await ledger.read(Connection.scalar, query)
            assert ledger.database.epoch[1].endswith(str(oid))
    assert counts == [counts[0]] * 3


async def test_the_variable_names_it_for_workers_and_commands(url, database, monkeypatch, tmp_path):
    monkeypatch.setenv("ONCEWARD_SCHEMA", "ours")
    async with Ledger(url):
        onceward("list", "--ledger", url, cwd=tmp_path)
    assert inspect(database).get_table_names() == []
    assert "onceward_effects" in inspect(database).get_table_names("ours")


async def test_a_second_ledger_is_refused_and_the_first_can_be_moved(url, database):
    async with Ledger(url, "public"):
        pass
    moved = Ledger(url, "onceward")
    with pytest.raises(ConfigError, match="default search path"):
        await moved.open()
    assert "onceward" not in inspect(database).get_schema_names()

    with database.begin() as connection:
        connection.execute(text("CREATE SCHEMA onceward"))
        for table in inspect(connection).get_table_names():
            connection.execute(text(f"ALTER TABLE {table} SET SCHEMA onceward"))
    assert not await moved.run(schema.migrate)
    await moved.close()


async def test_a_new_connection_is_in_the_schema_too(url, database):
    async with Ledger(url, "onceward") as ledger:
        with database.connect() as connection:
            connection.execute(
                text(
                    "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
                    " WHERE datname = current_database() AND pid <> pg_backend_pid()"
                )
            )
        assert await ledger.read(schema.revision) == schema.HEAD


def test_sqlite_has_none(sqlite_url):
    with pytest.raises(ConfigError, match="for PostgreSQL"):
        Ledger(sqlite_url, "onceward")
