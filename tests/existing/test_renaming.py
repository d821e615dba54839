"""Look-alikes as a workflow meets them, on workers that follow one another."""

from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest
from pydantic import BaseModel
from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Worker

from onceward import Exact, Onceward, once
from onceward.core.model.effects import type_of
from onceward.guarded.decorator import spec_of
from onceward.ledger import search
from tests.existing.flows import Call
from tests.support.command import onceward
from tests.support.service import fresh
from tests.support.waiting import eventually


@pytest.mark.parametrize("changed", [{"name": "refund.v2"}, {"scope": "acme/prod"}])
async def test_an_activity_with_a_new_name_or_scope_pays_no_old_order_again(
    temporal_address, sqlite_url, tmp_path, changed
):
    paid, queue = [], fresh()

    @asynccontextmanager
    async def deployed(name="refund", scope="acme"):
        @activity.defn
        @once(name, identity=["order"], scope=scope, probe=None)
        async def pay(order: str) -> None:
            paid.append(order)

        plugin = Onceward(sqlite_url, reconcile_every="1s")
        client = await Client.connect(temporal_address, plugins=[plugin])

        async def start(order):
            given = ["pay", [order]]
            return await client.start_workflow(Call.run, args=given, id=fresh(), task_queue=queue)

        async def held():
            page = await plugin.engine.ledger.read(search.find, search.Filter(needs_person=True))
            return page.records

        async with Worker(client, task_queue=queue, workflows=[Call], activities=[pay]):
            yield start, held

    async with deployed() as (start, _):
        await (await start("1")).result()
    async with deployed(**changed) as (start, held):
        again = await start("1")
        await (await start("2")).result()
        [record] = await eventually(held)
        assert (record.attention, record.resembles.other.effect_type) == ("lookalike", "refund")
        decision = ["--version", record.version, "--reason", "the same", "--ledger", sqlite_url]
        onceward("mark-done", record.effect_id, *decision, cwd=tmp_path)
        await again.result()
    assert paid == ["1", "2"]


@dataclass
class Plain:
    token: Exact
    order: str


class Model(BaseModel):
    token: Exact
    order: str


def by_parameters(token: Exact, order: str) -> None: ...
def by_dataclass(request: Plain) -> None: ...
def by_model(request: Model) -> None: ...


@pytest.mark.parametrize("function", [by_parameters, by_dataclass, by_model])
def test_once_reads_exact_from_the_annotation(function):
    guarded = once("pay", identity=["token", "order"], scope="s", probe=None)(function)
    assert type_of(spec_of(guarded).shape.model).exact == {"token"}
