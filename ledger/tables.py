"""The schema. Times are seconds since the epoch by the database's clock."""

from typing import Any

from sqlalchemy import BigInteger, Double, Index, Integer, MetaData, Table, Text, text
from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel

metadata = MetaData()

# SQLite numbers rows by itself only for a column of exactly this type.
_NUMBER: Any = BigInteger().with_variant(Integer(), "sqlite")


def _partial(name: str, *columns: str) -> Index:
    where = text(f"{columns[0]} IS NOT NULL")
    return Index(name, *columns, sqlite_where=where, postgresql_where=where)


class _Row(SQLModel, registry=registry(metadata=metadata)):
    """Keeps these tables out of the host program's own `SQLModel.metadata`."""


class EffectRow(_Row, table=True):
    """A cache of the fold of an effect's events, with the columns that searches need."""

    __tablename__ = "onceward_effects"
    __table_args__ = (
        Index("onceward_effects_id", "effect_id", unique=True),
        Index("onceward_effects_state", "state", "number"),
        Index("onceward_effects_type", "effect_type", "number"),
        Index("onceward_effects_scope", "scope", "number"),
        Index("onceward_effects_destination", "destination", "number"),
        _partial("onceward_effects_attention", "attention", "number"),
        _partial("onceward_effects_due", "check_at"),
    )

    # Other tables point here, not at the id: a rising key keeps their writes on the same pages.
    number: int = Field(primary_key=True, sa_type=_NUMBER)
    effect_id: str = Field(sa_type=Text)
    version: int
    effect_type: str = Field(sa_type=Text)
    scope: str = Field(sa_type=Text)
    destination: str = Field(sa_type=Text)
    state: str | None = Field(sa_type=Text)
    attention: str | None = Field(sa_type=Text)
    """Why a person is needed: a hold, or "finding"."""
    created_at: float = Field(sa_type=Double)
    check_at: float | None = Field(sa_type=Double)
    """When the reconciler next visits."""
    record: str = Field(sa_type=Text)


class EventRow(_Row, table=True):
    """Append-only, by trigger. Its key stops two writers from extending the same version."""

    __tablename__ = "onceward_events"

    effect: int = Field(primary_key=True, sa_type=BigInteger)
    version: int = Field(primary_key=True)
    at: float = Field(sa_type=Double)
    state: str | None = Field(sa_type=Text)
    body: str = Field(sa_type=Text)


class PayloadRow(_Row, table=True):
    """Fields and results, apart from the events so that they can be erased."""

    __tablename__ = "onceward_payloads"

    effect: int = Field(primary_key=True, sa_type=BigInteger)
    digest: str = Field(primary_key=True, sa_type=Text)
    body: str = Field(sa_type=Text)


class KeyRow(_Row, table=True):
    """The business ids and destination ids by which an effect can be found."""

    __tablename__ = "onceward_keys"

    value: str = Field(primary_key=True, sa_type=Text)
    effect: int = Field(primary_key=True, sa_type=BigInteger)


class ControlRow(_Row, table=True):
    """An operator's standing order. Lifting one keeps the row."""

    __tablename__ = "onceward_controls"
    __table_args__ = (Index("onceward_controls_target", "target", "name"),)

    number: int = Field(primary_key=True, sa_type=_NUMBER)
    kind: str = Field(sa_type=Text)
    target: str = Field(sa_type=Text)
    name: str = Field(sa_type=Text)
    placed_at: float = Field(sa_type=Double)
    placed_by: str = Field(sa_type=Text)
    placed_reason: str = Field(sa_type=Text)
    lifted_at: float | None = Field(sa_type=Double)
    lifted_by: str | None = Field(sa_type=Text)
    lifted_reason: str | None = Field(sa_type=Text)


class SendRow(_Row, table=True):
    """The recent claims of types that have a rate cap."""

    __tablename__ = "onceward_sends"
    __table_args__ = (Index("onceward_sends_type", "effect_type", "at"),)

    number: int = Field(primary_key=True, sa_type=_NUMBER)
    effect_type: str = Field(sa_type=Text)
    at: float = Field(sa_type=Double)


class WaiterRow(_Row, table=True):
    """A workflow that drives an open effect, and is woken when something changes."""

    __tablename__ = "onceward_waiters"

    effect_id: str = Field(primary_key=True, sa_type=Text)
    workflow_id: str = Field(primary_key=True, sa_type=Text)
    asleep: bool


class TypeRow(_Row, table=True):
    __tablename__ = "onceward_types"

    name: str = Field(primary_key=True, sa_type=Text)
    identity: str = Field(sa_type=Text)


class MarkRow(_Row, table=True):
    """When a recurring job last finished."""

    __tablename__ = "onceward_marks"

    name: str = Field(primary_key=True, sa_type=Text)
    at: float = Field(sa_type=Double)


def _table(row: Any) -> Table:
    return metadata.tables[str(row.__tablename__)]


effects, events, payloads, keys = map(_table, (EffectRow, EventRow, PayloadRow, KeyRow))
controls, sends, waiters = map(_table, (ControlRow, SendRow, WaiterRow))
types, marks = map(_table, (TypeRow, MarkRow))
