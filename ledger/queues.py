"""The task queues whose workers have used this ledger, as they noted when they started."""

from collections import defaultdict
from collections.abc import Collection

from sqlalchemy import Connection

from onceward.core.model.states import OPEN
from onceward.ledger import facts, renames, search


def served(connection: Connection) -> dict[str, set[str]]:
    """The effect types of each."""
    found = defaultdict[str, set[str]](set)
    for name, text in sorted(facts.starting(connection, "names ").items()):
        if queue := name.removeprefix("names ").partition("\n")[0]:
            found[queue].update(alias.effect_type for alias in renames.decoded(text))
    return dict(found)


def any_open(connection: Connection, types: Collection[str]) -> bool:
    wanted = (search.Filter(state=state, effect_type=name) for name in types for state in OPEN)
    return any(search.count(connection, each, 1) for each in wanted)
