"""Shorthand for the migrations, which must not change when the table classes do."""

from typing import Any

from sqlalchemy import BigInteger, Column, Integer, Text

NUMBER = BigInteger().with_variant(Integer(), "sqlite")


def key(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, primary_key=True)


def required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]
