"""The ledger's tables. Times are seconds since the epoch, by the database's clock.

The migrations build them, and a test holds the two equal.
"""

from typing import Any, TypeVar

from sqlalchemy import BigInteger, Connection, Double, Index, Integer, Text, text
from sqlalchemy.orm import registry
from sqlmodel import Field, Session, SQLModel
from sqlmodel.sql.expression import SelectOfScalar

# SQLite numbers rows by itself only for a column of exactly this type.
_SERIAL: Any = BigInteger().with_variant(Integer(), "sqlite")


class Table(SQLModel, registry=registry()):
    """With a registry and metadata of our own, so that the application's never holds our tables."""


Row = TypeVar("Row", bound=Table)


def load(connection: Connection, query: SelectOfScalar[Row]) -> list[Row]:
    # A session ends a transaction that it began, and with it PostgreSQL's choice of schema.
    if not connection.in_transaction():
        connection.begin()
    with Session(connection) as session:
        return list(session.exec(query))


def _index_unless_null(name: str, *columns: str) -> Index:
    where = text(f"{columns[0]} IS NOT NULL")
    return Index(name, *columns, sqlite_where=where, postgresql_where=where)


class EffectRow(Table, table=True):
    """A cache of the fold of an effect's events, with the columns that searches need."""

    __tablename__ = "onceward_effects"
    __table_args__ = (
        Index("onceward_effects_id", "effect_id", unique=True),
        Index("onceward_effects_state", "state", "number"),
        Index("onceward_effects_type", "effect_type", "number"),
        Index("onceward_effects_scope", "scope", "number"),
        Index("onceward_effects_destination", "destination", "number"),
        _index_unless_null("onceward_effects_attention", "attention", "number"),
        _index_unless_null("onceward_effects_visit", "visit_at"),
        _index_unless_null("onceward_effects_witness", "witness", "witness_at"),
    )

    number: int = Field(sa_type=_SERIAL, primary_key=True)
    """Other tables point here, not at the id: a rising key keeps their writes on the same pages."""
    effect_id: str = Field(sa_type=Text)
    effect_type: str = Field(sa_type=Text)
    scope: str = Field(sa_type=Text)
    destination: str = Field(sa_type=Text)
    record: str = Field(sa_type=Text)
    version: int
    created_at: float = Field(sa_type=Double)
    state: str | None = Field(sa_type=Text)
    attention: str | None = Field(sa_type=Text)
    visit_at: float | None = Field(sa_type=Double)
    """When the reconciler next looks at it."""
    witness: str | None = Field(sa_type=Text)
    """The destination and account, if a probe must be able to find it there."""
    witness_at: float | None = Field(sa_type=Double)


class EventRow(Table, table=True):
    """Append-only, by trigger. Its key stops two writers from extending the same version."""

    __tablename__ = "onceward_events"

    effect: int = Field(sa_type=BigInteger, primary_key=True)
    version: int = Field(primary_key=True)
    at: float = Field(sa_type=Double)
    body: str = Field(sa_type=Text)
    state: str | None = Field(sa_type=Text)


class PayloadRow(Table, table=True):
    """Fields or a result, apart from the events so that it can be erased."""

    __tablename__ = "onceward_payloads"

    effect: int = Field(sa_type=BigInteger, primary_key=True)
    digest: str = Field(sa_type=Text, primary_key=True)
    body: str = Field(sa_type=Text)


class KeyRow(Table, table=True):
    """A value by which an effect can be found. `keys.py` has the kinds."""

    __tablename__ = "onceward_keys"

    value: str = Field(sa_type=Text, primary_key=True)
    effect: int = Field(sa_type=BigInteger, primary_key=True)


class TombstoneRow(Table, table=True):
    """A pruned effect, under the number that it had. Of its other rows, only the keys stay."""

    __tablename__ = "onceward_stubs"
    __table_args__ = (
        Index("onceward_stubs_short", "short"),
        _index_unless_null("onceward_stubs_state", "state", "number"),
    )

    number: int = Field(sa_type=_SERIAL, primary_key=True)
    short: int = Field(sa_type=BigInteger)
    """The first 15 digits of the id. The whole of it is worked out again from the names."""
    effect_type: str = Field(sa_type=Text)
    scope: str = Field(sa_type=Text)
    destination: str = Field(sa_type=Text)
    body: str = Field(sa_type=Text)
    created_at: float = Field(sa_type=Double)
    state: str | None = Field(sa_type=Text)
    """Null for one that is committed, as nearly all are."""


class ControlRow(Table, table=True):
    """A pause, a block or a declared restore. Lifting one keeps the row."""

    __tablename__ = "onceward_controls"
    __table_args__ = (Index("onceward_controls_target", "target", "name"),)

    number: int | None = Field(default=None, sa_type=_SERIAL, primary_key=True)
    kind: str = Field(sa_type=Text)
    target: str = Field(sa_type=Text)
    name: str = Field(sa_type=Text)
    placed_by: str = Field(sa_type=Text)
    placed_reason: str = Field(sa_type=Text)
    placed_at: float = Field(sa_type=Double)
    lifted_at: float | None = Field(default=None, sa_type=Double)
    lifted_by: str | None = Field(default=None, sa_type=Text)
    lifted_reason: str | None = Field(default=None, sa_type=Text)


class SendRow(Table, table=True):
    """A recent claim of a type that has a rate cap."""

    __tablename__ = "onceward_sends"
    __table_args__ = (Index("onceward_sends_type", "effect_type", "at"),)

    number: int = Field(sa_type=_SERIAL, primary_key=True)
    effect_type: str = Field(sa_type=Text)
    at: float = Field(sa_type=Double)


class SpendRow(Table, table=True):
    """What a recent effect takes from a budget. A refused one stays, in case it shows after all."""

    __tablename__ = "onceward_spends"
    __table_args__ = (Index("onceward_spends_budget", "budget", "until"),)

    reference: str = Field(sa_type=Text, primary_key=True)
    budget: str = Field(sa_type=Text, primary_key=True)
    amount: str = Field(sa_type=Text)
    until: float = Field(sa_type=Double)
    counts: bool


class BudgetRow(Table, table=True):
    """The running total of a budget's spends."""

    __tablename__ = "onceward_budgets"
    __table_args__ = (Index("onceward_budgets_frees", "frees_at"),)

    budget: str = Field(sa_type=Text, primary_key=True)
    total: str = Field(sa_type=Text)
    frees_at: float | None = Field(sa_type=Double)


class WaiterRow(Table, table=True):
    """A workflow that drives an open effect. One that is asleep is signalled when that changes."""

    __tablename__ = "onceward_waiters"

    effect_id: str = Field(sa_type=Text, primary_key=True)
    workflow_id: str = Field(sa_type=Text, primary_key=True)
    asleep: bool


class OutboxRow(Table, table=True):
    """A request that an application made in its own transaction, until a worker takes it."""

    __tablename__ = "onceward_inbox"

    number: int = Field(sa_type=_SERIAL, primary_key=True)
    effect_type: str = Field(sa_type=Text)
    request: str = Field(sa_type=Text)


class TypeRow(Table, table=True):
    """An effect type, with its identity fields as JSON."""

    __tablename__ = "onceward_types"

    name: str = Field(sa_type=Text, primary_key=True)
    identity: str = Field(sa_type=Text)
    salt: str | None = Field(None, sa_type=Text)
    """As its codec encodes it. It is here, where an application that calls `accept` may read."""


class JobRow(Table, table=True):
    """When a recurring job last ran."""

    __tablename__ = "onceward_marks"

    name: str = Field(sa_type=Text, primary_key=True)
    at: float = Field(sa_type=Double)


class FactRow(Table, table=True):
    """A single value that all processes share, such as the ledger's id or a breaker."""

    __tablename__ = "onceward_facts"

    name: str = Field(sa_type=Text, primary_key=True)
    value: str = Field(sa_type=Text)


class TokenRow(Table, table=True):
    """A named token: its hash, and its limits as JSON."""

    __tablename__ = "onceward_tokens"
    __table_args__ = (Index("onceward_tokens_digest", "digest", unique=True),)

    name: str = Field(sa_type=Text, primary_key=True)
    digest: str = Field(sa_type=Text)
    body: str = Field(sa_type=Text)


class PlanRow(Table, table=True):
    """A bulk action, from its dry run on."""

    __tablename__ = "onceward_plans"

    id: str = Field(sa_type=Text, primary_key=True)
    owner: str | None = Field(sa_type=Text)
    """The named token that made it."""
    verb: str = Field(sa_type=Text)
    detached: bool
    matched: int
    ticked: int
    changed: int
    unlisted: int
    run_id: str | None = Field(default=None, sa_type=Text)
    """The latest run. An earlier one stops when it sees this."""
    running_until: float | None = Field(default=None, sa_type=Double)
    """A lease that each step renews, so that a run whose process was killed shows as stopped."""
    stopped_because: str | None = Field(default=None, sa_type=Text)
    updated_at: float = Field(default=0, sa_type=Double)


class StepRow(Table, table=True):
    """An effect in a plan, at the version that the dry run showed."""

    __tablename__ = "onceward_plan_steps"

    plan_id: str = Field(sa_type=Text, primary_key=True)
    position: int = Field(primary_key=True)
    effect_id: str = Field(sa_type=Text)
    version: int
    status: str = Field(sa_type=Text)
