"""Telling a person that an effect needs one: a line in the log, and the user's callback."""

import asyncio
import inspect
import logging
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from onceward.activities.calls import frames
from onceward.activities.engine import Engine
from onceward.core.errors import ConfigError, LedgerUnavailable
from onceward.core.model.alerts import Alert
from onceward.ledger import alerts
from onceward.ledger.alerts import Channel, Lease

log = logging.getLogger("onceward.attention")

OnAttention = Callable[[Alert], object]

JOB = "on_attention"
PAGE = 100
AT_ONCE = 16
TIMEOUT = 30.0
"""Less than a lease, so that no other worker calls for the same alert meanwhile."""
# Nothing can stop a thread, so the calls that never return are counted.
MOST_STUCK = 200
MOST_STUCK_FOR_ONE = 3
GRACE = 2.0


class CallbackFailed(ConnectionError):
    """Reported as an outage is, since a restart of the worker would not mend it."""


class Alerter:
    def __init__(self, engine: Engine, callback: OnAttention | None) -> None:
        self._ledger, self._health = engine.ledger, engine.health
        self._callback = callback if callback is None else _checked(callback)
        self._calls: dict[asyncio.Task[None], str] = {}
        """With the effect id of each."""
        self._stuck: set[asyncio.Task[None]] = set()
        self._turn = asyncio.Lock()

    async def deliver(self) -> None:
        """A job. It only starts the calls, so that a slow one holds up nothing."""
        async with self._turn:
            if leases := await self._ledger.run(alerts.take, Channel.LOG, PAGE):
                for alert, _, _ in leases:
                    log.warning("%s", alert, extra={"effect_id": alert.effect_id})
                await self._ledger.run(alerts.delivered, leases)
            if self._callback is not None:
                await self._start_calls(self._callback)

    async def close(self) -> None:
        """A call that is cut short is made again, by the next worker."""
        if running := self._calls.keys() - self._stuck:
            await asyncio.wait(running, timeout=GRACE)
        for call in self._calls:
            call.cancel()

    async def _start_calls(self, callback: OnAttention) -> None:
        if len(self._stuck) >= MOST_STUCK:
            raise CallbackFailed(f"{len(self._stuck)} calls of on_attention have never returned")
        stuck = Counter(self._calls[call] for call in self._stuck)
        but = {effect_id for effect_id, count in stuck.items() if count >= MOST_STUCK_FOR_ONE}
        if room := AT_ONCE - len(self._calls) + len(self._stuck):
            for lease in await self._ledger.run(alerts.take, Channel.CALLBACK, room, but):
                call = asyncio.create_task(self._call(callback, lease))
                self._calls[call] = lease.alert.effect_id
                call.add_done_callback(self._calls.pop)
                call.add_done_callback(self._stuck.discard)

    async def _call(self, callback: OnAttention, lease: Lease) -> None:
        alert, loop, call = lease.alert, asyncio.get_running_loop(), asyncio.current_task()
        assert call is not None

        def overdue() -> None:
            self._stuck.add(call)
            self._failed(f"did not return within {TIMEOUT:g} s", alert)

        timer = loop.call_later(TIMEOUT, overdue)
        result: object
        try:
            if inspect.iscoroutinefunction(callback):
                result, error = callback(alert), None
            else:
                result, error = await _in_thread(callback, alert)
            if inspect.isawaitable(result):
                async with asyncio.timeout_at(timer.when()):
                    await result
        except BaseException as raised:  # Even `sys.exit` must not end the worker.
            if call.cancelling():
                raise
            error = raised
        finally:
            timer.cancel()
        if error is None:
            self._health.recovered(JOB)
            with suppress(LedgerUnavailable):  # Then it is repeated.
                await self._ledger.run(alerts.delivered, [lease])
        elif call not in self._stuck:
            self._failed(f"raised {type(error).__name__}", alert, frames(error))

    def _failed(self, how: str, alert: Alert, where: str = "") -> None:
        """Never with the exception's message, which may hold the address of a webhook."""
        log.error("on_attention %s, for effect %s%s", how, alert.effect_id[:12], where)
        self._health.jobs.add(JOB)
        self._health.failed(JOB, CallbackFailed(f"the callback {how}"))


def _checked(callback: OnAttention) -> OnAttention:
    try:
        with suppress(ValueError):  # Some built-ins have no signature.
            inspect.signature(callback).bind(None)
    except TypeError:
        raise ConfigError("on_attention: must be a function that takes one Alert") from None
    if inspect.isgeneratorfunction(callback) or inspect.isasyncgenfunction(callback):
        raise ConfigError("on_attention: must not be a generator, whose body a call would not run")
    return callback


async def _in_thread(callback: OnAttention, alert: Alert) -> tuple[object, BaseException | None]:
    """Its result or its exception. Not in an executor, whose threads Python waits for at exit."""
    ended: Future[tuple[object, BaseException | None]] = Future()
    ended.set_running_or_notify_cancel()

    def run() -> None:
        try:
            ended.set_result((callback(alert), None))
        except BaseException as error:
            ended.set_result((None, error))

    threading.Thread(target=run, name="onceward-on-attention", daemon=True).start()
    return await asyncio.wrap_future(ended)
