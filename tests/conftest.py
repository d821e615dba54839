import asyncio
import gc
import os
from unittest.mock import patch

import pytest
from hypothesis import settings

from onceward.contrast.reference import ReferenceProcess
from onceward.local.postgres import Postgres
from onceward.testing.proxy import FaultProxy
from tests.support.forked import ForkedChild

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A developer's own cluster and ledger must never be reached from here.
for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "ONCEWARD_"))]:
    del os.environ[name]

# The tests start hundreds of processes, and each would compile the product anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_collection_finish():
    # Every library is imported by now, and the collector need not keep walking them.
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(scope="session", autouse=True)
def forked_workers():
    with patch("onceward.contrast.worker.Child", ForkedChild):
        yield


@pytest.fixture(scope="session")
def postgres():
    server = asyncio.run(Postgres().start())
    yield server
    asyncio.run(server.remove())


@pytest.fixture(scope="session")
def reference_process(tmp_path_factory):
    process = asyncio.run(ReferenceProcess.start(tmp_path_factory.mktemp("reference")))
    yield process
    asyncio.run(process.child.kill())


@pytest.fixture
def reference(reference_process):
    """The reference destination, empty."""
    asyncio.run(reference_process.clear())
    return reference_process


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/ledger.db"


@pytest.fixture(params=["sqlite", "postgresql"])
def ledger_url(request, sqlite_url):
    if request.param == "sqlite":
        return sqlite_url
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
async def proxy(reference):
    async with FaultProxy(reference.url) as running:
        yield running
