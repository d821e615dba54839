"""Following the activities that run in this process, in workers that are running already.

An interceptor can't be added to such a worker, so this wraps the SDK's own innermost one.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.bridge.worker import Worker as BridgeWorker
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.converter import DataConverter
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker._activity import _ActivityInboundImpl

from onceward.activities import calls
from onceward.core import messages
from onceward.core.errors import ConfigError
from onceward.core.model.identity import Subject
from onceward.core.model.states import Attention
from onceward.core.protocol.transaction import Transaction
from onceward.destinations.base import Destination, Outbound
from onceward.destinations.watch.rules import Request
from onceward.ledger import Ledger
from onceward.ledger.codec import Codec
from onceward.testing.network import Exchange, Sender
from onceward.testing.patching import Call, patched
from onceward.testing.writes import Write, Writes
from onceward.worker.workflow_calls import RPC_TIMEOUT

log = logging.getLogger("onceward.testing")

_BACK_OFF = timedelta(seconds=0.1)
_ONLY_READ = (messages.RECONCILE, messages.STATUS, messages.GUARDED)

_given_up: set[str] = set()
"""The runs and the effects that have parked. No later round, in any test, may count them."""


@dataclass
class _Attempt:
    info: activity.Info
    stuck: dict[str, str] = field(default_factory=dict)
    """Why a person is needed, by effect id."""


class Attempts:
    def __init__(self, writes: Writes, on_parked: Callable[[str], None]) -> None:
        self._writes, self._on_parked = writes, on_parked
        self._running: dict[bytes, activity.Info] = {}
        self._attempt = ContextVar[_Attempt | None]("attempt", default=None)
        self._sender = ContextVar[Sender | None]("sender", default=None)
        self.sender = self._sender.get

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as stack:
            for each in (
                (_ActivityInboundImpl, "execute_activity", self._execute),
                (BridgeWorker, "complete_activity_task", self._complete),
                (ThreadPoolExecutor, "submit", self._submit),
                (calls, "send", self._send),
                (calls, "probe", self._left_alone),
                (Codec, "_call", self._left_alone),
                (DataConverter, "encode", self._left_alone),
                (DataConverter, "decode", self._left_alone),
                (Ledger, "apply", self._apply),
            ):
                stack.enter_context(patched(*each))
            yield

    def in_activity(self) -> bool:
        return self._attempt.get() is not None

    async def _execute(self, call: Call, inbound: Any, input: Any) -> Any:
        info = activity.info()
        if info.activity_type in _ONLY_READ or _run_of(info) in _given_up:
            return await call(input)
        self._running[info.task_token] = info
        self._attempt.set(attempt := _Attempt(info))
        try:
            with self._as(Sender((), partial(self._begin, info, None))):
                return await call(input)
        except ConfigError as error:  # Such as a missing plugin, which no retry would mend.
            attempt.stuck[_run_of(info)] = str(error)
            raise
        finally:
            # A driver is started again for an accepted effect, whoever has terminated it.
            old = _given_up if info.activity_type == messages.RESUME else ()
            if stuck := {id_: why for id_, why in attempt.stuck.items() if id_ not in old}:
                _given_up.update([_run_of(info), *stuck])
                await self._park(inbound._worker._client, info, " ".join(stuck.values()))

    async def _park(self, client: Client, info: activity.Info, why: str) -> None:
        """The workflow is terminated, and from its root, so that no parent makes up for it."""
        runs = {(info.workflow_id, info.workflow_run_id): None}
        try:
            if info.workflow_id:
                with _logging():
                    own = client.get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id)
                    found = await own.describe(rpc_timeout=RPC_TIMEOUT)
                    runs = {(found.root_id, found.root_run_id): None} | runs
        finally:
            # First, or the test might hear of the termination and be interrupted in its clean-up.
            self._on_parked(why)
        ending = asyncio.ensure_future(_terminate(client, list(runs)))
        try:
            await asyncio.shield(ending)
        finally:
            await ending  # The worker may be shutting down by now.

    def _complete(self, call: Call, _: Any, completion: Any) -> Any:
        info = self._running.pop(completion.task_token, None)
        failure = completion.result.failed.failure
        if info and failure.HasField("application_failure_info"):
            delay = failure.application_failure_info.next_retry_delay
            due = delay.ToTimedelta() or _back_off(info)
            limit = info.schedule_to_close_timeout
            # A retry that would have come too late must not be made to come in time.
            in_time = not limit or datetime.now(UTC) + due < info.scheduled_time + limit
            if in_time and due > _BACK_OFF:
                delay.FromTimedelta(_BACK_OFF)
        return call(completion)

    def _begin(self, info: activity.Info, subject: Subject | None, request: Request) -> Exchange:
        effect = (subject.effect_type, subject.effect_id) if subject else (None, None)
        return self._writes.begin(Write(request, info.activity_type, info.activity_id, *effect))

    @contextmanager
    def _as(self, sender: Sender | None) -> Iterator[None]:
        token = self._sender.set(sender)
        try:
            yield
        finally:
            self._sender.reset(token)

    def _submit(self, call: Call, _: Any, function: Call, /, *args: Any, **named: Any) -> Any:
        """`run_in_executor` does not carry context variables into its thread."""
        sender = self._sender.get()

        def followed() -> Any:
            with self._as(sender):
                return function(*args, **named)

        return call(followed) if sender else call(function, *args, **named)

    async def _send(
        self, call: Call, _: None, destination: Destination, outbound: Outbound, *args: Any
    ) -> Any:
        if attempt := self._attempt.get():
            begin = partial(self._begin, attempt.info, outbound.subject)
            self._sender.set(Sender(destination.declaration.harmless, begin))
        return await call(destination, outbound, *args)

    async def _left_alone(self, call: Call, _: Any, *args: Any, **named: Any) -> Any:
        """A probe or a payload codec may POST, and that is no write of the activity's."""
        with self._as(None):
            return await call(*args, **named)

    async def _apply(
        self, call: Call, _: Ledger, effect_id: str, change: Call, *args: Any, **named: Any
    ) -> Any:
        why = None

        def noting(tx: Transaction) -> Any:
            nonlocal why
            result = change(tx)
            why = _why_stuck(tx)
            return result

        result = await call(effect_id, noting, *args, **named)
        if attempt := self._attempt.get():
            attempt.stuck.pop(effect_id, None)
            attempt.stuck |= {effect_id: why} if why else {}
        return result


def _why_stuck(tx: Transaction) -> str | None:
    record = tx.record
    if record.hold and record.hold.needs_person:
        return f"{record.subject.effect_type} needs a person. {record.why(record.hold)}"
    if record.attention is Attention.RESULT:
        return f"{record.subject.effect_type} happened, and needs a person to give its result."
    return None


def _run_of(info: activity.Info) -> str:
    return info.workflow_run_id or info.activity_run_id or ""


def _back_off(info: activity.Info) -> timedelta:
    policy = info.retry_policy or RetryPolicy()
    grown = policy.backoff_coefficient ** min(info.attempt - 1, 20)
    longest = policy.maximum_interval or 100 * policy.initial_interval
    return policy.initial_interval * min(grown, longest / policy.initial_interval)


async def _terminate(client: Client, runs: list[tuple[str | None, str | None]]) -> None:
    for workflow_id, run_id in runs:
        if workflow_id:
            with _logging():
                handle = client.get_workflow_handle(workflow_id, run_id=run_id)
                await handle.terminate(reason="each_fault: parked", rpc_timeout=RPC_TIMEOUT)


@contextmanager
def _logging() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:  # Otherwise it has ended.
            log.warning("a parked workflow may not have been terminated: %s", error)
