"""Create the ledger."""

import sqlalchemy as sa
from alembic import op

from onceward.ledger.migrations.columns import NUMBER, key, optional, required

revision = "0001"
down_revision = None

_REFUSAL = "ledger events are append-only"


def upgrade() -> None:
    _effects()
    _events()
    op.create_table(
        "onceward_payloads",
        key("effect", sa.BigInteger),
        key("digest"),
        *required(sa.Text, "body"),
    )
    op.create_table(
        "onceward_keys", key("value"), key("effect", sa.BigInteger), sqlite_with_rowid=False
    )
    op.create_table(
        "onceward_controls",
        key("number", NUMBER),
        *required(sa.Text, "kind", "target", "name", "placed_by", "placed_reason"),
        *required(sa.Double, "placed_at"),
        *optional(sa.Double, "lifted_at"),
        *optional(sa.Text, "lifted_by", "lifted_reason"),
    )
    op.create_index("onceward_controls_target", "onceward_controls", ["target", "name"])
    op.create_table(
        "onceward_sends",
        key("number", NUMBER),
        *required(sa.Text, "effect_type"),
        *required(sa.Double, "at"),
    )
    op.create_index("onceward_sends_type", "onceward_sends", ["effect_type", "at"])
    op.create_table(
        "onceward_waiters", key("effect_id"), key("workflow_id"), *required(sa.Boolean, "asleep")
    )
    op.create_table("onceward_types", key("name"), *required(sa.Text, "identity"))
    op.create_table("onceward_marks", key("name"), *required(sa.Double, "at"))


def _effects() -> None:
    table = "onceward_effects"
    op.create_table(
        table,
        key("number", NUMBER),
        *required(sa.Text, "effect_id", "effect_type", "scope", "destination"),
        *required(sa.Integer, "version"),
        *optional(sa.Text, "state", "attention"),
        *required(sa.Double, "created_at"),
        *optional(sa.Double, "check_at"),
        *required(sa.Text, "record"),
        sa.CheckConstraint("version > 0", name="onceward_effects_have_events"),
    )
    op.create_index(f"{table}_id", table, ["effect_id"], unique=True)
    for column in ("state", "effect_type", "scope", "destination"):
        op.create_index(f"{table}_{column.removeprefix('effect_')}", table, [column, "number"])
    for name, columns in (("attention", ["attention", "number"]), ("due", ["check_at"])):
        where = sa.text(f"{columns[0]} IS NOT NULL")
        op.create_index(
            f"{table}_{name}", table, columns, sqlite_where=where, postgresql_where=where
        )


def _events() -> None:
    op.create_table(
        "onceward_events",
        key("effect", sa.BigInteger),
        key("version", sa.Integer),
        *required(sa.Double, "at"),
        *optional(sa.Text, "state"),
        *required(sa.Text, "body"),
    )
    if op.get_bind().dialect.name == "sqlite":
        for verb in ("update", "delete"):
            op.execute(
                f"CREATE TRIGGER onceward_events_no_{verb} BEFORE {verb} ON onceward_events "
                f"BEGIN SELECT RAISE(ABORT, '{_REFUSAL}'); END"
            )
        return
    op.execute(
        "CREATE FUNCTION onceward_refuse() RETURNS trigger LANGUAGE plpgsql AS "
        f"$$ BEGIN RAISE EXCEPTION '{_REFUSAL}'; END $$"
    )
    op.execute(
        "CREATE TRIGGER onceward_events_append_only BEFORE UPDATE OR DELETE OR TRUNCATE "
        "ON onceward_events FOR EACH STATEMENT EXECUTE FUNCTION onceward_refuse()"
    )
