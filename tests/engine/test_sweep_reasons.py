"""Why a listing failed is logged and stored, so it must hold no credential."""

from types import SimpleNamespace

import pytest

from onceward.core.model.answers import Indeterminate
from onceward.destinations.secrets import note_variable
from onceward.worker.sweeps import sweep


async def test_a_failed_listing_names_no_credential():
    key = "f3a9c1d7e5b24680aa17"
    note_variable(key)

    async def refused():
        return Indeterminate(f"401 for key {key}")

    shop = SimpleNamespace(name="shop", declaration=SimpleNamespace(probe_timeout=5), list=refused)
    with pytest.raises(ConnectionError, match="shop could not be listed: 401 for key") as raised:
        await sweep(None, shop)
    assert key not in str(raised.value)
