"""An event loop on a virtual clock, in which a process can crash or freeze at any await."""

import asyncio
import contextvars

PROCESS = contextvars.ContextVar("process", default=None)


class Process:
    def __init__(self, skew):
        self.skew = skew
        self.dead = self.frozen = False
        self.context = contextvars.Context()
        self.context.run(PROCESS.set, self)

    @property
    def responsive(self):
        return not (self.dead or self.frozen)


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 0.0
        self._selector = self
        self._clock_resolution = 1e-6
        self.before_step = lambda process: None
        self._withheld = {}
        """For each process that is frozen or dead, the callbacks that have come due."""
        self._tasks, self._ending = [], False

    def select(self, timeout):
        assert timeout is not None, "every task waits and nothing is scheduled"
        self.now += timeout

    def _process_events(self, _):
        pass

    def time(self):
        process = PROCESS.get()
        return self.now + (process.skew if process else 0)

    def create_task(self, *args, **options):
        # Held until `close`, since collecting a dead process's task would run its `finally` blocks.
        self._tasks.append(super().create_task(*args, **options))
        return self._tasks[-1]

    def call_at(self, when, callback, *args, context=None):
        when -= self.time() - self.now
        context = contextvars.copy_context() if context is None else context
        return super().call_at(when, self._step, callback, args, context, context=context)

    def call_soon(self, callback, *args, context=None):
        context = contextvars.copy_context() if context is None else context
        handle = asyncio.Handle(self._step, (callback, args, context), self, context)
        self._ready.append(handle)
        return handle

    def _step(self, callback, args, context):
        process = None if self._ending else PROCESS.get()
        if process and process.responsive:
            self.before_step(process)
        if process is None or process.responsive:
            callback(*args)
        else:
            self._withheld.setdefault(process, []).append((callback, args, context))

    def outside(self, delay, callback, *args):
        """Schedule something that happens whatever becomes of the current process."""
        context = contextvars.Context()
        context.run(self.call_later, delay, callback, *args)

    def freeze(self, process, seconds):
        process.frozen = True
        self.outside(seconds, self._thaw, process)

    def _thaw(self, process):
        process.frozen = False
        for callback, args, context in self._withheld.pop(process, []):
            self.call_soon(callback, *args, context=context)

    def close(self):
        """End every task, a dead process's too, so that nothing of this seed runs in the next."""
        self._ending = True
        for process in [*self._withheld]:
            self._thaw(process)
        while tasks := [task for task in self._tasks if not task.done()]:
            # Queued behind each new task's first step, so that its coroutine has begun.
            for task in tasks:
                self.call_soon(task.cancel)
            self.stop()
            self.run_forever()
        super().close()
