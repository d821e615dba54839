"""The schema. Times are seconds since the epoch by the database's clock."""

import math
from typing import Any

import sqlalchemy as sa
from sqlalchemy import BigInteger, Column, Double, Index, Integer, Text

metadata = sa.MetaData()

# SQLite numbers rows by itself only for a column of exactly this type.
NUMBER = BigInteger().with_variant(Integer(), "sqlite")


def key(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, primary_key=True)


def required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def _partial(name: str, *columns: str) -> Index:
    where = sa.text(f"{columns[0]} IS NOT NULL")
    return Index(name, *columns, sqlite_where=where, postgresql_where=where)


def _table(name: str, *parts: Any) -> sa.Table:
    return sa.Table(f"onceward_{name}", metadata, *parts)


effects = _table(
    "effects",
    # Other tables point here, not at the id: a rising key keeps their writes on the same pages.
    key("number", NUMBER),
    *required(Text, "effect_id", "effect_type", "scope", "destination", "record"),
    *required(Integer, "version"),
    *required(Double, "created_at"),
    *optional(Text, "state", "attention"),
    # When the reconciler next visits. Only processes of format 1 use `check_at`.
    *optional(Double, "visit_at", "check_at"),
    # Where an effect that a probe must be able to find was sent, and when its receipt came.
    *optional(Text, "witness"),
    *optional(Double, "witness_at"),
    Index("onceward_effects_id", "effect_id", unique=True),
    Index("onceward_effects_state", "state", "number"),
    Index("onceward_effects_type", "effect_type", "number"),
    Index("onceward_effects_scope", "scope", "number"),
    Index("onceward_effects_destination", "destination", "number"),
    _partial("onceward_effects_attention", "attention", "number"),
    _partial("onceward_effects_visit", "visit_at"),
    _partial("onceward_effects_witness", "witness", "witness_at"),
    _partial("onceward_effects_due", "check_at"),
)
"""A cache of the fold of each effect's events, with the columns that searches need."""

events = _table(
    "events",
    key("effect", BigInteger),
    key("version", Integer),
    *required(Double, "at"),
    *required(Text, "body"),
    *optional(Text, "state"),
    *optional(Integer, "format"),
)
"""Append-only, by trigger. Its key stops two writers from extending the same version."""

payloads = _table("payloads", key("effect", BigInteger), key("digest"), *required(Text, "body"))
"""Fields and results, apart from the events so that they can be erased."""

keys = _table("keys", key("value"), key("effect", BigInteger))
"""The business ids and destination ids by which an effect can be found."""
WORKFLOW = "workflow "
"""Begins a key that is the id of a workflow which has asked for the effect."""
OURS = "onceward "
"""Begins the keys that are not for people."""
FOUND = OURS + "found "
"""Begins a key that is the id of an object by which a probe has committed the effect."""
CLAIMED, LATE = OURS + "claimed ", 60.0


def claimed(at: float) -> str:
    """The key of a claim that came `LATE` after its effect, whose number would not show it."""
    return f"{CLAIMED}{math.ceil(at):012}"


controls = _table(
    "controls",
    key("number", NUMBER),
    *required(Text, "kind", "target", "name", "placed_by", "placed_reason"),
    *required(Double, "placed_at"),
    *optional(Double, "lifted_at"),
    *optional(Text, "lifted_by", "lifted_reason"),
    Index("onceward_controls_target", "target", "name"),
)
"""Operators' standing orders. Lifting one keeps the row."""

sends = _table(
    "sends",
    key("number", NUMBER),
    *required(Text, "effect_type"),
    *required(Double, "at"),
    Index("onceward_sends_type", "effect_type", "at"),
)
"""The recent claims of types that have a rate cap."""

waiters = _table("waiters", key("effect_id"), key("workflow_id"), *required(sa.Boolean, "asleep"))
"""The workflows that drive open effects, and are woken when something changes."""

types = _table("types", key("name"), *required(Text, "identity"))

marks = _table("marks", key("name"), *required(Double, "at"))
"""When a recurring job last finished."""

facts = _table("facts", key("name"), *required(Text, "value"))
"""Single values that all processes share: the ledger's id, marks and breakers among them."""

inbox = _table("inbox", key("number", NUMBER), *required(Text, "effect_type", "request"))
"""Requests that applications made in their own transactions, until a worker takes them in."""

spends = _table(
    "spends",
    key("reference"),
    key("budget"),
    *required(Text, "amount"),
    *required(Double, "until"),
    *required(sa.Boolean, "counts"),
    Index("onceward_spends_budget", "budget", "until"),
)
"""What each recent effect takes from a budget. A refused one stays, in case it shows after all."""

budgets = _table(
    "budgets",
    key("budget"),
    *required(Text, "total"),
    *optional(Double, "frees_at"),
    Index("onceward_budgets_frees", "frees_at"),
)

tokens = _table(
    "tokens",
    key("name"),
    *required(Text, "digest", "body"),
    Index("onceward_tokens_digest", "digest", unique=True),
)
"""Named tokens: a hash of each, and its limits as JSON."""

stubs = _table(
    "stubs",
    key("number", NUMBER),
    # The first 15 digits of the id. The whole of it is worked out again from the names.
    *required(BigInteger, "short"),
    *required(Text, "effect_type", "scope", "destination", "body"),
    *required(Double, "created_at"),
    # Null for one that is committed, as nearly all are.
    *optional(Text, "state"),
    Index("onceward_stubs_short", "short"),
    _partial("onceward_stubs_state", "state", "number"),
)
"""Pruned effects, under the numbers that they had. Of their other rows, only the keys stay."""
