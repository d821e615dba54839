"""What the latest dry run of a bulk command showed, kept for the same command with --execute."""

import hashlib
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from onceward.core.model.record import Record
from onceward.operations.files import selection

KEPT_FOR = 24 * 3600


class Rehearsal:
    def __init__(self, home: Path, *command: object) -> None:
        self._home = home
        self._file = home / f"dry-run-{hashlib.sha256(ascii(command).encode()).hexdigest()}.csv"

    def keep(self, records: Iterable[Record]) -> bool:
        """False if it can't be written, which must not stop a dry run."""
        try:
            self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
            for file in self._home.glob("dry-run-*.csv"):
                if file == self._file or _stale(file):
                    file.unlink(missing_ok=True)
            selection.save(self._file, records)
        except OSError:
            return False
        return True

    def shown(self) -> dict[str, int] | None:
        try:
            return None if _stale(self._file) else selection.read(self._file)
        except OSError:
            return None

    def forget(self) -> None:
        with suppress(OSError):
            self._file.unlink()


def _stale(file: Path) -> bool:
    return time.time() - file.stat().st_mtime > KEPT_FOR
