"""Bulk actions, erasure, export and metrics."""

import csv
import io
import json
import re
import time

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from onceward.core.errors import ActionRefused
from onceward.core.model.callers import Signature
from onceward.core.protocol.operator_actions import Verb
from onceward.ledger import Ledger
from onceward.ledger.plans import Progress
from onceward.ledger.search import Filter
from onceward.local.processes import free_port
from onceward.operations import bulk, export
from onceward.operations.operator import Operator
from onceward.testing.proxy import Action, Fault
from tests.support.command import ROOT
from tests.support.service import fresh

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def parked(service, order, scope):
    await service.post("blind", fresh())  # Failures in a row would open the breaker.
    service.proxy.add(Fault(Action.DROP, marker=order))
    effect_id = await service.accepted("blind", order, scope=scope)
    await service.until(effect_id, hold="parked")
    return effect_id


async def scrape(service):
    families = text_string_to_metric_families((await service.caller.get("/metrics")).text)
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


@pytest.mark.slow
async def test_bulk_is_a_dry_run_until_executed(service, order):
    ids = [await parked(service, f"{order}-{n}", order) for n in range(2)]
    await service.post("blind", f"{order}-done", scope=order)
    command = ("bulk", "resend", "--scope", order, "--json")
    dry = json.loads((await service.cli(*command)).stdout)
    assert (dry["matched"], dry["effects"]) == (3, ids)
    assert await service.made(f"{order}-0") == 0
    done = json.loads((await service.cli(*command, "--execute", "--reason", "lost")).stdout)
    assert (done["done"], done["refused"]) == (2, 0)
    for number, effect_id in enumerate(ids):
        await service.until(effect_id, state="SETTLED_COMMITTED")
        assert await service.made(f"{order}-{number}") == 1


@pytest.mark.slow
async def test_a_bulk_resend_is_held_to_what_the_dry_run_showed(service, order):
    shown = [await parked(service, f"{order}-{n:02}", order) for n in range(29)]
    wanted, file = ("bulk", "resend", "--attention", "parked", "--scope", order), f"{order}.csv"
    assert "--save FILE" in (await service.cli(*wanted)).stdout
    dry = (await service.cli(*wanted, "--save", file)).stdout
    assert "possible for 29" in dry
    assert dry.endswith(f"onceward bulk resend --only {file} --execute --reason TEXT\n")
    for number in (29, 30):  # These two did arrive.
        service.proxy.add(Fault(Action.LOSE_REPLY, marker=f"{order}-{number}"))
        late = await service.accepted("blind", f"{order}-{number}", scope=order)
        await service.until(late, hold="parked")

    done = await service.cli(*wanted, "--only", file, "--execute", "--reason", "lost", "--json")
    told = json.loads(done.stdout)
    assert (told["done"], told["changed"], told["unlisted"]) == (29, 0, 2)
    for effect_id in shown:
        await service.until(effect_id, state="SETTLED_COMMITTED")
    assert (await service.effect(late))["hold"] == "parked"
    assert [await service.made(f"{order}-{n:02}") for n in range(31)] == [1] * 31


@pytest.mark.parametrize("format", ["csv", "jsonl"])
async def test_only_an_exports_unchanged_rows_are_acted_on(service, order, format):
    _, again, kept = [await parked(service, f"{order}-{n}", order) for n in range(3)]
    lines = (await service.cli("export", "--scope", order, "--format", format)).stdout.splitlines()
    file = service.folder / f"{order}.{format}"
    file.write_text("\n".join(lines[:-3] + lines[-2:]))
    service.proxy.add(landed := Fault(Action.LOSE_REPLY, marker=f"{order}-1"))
    await service.act(again, "resend")
    await service.proxy.struck(landed)
    await service.until(again, hold="parked")

    command = ("bulk", "resend", "--only", file, "--execute", "--reason", "lost")
    done = (await service.cli(*command, status=1)).stdout
    assert "1 done" in done
    assert "1 changed since" in done
    await service.until(kept, state="SETTLED_COMMITTED")
    assert [await service.made(f"{order}-{n}") for n in range(3)] == [0, 1, 1]

    file.write_text("\n".join(lines[:-3]))
    assert "0 done" in (await service.cli(*command)).stdout
    file.write_text(json.dumps({"effect_id": "0" * 64, "version": 1}))
    assert "not in this ledger" in (await service.cli(*command, status=2)).stderr


async def test_a_run_keeps_its_rate_and_skips_what_changed(service, order, monkeypatch):
    ids = [await service.accepted("approved", f"{order}-{n}", scope=order) for n in range(3)]
    for effect_id in ids:
        await service.until(effect_id, hold="approval")
    await parked(service, f"{order}-doubt", order)
    async with Ledger(service.env["ONCEWARD_LEDGER"]) as ledger:
        operator = Operator(ledger, service.temporal, service.queue)
        plan = await bulk.plan(operator, Filter(scope=order), Verb.CANCEL)
        await service.act(ids[0], "approve")
        began = time.monotonic()
        run = bulk.Run(operator, await bulk.save(operator, plan), Signature("ana", "no"), 10)
        progress = await (await run.start()).finish()
        assert time.monotonic() - began >= 0.2
        assert progress == Progress(total=3, done=2, refused=1)
        monkeypatch.setattr(bulk, "MAX_MATCHED", 3)
        with pytest.raises(ActionRefused, match="Narrow"):
            await bulk.plan(operator, Filter(scope=order), Verb.CANCEL)
    await service.until(ids[0], state="SETTLED_COMMITTED")
    assert [await service.made(f"{order}-{n}") for n in range(3)] == [1, 0, 0]


async def test_an_erased_effect_is_still_deduplicated(service, order):
    effect_id = (await service.post("blind", order, note="Ana's address")).json()["effect_id"]
    await service.act(effect_id, "erase")
    assert (await service.post("blind", order, note="Ana's address")).status_code == 200
    assert (await service.post("blind", order, amount="1")).json()["differing"] == ["amount"]
    kept = await service.operator.get("/v1/export", params={"q": order})
    assert (kept.json()["erased"], kept.json()["payloads"]) == (True, {})
    assert "address" not in kept.text
    assert await service.made(order) == 1


async def test_nothing_in_doubt_is_erased(service, order):
    abandoned, seen = [await parked(service, f"{order}-{n}", order) for n in range(2)]
    await service.act(abandoned, "erase", 409)
    await service.act(abandoned, "abandon")
    await service.act(abandoned, "erase", 409)
    await service.act(seen, "mark-done")
    await service.act(seen, "erase")


async def test_an_export_is_paged_and_stays_text(service, order, monkeypatch):
    scope, note = f"=1+{order}", "\x1b[2J\x9b\x7f\u2028\n=cmd"
    for number in range(3):
        await service.post("blind", f"{order}-{number}", scope=scope, note=note)
    assert (await service.caller.get("/v1/export")).status_code == 403
    lines = (await service.operator.get("/v1/export", params={"scope": scope})).text.splitlines()
    assert all(line.isprintable() for line in lines)
    assert [json.loads(line)["fields"]["note"] for line in lines] == [note] * 3
    monkeypatch.setattr(export, "PAGE", 2)
    async with Ledger(service.env["ONCEWARD_LEDGER"]) as ledger:
        chunks = [c async for c in export.export(ledger, Filter(scope=scope), export.Format.CSV)]
    assert len(chunks) == 2
    rows = list(csv.DictReader(io.StringIO("".join(chunks))))
    assert [row["scope"] for row in rows] == [f"'{scope}"] * 3
    printed = await service.cli("export", "--scope", scope, "--format", "csv")
    assert printed.stdout.splitlines() == "".join(chunks).splitlines()
    cells = [export.csv_cell(text) for text in (" @a", "\t=1", "\uff1d1", "a-b")]
    assert cells == ["' @a", "\\t=1", "'\uff1d1", "a-b"]


async def test_metrics_count_what_happened(service, order):
    before = await scrape(service)
    for amount in ("1", "1", "2"):
        await service.post("probed", order, amount=amount)
    service.proxy.add(Fault(Action.LOSE_REPLY, marker=f"{order}-lost"))
    await service.post("probed", f"{order}-lost")
    await parked(service, f"{order}-parked", order)
    after = await scrape(service)
    grown = {key: value - before.get(key, 0) for key, value in after.items()}
    outcomes = ("committed", "duplicate", "conflict")
    assert [grown["onceward_outcomes_total", each, "probed"] for each in outcomes] == [2, 1, 1]
    assert grown["onceward_send_seconds_count", "probed"] == 2
    assert grown["onceward_needs_person", "parked"] == 1
    assert grown["onceward_open_doubts", "AMBIGUOUS"] == 1
    assert after["onceward_oldest_doubt_seconds",] > 0
    alerts = set(re.findall(r"onceward_\w+", (ROOT / "deploy/alerts.yml").read_text()))
    assert alerts
    assert alerts <= {key[0] for key in after}


async def test_only_a_worker_serves_metrics_without_a_token(service):
    port = free_port()
    await service.spawn("worker", "--metrics-port", port, sign=port)
    async with httpx.AsyncClient(timeout=30) as http:
        assert (await http.get(f"{service.url}/metrics")).status_code == 401
        assert "onceward_ledger_up 1.0" in (await http.get(f"http://127.0.0.1:{port}/metrics")).text


async def test_a_bulk_resend_needs_a_dry_run_and_keeps_to_its_versions(service, order):
    again, kept = [await parked(service, f"{order}-{n}", order) for n in range(2)]
    command, execute = ("bulk", "resend", "--scope", order), ("--execute", "--reason", "lost")
    await service.cli(*command, *execute, status=2)
    await service.cli(*command)
    await service.cli("bulk", "abandon", "--scope", order)
    service.proxy.add(landed := Fault(Action.LOSE_REPLY, marker=f"{order}-0"))
    await service.act(again, "resend")
    await service.proxy.struck(landed)
    await service.until(again, hold="parked")
    assert "1 changed since" in (await service.cli(*command, *execute, status=1)).stdout
    await service.until(kept, state="SETTLED_COMMITTED")
    assert [await service.made(f"{order}-{n}") for n in range(2)] == [1, 1]
    abandoned = await service.cli("bulk", "abandon", "--scope", order, *execute, status=1)
    assert "0 done" in abandoned.stdout


async def test_a_bulk_approval_shows_every_payload(service, order):
    for n in range(12):
        effect_id = await service.accepted("approved", f"{order}-{n}", note=f"note {n}.")
    await service.until(effect_id, hold="approval")
    shown = (await service.cli("bulk", "approve", "--type", "approved")).stdout
    assert [n for n in range(12) if f"note {n}." not in shown] == []
