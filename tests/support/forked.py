"""`python -m MODULE` as a fork of a process that has already done the slow imports.

A fresh interpreter spends seconds on them, and the tests start hundreds. A fork is still a process
of its own, to be killed or frozen. Tests of how a process starts or ends use a real interpreter.
"""

import multiprocessing
import os
import runpy
import signal
import sys
import threading
from contextlib import suppress

from onceward.local.processes import Child

FORKS = multiprocessing.get_context("forkserver")
# Not `onceward.cli`, which looks at the environment and the terminal as it is imported.
FORKS.set_forkserver_preload(
    [
        "onceward.service.server",
        "onceward.contrast.b5",
        "onceward.worker.plugin",
        "alembic.operations",
        "psycopg",
        "sqlalchemy.dialects.postgresql",
        "rich.progress",
        "typer",
        "uvicorn",
        "pytest",  # Each fork imports the main script.
    ]
)


class Fork:
    """As much of `subprocess.Popen` as the tests need. The streams are paths."""

    def __init__(self, command, *, cwd, env, stdin=os.devnull, stdout, stderr):
        python, flag, *arguments = map(str, command)
        assert (python, flag) == (sys.executable, "-m")
        given = (arguments, cwd, env, stdin, stdout, stderr)
        self._process = FORKS.Process(target=_run_module, args=given, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self.poll()

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class ForkedChild(Child):
    def __init__(self, command, log, env=None):
        log.touch()
        self.log, self._start = log, log.stat().st_size
        env = {**os.environ, **(env or {})}
        self._process = Fork(command, cwd=os.getcwd(), env=env, stdout=log, stderr=log)


def _run_module(arguments, cwd, env, stdin, stdout, stderr):
    os.setsid()
    threading.Thread(target=_die_with_the_tests, daemon=True).start()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.stdin = _redirect(0, stdin, "r")
    sys.stdout = _redirect(1, stdout, "a")
    sys.stderr = _redirect(2, stderr, "a")
    sys.path[:0] = [os.getcwd(), *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def _redirect(descriptor, path, mode):
    with open(path, mode) as file:
        os.dup2(file.fileno(), descriptor)
    return open(descriptor, mode, buffering=1, closefd=False)


def _die_with_the_tests():
    multiprocessing.parent_process().join()
    signal.raise_signal(signal.SIGKILL)
