"""Three calls to the bank at BANK_URL, each made once for a transfer."""

import os

import aiohttp
from temporalio import activity

from onceward import once

from .workflow import Transfer


class Declined(Exception):
    """The bank will never make this movement."""


class Busy(Exception):
    """The bank turned the request away, and may take it later."""


async def move(kind: str, transfer: Transfer, account: str, cents: int) -> str:
    url = f"{os.environ['BANK_URL']}/transfers/{transfer.transfer_id}/{kind}"
    async with aiohttp.request("POST", url, json={"account": account, "cents": cents}) as reply:
        if reply.status == 422:
            raise Declined(await reply.text())
        if reply.status == 429:
            raise Busy(await reply.text())
        reply.raise_for_status()
        return (await reply.json())["id"]


def search(kind: str):
    async def probe(transfer: Transfer) -> list[str]:
        url = f"{os.environ['BANK_URL']}/transfers/{transfer.transfer_id}/{kind}"
        async with aiohttp.request("GET", url, raise_for_status=True) as reply:
            return await reply.json()

    return probe


BANK = {"identity": ["transfer_id"], "scope": "bank/prod", "rejected": Declined, "not_sent": Busy}
SEARCH_LAG = "6s"  # The bank's search shows a movement within this long.


@activity.defn
@once("bank.withdraw", probe=search("withdraw"), settle_within=SEARCH_LAG, **BANK)
async def withdraw(transfer: Transfer) -> str:
    return await move("withdraw", transfer, transfer.source, -transfer.cents)


@activity.defn
@once("bank.deposit", probe=search("deposit"), settle_within=SEARCH_LAG, **BANK)
async def deposit(transfer: Transfer) -> str:
    return await move("deposit", transfer, transfer.target, transfer.cents)


@activity.defn
@once("bank.refund", probe=search("refund"), settle_within=SEARCH_LAG, **BANK)
async def refund(transfer: Transfer) -> str:
    return await move("refund", transfer, transfer.source, transfer.cents)
