"""Which plan a bulk command last made here, so that the same command with --execute finds it.

The plan is in the ledger. Its id is kept in the user's own folder, so that one person's dry run
never stands for another's.
"""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from onceward.ledger.plans import KEPT_FOR


class LastPlan:
    def __init__(self, home: Path, *command: object) -> None:
        self._home = home
        self._file = home / f"dry-run-{hashlib.sha256(ascii(command).encode()).hexdigest()}.id"

    def remember(self, plan_id: str) -> bool:
        """False if it can't be written, which must not stop the command."""
        try:
            self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
            for file in filter(_is_stale, self._home.glob("dry-run-*")):
                file.unlink(missing_ok=True)
            self._file.write_text(plan_id)
        except OSError:
            return False
        return True

    def plan_id(self) -> str | None:
        try:
            return None if _is_stale(self._file) else self._file.read_text(errors="replace")
        except OSError:
            return None

    def forget(self) -> None:
        with suppress(OSError):
            self._file.unlink()


def _is_stale(file: Path) -> bool:
    return time.time() - file.stat().st_mtime > KEPT_FOR
