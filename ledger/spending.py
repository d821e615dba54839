"""What budgets have spent. A running total keeps a check as cheap in a busy period as in none."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple, TypeAlias

from sqlalchemy import Connection, bindparam, delete, func, select
from sqlmodel import col

from onceward.core import values
from onceward.core.model import events
from onceward.core.model.effects import EffectType
from onceward.core.model.identity import Subject
from onceward.core.model.limits import EXACT
from onceward.core.model.record import Record
from onceward.core.protocol import budgets
from onceward.core.protocol.transaction import Spent, Transaction
from onceward.ledger.database import Database
from onceward.ledger.definitions import Definition
from onceward.ledger.tables import BudgetRow, SpendRow

Asked: TypeAlias = tuple[EffectType, Subject, str, str]
"""An effect that may be claimed, its payload and its salt."""
Kept: TypeAlias = Mapping[str, Sequence[Definition]]

PREFIX = "budget "
_NOTHING = Spent(Decimal(0), None)
_TOTALS = """
    SELECT budget, total, (SELECT min(until) FROM onceward_spends WHERE budget = kept.budget)
    FROM onceward_budgets AS kept WHERE budget {wanted}
"""
_OLDEST = select(func.min(col(SpendRow.until))).where(col(SpendRow.budget) == bindparam("key"))
_AGE = (
    delete(SpendRow)
    .where(col(SpendRow.budget) == bindparam("key"), col(SpendRow.until) <= bindparam("now"))
    .returning(col(SpendRow.amount), col(SpendRow.counts))
)
_STALE = select(col(BudgetRow.budget)).where(col(BudgetRow.frees_at) <= bindparam("now")).limit(200)


class Spend(NamedTuple):
    amount: Decimal
    until: float
    counts: bool


def keys_of(
    database: Database,
    connection: Connection,
    kept: Kept,
    records: Sequence[Record],
    asked: Iterable[Asked],
) -> tuple[set[str], dict[str, str]]:
    """The budgets that a transaction must lock, and the true key for each of their `other_keys`."""
    keys, erased = (
        {key for record in records for key in record.generation.budgets},
        dict[str, str](),
    )
    for declared, subject, payload, salt in asked:
        due = [(it, values.loads(payload)) for it in declared.budgets]
        due += [(it.budget, it.fields(payload)) for it in kept.get(declared.name, ())]
        for budget, fields in due:
            keys.add(key := budget.key(subject, fields, salt))
            if budget.by:
                erased |= dict.fromkeys(budget.other_keys(subject, fields, salt), key)
    # A record names only the budgets that the worker which claimed it had.
    if unsure := [
        it.reference
        for it in records
        if it.attempts and it.reference not in it.seen and it.subject.effect_type in kept
    ]:
        query = "SELECT budget FROM onceward_spends WHERE reference {wanted}"
        keys.update(key for (key,) in database.select(connection, query, unsure))
    return keys | erased.keys(), erased


class Spending:
    """Some budgets, within a transaction that has locked them."""

    def __init__(
        self,
        database: Database,
        connection: Connection,
        now: float,
        keys: Collection[str],
        references: Collection[str],
        kept: Kept | None = None,
    ) -> None:
        self._database, self._connection, self._now = database, connection, now
        self._kept = kept or {}
        self.spent = dict.fromkeys(keys, _NOTHING)
        for key, total, frees_at in database.select(connection, _TOTALS, [*keys]) if keys else ():
            self.spent[key] = self._aged(key, Decimal(total), frees_at)
        self._rows = defaultdict[str, dict[str, Spend]](dict)
        """By reference and key."""
        self.counted: set[tuple[str, str]] = set()
        self._changed: set[tuple[str, str]] = set()
        self._read(references if keys else ())

    def _read(self, references: Collection[str]) -> None:
        columns = "budget, reference, amount, until, counts"
        query = f"SELECT {columns} FROM onceward_spends WHERE reference {{wanted}}"
        found = self._database.select(self._connection, query, [*references]) if references else []
        for key, reference, amount, until, counts in found:
            if key in self.spent and key not in self._rows[reference]:
                self._rows[reference][key] = Spend(Decimal(amount), until, bool(counts))
                self.counted.update([(key, reference)] * counts)

    def _aged(self, key: str, total: Decimal, frees_at: float | None) -> Spent:
        if frees_at and frees_at <= self._now:
            connection = self._connection
            for amount, counts in connection.execute(_AGE, {"key": key, "now": self._now}):
                total = EXACT.subtract(total, Decimal(amount) if counts else 0)
            if frees_at := connection.scalar(_OLDEST, {"key": key}):
                self._put(key, total, frees_at)
            else:
                connection.execute(delete(BudgetRow).where(col(BudgetRow.budget) == key))
        return Spent(total, frees_at)

    def merge(self, erased: Mapping[str, str]) -> None:
        """Move what was spent under other keys to the true one, which a request has now shown."""
        for old, key in erased.items():
            if self.spent[old].frees_at is None:
                continue
            moving = delete(SpendRow).where(col(SpendRow.budget) == old)
            returned = (
                col(SpendRow.reference),
                col(SpendRow.amount),
                col(SpendRow.until),
                col(SpendRow.counts),
            )
            moved = self._connection.execute(moving.returning(*returned)).all()
            self._connection.execute(delete(BudgetRow).where(col(BudgetRow.budget) == old))
            self._read([row.reference for row in moved])
            for reference, amount, until, counts in moved:
                self._rows[reference].pop(old, None)
                self.add(key, reference, Spend(Decimal(amount), until, counts))

    def add(self, key: str, reference: str, spend: Spend) -> None:
        """An earlier effect. If the budget has it already, it knows the amount best."""
        if known := self._rows[reference].get(key):
            spend = Spend(known.amount, max(known.until, spend.until), spend.counts)
        self._set(key, reference, spend)

    def note(self, tx: Transaction) -> None:
        if not self.spent:
            return
        record, new = tx.record, dict(tx.spends)
        reference, kept = record.reference, self._kept.get(record.subject.effect_type, ())
        if kept and any(isinstance(it.event, events.Claimed) for it in tx.entries):
            for each in kept:  # In a rolling deploy, this worker may not declare them all.
                budget, fields = each.budget, each.fields(tx.payload() or "{}")
                key = budget.key(record.subject, fields, tx.salt)
                if (key, reference) not in self.counted:
                    new.setdefault(key, (budget.takes(fields), self._now + each.per))
        known = {key: (it.amount, it.until) for key, it in self._rows[reference].items()}
        for key, (amount, until) in (known | new).items():
            if key in self.spent:
                self._set(key, reference, Spend(amount, until, budgets.counts(record)))

    def _set(self, key: str, reference: str, spend: Spend) -> None:
        before, spent = self._rows[reference].get(key), self.spent[key]
        if spend == before:
            return
        total = EXACT.subtract(spent.total, before.amount if before and before.counts else 0)
        total = EXACT.add(total, spend.amount if spend.counts else 0)
        self.spent[key] = Spent(total, min(spent.frees_at or spend.until, spend.until))
        self._rows[reference][key] = spend
        (self.counted.add if spend.counts else self.counted.discard)((key, reference))
        self._changed.add((key, reference))

    def store(self) -> None:
        spends = ((key, ref, self._rows[ref][key]) for key, ref in sorted(self._changed))
        rows = [
            {"budget": key, "reference": reference, **spend._asdict(), "amount": str(spend.amount)}
            for key, reference, spend in spends
        ]
        again = "amount = excluded.amount, until = excluded.until, counts = excluded.counts"
        suffix = f"ON CONFLICT (reference, budget) DO UPDATE SET {again}"
        self._database.insert(self._connection, SpendRow, rows, suffix)
        for key in sorted({key for key, _ in self._changed}):
            self._put(key, self.spent[key].total, self.spent[key].frees_at)

    def _put(self, key: str, total: Decimal, frees_at: float | None) -> None:
        row = {"budget": key, "total": str(total), "frees_at": frees_at}
        again = "total = excluded.total, frees_at = excluded.frees_at"
        suffix = f"ON CONFLICT (budget) DO UPDATE SET {again}"
        self._database.insert(self._connection, BudgetRow, [row], suffix)


def spent(database: Database, keys: Collection[str]) -> dict[str, Spent]:
    with database.writing([PREFIX + key for key in keys]) as (connection, now):
        return Spending(database, connection, now, keys, ()).spent


def tidy(database: Database) -> None:
    """Forget what has stopped counting in budgets that nobody has used since."""
    with database.engine.connect() as connection:
        keys = connection.scalars(_STALE, {"now": database.now(connection)}).all()
    if keys:
        spent(database, keys)
