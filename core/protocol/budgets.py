"""What an effect would spend, and whether there is room for it."""

from decimal import Decimal

from msgspec import Struct

from onceward.core import values
from onceward.core.model.effects import EffectType
from onceward.core.model.identity import Subject
from onceward.core.model.limits import EXACT, Budget, amount_of
from onceward.core.model.record import Record
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule


class Charge(Struct, frozen=True):
    budget: Budget
    key: str
    cost: Decimal

    @property
    def oversized(self) -> bool:
        return self.cost > amount_of(self.budget.limit)


def charges(declared: EffectType, subject: Subject, payload: str | None, salt: str) -> list[Charge]:
    fields = values.loads(payload) if payload and declared.budgets else None
    budgets = declared.budgets if fields else ()
    return [
        Charge(it, it.key(subject, fields or {}, salt), it.cost(fields or {})) for it in budgets
    ]


def owed(tx: Transaction, declared: EffectType, payload: str | None) -> list[Charge]:
    """Those in which the effect is not counting already."""
    record, counted = tx.record, tx.shared.counted
    due = charges(declared, record.subject, payload, tx.salt)
    return [each for each in due if (each.key, record.reference) not in counted]


@rule("a budget is never passed without a person")
def fits(tx: Transaction, charge: Charge) -> bool:
    spent = tx.shared.spent.get(charge.key)
    room = spent and EXACT.add(spent.total, charge.cost) <= amount_of(charge.budget.limit)
    return bool(room or not charge.cost)


@rule("an effect counts until it is proved not to have happened")
def counts(record: Record) -> bool:
    return bool(record.attempts_in_doubt or record.reference in record.seen)
