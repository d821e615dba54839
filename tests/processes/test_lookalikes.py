"""Spellings of one id that race through several real services."""

import asyncio

import pytest

from tests.outages.rig import fleet


@pytest.mark.slow
async def test_of_fifty_callers_on_three_workers_one_is_sent(
    tmp_path, reference, temporal_address, postgres
):
    spellings = [
        "".join(it.upper() if number >> at & 1 else it for at, it in enumerate("orders"))
        for number in range(50)
    ]
    url = postgres.new_database()
    async with fleet(tmp_path, reference, temporal_address, url, url, url) as services:
        for order in range(3):
            replies = await asyncio.gather(
                *(
                    services[number % 3].post("blind", f"{spelt}-{order}", wait=0)
                    for number, spelt in enumerate(spellings)
                )
            )
            [sent] = [it.json() for it in replies if it.json()["hold"] != "lookalike"]
            await services[0].until(sent["effect_id"], state="SETTLED_COMMITTED")
    assert len(await reference.committed()) == 3
