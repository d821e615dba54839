"""The real SQLite ledger on the virtual clock, with commits that fail or go unconfirmed."""

import asyncio
import atexit
import shutil
import sqlite3
import tempfile
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

from sqlalchemy import StaticPool, create_engine, make_url
from sqlalchemy.exc import OperationalError

from onceward.core.model import fold
from onceward.core.model.effects import type_of
from onceward.core.model.record import Record
from onceward.core.protocol.next_actions import Claim
from onceward.ledger import Ledger, pruning, rows, schema, tombstones
from onceward.ledger.database import SQLite
from tests.simulator.plan import CHAOS
from tests.simulator.program import Beacon, payment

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
        # Crashes here are simulated, so a file would prove nothing. Nor would a pool: no
        # transaction spans an await.
        self.file = sqlite3.connect(":memory:", isolation_level=None)
        self.engine = create_engine("sqlite://", creator=lambda: self.file, poolclass=StaticPool)
        self.connection = None
        schema.migrate(self)
        self.connection = self.engine.connect()
        self.engine.connect = partial(nullcontext, self.connection)
        schema.register(self, [type_of(payment()), type_of(Beacon)])
        self.empty = self.backup()

    @contextmanager
    def writing(self, names=()):
        if not self.connection:
            with super().writing(names) as opened:
                yield opened
            return
        with self.file:
            yield self.connection, self.lock(self.connection, names)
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
        if row:
            return rows.snapshot(row[0]) or self.folded(effect_id)
        with self.engine.connect() as connection:
            tombstone = tombstones.of(connection, [effect_id]).get(effect_id)
        return tombstones.record(tombstone) if tombstone else Record.blank(effect_id)

    def prune(self, keep_witnesses=False):
        with self.engine.connect() as connection:
            now = self.now(connection)
            # With so few effects, all would be kept as witnesses. Most seeds have a sample instead.
            keeping = pruning._witnessing if keep_witnesses else lambda *_: set()
            with patch.object(pruning, "_witnessing", keeping):
                found = pruning.find(connection, now, now, 0, 100)
        return pruning.prune(self, found.ready)

    def folded(self, effect_id):
        query = (
            "SELECT at, body FROM onceward_events JOIN onceward_effects ON effect = number "
            "WHERE effect_id = ? ORDER BY onceward_events.version"
        )
        folded = Record.blank(effect_id)
        for at, body in self.file.execute(query, [effect_id]):
            fold.apply(folded, rows.entry(0, at, None, body).event, at)
        return folded

    def matches_its_events(self, record):
        folded = self.folded(record.effect_id)
        return folded == record or (not folded.version and record.pruned)

    def facts(self, prefix, file=None):
        query = "SELECT name, value FROM onceward_facts WHERE name LIKE ?"
        return {name: float(at) for name, at in (file or self.file).execute(query, [prefix + "%"])}

    def plain_payloads(self):
        query = "SELECT count(*) FROM onceward_payloads WHERE body NOT LIKE 'encoded %'"
        return self.file.execute(query).fetchone()[0]

    def restores(self):
        query = "SELECT count(*) FROM onceward_controls WHERE kind = 'restore'"
        return self.file.execute(query).fetchone()[0]

    def next_visit(self):
        query = "SELECT min(visit_at) FROM onceward_effects WHERE visit_at IS NOT NULL"
        [at] = self.file.execute(query).fetchone()
        return float("inf") if at is None else at - EPOCH


store = cache(Store)


class SimulatedLedger(Ledger):
    def __init__(self, world):
        super().__init__(world.store, codec=world.encryption.for_worker())
        self.world, self.refused = world, False

    def _clock(self):
        return self.world.loop.now

    def _commit(self, writes, changes):
        results = super()._commit(writes, changes)
        self.world.judge.committed(writes, results)
        answered = {it.effect_id for it in writes if it.read_set.claim}
        for record in (it for it, _ in changes if it.effect_id in answered):
            true = self.database.matches_its_events(record)
            self.world.judge.require(true, "an answer met a record that is not its fold")
        claimed = any(isinstance(each, Claim) for each in results)
        refused = self.refused and self.world.loop.now < CHAOS / 2
        self.world.judge.require(not (claimed and refused), "a claim that no copy will cover")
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
