"""A worker whose client has a codec, on a real Temporal server, and the commands beside it."""

import asyncio
import dataclasses
import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

import httpx
import pytest
from temporalio import activity
from temporalio.client import Client, WorkflowFailureError
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment
from temporalio.worker import Worker

from onceward import (
    ConfigError,
    Effect,
    EffectConflict,
    FunctionDestination,
    Identity,
    Onceward,
    accept,
    execute_effect,
    once,
)
from onceward.agents import effect_tool
from onceward.ledger import Ledger, search
from tests.adoption.shop import engine_for
from tests.codec.marks import ACCOUNT, stored, traces
from tests.existing.flows import Call
from tests.support.codec import Scrambling
from tests.support.command import onceward
from tests.support.service import OPERATOR_TOKEN, Service, configuration, fresh
from tests.support.waiting import eventually


class Payout(Effect, name="payout"):
    order: Identity[str]
    account: str


class Team:
    """Its bank answers with the account number, as a bare string."""

    def __init__(self, address, url, folder, codec):
        self.address, self.url, self.folder, self.codec = address, url, folder, codec
        self.queue, self.paid, self.after_paying = fresh(), [], lambda: None

    def pay(self, order, account):
        self.paid.append((order, account))
        self.after_paying()
        return f"{account} {order}"

    @asynccontextmanager
    async def working(self, covered=True, probed=False):
        def find(order, account):
            return [f"{account} {order}"] * self.paid.count((order, account))

        @activity.defn
        @once("pay", identity=["order"], scope="acme", probe=find if probed else None)
        def pay(order: str, account: str) -> str:
            return self.pay(order, account)

        async def send(payout, _):
            return {"id": payout.order, "to": self.pay(payout.order, payout.account)}

        routes = {Payout: FunctionDestination("bank", send, probe=None)}
        plugin = Onceward(self.url, routes, reconcile_every=None)
        converter = dataclasses.replace(
            DataConverter.default, payload_codec=self.codec if covered else None
        )
        self.client = await Client.connect(self.address, plugins=[plugin], data_converter=converter)
        self.engine, self.ledger = plugin.engine, plugin.engine.ledger
        work = {"workflows": [Call], "activities": [pay]}
        with ThreadPoolExecutor(4) as threads:
            await self.engine.open()
            async with Worker(
                self.client, task_queue=self.queue, activity_executor=threads, **work
            ):
                yield

    async def start(self, order, account=ACCOUNT):
        arguments = ["pay", [order, account], 5]
        return await self.client.start_workflow(
            Call.run, args=arguments, id=fresh(), task_queue=self.queue
        )

    async def run(self, *arguments):
        return await (await self.start(*arguments)).result()

    async def effect(self, **wanted):
        async def found():
            return (await self.ledger.read(search.find, search.Filter(**wanted))).records

        return (await eventually(found))[0]

    async def histories(self):
        query, events = f"TaskQueue STARTS_WITH '{self.queue}'", []
        async for history in self.client.list_workflows(query).map_histories():
            events += history.events
        assert events
        return b"".join(it.SerializeToString() for it in events)

    async def command(self, *arguments, **options):
        env = {"ONCEWARD_LEDGER": self.url, "TEMPORAL_ADDRESS": self.address}
        done = await asyncio.to_thread(onceward, *arguments, cwd=self.folder, env=env, **options)
        return done.stdout + done.stderr


@pytest.fixture
def team(temporal_address, sqlite_url, tmp_path, codec):
    return Team(temporal_address, sqlite_url, tmp_path, codec)


def lose_the_reply():
    raise ConnectionError


@pytest.mark.parametrize("covered", [True, False])
async def test_the_account_is_in_no_file_log_or_history(team, ledger_url, caplog, covered):
    caplog.set_level(logging.INFO)
    team.url = ledger_url
    async with team.working(covered, probed=True):
        assert [await team.run("1") for _ in range(2)] == [f"{ACCOUNT} 1"] * 2
        with pytest.raises(WorkflowFailureError) as caught:
            await team.run("1", f"{ACCOUNT}9")
        assert caught.value.cause.cause.type == "EffectConflict"
        payout = Payout(order="2", account=ACCOUNT)
        told = await execute_effect(team.client, payout, scope="acme", task_queue=team.queue)
        assert told.receipt.result["to"] == f"{ACCOUNT} 2"
        team.after_paying = lose_the_reply
        assert await team.run("3") == f"{ACCOUNT} 3"
        logged = "".join(str(vars(it)) for it in caplog.records).encode()
        places = (stored(ledger_url), logged, await team.histories())
    assert team.paid == [(order, ACCOUNT) for order in "123"]
    assert [bool(traces(it)) for it in places] == [not covered] * 3


async def test_a_workflow_gets_its_answer_after_the_codec_was_down(team, codec):
    team.after_paying = lambda: setattr(codec, "trouble", ApplicationError("down"))
    async with team.working():
        run = await team.start("1")
        await eventually(lambda: team.paid)
        await team.effect(state="SETTLED_COMMITTED")
        assert codec.failures
        codec.trouble = None
        assert [await run.result(), await team.run("1")] == [f"{ACCOUNT} 1"] * 2
    assert (len(team.paid), traces(stored(team.url))) == (1, [])


async def test_a_worker_that_gains_a_codec_encodes_what_is_there(team):
    async with team.working(covered=False):
        payout = Payout(order="1", account=ACCOUNT)
        await execute_effect(team.client, payout, scope="acme", task_queue=team.queue)
    async with team.working():
        await eventually(lambda: ACCOUNT.encode() not in stored(team.url))
        told = await execute_effect(team.client, payout, scope="acme", task_queue=team.queue)
    assert (told.receipt.result["to"], len(team.paid)) == (f"{ACCOUNT} 1", 1)


async def test_a_bare_result_from_before_the_codec_is_still_the_same_object(team):
    async with team.working(covered=False, probed=True):
        await team.run("1")
    async with team.working(probed=True):
        effect = await team.effect(effect_type="pay")
        await team.command("probe", effect.effect_id, "--reason", "to be sure")
        await team.engine.observe(effect.effect_id, "pay")
        probed = await team.effect(effect_type="pay")
    assert (bool(probed.generation.probes.answered), probed.copies) == (True, 1)


async def test_commands_show_and_take_values_only_through_the_codec_server(team, endpoint):
    team.after_paying, through = lose_the_reply, ("--codec-endpoint", endpoint)
    async with team.working():
        run = await team.start("1")
        parked = await team.effect(needs_person=True)
        effect = parked.effect_id
        for command in (["inspect", effect], ["inspect", effect, "--json"], ["export"]):
            assert ACCOUNT not in await team.command(*command)
            assert ACCOUNT in await team.command(*command, *through)
        assert "--codec-endpoint" in await team.command("inspect", effect)

        done = ("mark-done", effect, "--reason", "seen", "--result", json.dumps(f"{ACCOUNT}!"))
        done += ("--version", parked.version)
        assert "--codec-endpoint" in await team.command(*done, status=2)
        await team.command(*done, *through)
        assert await run.result() == f"{ACCOUNT}!"
    assert (len(team.paid), traces(stored(team.url))) == (1, [])


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("localhost:8081", "must be a URL"),
        ("{endpoint}/wrong", "answered 404"),
        ("http://ana:hunter2@127.0.0.1:1", "can't be reached"),
    ],
)
async def test_a_wrong_endpoint_is_named(team, endpoint, given, said):
    async with team.working():
        await team.run("1")
        effect = (await team.effect(effect_type="pay")).effect_id
    wrong = ("--codec-endpoint", given.format(endpoint=endpoint))
    printed = await team.command("inspect", effect, *wrong, status=2)
    assert (said in printed, "hunter2" in printed) == (True, False)


async def test_accept_encodes_its_row_and_refuses_without_the_codec(team):
    database, payout = engine_for(team.url), Payout(order="1", account=ACCOUNT)
    async with team.working():
        await team.ledger.salt("payout")
    with database.begin() as connection:
        with pytest.raises(ConfigError, match="client="):
            accept(connection, payout, scope="acme")
        accept(connection, payout, scope="acme", client=team.client)
    assert traces(stored(team.url)) == []
    async with team.working():
        await team.effect(state="SETTLED_COMMITTED")
    with database.begin() as connection:
        accept(connection, payout, scope="acme", client=team.client)
        with pytest.raises(EffectConflict):
            accept(connection, Payout(order="1", account="x"), scope="acme", client=team.client)
    database.dispose()
    assert (team.paid, traces(stored(team.url))) == ([("1", ACCOUNT)], [])


async def test_adopt_encodes_before_any_worker_has_run(tmp_path, endpoint):
    (tmp_path / "onceward.toml").write_text(configuration(*["http://127.0.0.1:1"] * 2))
    (tmp_path / "paid.csv").write_text(f"order_id,amount,note\n1,5,{ACCOUNT}\n")
    url = f"sqlite:///{tmp_path}/ledger.db"
    await (await Ledger(url).open()).close()
    adopt = ("adopt", "paid.csv", "--type=keyed", "--scope=acme", "--reason=old", "--execute")
    run = partial(asyncio.to_thread, onceward, *adopt, cwd=tmp_path, env={"ONCEWARD_LEDGER": url})
    await run("--codec-endpoint", endpoint)
    assert "--codec-endpoint" in (await run(status=2)).stderr
    assert (b'"adopted"' in stored(url), traces(stored(url))) == (True, [])


async def test_the_service_encodes_and_its_console_shows(
    tmp_path, proxy, reference, temporal_address, endpoint, codec
):
    service, order = Service(tmp_path, proxy, reference, temporal_address), fresh()
    service.env["TEMPORAL_CODEC_ENDPOINT"] = endpoint
    try:
        await service.start()
        effect = await service.accepted("approved", order, note=ACCOUNT)
        await service.until(effect, attention="approval")
        async with httpx.AsyncClient(base_url=f"{service.url}/console") as console:
            await console.post("/sign-in", data={"name": "ana", "token": OPERATOR_TOKEN})
            for trouble in (None, RuntimeError()):
                codec.trouble = trouble
                for page in ("/approvals", f"/effects/{effect}"):
                    shown = (await console.get(page)).raise_for_status().text
                    assert (ACCOUNT in shown) == (trouble is None)
                    assert bool(re.search("fields are encoded", shown)) == bool(trouble)
        assert (await service.post("keyed", order)).status_code == 503
        codec.trouble = None
        await service.act(effect, "approve")
        await service.until(effect, state="SETTLED_COMMITTED")
        assert await service.made(order) == 1
        await service.post("bounded", order)
        await service.cli("doctor")
        del service.env["TEMPORAL_CODEC_ENDPOINT"]
        assert "unchecked: the salt of" in (await service.cli("doctor")).stdout
        logs = b"".join(it.read_bytes() for it in tmp_path.glob("*.log"))
        assert traces(stored(service.env["ONCEWARD_LEDGER"]) + logs) == []
    finally:
        await service.close()


async def test_a_bare_result_is_still_one_effects_object(team, endpoint):
    through = ("--codec-endpoint", endpoint)
    async with team.working():
        taken = await team.run("1")
        team.after_paying = lose_the_reply
        await team.start("2")
        parked = await team.effect(needs_person=True)
        done = ("mark-done", parked.effect_id, "--reason", "seen", "--destination-id", taken)
        done += ("--version", parked.version)
        assert "--codec-endpoint" in await team.command(*done, status=2)
        assert "can't be two effects" in await team.command(*done, *through, status=2)

        (team.folder / "bank.csv").write_text(
            f"reference,destination_id\n{parked.reference},{taken}\n"
        )
        settle = ("settle", "bank.csv", "--destination", "pay", "--reason", "seen", "--json")
        report = json.loads(await team.command(*settle, *through, status=1))
        assert (len(report["refused"]), report["settled"]) == (1, [])


class TiedToALoop(Scrambling):
    """As one is that keeps a pool of connections."""

    loop = None

    async def _reach_the_key_service(self):
        self.loop = self.loop or asyncio.get_running_loop()
        assert self.loop is asyncio.get_running_loop()


@pytest.mark.parametrize("covered", [True, False])
async def test_accept_encodes_on_one_loop_whether_or_not_the_workers_have_the_codec(team, covered):
    async with team.working(covered):
        await team.ledger.salt("payout")
    converter, database = DataConverter(payload_codec=TiedToALoop()), engine_for(team.url)
    client = await Client.connect(team.address, data_converter=converter)
    with database.begin() as connection:
        for order in "12":
            accept(connection, Payout(order=order, account=ACCOUNT), scope="acme", client=client)
    database.dispose()
    assert traces(stored(team.url)) == []
    async with team.working():
        await eventually(lambda: len(team.paid) == 2)


async def test_accept_refuses_a_ledger_that_no_worker_has_migrated(team):
    async with team.working(covered=False):
        database = engine_for(team.url)
    with database.begin() as connection:
        connection.exec_driver_sql("ALTER TABLE onceward_types DROP COLUMN salt")
        with pytest.raises(ConfigError, match="start a worker"):
            accept(connection, Payout(order="1", account=ACCOUNT), scope="acme")
    database.dispose()


async def test_a_tools_ids_are_no_hash_of_its_fields(team):
    tool, arguments = effect_tool(Payout, scope="acme"), {"order": "1", "account": ACCOUNT}
    async with team.working():
        ask = partial(tool.acall, team.client, arguments, team.queue, request_id="call-1")
        told = [each["status"] for each in await asyncio.gather(ask(), ask())]
        in_activity = ActivityEnvironment(client=team.client)
        for _ in range(2):
            await in_activity.run(tool.perform, arguments, task_queue=team.queue)
        found = await team.ledger.history((await team.effect(effect_type="payout")).effect_id)
    callers = {it.event.caller for it in found.entries if getattr(it.event, "caller", None)}
    assert (told, len(team.paid)) == (["done"] * 2, 1)
    assert len({it.request_id for it in callers}) == 3


async def test_a_worker_without_the_codec_says_so(team, caplog):
    async with team.working():
        await team.run("1")
    async with team.working(covered=False):
        await team.start("2")
        await eventually(lambda: "the salt of pay can't be read" in caplog.text)
        await eventually(lambda: team.engine.health.streak("payload codec"))
    assert len(team.paid) == 1
