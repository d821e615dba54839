"""The demonstrations. An agent's model is scripted; the processes and the kills are real."""

import asyncio
import shlex
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from onceward import OncewardError
from onceward.contrast.stage import Step, staged
from onceward.service.config.settings import Settings, variable

TIMEOUT = 150

Summary = dict[str, Any]


async def play(story: str, show: Callable[[Step], None], keep: bool) -> tuple[Summary, str | None]:
    """The story's summary and, if its ledger is kept, what must precede a command that reads it."""
    script = import_module(f"{__package__}.{story}")
    with tempfile.TemporaryDirectory(prefix="onceward-demo-") as folder:
        async with staged(Path(folder), show) as stage:
            try:
                summary = await asyncio.wait_for(script.run(stage), TIMEOUT)
            except TimeoutError:
                raise OncewardError("the demo stalled after the last step shown") from None
        return summary, _keep(Path(folder)) if keep else None


def _keep(folder: Path) -> str:
    """Put the ledger where commands look, unless one is there."""
    home, prefix = Settings.from_environment().home, ""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (home / "ledger.db").exists() or variable("ONCEWARD_LEDGER"):
        home = Path(tempfile.mkdtemp(prefix="demo-", dir=home))
        prefix = f"ONCEWARD_LEDGER={shlex.quote(f'sqlite:///{home}/ledger.db')} "
    for file in folder.glob("ledger.db*"):
        (home / file.name).write_bytes(file.read_bytes())
    return prefix
