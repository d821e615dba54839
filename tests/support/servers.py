"""Real servers for the tests, fetched from conda-forge."""

import asyncio
import getpass
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from onceward.local.processes import Child, free_port
from onceward.local.programs import installed

# PostgreSQL and Gitea refuse to run as root, and `nobody` can't read root's own cache.
UNPRIVILEGED = "nobody" if os.geteuid() == 0 else None


async def binaries(package):
    shared = Path(tempfile.gettempdir()) / f"onceward-servers-{getpass.getuser()}"
    return await installed(package, shared if UNPRIVILEGED else None)


def unprivileged_folder():
    folder = Path(tempfile.mkdtemp(prefix="onceward-test-"))
    if UNPRIVILEGED:
        shutil.chown(folder, UNPRIVILEGED)
    return folder


class Postgres:
    def __init__(self):
        self.folder = unprivileged_folder()
        self.port = free_port()

    async def start(self):
        self.bin = await binaries("postgresql=18")
        data = self.folder / "data"
        if not data.exists():
            initdb = [self.bin / "initdb", "-D", data, "-U", "test", "-E", "UTF8", "--no-sync"]
            subprocess.run(initdb, user=UNPRIVILEGED, check=True, capture_output=True, cwd="/")
        command = [self.bin / "postgres", "-D", data, "-h", "127.0.0.1", "-p", self.port, "-k", ""]
        self.child = Child(command, self.folder / "postgres.log", user=UNPRIVILEGED)
        await self.child.ready("ready to accept connections")
        return self

    async def crash(self):
        """An immediate shutdown: no checkpoint, and recovery from the log at the next start."""
        self.child.signal(signal.SIGQUIT)
        await self.child.exited()

    async def remove(self):
        await self.crash()
        await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)

    def url(self, database="postgres"):
        return f"postgresql://test@127.0.0.1:{self.port}/{database}"

    def execute(self, statement, database="postgres"):
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self):
        name = f"ledger_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)
