"""What SQLite needs, beyond its defaults, to keep every commit."""

import sqlite3
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from sqlalchemy import event

from onceward import ConfigError
from onceward.ledger import Ledger, database, facts, schema


def test_no_commit_can_meet_a_checkpoint_and_the_log_stays_short(sqlite_url, monkeypatch):
    monkeypatch.setattr(database, "WAL_BYTES", 100_000, raising=False)
    ledger, writable = database.database_at(sqlite_url), []

    def meddle(statement):
        if "wal_checkpoint" in statement:
            with closing(sqlite3.connect(ledger.path, timeout=0)) as other:
                try:
                    writable.append(bool(other.execute("BEGIN IMMEDIATE")))
                except sqlite3.OperationalError:
                    writable.append(False)

    event.listen(ledger.engine, "connect", lambda it, _: it.set_trace_callback(meddle))
    schema.migrate(ledger)
    for number in range(50):
        with ledger.writing() as (connection, _):
            assert connection.exec_driver_sql("PRAGMA wal_autocheckpoint").scalar() == 0
            facts.put(connection, ledger, f"filler {number}", "x" * 20_000)
    assert 5 < len(writable) < 25
    assert not any(writable)
    assert ledger.path.with_name("ledger.db-wal").stat().st_size < 200_000
    ledger.engine.dispose()


@pytest.mark.parametrize("kind", ["nfs4", "cifs", "fuse.sshfs"])
async def test_a_network_file_system_is_refused_by_name(tmp_path, monkeypatch, kind):
    share = tmp_path.resolve() / "share"
    (share / "disk").mkdir(parents=True)
    (tmp_path / "link").symlink_to(share)
    mounted = [("/", "ext4"), (share, "autofs"), (share, kind), (share / "disk", "xfs")]
    mounts = [SimpleNamespace(mountpoint=str(at), fstype=it) for at, it in mounted]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    for folder in ("share", "share/new", "link"):
        with pytest.raises(ConfigError, match=rf"network file system \({kind}\)"):
            await Ledger(f"sqlite:///{tmp_path}/{folder}/ledger.db").open()
    assert not list(share.rglob("*.db"))
    for folder in ("share/disk", "shared"):
        async with Ledger(f"sqlite:///{tmp_path}/{folder}/ledger.db"):
            pass
