import pytest
import pytest_asyncio

from onceward.ledger import Ledger
from tests.service.books import Books
from tests.support.service import fresh, serving


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def service(tmp_path_factory, reference_process, temporal_address):
    folder = tmp_path_factory.mktemp("service")
    async with serving(folder, reference_process, temporal_address) as running:
        yield running


@pytest.fixture
def order():
    """An order id that no other test uses."""
    return fresh()


@pytest.fixture
async def books(ledger_url):
    async with Ledger(ledger_url) as ledger:
        yield Books(ledger)
