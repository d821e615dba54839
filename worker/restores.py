"""Noticing a restore, by a copy of the ledger's newest watermarks that Temporal keeps."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from temporalio.service import RPCError

from onceward.core.errors import LedgerUnavailable, SendsHeld
from onceward.core.model.controls import Target
from onceward.core.protocol import watermarks
from onceward.core.protocol.watermarks import PREFIX, Watermarks
from onceward.core.rules import rule
from onceward.ledger import Ledger, controls, facts, job_runs
from onceward.ledger import watermarks as stored
from onceward.worker.temporal_store import Log, TemporalStore

log = logging.getLogger("onceward.restores")
# Each write is an action that Temporal Cloud bills, so all the ledger's processes take turns.
WRITE_EVERY = 10.0
LONGEST_LOG = 500
_JOB = "marks copied"


class RestoreDetector:
    def __init__(self, ledger: Ledger, store: TemporalStore, ledger_id: str) -> None:
        self._ledger, self._store, self._name = ledger, store, f"onceward-marks-{ledger_id}"
        self._checked: Watermarks | None = None
        self._copied: Watermarks | None = None

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Within this, the ledger claims nothing before it has read the copy."""
        copies = self._ledger.watermarks.copies
        copies.append(self._read_copy)
        try:
            yield
        finally:
            copies.remove(self._read_copy)

    async def sync(self, at_once: bool = False) -> None:
        """A job: check the ledger against the watermarks that it had, and update the copy."""
        ledger, known = self._ledger, self._ledger.watermarks
        if (newest := await ledger.read(stored.newest)) != self._checked:
            await self._check(newest)
            self._checked = newest
        if newest == self._copied and not known.uncopied:
            return
        # A process that has just started copies nothing new, so it leaves the turn to its sends.
        free = at_once or known.uncopied or self._copied is None
        if not (free or await ledger.run(job_runs.claim_run, _JOB, WRITE_EVERY)):
            return
        try:
            await self._write_copy()
        except LedgerUnavailable:
            raise
        except Exception as error:
            self._hold(error)
            await ledger.run(job_runs.record_run, _JOB, 0)  # So that the others find out too.
            raise
        self._copied, known.uncopied = newest, None
        await ledger.run(stored.trim)

    async def would_declare(self) -> bool:
        """Whether the next worker will declare a restore. This changes nothing."""
        ledger, found = self._ledger, await self._store.read(self._name, dict[str, float])
        held = await ledger.read(stored.held)
        in_force = await ledger.read(controls.bearing, ledger.database)
        lost = watermarks.lost(
            watermarks.merged(*found.entries), held, in_force.get((Target.ALL, ""), ())
        )
        return found.unreadable or lost is not None

    @rule("nothing is claimed while the copy can't be kept")
    def _hold(self, error: Exception) -> None:
        self._ledger.watermarks.uncopied = _why("brought up to date", error)

    @rule("Temporal's copy of the watermarks is checked")
    async def _read_copy(self) -> Watermarks:
        try:
            return await self._watermarks_in(await self._store.read(self._name, dict[str, float]))
        except Exception as error:
            raise SendsHeld(_why("read", error)) from None

    async def _watermarks_in(self, found: Log[dict[str, float]]) -> Watermarks:
        """What can't be read may have been any watermark, so it counts as a lost one."""
        if not found.unreadable:
            return watermarks.merged(*found.entries)
        log.warning("%s has been overwritten, so it can't rule out a restore", self._name)
        met_at = await self._ledger.run(facts.first_time, f"unreadable copy {found.run_id}")
        return watermarks.merged(*found.entries, {f"{PREFIX}unreadable": met_at})

    async def _write_copy(self) -> None:
        found = await self._store.read(self._name, dict[str, float])
        await self._check(copy := await self._watermarks_in(found))
        whole = watermarks.merged(copy, self._ledger.watermarks.all)
        if not any(name.startswith(PREFIX) for name in whole):
            return
        if not found.open:
            if not await self._store.create(self._name, whole):
                await self._store.append(self._name, whole)
        elif found.unreadable or len(found.entries) >= LONGEST_LOG:
            await self._store.replace(self._name, found, whole)
        elif news := dict(whole.items() - copy.items()):
            await self._store.append(self._name, news)

    async def _check(self, known: Watermarks) -> None:
        self._ledger.watermarks.learn(known)
        await self._ledger.apply("", lambda _: None)  # Any transaction checks them.


def _why(verb: str, error: Exception) -> str:
    cause = error if isinstance(error, RPCError) else type(error).__name__
    return f"Temporal's copy of the ledger's watermarks can't be {verb} ({cause})"
