"""A throwaway PostgreSQL server from conda-forge, for tests and benchmarks."""

import asyncio
import getpass
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path
from typing import Self

from onceward.local.processes import Child, free_port
from onceward.local.programs import installed

# PostgreSQL and Gitea refuse to run as root, and `nobody` can't read root's own cache.
UNPRIVILEGED = "nobody" if os.geteuid() == 0 else None


async def binaries(package: str) -> Path:
    shared = Path(tempfile.gettempdir()) / f"onceward-servers-{getpass.getuser()}"
    return await installed(package, shared if UNPRIVILEGED else None)


def unprivileged_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="onceward-test-"))
    if UNPRIVILEGED:
        shutil.chown(folder, UNPRIVILEGED)
    return folder


class Postgres:
    def __init__(self) -> None:
        self.folder = unprivileged_folder()
        self.port = free_port()

    async def start(self) -> Self:
        self.bin = await binaries("postgresql=18")
        data = self.folder / "data"
        if not data.exists():
            initdb = [f"{self.bin}/initdb", f"--pgdata={data}", "-Utest", "-EUTF8", "--no-sync"]
            subprocess.run(initdb, user=UNPRIVILEGED, check=True, capture_output=True, cwd="/")
        command = [self.bin / "postgres", "-D", data, "-h", "127.0.0.1", "-p", self.port, "-k", ""]
        self.child = Child(command, self.folder / "postgres.log", user=UNPRIVILEGED)
        kind = "read-only " if (data / "standby.signal").exists() else ""
        await self.child.ready(f"ready to accept {kind}connections")
        return self

    async def crash(self) -> None:
        """An immediate shutdown: no checkpoint, and recovery from the log at the next start."""
        self.child.signal(signal.SIGQUIT)
        await self.child.exited()

    async def remove(self) -> None:
        await self.crash()
        await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://test@127.0.0.1:{self.port}/{database}"

    def execute(self, statement: str, database: str = "postgres") -> None:
        psql = [f"{self.bin}/psql", "--no-psqlrc", self.url(database), "--command", statement]
        subprocess.run(psql, check=True, stdout=subprocess.DEVNULL)

    def new_database(self) -> str:
        name = f"ledger_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)
