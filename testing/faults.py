"""`each_fault`: a test's own workflow, once for each fault of each write."""

import asyncio
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import product
from types import TracebackType
from typing import Any, Self

from temporalio.exceptions import TemporalError

from onceward.core.errors import ConfigError, OncewardError
from onceward.testing.attempts import Attempts
from onceward.testing.network import FaultKind, Network
from onceward.testing.patching import Call, patched
from onceward.testing.skipping import Skipper
from onceward.testing.writes import Write, Writes, host_names

_ONE_AT_A_TIME = threading.Lock()


def each_fault(*, hosts: Iterable[str] = ()) -> Iterator["Round"]:
    """Rounds to enter with `with`: a clean one, and then three for each write that it saw.

    Only writes to loopback are faulted, and to the `hosts` that are named.
    """
    return _rounds(host_names(hosts))


def _rounds(hosts: frozenset[str]) -> Iterator["Round"]:
    clean = Writes(hosts)
    yield (first := Round("round 1", clean))
    first._require_run()
    learnt = clean.faultable
    # A lost reply comes first. It lasts until the probe shows the write, which is then a witness.
    plan = list(product(learnt, FaultKind))
    if plan and (others := clean.left_alone):
        first._report(f"each_fault {_leaves(others)} Each of {len(plan)} more rounds sends it too.")
    for number, (target, kind) in enumerate(plan, 2):
        writes = Writes(hosts, learnt, target, kind)
        yield (later := Round(f"round {number} of {len(plan) + 1}", writes, target, kind))
        later._require_run()


class Round:
    """One run of the block, with at most one fault."""

    def __init__(
        self, name: str, writes: Writes, target: Write | None = None, kind: FaultKind | None = None
    ) -> None:
        self.kind = kind
        """Equal to "lost reply", "dropped request" or "503". None in the first round."""
        self.activity = target.activity if target else None
        self.request = str(target.request) if target else None
        """Its method, host and path, with `*` for what may be an id or a secret."""
        self._name, self._writes, self._target = name, writes, target
        self._entered = self._open = self._cancelled = False
        self._why_parked: str | None = None

    @property
    def parked(self) -> bool:
        """Whether the block was ended because an effect needs a person."""
        return self._why_parked is not None

    def __str__(self) -> str:
        write = self._writes.struck or self._target
        return f"{self._name}, {self.kind}: {write}" if write else f"{self._name}, with no fault"

    def __repr__(self) -> str:
        return f"<{self}>"

    def __enter__(self) -> Self:
        __tracebackhide__ = True
        if self._entered:
            raise ConfigError("a round of each_fault runs once, so it has one `with fault:`")
        caller = sys._getframe(1)
        self._place = (caller.f_code.co_filename, caller.f_lineno)
        self._thread, self._task = threading.current_thread(), None
        with suppress(RuntimeError):
            self._task = asyncio.current_task()
        attempts, writes = Attempts(self._writes, self._park), self._writes
        skipper = Skipper(may_skip=lambda id_: attempts.in_activity() and writes.at_rest(id_))
        with ExitStack() as stack:
            if not _ONE_AT_A_TIME.acquire(blocking=False):
                raise ConfigError(
                    "another round of each_fault is under way in this process; "
                    "loops can't be nested, or run at the same time"
                )
            stack.callback(_ONE_AT_A_TIME.release)
            stack.enter_context(Network(attempts.sender).faulty())
            stack.enter_context(attempts.following())
            stack.enter_context(skipper.skipping())
            if self._task is None:
                stack.enter_context(patched(asyncio.BaseEventLoop, "run_until_complete", self._run))
            self._undo = stack.pop_all()
        self._entered = self._open = True
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        __tracebackhide__ = True
        self._open = False
        self._undo.close()
        if not self._ended_by_parking(error) and error:
            error.add_note(f"each_fault, {self}{self._so_far()}")
            return False
        if problem := self._problem():
            raise OncewardError(f"each_fault, {self}. {problem}") from None
        if self.parked:
            self._report(f"each_fault parked in {self}. {self._why_parked}")
        return True

    def _run(self, call: Call, loop: asyncio.AbstractEventLoop, future: Any) -> Any:
        """In a sync test, the block waits in `asyncio.run`."""
        if threading.current_thread() is not self._thread:
            return call(future)
        self._task = asyncio.ensure_future(future, loop=loop)
        try:
            return call(self._task)
        finally:
            self._task = None

    def _park(self, why: str) -> None:
        """From the worker's loop, which may be another thread's."""
        if self._open and not self.parked:
            self._why_parked = why
            if task := self._task:
                task.get_loop().call_soon_threadsafe(self._cancel, task)

    def _cancel(self, task: asyncio.Task[Any]) -> None:
        self._cancelled = self._open and task.cancel()

    def _ended_by_parking(self, error: BaseException | None) -> bool:
        """A block that has no task to cancel goes on to hear that its workflow was terminated."""
        if not self._cancelled:
            return self.parked and isinstance(error, Exception)
        if self._task and self._task.uncancel():
            return False  # Someone else has cancelled it too, such as a timeout around the loop.
        return isinstance(error, asyncio.CancelledError | TemporalError)

    def _so_far(self) -> str:
        if self.parked:
            return f". It had parked: {self._why_parked}"
        return ". That fault had not come yet." if self.kind and not self._writes.struck else ""

    def _problem(self) -> str | None:
        writes = self._writes
        if self.kind and writes.struck:
            return None
        if self.parked:
            return f"It needed a person although no fault had come: {self._why_parked}"
        if self.kind:
            return (
                "The fault was never injected, since this round did not make that write. Each "
                "round must make the first round's writes: give it fresh ids, and await its "
                "workflow inside the block."
            )
        if writes.faultable:
            return None
        if writes.left_alone:
            return f"No write can be faulted, since it {_leaves(writes.left_alone)}"
        if writes.unanswered:
            return f"No write was answered. The first was {writes.unanswered[0]}."
        return (
            "No activity made a write, so there is nothing to fault. The worker must run in this "
            "process, the workflow must be awaited inside the block, and the write must go through "
            "http.client (urllib, requests, botocore), httpx or aiohttp, with no mock above those."
        )

    def _require_run(self) -> None:
        if not self._entered or self._open:
            raise ConfigError(
                f"each_fault, {self._name}, was not run before the next was asked for. Write "
                "`for fault in each_fault():` in the test, and `with fault:` inside that loop."
            )

    def _report(self, text: str) -> None:
        """pytest lists it among the warnings. No filter can hide it, or make a failure of it."""
        warnings.showwarning(UserWarning(text), UserWarning, *self._place)


def _leaves(writes: list[Write]) -> str:
    hosts = ", ".join(sorted({f'"{it.host}"' for it in writes}))
    more = f" and {len(writes) - 1} more" if len(writes) > 1 else ""
    return f"leaves alone what is not loopback: {writes[0]}{more}. hosts=[{hosts}] allows that."
