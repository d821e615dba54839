"""The one query with which a commit begins. For healthy effects it is the only one."""

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection

from onceward.ledger import controls, tombstones
from onceward.ledger.database import Database, json_text


class StoredEffect(NamedTuple):
    number: int
    effect_id: str
    version: int
    record: str


class Wanted(NamedTuple):
    """The names of what effects share."""

    facts: Collection[str]
    keys: Collection[str]
    controls: Collection[str]


class LedgerState(msgspec.Struct, array_like=True):
    """Of what is rare, it says only how many there are."""

    effects: list[StoredEffect]
    facts: list[tuple[str, str]]
    salts: list[tuple[str, str]]
    schema: str | None
    tombstones: int
    keys: int
    controls: int
    numbers: list[int]
    """One for each of the effects that has no row."""


_DECODER = msgspec.json.Decoder(LedgerState)


def read(
    database: Database, connection: Connection, effect_ids: Collection[str], wanted: Wanted
) -> LedgerState:
    shorts = [tombstones.short(it) for it in effect_ids if tombstones.is_id(it)]
    lists = (json_text([*it]) for it in (effect_ids, *wanted, shorts))
    ids, facts, keys, names, short = lists
    [(text,)] = database.execute(
        connection, _query(type(database)), ids, facts, short, keys, names, len(effect_ids)
    )
    return _DECODER.decode(text)


@cache
def _query(sql: type[Database]) -> str:
    """It gives one JSON value, since a driver may give up the GIL for each cell that it fetches."""
    text = sql.one_of("text")

    def count(source: str) -> str:
        """For EXISTS, PostgreSQL would scan the table in the hope of an early match."""
        return f"(SELECT count(*) FROM {source})"

    columns = (
        sql.rows_as_json("number, effect_id, version, record", "found"),
        sql.rows_as_json("name, value", f"onceward_facts WHERE name {text}"),
        sql.rows_as_json("name, salt", "onceward_types WHERE salt IS NOT NULL"),
        "(SELECT version_num FROM onceward_version)",
        count(f"onceward_stubs WHERE short {sql.one_of('bigint')}"),
        count(f"onceward_keys WHERE value {text}"),
        count(f"({controls.BEARING.format(wanted=text)}) AS bearing"),
        sql.new_numbers(f"{sql.PARAMETER} - (SELECT count(*) FROM found)"),
    )
    return f"""
        WITH found AS MATERIALIZED (
            SELECT number, effect_id, version, record FROM onceward_effects WHERE effect_id {text}
        ) SELECT CAST({sql.JSON_ARRAY}({", ".join(columns)}) AS text)
    """
