import asyncio
import random

from sqlalchemy import event

from onceward import LedgerUnavailable
from onceward.core.model import events
from onceward.core.model.identity import Subject
from onceward.ledger import Ledger, search


def naming(key, scope="s"):
    def change(tx):
        tx.emit(events.Named(Subject(key, "t", scope, {}), "d"))
        return tx.record.version

    return change


async def test_concurrent_changes_share_a_commit_and_return_only_after_it(ledger_url):
    async with Ledger(ledger_url) as ledger, Ledger(ledger_url) as other:
        commits = []
        event.listen(ledger.database.engine, "commit", commits.append)

        async def write(key):
            await ledger.apply(key, naming(key))
            assert await other.read(search.versions, [key]) == {key: 1}

        await asyncio.gather(*(write(f"e{number}") for number in range(100)))
        assert len(commits) == 1


async def test_a_write_that_the_database_refuses_spares_its_neighbours(ledger_url):
    async with Ledger(ledger_url) as ledger:
        scopes = {"a": "s", "bad": None, "b": "s"}
        writes = (ledger.apply(key, naming(key, scope)) for key, scope in scopes.items())
        first, bad, last = await asyncio.gather(*writes, return_exceptions=True)
        assert (first, type(bad), last) == (1, LedgerUnavailable, 1)
        assert await ledger.read(search.versions, list(scopes)) == {"a": 1, "b": 1}


async def test_workers_that_write_the_same_effects_in_any_order_do_not_deadlock(ledger_url):
    keys = [f"e{number}" for number in range(30)]

    async def worker(seed):
        async with Ledger(ledger_url) as ledger:
            for turn in range(10):
                shuffled = random.Random(seed * 10 + turn).sample(keys, len(keys))
                await asyncio.gather(*(ledger.apply(key, naming(key)) for key in shuffled))

    await asyncio.gather(*map(worker, range(4)))
    async with Ledger(ledger_url) as ledger:
        assert await ledger.read(search.versions, keys) == dict.fromkeys(keys, 40)
