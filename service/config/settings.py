"""What the environment chooses."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from onceward.core.errors import ConfigError
from onceward.core.messages import DEFAULT_TASK_QUEUE

_HOME, _LEDGER = ".onceward", "ledger.db"


@dataclass(frozen=True, repr=False)  # The ledger's address may hold a password.
class Settings:
    home: Path
    ledger: str
    task_queue: str
    codec_endpoint: str | None = None
    queue_named: bool = False
    """False if `task_queue` is only the default."""

    @classmethod
    def from_environment(
        cls, ledger: str | None = None, config: Path | None = None, *, beside: bool = False
    ) -> Self:
        """The default home is in the working folder or beside `config`, wherever one is in use.

        With `beside` the working folder is nobody's choice, so no ledger is kept or used there.
        """
        ledger, named = ledger or variable("ONCEWARD_LEDGER"), variable("ONCEWARD_HOME")
        home = Path(named or _HOME).expanduser().resolve()
        if config and not named:
            home = _either(home, (config.resolve().parent / _HOME).resolve(), ledger, beside)
        queue = variable("ONCEWARD_TASK_QUEUE")
        return cls(
            home,
            ledger or f"sqlite:///{home / _LEDGER}",
            queue or DEFAULT_TASK_QUEUE,
            variable("TEMPORAL_CODEC_ENDPOINT"),
            bool(queue),
        )


def _either(working: Path, by_file: Path, ledger: str | None, beside: bool) -> Path:
    # With the ledger elsewhere, a home still holds the tokens and the embedded Temporal.
    here, there = ((it if ledger else it / _LEDGER).exists() for it in (working, by_file))
    if here and (there or beside) and not ledger and working != by_file:
        other = "another is" if there else "this command keeps its own"
        raise ConfigError(
            f"there is a ledger in {working}, but {other} beside the configuration, in {by_file}. "
            "Neither would know what the other has sent. Set ONCEWARD_HOME to the one to use, or "
            "stop its processes and leave only that one, beside the configuration."
        )
    return by_file if not here and (there or beside) else working


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None
