import pytest

from onceward.ledger import Ledger
from onceward.worker import meter
from tests.once.conftest import provider  # noqa: F401
from tests.service.books import Books


@pytest.fixture(autouse=True)
def quick_gauges(monkeypatch):
    monkeypatch.setattr(meter, "READ_EVERY", 0.3)


@pytest.fixture
async def books(sqlite_url):
    async with Ledger(sqlite_url) as ledger:
        yield Books(ledger)
