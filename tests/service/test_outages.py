"""The service when it, Temporal, the ledger or the destination goes away."""

import json
import signal

import psycopg
import pytest

from onceward.local.processes import free_port
from onceward.local.temporal import start_dev_server
from onceward.testing.proxy import Action, Fault, FaultProxy
from tests.support.service import serving
from tests.support.waiting import eventually


@pytest.mark.slow
async def test_requests_are_accepted_with_temporal_down_and_outlive_a_crash(tmp_path, reference):
    port = free_port()
    async with serving(tmp_path, reference, f"127.0.0.1:{port}", tidy=False) as service:
        before = await service.accepted("blind", "before")
        await service.child.kill()
        listed = await service.cli("list", "before", "--json")
        assert before in listed.stdout
        await service.start()
        after = await service.accepted("blind", "after")
        assert (await service.effect(before))["state"] == "PERSISTED"
        assert (await service.caller.get(f"/v1/effects/{'0' * 64}")).status_code == 404
        async with await start_dev_server(tmp_path, port) as temporal:
            for effect_id in (before, after):
                await service.until(effect_id, state="SETTLED_COMMITTED")
            await temporal.kill()
        assert await service.child.stop() == 0
    assert len(await reference.committed()) == 2


@pytest.mark.slow
async def test_an_approval_outlives_its_worker(tmp_path, reference, temporal_address):
    async with serving(tmp_path, reference, temporal_address) as service:
        effect_id = await service.accepted("approved", "1")
        await service.pending_activity(effect_id)
        await service.child.kill()
        await service.start()
        waiting = await service.effect(effect_id)
        assert (waiting["hold"], waiting["fields"]["amount"]) == ("approval", 180)
        await service.cli("approve", effect_id, "--version", waiting["version"], "--reason", "ok")
        await service.until(effect_id, state="SETTLED_COMMITTED")
        assert (await service.post("approved", "1", amount="999")).status_code == 409
    assert [made.item["amount"] for made in await reference.committed()] == ["180.00"]


@pytest.mark.slow
async def test_a_worker_that_dies_before_its_claim_costs_nothing(
    tmp_path, reference, temporal_address, postgres
):
    url = postgres.new_database()
    async with serving(tmp_path, reference, temporal_address, ledger=url) as service:
        with psycopg.connect(url, autocommit=True) as database:
            # Holds up the claim's event, and nothing before it.
            database.execute(
                "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
                " IF NEW.state = 'DISPATCHED' THEN PERFORM pg_advisory_xact_lock(1); END IF;"
                " RETURN NEW; END $$; CREATE TRIGGER stall BEFORE INSERT"
                " ON onceward.onceward_events FOR EACH ROW EXECUTE FUNCTION stall();"
                " SELECT pg_advisory_lock(1)"
            )
            effect_id = await service.accepted("blind", "1")
            blocked = "SELECT 1 FROM pg_locks WHERE NOT granted AND objid = 1"
            await eventually(lambda: database.execute(blocked).fetchone())
            await service.child.kill()
        await service.start()
        effect = await service.until(effect_id, state="SETTLED_COMMITTED")
    assert "AMBIGUOUS" not in {event["state"] for event in effect["events"]}
    assert len(await reference.committed()) == 1


@pytest.mark.slow
async def test_a_ledger_that_turns_read_only_around_a_charge(
    tmp_path, reference, temporal_address, postgres
):
    url = postgres.new_database()
    name = url.rsplit("/", 1)[1]

    def read_only(switch):
        postgres.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = {switch}")
        postgres.execute(
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
        )

    async with serving(tmp_path, reference, temporal_address, ledger=url) as service:
        slow = Fault(Action.DELAY, delay=1)
        service.proxy.add(slow)
        effect_id = await service.accepted("blind", "during")
        await service.proxy.until(lambda exchange: exchange.fault)
        read_only("on")
        await service.proxy.struck(slow)
        assert (await service.post("blind", "refused")).status_code == 503
        assert (await service.effect(effect_id))["state"] == "DISPATCHED"
        read_only("off")
        await service.until(effect_id, state="SETTLED_COMMITTED")
        assert (await service.operator.get("/v1/effects?q=refused")).json()["effects"] == []
    assert [made.item["order_id"] for made in await reference.committed()] == ["during"]


async def test_a_refused_connection_retries_by_itself(tmp_path, reference, temporal_address):
    async with serving(tmp_path, reference, temporal_address) as service:
        await service.proxy.__aexit__()
        effect_id = await service.accepted("blind", "1")

        async def refused():
            return "was not sent" in str(await service.effect(effect_id))

        await eventually(refused)
        async with FaultProxy(reference.url, port=int(service.proxy.url.rsplit(":", 1)[1])):
            await service.until(effect_id, state="SETTLED_COMMITTED")
    assert len(await reference.committed()) == 1


async def test_sigterm_drains(tmp_path, reference, temporal_address):
    async with serving(tmp_path, reference, temporal_address) as service:
        service.proxy.add(Fault(Action.DELAY, delay=1.5))
        effect_id = await service.accepted("blind", "1")
        await service.proxy.until(lambda exchange: exchange.fault)
        service.child.signal(signal.SIGTERM)
        assert await service.child.exited() == 0
        effect = json.loads((await service.cli("inspect", effect_id, "--json")).stdout)
        logged = [json.loads(line)["message"] for line in service.child.output().splitlines()]
    assert effect["state"] == "SETTLED_COMMITTED"
    assert "draining" in logged
