"""An event loop on a virtual clock, in which a process can crash or freeze at any await."""

import asyncio
import contextvars

PROCESS = contextvars.ContextVar("process", default=None)


class Process:
    def __init__(self, skew):
        self.skew = skew
        self.dead = False
        self.backlog = None
        """While it is frozen, the callbacks that have come due."""
        self.context = contextvars.Context()
        self.context.run(PROCESS.set, self)

    @property
    def responsive(self):
        return not self.dead and self.backlog is None


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 0.0
        self._selector = self
        self._clock_resolution = 1e-6
        self.before_step = lambda process: None

    def select(self, timeout):
        assert timeout is not None, "every task waits and nothing is scheduled"
        self.now += timeout

    def _process_events(self, _):
        pass

    def time(self):
        process = PROCESS.get()
        return self.now + (process.skew if process else 0)

    def call_at(self, when, callback, *args, context=None):
        when -= self.time() - self.now
        context = contextvars.copy_context() if context is None else context
        return super().call_at(when, self._step, callback, args, context, context=context)

    def call_soon(self, callback, *args, context=None):
        if self._closed:  # A dead process's coroutine is being collected.
            return None
        context = contextvars.copy_context() if context is None else context
        handle = asyncio.Handle(self._step, (callback, args, context), self, context)
        self._ready.append(handle)
        return handle

    def _step(self, callback, args, context):
        process = PROCESS.get()
        if process and process.responsive:
            self.before_step(process)
        if process is None or process.responsive:
            callback(*args)
        elif not process.dead:
            process.backlog.append((callback, args, context))

    def outside(self, delay, callback, *args):
        """Schedule something that happens whatever becomes of the current process."""
        context = contextvars.Context()
        context.run(self.call_later, delay, callback, *args)

    def freeze(self, process, seconds):
        process.backlog = []
        self.outside(seconds, self._thaw, process)

    def _thaw(self, process):
        backlog, process.backlog = process.backlog, None
        for callback, args, context in backlog:
            self.call_soon(callback, *args, context=context)
