"""The real SQLite ledger on the virtual clock, with commits that fail or go unconfirmed."""

import asyncio
import atexit
import shutil
import sqlite3
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from sqlalchemy import event, make_url
from sqlalchemy.exc import OperationalError

from onceward.core import fold
from onceward.core.record import Record
from onceward.ledger import Ledger, codec, schema
from onceward.ledger.database import SQLite

EPOCH = 1_800_000_000.0


def outage():
    return OperationalError("commit", None, sqlite3.OperationalError("simulated outage"))


class Store(SQLite):
    def __init__(self):
        folder = Path(tempfile.mkdtemp(prefix="onceward-simulator-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        self.loop, self.failing = None, False
        url = make_url(f"sqlite:///{folder}/ledger.db")
        super().__init__(url, lambda: EPOCH + (self.loop.now if self.loop else 0))
        # Crashes here are simulated, so waiting for the disk would prove nothing.
        event.listen(self.engine, "connect", lambda c, _: c.execute("PRAGMA synchronous = OFF"))
        schema.migrate(self)
        self.file = sqlite3.connect(self.path, isolation_level=None)
        self.file.execute("PRAGMA synchronous = OFF")
        self.empty = self.backup()

    @contextmanager
    def writing(self, names=()):
        with super().writing(names) as opened:
            yield opened
            if self.failing:
                raise outage()

    def backup(self):
        copy = sqlite3.connect(":memory:")
        self.file.backup(copy)
        return copy

    def restore(self, copy):
        copy.backup(self.file)

    def record(self, effect_id):
        query = "SELECT record FROM onceward_effects WHERE effect_id = ?"
        row = self.file.execute(query, [effect_id]).fetchone()
        return codec.decode_record(row[0]) if row else Record.blank(effect_id)

    def matches_its_events(self, effect_id):
        query = (
            "SELECT at, body FROM onceward_events JOIN onceward_effects ON effect = number "
            "WHERE effect_id = ? ORDER BY onceward_events.version"
        )
        folded = Record.blank(effect_id)
        for at, body in self.file.execute(query, [effect_id]):
            fold.apply(folded, codec.decode_event(body), at)
        return folded == self.record(effect_id)

    def next_visit(self):
        query = "SELECT min(check_at) FROM onceward_effects WHERE check_at IS NOT NULL"
        [at] = self.file.execute(query).fetchone()
        return float("inf") if at is None else at - EPOCH


store = cache(Store)


class SimulatedLedger(Ledger):
    def __init__(self, world):
        super().__init__(world.store)
        self.world = world

    def _commit(self, writes, changes):
        results = super()._commit(writes, changes)
        self.world.judge.committed(results)
        return results

    async def _offload(self, threads, call):
        # Writes that arrive during either pause share the next commit.
        await asyncio.sleep(self.world.random.choice([0, 0, 0.02]))
        self.database.failing = self.world.strikes("commit_fails")
        try:
            result = call()
        finally:
            self.database.failing = False
        await asyncio.sleep(0)
        if self.world.strikes("commit_unknown"):
            raise outage()
        return result
