"""Let a new effect find its look-alikes, and a renamed type the effects under its old name."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

from onceward.core.model import lookalikes

revision = "0004"
down_revision = "0003"

_PAGE = 1000
_KEY = sa.text(
    "INSERT INTO onceward_keys (value, effect) VALUES (:value, :effect) ON CONFLICT DO NOTHING"
)
_FACT = sa.text(
    "INSERT INTO onceward_facts (name, value) VALUES (:name, :value) ON CONFLICT DO NOTHING"
)


def upgrade() -> None:
    connection = op.get_bind()
    # For each activity and destination, the scope and the identity fields of each of its types.
    names: dict[str, dict[str, tuple[str | None, list[str]]]] = defaultdict(dict)
    for table, column in (("effects", "record"), ("stubs", "body")):
        for page in _pages(connection, table, column):
            keys = []
            for number, effect_type, scope, destination, text in page:
                stored = json.loads(text)
                identity = stored[0] if table == "stubs" else stored["subject"]["identity"]
                spelt = lookalikes.spelling(identity.values())
                keys.append({"value": lookalikes.key(effect_type, scope, spelt), "effect": number})
                if effect_type != "onceward.orphan":
                    names[f"destination {destination}"][effect_type] = (None, sorted(identity))
                if table == "effects" and (activity := stored.get("sender", {}).get("activity")):
                    # Its scope is taken for a constant if all its effects have the one.
                    types = names[f"activity {activity}"]
                    constant = types.get(effect_type, [scope])[0] == scope
                    types[effect_type] = (scope if constant else None, sorted(identity))
            connection.execute(_KEY, keys)
    for place, types in names.items():
        listed = json.dumps([[effect_type, *rest] for effect_type, rest in types.items()])
        connection.execute(_FACT, {"name": f"names \n{place}", "value": listed})
    if declared := connection.scalars(sa.text("SELECT name FROM onceward_types")).all():
        connection.execute(_FACT, {"name": "types before names", "value": json.dumps(declared)})


def _pages(connection: sa.Connection, table: str, column: str) -> Iterator[list[Any]]:
    query = sa.text(
        f"SELECT number, effect_type, scope, destination, {column} FROM onceward_{table} "
        f"WHERE number > :after ORDER BY number LIMIT {_PAGE}"
    )
    after = 0
    while page := [*connection.execute(query, {"after": after})]:
        yield page
        after = page[-1][0]
