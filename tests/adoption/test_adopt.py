"""`onceward adopt` records what happened before Onceward."""

import json
import sys

import pytest

from onceward import ConfigError, OutcomeKind
from onceward.cli import effect_types
from onceward.core.protocol.adoption import Adoption
from onceward.ledger import Ledger
from onceward.operations import adoption, runner
from onceward.operations.files.effects import EffectRows, ReadOptions
from onceward.operations.files.reader import UnusableFile
from tests.support.command import onceward
from tests.support.counter import BLIND, FIRST, Till, counter_in
from tests.support.pad import ANA, Refund

HEAD = "order_id,amount,destination_id\n"
EXECUTE = ("--execute", "--reason", "backfill")
APP = """
from decimal import Decimal
from pathlib import Path

from temporalio import activity

from onceward import once


@activity.defn
@once("refund.create", identity=["order_id"], scope="acme", probe=None)
async def refund(order_id: str, amount: Decimal) -> str:
    Path("sent").touch()


def plain(): ...
"""


@pytest.fixture
async def counter(tmp_path):
    async with counter_in(tmp_path, Till(**BLIND)) as opened:
        yield opened


@pytest.fixture
def adopt(counter, tmp_path):
    async def adopt(content, by=ANA, **how):
        (path := tmp_path / "old.csv").write_text(content)
        rows = EffectRows(path, Refund, "acme", ReadOptions(happened=True, **how))
        route = counter.engine.routes["refund.create"]
        return await adoption.run(counter.ledger, Refund, route, rows, by, lambda: None)

    return adopt


@pytest.mark.parametrize(
    "content",
    [
        HEAD + "9410,180,0071\n",
        "\ufeffsep=;\r\nOrder ID;AMOUNT;Destination ID;\r\n9410;180,00;0071;\r\n;;;\r\n",
        'order-id\tamount\tdestination id\n 9410 \t180.00\t="0071"\n',
        '{"order_id": "9410", "amount": 180, "destination_id": "0071"}\n',
    ],
)
async def test_a_later_request_is_a_duplicate(counter, adopt, content):
    assert (await adopt(content)).counts == {Adoption.NEW: 1}
    told = await counter.run(FIRST)
    assert (told.kind, told.receipt.destination_id) == (OutcomeKind.DUPLICATE, "0071")
    assert counter.till.made == []


async def test_neither_a_dry_run_nor_a_second_run_writes(counter, adopt):
    assert (await adopt(HEAD + "9410,180,", by=None)).counts == {Adoption.NEW: 1}
    assert await counter.ledger.history(counter.effect_id) is None
    await adopt(HEAD + "9410,180,")
    before = await counter.record()
    assert (await adopt(HEAD + "9410,180.00,")).counts == {Adoption.KNOWN: 1}
    assert await counter.record() == before


@pytest.mark.parametrize(
    ("row", "lost", "message"),
    [
        ("9410,181,", False, "another amount"),
        ("9410,180,re_9", False, "as obj_0"),
        ("9410,180,", True, "decide it by hand"),
    ],
)
async def test_a_row_that_differs_is_reported_and_the_rest_go_in(
    counter, adopt, row, lost, message
):
    if lost:
        counter.till.lose_next_reply()
    await counter.run(FIRST)
    before = await counter.record()
    report = await adopt(f"{HEAD}1,5,\n{row}\n")
    assert report.counts == {Adoption.NEW: 1, Adoption.DIFFERS: 1}
    [difference] = report.differences
    assert difference.line == 3
    assert message in difference.message
    assert await counter.record() == before


@pytest.mark.parametrize(
    ("content", "ignored"),
    [
        ("order_id,amount,Status\n1,5,succeeded\n9410,180,failed", ()),
        ("order_id,amount,Status\n1,5,paid\n9410,180,Canceled", ["status"]),
        ("order_id,amount,Status\n1,5,paid\n9410,180,Unclaimed", ["status"]),
        ("order_id,amount,failure_code\n1,5,\n9410,180,R01", ["failure_code"]),
        (
            '\n{"order_id": "1", "amount": 5, "success": true}'
            '\n{"order_id": "9410", "amount": 180, "success": false}',
            (),
        ),
    ],
)
async def test_a_row_that_failed_is_left_alone_and_can_still_be_paid(
    counter, adopt, content, ignored
):
    report = await adopt(content, ignored=ignored)
    assert report.counts == {Adoption.NEW: 1, Adoption.DIFFERS: 1}
    assert [each.line for each in report.differences] == [3]
    assert (await counter.run(FIRST)).kind is OutcomeKind.COMMITTED
    assert len(counter.till.made) == 1


async def test_where_chooses_and_vouches_but_hides_no_failure(adopt):
    rows = "1,5,a,Betaald\n2,5,b,Betaald\n2,5,b,failed\n3,5,c,Open\n"
    report = await adopt(f"{HEAD.strip()},Status\n{rows}", where=["status=betaald"])
    assert report.counts == {Adoption.NEW: 1, Adoption.DIFFERS: 1}
    assert report.differences[0].message.startswith("line 4: 'Status' is 'failed'")


async def test_what_waits_to_be_sent_is_then_not_sent(counter, adopt):
    await counter.engine.accept(counter.intent, FIRST)
    await adopt(HEAD + "9410,180,re_1")
    assert (await counter.run()).receipt.destination_id == "re_1"
    assert counter.till.made == []


@pytest.mark.parametrize("last", ["x,five,", "9410,180,", "x,5,1.2E+11"])
async def test_one_bad_row_at_the_end_stops_them_all(counter, adopt, last):
    good = "".join(f"{9410 + n},180,\n" for n in range(runner.AT_ONCE + 1))
    with pytest.raises(UnusableFile, match=f"line {runner.AT_ONCE + 3}"):
        await adopt(HEAD + good + last)
    assert await counter.ledger.history(counter.effect_id) is None


@pytest.mark.parametrize(
    ("name", "scope", "cause"),
    [
        ("old_app:refund", "acme/prod", "guarded in acme"),
        ("old_app:plain", "acme", "not a function with @once"),
        ("old_app:misspelt", "acme", "no attribute 'misspelt'"),
        ("no_such_app:refund", "acme", "No module named"),
    ],
)
def test_a_type_or_scope_that_would_protect_nothing(tmp_path, monkeypatch, name, scope, cause):
    (tmp_path / "old_app.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(ConfigError, match=cause):
        effect_types.model_of(name, scope, tmp_path / "onceward.toml")


async def test_the_command_with_a_guarded_function(tmp_path, ledger_url):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "old.csv").write_text(HEAD + "1,9.50,re_1\n2,20,re_2\n")

    def command(*more, status=0):
        where = ("--type", "app:refund", "--scope", "acme", "--ledger", ledger_url)
        return onceward("adopt", "old.csv", *where, *more, cwd=tmp_path, status=status).stdout

    async with Ledger(ledger_url) as ledger:
        assert "2 to adopt" in command()
        assert "2 adopted, 0 already" in command(*EXECUTE)
        (tmp_path / "old.csv").write_text(HEAD + "1,9.5,re_1\n2,21,re_2\n")
        told = json.loads(command(*EXECUTE, "--json", status=1))
        assert (told["adopted"], told["known"], told["differs"]) == (0, 1, 1)
        [difference] = told["differences"]
        found = await ledger.history(difference["effect_id"])
        assert found.record.proof.destination_id == "re_2"
    timeline = onceward("inspect", difference["effect_id"], "--ledger", ledger_url, cwd=tmp_path)
    assert "adopted" in timeline.stdout.lower()
    assert not (tmp_path / "sent").exists()


async def test_the_command_with_a_declared_type(tmp_path, sqlite_url):
    onceward("init", cwd=tmp_path)
    (tmp_path / "old.csv").write_text("order_id,amount\n9410,180.00\n")
    async with Ledger(sqlite_url):
        where = ("--scope", "acme", "--ledger", sqlite_url)
        assert "1 adopted" in onceward("adopt", "old.csv", *where, *EXECUTE, cwd=tmp_path).stdout
