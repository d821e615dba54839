"""Keeping a SQLite ledger off file systems that other hosts can reach."""

import os
import re
from pathlib import Path

import psutil  # type: ignore[import-untyped, unused-ignore]

from onceward.core.errors import ConfigError

# Not 9p or virtiofs, through which a sandbox or a virtual machine sees its own host's disk.
_NETWORK = re.compile(
    r"nfs4?|cifs|smb3|smbfs|afpfs|webdav|afs|ceph|lustre|gpfs|beegfs|gfs2|ocfs2"
    r"|fuse\.(sshfs|glusterfs|ceph(-fuse)?|s3fs|gcsfuse|rclone|juicefs)"
)


def require_local(path: Path) -> None:
    """The log's index is shared memory, so two hosts could each be granted the same claim."""
    try:
        kinds = {Path(it.mountpoint): it.fstype for it in psutil.disk_partitions(all=True)}
    except OSError:  # A sandbox may hide them.
        return
    real = Path(os.path.realpath(path))
    kind = next((kinds[each] for each in (real, *real.parents) if each in kinds), "")
    if _NETWORK.fullmatch(kind):
        raise ConfigError(
            f"the ledger {path} is on a network file system ({kind}), where SQLite can lose "
            "commits. Move it to a local disk, or use PostgreSQL, and set ONCEWARD_LEDGER."
        )
