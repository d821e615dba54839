import pytest

from tests.processes.fleet import fleet_on


@pytest.fixture
async def fleet(tmp_path, temporal_address, postgres, proxy, reference):
    url = postgres.new_database()
    async with fleet_on(tmp_path, temporal_address, url, proxy, reference) as running:
        yield running
