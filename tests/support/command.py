import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.forked import Fork

ROOT = Path(__file__).parents[2]
ONCEWARD = [sys.executable, "-m", "onceward.cli"]


def onceward(*arguments, cwd, env=None, status=0, stdin="", forked=True):
    command = [*ONCEWARD, *map(str, arguments)]
    env = {**os.environ, "COLUMNS": "200", **(env or {})}
    if forked:
        done = _run_forked(command, cwd, env, stdin)
    else:
        done = subprocess.run(
            command, cwd=cwd, env=env, input=stdin, capture_output=True, text=True
        )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


def unforked(*arguments, **options):
    """In a new interpreter, as a user runs it."""
    return onceward(*arguments, forked=False, **options)


def _run_forked(command, cwd, env, text):
    with tempfile.TemporaryDirectory() as folder:
        stdin, stdout, stderr = (Path(folder, name) for name in ("in", "out", "err"))
        stdin.write_text(text)
        fork = Fork(command, cwd=cwd, env=env, stdin=stdin, stdout=stdout, stderr=stderr)
        try:
            return subprocess.CompletedProcess(
                command, fork.wait(), stdout.read_text(), stderr.read_text()
            )
        finally:
            fork.kill()
