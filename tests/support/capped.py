"""Caps on a process's CPU time and memory, over what it has used so far. Neither feels load."""

import math
import os
import re
import resource
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.forked import FORKS

needs_caps = pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit and /proc")


@contextmanager
def caps(pid, *, seconds, megabytes):
    """Past its time the process is killed, and past its memory it gets `MemoryError`."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    used = math.ceil(sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"))
    held = int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
    limits = {
        resource.RLIMIT_CPU: used + seconds,
        resource.RLIMIT_DATA: held + (megabytes << 20),
        resource.RLIMIT_CORE: 0,
    }
    before = {kind: resource.prlimit(pid, kind) for kind in limits}
    for kind, limit in limits.items():
        resource.prlimit(pid, kind, (limit, before[kind][1]))
    yield
    for kind, limit in before.items():
        resource.prlimit(pid, kind, limit)


def capped(check, *arguments, seconds=2, megabytes=150):
    """Run a function that asserts in a process of its own, whose traceback goes to stderr."""
    process = FORKS.Process(target=_run, args=(check, arguments, seconds, megabytes), daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 0


def _run(check, arguments, seconds, megabytes):
    with caps(os.getpid(), seconds=seconds, megabytes=megabytes):
        check(*arguments)
