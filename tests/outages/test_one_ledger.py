"""The wrong ledger, no ledger, and one that can't be trusted with a commit."""

import json

import psycopg
import pytest

from onceward import OncewardError
from onceward.ledger import Ledger, facts
from tests.outages.rig import doctor, fleet, metric
from tests.support.command import onceward
from tests.support.waiting import eventually


async def id_of(url):
    async with Ledger(url).existing() as ledger:
        return await ledger.read(facts.ledger_id)


@pytest.mark.slow
async def test_a_second_ledger_is_refused_until_it_is_switched_to(
    tmp_path, reference, temporal_address
):
    pair = fleet(tmp_path, reference, temporal_address, None, None, start=False)
    async with pair as (first, second):
        await first.start()
        assert (await first.post("blind", "1")).status_code == 201
        with pytest.raises(OncewardError, match="switch-ledger"):
            await second.start()
        refusal = second.children[-1].output()
        assert "Traceback" not in refusal
        ids = [await id_of(each.env["ONCEWARD_LEDGER"]) for each in (first, second)]
        for text in (refusal, await doctor(second, status=1)):
            assert all(each in text for each in ids), text
        assert "still serves" in (await second.cli("switch-ledger", status=2)).stderr

        assert await first.child.stop() == 0
        with pytest.raises(OncewardError, match="switch-ledger"):
            await second.spawn("worker", sign="worker started")
        switched = json.loads((await second.cli("switch-ledger", "--json")).stdout)
        assert [switched[key]["id"] for key in ("replaced", "ledger")] == ids
        await second.start()
        assert (await second.post("blind", "1", wait=0)).json()["outcome"] == "unknown"
        await second.control("end-restore")
        assert (await second.post("blind", "2")).status_code == 201
        with pytest.raises(OncewardError, match="switch-ledger"):
            await first.start()
    assert len(await reference.committed()) == 2


def test_only_init_of_the_commands_creates_a_ledger(tmp_path, ledger_url):
    where = {"cwd": tmp_path, "env": {"ONCEWARD_LEDGER": ledger_url}}
    for command in (["pause", "--reason", "incident"], ["list"]):
        assert "there is no ledger there" in onceward(*command, **where, status=2).stderr
    assert not list(tmp_path.glob("*.db"))
    onceward("init", **where)
    onceward("pause", "--reason", "incident", **where)


async def test_a_url_that_lacks_its_search_path_finds_no_ledger(tmp_path, postgres):
    url = postgres.new_database()
    postgres.execute("CREATE SCHEMA ours", url.rpartition("/")[2])
    async with Ledger(f"{url}?options=-csearch_path%3Dours"):
        pass
    refused = onceward("pause", "--reason", "incident", "--ledger", url, cwd=tmp_path, status=2)
    assert "there is no ledger there" in refused.stderr


@pytest.mark.slow
async def test_the_settings_of_a_role_are_not_trusted(
    tmp_path, reference, temporal_address, postgres
):
    url = postgres.new_database()
    name = url.rpartition("/")[2]

    def configure(setting):
        postgres.execute(f"ALTER ROLE test IN DATABASE {name} SET {setting}")
        postgres.execute(
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
        )

    configure("synchronous_commit = off")
    async with fleet(tmp_path, reference, temporal_address, url) as [service]:
        with psycopg.connect(url, autocommit=True) as database:
            assert database.execute("SHOW synchronous_commit").fetchone() == ("off",)
            database.execute(
                "CREATE TABLE seen (setting text); CREATE FUNCTION note() RETURNS trigger"
                " LANGUAGE plpgsql AS $$ BEGIN INSERT INTO public.seen"
                " VALUES (current_setting('synchronous_commit')); RETURN NEW; END $$;"
                " CREATE CONSTRAINT TRIGGER note AFTER INSERT ON onceward.onceward_events"
                " INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()"
            )
            assert (await service.post("blind", "1")).status_code == 201
            assert database.execute("SELECT DISTINCT * FROM seen").fetchall() == [("on",)]

        configure("default_transaction_read_only = on")
        # The first of these may fail only for its dead connection.
        for _ in range(3):
            assert (await service.caller.get("/healthz")).status_code == 503
            assert await metric(service, "ledger_up") == 0
        assert "read-only" in await doctor(service, status=1)
        configure("default_transaction_read_only = off")
        await eventually(lambda: metric(service, "ledger_up"))
        assert (await service.caller.get("/healthz")).status_code == 200
        assert await metric(service, 'restore{declared_by="itself"}') == 0
