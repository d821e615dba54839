"""Which of this process's background jobs keep failing."""

import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

from temporalio.service import RPCError, RPCStatusCode

from onceward.core.errors import LedgerUnavailable, OncewardError, WrongLedger
from onceward.ledger import Ledger, failures
from onceward.ledger.failures import JobFailure

log = logging.getLogger("onceward.health")
# One failure may be a blip.
REPORT_AFTER = 2
# A step of the reconciler may fail here, and from then on be run by other workers.
FORGET_AFTER = 600.0
_OUTAGES = (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED)


class Health:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._process = ledger, process_name()
        self._failures: dict[str, JobFailure] = {}
        self.jobs: set[str] = set()
        """All that have been tried."""
        self._failed_at: dict[str, float] = {}
        self._published: tuple[set[str], float] = (set(), 0)

    @contextmanager
    def watching(self, job: str) -> Iterator[None]:
        """One try at a job. Its exception is logged and counted, and goes no further."""
        self.jobs.add(job)
        try:
            yield
        except WrongLedger:  # No retry mends it, and the process must stop.
            raise
        except Exception as error:
            self.failed(job, error)
        else:
            self.recovered(job)

    def failed(self, job: str, error: Exception) -> None:
        count = self.streak(job) + 1
        expected = isinstance(error, OncewardError | RPCError | ConnectionError)
        cause = str(error) if expected else type(error).__name__
        self._failures[job] = JobFailure(job, self._process, count, cause, _is_outage(error))
        self._failed_at[job] = time.monotonic()
        if count.bit_count() == 1:  # Ever more rarely.
            level, trace = (logging.WARNING, None) if expected else (logging.ERROR, error)
            log.log(level, "%s failed %d time(s): %s", job, count, cause, exc_info=trace)

    def recovered(self, job: str) -> None:
        if self._failures.pop(job, None):
            log.info("%s works again", job)

    def streak(self, job: str) -> int:
        return self._failures[job].count if job in self._failures else 0

    @property
    def failing(self) -> list[JobFailure]:
        since = time.monotonic() - FORGET_AFTER
        return [
            failure
            for job, failure in self._failures.items()
            if failure.count >= REPORT_AFTER and self._failed_at[job] > since
        ]

    async def publish(self) -> None:
        """A job: tell `onceward doctor`, which is another process, through the ledger."""
        failing, now = self.failing, time.monotonic()
        jobs, (before, at) = {each.job for each in failing}, self._published
        if jobs != before or (jobs and now > at + failures.FRESH / 3):
            await self._ledger.run(failures.publish, self._process, failing)
            self._published = (jobs, now)


def process_name() -> str:
    """How the ledger names this process to an operator."""
    return f"{os.getpid()}@{socket.gethostname()}"


def _is_outage(error: Exception) -> bool:
    if isinstance(error, RPCError):
        return error.status in _OUTAGES
    return isinstance(error, LedgerUnavailable | ConnectionError)
