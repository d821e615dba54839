"""Child processes that don't outlive their parent."""

import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from onceward.core.errors import OncewardError

_PR_SET_PDEATHSIG = 1
_PRCTL = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port: int = server.getsockname()[1]
        return port


async def accepts(port: int) -> bool:
    try:
        _, writer = await asyncio.open_connection("127.0.0.1", port)
    except OSError:
        return False
    writer.close()
    return True


class Child:
    """Starts at once, and is stopped when its `async with` block ends. Output goes to `log`."""

    def __init__(
        self,
        command: Sequence[object],
        log: Path,
        env: Mapping[str, str] | None = None,
        *,
        user: str | None = None,
    ) -> None:
        self.log = log
        with log.open("ab") as output:
            self._start = output.tell()
            self._process = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **(env or {})},
                user=user,
                # Ctrl-C then reaches only the parent, which stops its children in order.
                start_new_session=True,
                preexec_fn=_die_with_parent,
            )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def output(self) -> str:
        return self.log.read_bytes()[self._start :].decode(errors="replace")

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    async def exited(self) -> int:
        while (status := self.status) is None:
            await asyncio.sleep(0.01)
        return status

    async def kill(self) -> int:
        self.signal(signal.SIGKILL)
        return await self.exited()

    async def stop(self, patience: float = 20) -> int:
        self.signal(signal.SIGTERM)
        self.signal(signal.SIGCONT)
        try:
            return await asyncio.wait_for(self.exited(), patience)
        except TimeoutError:
            return await self.kill()
        finally:
            self.signal(signal.SIGKILL)  # In case this wait was itself cancelled.

    async def ready(self, sign: int | str, patience: float = 90) -> Self:
        """Wait until it listens on a port, or prints some text."""
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + patience
        while not (await accepts(sign) if isinstance(sign, int) else sign in self.output()):
            if self.status is not None or loop.time() > give_up_at:
                raise OncewardError(f"{self.log.stem} did not start: {self.output()[-2000:]}")
            await asyncio.sleep(0.02)
        return self


def _die_with_parent() -> None:
    if _PRCTL:
        _PRCTL(_PR_SET_PDEATHSIG, signal.SIGKILL)
