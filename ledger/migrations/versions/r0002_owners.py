"""Add what format 2 stores."""

import secrets

import sqlalchemy as sa
from alembic import op

from onceward.ledger.migrations.columns import NUMBER, key, required

revision = "0002"
down_revision = "0001"

_APPEND_ONLY = "ledger events are append-only"
_WITNESSES = """
    UPDATE onceward_effects SET witness = destination, witness_at = created_at WHERE number IN (
        SELECT number FROM (
            SELECT number, row_number() OVER (PARTITION BY destination ORDER BY number DESC) AS nth
            FROM onceward_effects WHERE state = 'SETTLED_COMMITTED'
        ) AS ranked WHERE nth <= 50
    ) AND record LIKE '%"reply"%'
"""
_ROUTES = """
    INSERT INTO onceward_facts
    SELECT DISTINCT 'used route ' || effect_type || '\n' || destination, '1'
    FROM (SELECT * FROM onceward_effects ORDER BY number DESC LIMIT 10000) AS newest
    WHERE destination <> '' AND state IS NOT NULL
"""


def upgrade() -> None:
    op.add_column("onceward_effects", sa.Column("visit_at", sa.Double))
    op.add_column("onceward_events", sa.Column("format", sa.Integer))
    # The reconciler's visit folds each open effect again, which shows those that have no owner.
    op.execute(
        "UPDATE onceward_effects SET visit_at = coalesce(check_at, 0), check_at = NULL "
        "WHERE check_at IS NOT NULL OR state IN ('PERSISTED', 'DISPATCHED', 'AMBIGUOUS')"
    )
    op.add_column("onceward_effects", sa.Column("witness", sa.Text))
    op.add_column("onceward_effects", sa.Column("witness_at", sa.Double))
    # A few for each destination are enough, and a large ledger is not rewritten.
    op.execute(_WITNESSES)
    for name, *columns in (("visit", "visit_at"), ("witness", "witness", "witness_at")):
        where = sa.text(f"{columns[0]} IS NOT NULL")
        table = "onceward_effects"
        op.create_index(
            f"{table}_{name}", table, columns, sqlite_where=where, postgresql_where=where
        )
    op.create_table(
        "onceward_inbox", key("number", NUMBER), *required(sa.Text, "effect_type", "request")
    )
    op.create_table(
        "onceward_spends",
        key("reference"),
        key("budget"),
        *required(sa.Text, "amount"),
        *required(sa.Double, "until"),
        *required(sa.Boolean, "counts"),
    )
    op.create_index("onceward_spends_budget", "onceward_spends", ["budget", "until"])
    op.create_table(
        "onceward_budgets",
        key("budget"),
        *required(sa.Text, "total"),
        sa.Column("frees_at", sa.Double),
    )
    op.create_index("onceward_budgets_frees", "onceward_budgets", ["frees_at"])
    op.create_table("onceward_tokens", key("name"), *required(sa.Text, "digest", "body"))
    op.create_index("onceward_tokens_digest", "onceward_tokens", ["digest"], unique=True)
    _make_room_for_stubs()
    op.create_table("onceward_facts", key("name"), *required(sa.Text, "value"))
    op.execute(f"INSERT INTO onceward_facts VALUES ('id', '{secrets.token_hex(8)}')")
    op.execute(_ROUTES)


def _make_room_for_stubs() -> None:
    """Events stay append-only, except that those of an effect with a stub may go."""
    op.create_table(
        "onceward_stubs",
        key("number", NUMBER),
        *required(sa.BigInteger, "short"),
        *required(sa.Text, "effect_type", "scope", "destination", "body"),
        *required(sa.Double, "created_at"),
        sa.Column("state", sa.Text),
    )
    op.create_index("onceward_stubs_short", "onceward_stubs", ["short"])
    op.execute(
        "CREATE INDEX onceward_stubs_state ON onceward_stubs (state, number) "
        "WHERE state IS NOT NULL"
    )
    whole = "NOT EXISTS (SELECT 1 FROM onceward_stubs WHERE number = OLD.effect)"
    trigger = (
        "CREATE TRIGGER onceward_events_no_delete BEFORE DELETE ON onceward_events FOR EACH ROW"
    )
    if op.get_bind().dialect.name == "sqlite":
        op.execute("DROP TRIGGER onceward_events_no_delete")
        op.execute(f"{trigger} WHEN {whole} BEGIN SELECT RAISE(ABORT, '{_APPEND_ONLY}'); END")
        return
    op.execute("DROP TRIGGER onceward_events_append_only ON onceward_events")
    op.execute(
        "CREATE TRIGGER onceward_events_append_only BEFORE UPDATE OR TRUNCATE "
        "ON onceward_events FOR EACH STATEMENT EXECUTE FUNCTION onceward_refuse()"
    )
    op.execute(
        "CREATE FUNCTION onceward_keep() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        f"IF {whole} THEN RAISE EXCEPTION '{_APPEND_ONLY}'; END IF; RETURN OLD; END $$"
    )
    op.execute(f"{trigger} EXECUTE FUNCTION onceward_keep()")
