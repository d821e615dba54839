"""A marked account number, and the search for it."""

import base64
import subprocess
import sys

from sqlalchemy import MetaData, create_engine, make_url, select

from onceward.core import values
from onceward.ledger.database import database_at

ACCOUNT = "DE89370400440532013000"


def traces(blob, secret=ACCOUNT):
    """In clear, in base64 at any offset, or as a hash against which a guess can be tested."""
    shifted = [base64.b64encode(b"x" * n + secret.encode())[4:-4].decode() for n in range(3)]
    hashes = [values.fingerprint(secret), values.digest(secret), values.digest(f'"{secret}"')]
    return [it for it in (secret, *shifted, *(it[:12] for it in hashes)) if it.encode() in blob]


def stored(url):
    """SQLite's files, or every row of PostgreSQL's tables."""
    if url.startswith("sqlite"):
        # Closing one of its files here would drop this process's locks on it.
        read = "import glob, sys\nfor it in glob.glob(sys.argv[1] + '*'):\n"
        read += "    sys.stdout.buffer.write(open(it, 'rb').read())"
        return subprocess.check_output([sys.executable, "-c", read, make_url(url).database])
    engine, tables = create_engine(database_at(url).engine.url), MetaData(schema="onceward")
    with engine.connect() as connection:
        tables.reflect(connection)
        rows = [row for it in tables.tables.values() for row in connection.execute(select(it))]
    engine.dispose()
    return "".join(str(cell) for row in rows for cell in row).encode()
