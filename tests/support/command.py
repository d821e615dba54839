import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ONCEWARD = [sys.executable, "-m", "onceward.cli"]


def onceward(*arguments, cwd, env=None, status=0, stdin=""):
    done = subprocess.run(
        [*ONCEWARD, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "COLUMNS": "200", **(env or {})},
        input=stdin,
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done
