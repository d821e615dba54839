"""The budgets that the ledger keeps for each type: those of the worker that started last."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
from sqlalchemy import Connection

from onceward.core import values
from onceward.core.model.effects import EffectType
from onceward.core.model.limits import Budget
from onceward.ledger import facts
from onceward.ledger.database import Database

PREFIX = "budgets of "


class Cursor(msgspec.Struct, frozen=True):
    """How far the count of earlier effects has got."""

    source: int = 0
    number: int = 2**63 - 1
    key: str = ""


class Definition(msgspec.Struct, frozen=True):
    limit: str
    per: float
    sum: str | None
    by: tuple[str, ...]
    defaults: str
    """JSON, for effects that were asked for before the type had these fields."""
    cursor: Cursor | None = Cursor()
    """None once they are all counted."""

    @property
    def name(self) -> object:
        return self.per, self.sum, self.by

    @property
    def budget(self) -> Budget:
        return Budget(limit=self.limit, per=self.per, sum=self.sum, by=self.by)

    def fields(self, payload: str) -> dict[str, Any]:
        return {**values.loads(self.defaults), **values.loads(payload)}


def of(declared: EffectType) -> list[Definition]:
    def defaults(budget: Budget) -> str:
        with suppress(Exception):  # From a user's factory or serializer.
            given = declared.model.model_construct().model_dump(by_alias=True, warnings=False)
            return values.dumps({it: given[it] for it in given.keys() & {budget.sum, *budget.by}})
        return "{}"

    return [
        Definition(str(it.limit), it.period, it.sum, (*sorted({*it.by}),), defaults(it))
        for it in declared.budgets
    ]


@lru_cache(256)
def _decoded(text: str) -> tuple[Definition, ...]:
    return msgspec.json.decode(text, type=tuple[Definition, ...])


def among(held: Mapping[str, str]) -> dict[str, tuple[Definition, ...]]:
    """By type, from some of the ledger's facts."""
    named = (name for name in held if name.startswith(PREFIX))
    return {name.removeprefix(PREFIX): _decoded(held[name]) for name in named}


def read(connection: Connection, effect_type: str) -> tuple[Definition, ...]:
    return _decoded(facts.get(connection, PREFIX + effect_type) or "[]")


def store(
    connection: Connection, database: Database, effect_type: str, kept: list[Definition]
) -> None:
    name = PREFIX + effect_type
    if kept:
        facts.put(connection, database, name, msgspec.json.encode(kept).decode())
    else:
        facts.remove(connection, name)
