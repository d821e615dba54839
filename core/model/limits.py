"""How much an effect type may do without a person."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal, InvalidOperation
from typing import Any, TypeAlias

from onceward.core.errors import ConfigError
from onceward.core.model.declaration import Duration, seconds, spell
from onceward.core.model.identity import Subject
from onceward.core.values import MAX_DIGITS, fingerprint, salted

EXACT = Context(prec=1000)
"""Sums of amounts, which have up to a hundred digits each, are never rounded."""
_BEYOND = Decimal("Infinity")
Number: TypeAlias = Decimal | int | str


@dataclass(frozen=True)
class RateCap:
    """At most `sends` attempts in any period of length `per`, over all workers and scopes."""

    sends: int
    per: Duration

    def __post_init__(self) -> None:
        if self.sends < 1:
            raise ConfigError("rate_cap: sends must be at least 1")
        seconds("rate_cap.per", self.per)

    @property
    def period(self) -> float:
        return seconds("rate_cap.per", self.per)


@dataclass(frozen=True)
class Approval:
    """An effect waits for an operator if this field is greater than `over`."""

    field: str
    over: Number

    def __post_init__(self) -> None:
        _threshold("approval.over", self.over)

    def needed(self, fields: Mapping[str, Any]) -> bool:
        return amount_of(fields.get(self.field)) > amount_of(self.over)


@dataclass(frozen=True, kw_only=True)
class Budget:
    """A limit on the sum of a field, or on the count of effects, in any period of length `per`.

    It is kept apart for each scope, and for each value of the fields in `by`.
    """

    limit: Number
    per: Duration
    sum: str | None = None
    by: Sequence[str] = ()

    def __post_init__(self) -> None:
        _threshold("budgets.limit", self.limit)
        if self.sum is None and amount_of(self.limit) % 1:
            raise ConfigError("budgets.limit: counts effects, so it must be whole; or add a sum")
        seconds("budgets.per", self.per)
        object.__setattr__(self, "by", (self.by,) if isinstance(self.by, str) else (*self.by,))

    @property
    def period(self) -> float:
        return seconds("budgets.per", self.per)

    def cost(self, fields: Mapping[str, Any]) -> Decimal:
        return max(amount_of(fields.get(self.sum)), Decimal(0)) if self.sum else Decimal(1)

    def takes(self, fields: Mapping[str, Any]) -> Decimal:
        """An amount that can't be told takes all the room that there is."""
        return cost if (cost := self.cost(fields)).is_finite() else amount_of(self.limit)

    def key(self, subject: Subject, fields: Mapping[str, Any], salt: str = "") -> str:
        """Without the limit, so that changing it keeps what was spent."""
        known = {**fields, **subject.identity}
        group = {by: it.strip() if isinstance(it := known.get(by), str) else it for by in self.by}
        key = fingerprint([subject.effect_type, subject.scope, self.sum, self.period, group])
        return salted(key, salt) if group.keys() - subject.identity.keys() else key

    def other_keys(self, subject: Subject, fields: Mapping[str, Any], salt: str) -> set[str]:
        """Under which the same budget counts effects that are erased, or older than the salt."""
        material = {by: salted(fingerprint(fields.get(by)), salt) for by in self.by}
        erased = {self.erased_key(subject, fields, it) for it in ({}, material)}
        return {*erased, self.key(subject, fields)} - {self.key(subject, fields, salt)}

    def erased_key(
        self, subject: Subject, fields: Mapping[str, Any], material: Mapping[str, str]
    ) -> str:
        """A key that needs only the fingerprints which outlive an effect's fields."""
        if not (gone := {*self.by} - subject.identity.keys()):
            return self.key(subject, {})
        marks = {by: material.get(by) or fingerprint(fields.get(by)) for by in gone}
        return f"erased {self.key(subject, marks)}"

    def __str__(self) -> str:
        each = f" for each {' and '.join(self.by)}" if self.by else ""
        return f"the budget of {self.limit} {self.sum or 'effects'} in {spell(self.period)}{each}"


def amount_of(value: object) -> Decimal:
    """What is missing or is no number, as in a refund of all that is left, passes any limit."""
    try:
        amount = Decimal(str(value))
    except InvalidOperation:
        return _BEYOND
    return amount if amount.is_finite() and abs(amount.adjusted()) <= MAX_DIGITS else _BEYOND


def _threshold(setting: str, value: object) -> None:
    if not 0 <= amount_of(value) < _BEYOND:
        raise ConfigError(f'{setting}: must be a number such as "500", and not negative')
