"""`scan` as a person meets it: bad input, a server in trouble, and other people's text."""

import asyncio
import json
import os
import signal
import textwrap
from datetime import UTC, datetime, timedelta

import pytest
from temporalio import activity
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode, _BridgeServiceClient
from typer.testing import CliRunner

from onceward import ConfigError
from onceward.cli.main import app
from onceward.cli.since import start_of
from onceward.core.errors import OncewardError
from onceward.guarded.decorator import spec_of
from onceward.local import temporal
from onceward.local.processes import free_port
from onceward.operations.scan import namespace, scanner
from onceward.worker.guard_task import name_of
from tests.scan.attempts import scripted
from tests.support.command import onceward

NOW = datetime(2026, 3, 10, 12, tzinfo=UTC)
HISTORY = "get_workflow_execution_history"


@pytest.mark.parametrize(
    ("hours", "forms"),
    [
        (720, ["30d", "30 days", " 30D ", "30 days ago", "-30d", "1mo", "1 month"]),
        (336, ["2w", "2 weeks"]),
        (36, ["36h", "1.5d", "1d12h", "1 day 12 hours", "yesterday", "2026-03-09", "20260309"]),
        (1, ["60m", "60 mins", "3600s", "2026-03-10 11:00 UTC", "2026-03-10T13:00+02:00"]),
    ],
)
def test_since_as_people_type_it(hours, forms):
    assert {start_of(it, NOW) for it in forms} == {NOW - timedelta(hours=hours)}


def test_since_before_any_history():
    forms = ("all", "9" * 400 + "y", "0001-01-01T00:00+05:00")
    assert {start_of(it, NOW).timestamp() for it in forms} == {0}


@pytest.mark.parametrize("typed", ["30", "", "soon", "5ms", "1M", "03/04/2026", "2027-01-01"])
def test_a_since_that_could_mean_anything_is_refused(typed):
    with pytest.raises(ConfigError, match="--since"):
        start_of(typed, NOW)


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["--query", "Colour = 'red'"], {}, "--query: invalid query"),
        (["--query", "Order"], {}, "Write a filter like"),
        (["--query", "WorkflowId = 'a' ORDER BY StartTime"], {}, "ORDER BY"),
        ([], {"TEMPORAL_NAMESPACE": "missing"}, "no namespace missing"),
        ([], {"TEMPORAL_ADDRESS": f"127.0.0.1:{free_port()}"}, "can't be reached"),
        ([], {"TEMPORAL_ADDRESS": f"bob:not-a-real-key@127.0.0.1:{free_port()}"}, "be reached"),
        (["--query", "WorkflowId = '\udce9'"], {}, "not UTF-8"),
        ([], {"TEMPORAL_API_KEY": "not-a-real-key"}, "can't be reached"),  # It turns TLS on.
    ],
)
async def test_a_mistake_is_one_line_that_names_it(site, arguments, env, cause):
    done = await site.command(*arguments, env=env, status=2)
    [line] = done.stderr.splitlines()
    assert cause in line
    assert "not-a-real-key" not in line
    assert done.stdout == ""


def test_it_starts_no_server_of_its_own(tmp_path):
    env = {"TEMPORAL_CONFIG_FILE": os.devnull}
    assert "TEMPORAL_ADDRESS" in onceward("scan", cwd=tmp_path, env=env, status=2).stderr
    assert list(tmp_path.iterdir()) == []


async def test_nothing_to_scan(site):
    assert await site.scan() == {"activities": []}
    assert "No activity shows since" in (await site.command()).stdout


@pytest.mark.parametrize("name", ["pay", "class", "[red]\x1b[2J\"')\nimport os # :smile: é\u202e"])
async def test_names_stay_text_and_the_snippet_guards_that_activity(site, name):
    workflow_id = f"[/b]\x1b]0;title\x07{site.queue}"
    async with site.worker(scripted(name, TimeoutError()), scripted("often")):
        await site.run("often", "often", name, id=workflow_id)
    await site.listed(1)
    text, document = (await site.command()).stdout, (await site.command("--json")).stdout
    assert (text + document).replace("\n", "").isprintable()
    assert f"  [/b]\\x1b]0;title\\x07{site.queue}\n" in text
    assert "only the last failure is kept" in text
    worst = json.loads(document)["activities"][0]
    assert (worst["type"], worst["workflows"]) == (name, [workflow_id])
    snippet = text[text.index("    from onceward") : text.rindex("    client =")]
    exec(textwrap.dedent(snippet), defined := {"activity": activity})
    function = [*defined.values()][-1]
    assert name_of(function) == name
    assert spec_of(function)


@pytest.fixture
async def twenty(site):
    async with site.worker(scripted("pay", TimeoutError())):
        await asyncio.gather(*(site.run("pay") for _ in range(20)))
    await site.listed(20)
    return site


def scan_through(site, monkeypatch, before):
    """In this process, with `before` ahead of each call to the real server."""
    calls, real = [], _BridgeServiceClient._rpc_call

    async def call(self, rpc, *arguments, **options):
        calls.append(rpc)
        await before(rpc, calls.count(rpc))
        return await real(self, rpc, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(_BridgeServiceClient, "_rpc_call", call)
        patch.setattr(namespace, "_FIRST_PAUSE", 0.001)
        env = {"TEMPORAL_ADDRESS": site.address}
        done = CliRunner().invoke(app, ["scan", "--json", "--query", site.query], env=env)
    assert {it.partition("_")[0] for it in calls} <= {"count", "list", "get", "describe"}
    return done


def failing(status, numbers):
    async def before(rpc, number):
        if rpc == HISTORY and number in numbers:
            raise RPCError("an imitation", status, b"")

    return before


@pytest.mark.parametrize(
    ("status", "numbers", "runs", "exit_code"),
    [
        (RPCStatusCode.NOT_FOUND, (3, 9), [18], 0),
        (RPCStatusCode.UNAVAILABLE, (3, 9), [20], 0),
        (RPCStatusCode.RESOURCE_EXHAUSTED, range(5, 15), [20], 0),
        (RPCStatusCode.DATA_LOSS, (3,), [19], 1),
        (RPCStatusCode.UNAVAILABLE, range(18, 999), range(1, 18), 1),
    ],
)
def test_a_history_that_is_not_given(twenty, monkeypatch, status, numbers, runs, exit_code):
    done = scan_through(twenty, monkeypatch, failing(status, numbers))
    found = json.loads(done.stdout)
    assert found["activities"][0]["runs"] in runs
    assert (done.exit_code, found.get("partial", False)) == (exit_code, bool(exit_code))


def test_no_permission(twenty, monkeypatch):
    done = scan_through(twenty, monkeypatch, failing(RPCStatusCode.PERMISSION_DENIED, range(99)))
    assert isinstance(done.exception, OncewardError)
    assert "may not read the workflows" in str(done.exception)


def test_an_interrupted_scan_prints_what_it_has(twenty, monkeypatch):
    async def hanging(rpc, number):
        if rpc == HISTORY and number > 5:
            if number == 5 + scanner.AT_ONCE:  # Every reader is stuck, and none can begin another.
                os.kill(os.getpid(), signal.SIGINT)
            await asyncio.Future()

    done = scan_through(twenty, monkeypatch, hanging)
    found = json.loads(done.stdout)
    assert (done.exit_code, found["partial"], found["activities"][0]["suspect"]) == (130, True, 5)
    assert "partial, with 5 of 20 workflow runs read" in done.stderr


async def test_a_workflow_that_closes_between_two_pages_is_listed_once(site, monkeypatch):
    monkeypatch.setattr(namespace, "PAGE", 1)
    handles = [await site.start() for _ in range(3)]
    await site.listed(0, running=3)
    listing = namespace.Namespace(site.client, pytest.fail).workflows(site.query)
    first = await anext(listing)
    for handle in handles:
        await handle.terminate()
    await site.listed(3)
    ids = [it.execution.workflow_id for it in [first, *[it async for it in listing]]]
    assert sorted(ids) == sorted(it.id for it in handles)


@pytest.mark.slow
async def test_it_finishes_under_a_real_rate_limit(site, tmp_path, monkeypatch):
    limit = "--dynamic-config-value=frontend.namespaceRPS=10"
    monkeypatch.setattr(temporal, "_TUNING", (*temporal._TUNING, limit))
    async with temporal.dev_server(tmp_path) as site.address:
        site.client = await Client.connect(site.address)
        for _ in range(40):
            await site.start()
        await site.listed(0, running=40)
        done = await site.command()
    assert "limiting the rate" in done.stderr
    assert "in the 40 workflow runs" in done.stdout
