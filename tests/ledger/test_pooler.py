"""PgBouncer in transaction mode gives each transaction whichever connection is free."""

import asyncio

import pytest

from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.ledger import Ledger
from onceward.local.postgres import UNPRIVILEGED
from onceward.local.processes import Child, free_port
from onceward.testing import MemoryDestination
from tests.support.pad import Refund
from tests.support.programs import needed


@pytest.mark.slow
async def test_six_engines_share_three_connections(postgres):
    program, port = needed("pgbouncer"), free_port()
    name = postgres.new_database().rsplit("/", 1)[1]
    settings = postgres.folder / f"{name}.ini"
    settings.write_text(
        f"[databases]\n{name} = host=127.0.0.1 port={postgres.port} user=test\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
    )
    memory = MemoryDestination(send_timeout=60)
    url = f"postgresql://test@127.0.0.1:{port}/{name}"

    async def work(number):
        engine = Engine(Ledger(url), Routes({Refund: memory}))
        await engine.open()
        for order in range(40):
            await engine.perform(
                intent_of(Refund(order_id=order), "s"), Caller(f"{number}.{order}")
            )
        await engine.close()

    async with Child(
        [program, settings], postgres.folder / f"{name}.log", user=UNPRIVILEGED
    ) as pooler:
        await pooler.ready(port)
        await asyncio.gather(*map(work, range(6)))
    assert sorted(int(each.order_id) for each in memory.effects) == list(range(40))
