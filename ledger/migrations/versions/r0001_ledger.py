"""Create the ledger."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_REFUSAL = "ledger events are append-only"


def _key(name: str, kind: Any = sa.Text) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True)


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def upgrade() -> None:
    _effects()
    _events()
    op.create_table(
        "onceward_payloads",
        _key("effect", sa.BigInteger),
        _key("digest"),
        *_required(sa.Text, "body"),
    )
    op.create_table(
        "onceward_keys", _key("value"), _key("effect", sa.BigInteger), sqlite_with_rowid=False
    )
    op.create_table(
        "onceward_controls",
        _key("number", _NUMBER),
        *_required(sa.Text, "kind", "target", "name", "placed_by", "placed_reason"),
        *_required(sa.Double, "placed_at"),
        *_optional(sa.Double, "lifted_at"),
        *_optional(sa.Text, "lifted_by", "lifted_reason"),
    )
    op.create_index("onceward_controls_target", "onceward_controls", ["target", "name"])
    op.create_table(
        "onceward_sends",
        _key("number", _NUMBER),
        *_required(sa.Text, "effect_type"),
        *_required(sa.Double, "at"),
    )
    op.create_index("onceward_sends_type", "onceward_sends", ["effect_type", "at"])
    op.create_table(
        "onceward_waiters", _key("effect_id"), _key("workflow_id"), *_required(sa.Boolean, "asleep")
    )
    op.create_table("onceward_types", _key("name"), *_required(sa.Text, "identity"))
    op.create_table("onceward_marks", _key("name"), *_required(sa.Double, "at"))


def _effects() -> None:
    table = "onceward_effects"
    op.create_table(
        table,
        _key("number", _NUMBER),
        *_required(sa.Text, "effect_id", "effect_type", "scope", "destination"),
        *_required(sa.Integer, "version"),
        *_optional(sa.Text, "state", "attention"),
        *_required(sa.Double, "created_at"),
        *_optional(sa.Double, "check_at"),
        *_required(sa.Text, "record"),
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
        _key("effect", sa.BigInteger),
        _key("version", sa.Integer),
        *_required(sa.Double, "at"),
        *_optional(sa.Text, "state"),
        *_required(sa.Text, "body"),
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
