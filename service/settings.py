"""What the environment chooses."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from onceward.core.errors import ConfigError
from onceward.core.messages import DEFAULT_TASK_QUEUE
from onceward.ledger import Ledger
from onceward.ledger.database import SQLite


@dataclass(frozen=True, repr=False)  # The ledger's address may hold a password.
class Settings:
    home: Path
    ledger: str
    task_queue: str

    @classmethod
    def from_environment(cls, ledger: str | None = None) -> Self:
        home = Path(variable("ONCEWARD_HOME") or ".onceward").expanduser().resolve()
        return cls(
            home,
            ledger or variable("ONCEWARD_LEDGER") or f"sqlite:///{home / 'ledger.db'}",
            variable("ONCEWARD_TASK_QUEUE") or DEFAULT_TASK_QUEUE,
        )

    def existing_ledger(self) -> Ledger:
        """For commands that read: a mistyped path must not look like an empty ledger."""
        ledger = Ledger(self.ledger)
        if isinstance(ledger.database, SQLite) and not ledger.database.path.exists():
            raise ConfigError(
                f"there is no ledger at {ledger.database.path}; set ONCEWARD_HOME or "
                "ONCEWARD_LEDGER, or pass --ledger"
            )
        return ledger


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None
