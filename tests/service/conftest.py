import pytest
import pytest_asyncio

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
