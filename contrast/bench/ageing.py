"""Making a large ledger quickly, by copying real effects under new ids."""

from decimal import Decimal

from sqlalchemy import text

from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.contrast.shop import SCOPE, Order
from onceward.core.callers import Caller
from onceward.core.effects import intent_of
from onceward.ledger import Ledger
from onceward.ledger.database import Database, SQLite
from onceward.testing.memory import Cue, MemoryDestination

# Out of each 200 effects, one failed and one is parked. The rest are committed.
_MODELS = (Cue.REJECT, Cue.DROP_REQUEST, None)
_STEP = 100_000


def order_id(number: int) -> str:
    return f"aged-{number}"


async def fill(url: str, count: int) -> None:
    """Fill an empty ledger. The copies' ids are random, where real ones are hashes."""
    memory = MemoryDestination(probes=False)
    engine = Engine(Ledger(url), Routes({Order: memory}))
    await engine.open()
    for cue in _MODELS:
        memory.cue(*filter(None, [cue]))
        model = Order(order_id=order_id(0), customer_ref=str(cue), amount=Decimal("180.00"))
        await engine.perform(intent_of(model, SCOPE), Caller("0" * 32))
    for first in range(len(_MODELS) + 1, count + 1, _STEP):
        await engine.ledger.run(_copy, first, min(first + _STEP - 1, count))
    await engine.ledger.run(_settle)
    await engine.close()


def _copy(database: Database, first: int, last: int) -> None:
    sqlite = isinstance(database, SQLite)
    random = "lower(hex(randomblob(32)))" if sqlite else "md5(random()::text) || md5(n::text)"

    def renamed(column: str) -> str:
        for old, new in (
            ("model.effect_id", "copy.id"),
            ("substr(model.effect_id, 1, 32)", "substr(copy.id, 1, 32)"),
            (f"'{order_id(0)}'", "'aged-' || copy.n"),
        ):
            column = f"replace({column}, {old}, {new})"
        return column

    copies = "copy JOIN onceward_effects model ON model.number = copy.model"
    statements = (
        f"""CREATE TEMP TABLE copy AS WITH RECURSIVE numbers(n) AS (
            SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {last})
        SELECT n, {random} AS id, CASE WHEN n % 200 < 2 THEN n % 200 + 1 ELSE 3 END AS model
        FROM numbers""",
        f"""INSERT INTO onceward_effects (number, effect_id, version, effect_type, scope,
            destination, state, attention, created_at, record)
        SELECT copy.n, copy.id, version, effect_type, scope, destination, state, attention,
            created_at, {renamed("record")} FROM {copies} ORDER BY copy.n""",
        f"""INSERT INTO onceward_events (effect, version, at, state, body)
        SELECT copy.n, e.version, e.at, e.state, {renamed("e.body")}
        FROM {copies} JOIN onceward_events e ON e.effect = copy.model ORDER BY 1, 2""",
        f"""INSERT INTO onceward_payloads (effect, digest, body)
        SELECT copy.n, p.digest, {renamed("p.body")}
        FROM {copies} JOIN onceward_payloads p ON p.effect = copy.model ORDER BY 1""",
        """INSERT INTO onceward_keys (value, effect) SELECT 'aged-' || n, n FROM copy
        UNION ALL SELECT 'C-' || n % 50000, n FROM copy
        UNION ALL SELECT 'obj_' || id, n FROM copy""",
        "DROP TABLE copy",
    )
    with database.writing() as (connection, _):
        if sqlite:
            connection.execute(text("PRAGMA cache_size = -1000000"))
        for statement in statements:
            connection.execute(text(statement))
        if not sqlite:
            connection.execute(text(f"SELECT setval('onceward_effects_number_seq', {last})"))


def _settle(database: Database) -> None:
    """What the database would have done by itself over the time that this ledger stands for."""
    if not isinstance(database, SQLite):
        with database.engine.connect().execution_options(
            isolation_level="AUTOCOMMIT"
        ) as connection:
            connection.execute(text("VACUUM ANALYZE"))
