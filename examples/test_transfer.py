"""Putting the workflow in transfer/ through each fault. Without its `once`, this test fails."""

import uuid

import pytest
from temporalio.client import Client
from temporalio.worker import Worker
from transfer.activities import deposit, refund, withdraw
from transfer.bank import Bank
from transfer.workflow import MoveMoney, Transfer

from onceward import Onceward
from onceward.testing import each_fault


@pytest.fixture
async def bank(monkeypatch):
    async with Bank({"ada": 100_000, "ben": 0}) as running:
        monkeypatch.setenv("BANK_URL", running.url)
        yield running


async def test_money_moves_once(bank, temporal_address, tmp_path):
    plugin, queue = Onceward(f"sqlite:///{tmp_path}/ledger.db"), uuid.uuid4().hex
    client = await Client.connect(temporal_address, plugins=[plugin])
    activities = [withdraw, deposit, refund]
    async with Worker(client, task_queue=queue, workflows=[MoveMoney], activities=activities):
        for fault in each_fault():
            with fault:
                order = uuid.uuid4().hex
                transfer = Transfer(order, "ada", "ben", 2500)
                await client.execute_workflow(MoveMoney.run, transfer, id=order, task_queue=queue)
                assert len(bank.made(order, "withdraw")) == 1
                assert len(bank.made(order, "deposit")) + len(bank.made(order, "refund")) == 1
            assert not fault.parked
