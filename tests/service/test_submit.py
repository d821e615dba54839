import asyncio
import csv
import json
import re
from decimal import Decimal
from types import SimpleNamespace

import pytest

from onceward.core.errors import ConfigError
from onceward.core.model.effects import Effect, Identity, Wording
from onceward.operations.files.cells import DecimalMark
from onceward.operations.files.effects import EffectRows, ReadOptions
from onceward.operations.files.reader import UnusableFile
from onceward.operations.runner import AT_ONCE
from onceward.operations.submission import Submission, check_report
from tests.support.service import Service

HEAD = "order_id,amount\n"


class Refund(Effect, name="refund.create"):
    order_id: Identity[str]
    amount: Decimal
    note: Wording[str] | None = None


class Payout(Effect, name="payout.create"):
    order_id: Identity[str]
    amount: int


@pytest.fixture
def read(tmp_path):
    def read(content, model=Refund, **options):
        path = tmp_path / "refunds.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(EffectRows(path, model, "acme", ReadOptions(**options)))

    return read


@pytest.mark.parametrize(
    "content",
    [
        HEAD + "007,1234\n008,9.50",
        "\ufeffsep=;\r\nOrder ID;AMOUNT;;\r\n007;1.234;;\r\n;;;\r\n008;9,50;;\r\n",
        "Refunds, March\n\n order-id \tAmount\n 007 \t1,234\n008\t9.50\n",
        HEAD + '="007", "1\u00a0234"\n008,"9,50"\n',
        ("\ufeff" + HEAD + "007,1234\r\n008,9.50").encode("utf-16-le"),
        ("\ufeff" + HEAD + "007,1234\r\n008,9.50").encode("utf-16-be"),
        '{"order_id": "007", "amount": 1234}\n\n{"order_id": "008", "amount": "9.50"}\n',
    ],
)
def test_saved_forms_give_the_same_effects(read, content):
    assert [row.intent.payload for row in read(content)] == [
        '{"amount":1234,"order_id":"007"}',
        '{"amount":9.50,"order_id":"008"}',
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HEAD + "a,1.234", "line 2, column amount: '1.234' could be 1.234 or 1234"),
        (HEAD + 'a,1.50\nb,"1,50"', "mixes decimal points and commas"),
        (HEAD + "a,1,50", "line 2, column 3: '50' has no heading"),
        (HEAD + "1.23E+11,$5\n\nb,", "(?s)line 2.*into a number.*line 2.*currency.*line 4.*empty"),
        (HEAD + "a,1\na,1.00", "line 3: .* of line 2, and is the same effect"),
        (HEAD + "a,1\na,2", "a different amount"),
        (HEAD + "a,1\nTotal,1", "row of totals"),
        (HEAD + "Ann,1\nBo,2\nTotal,7", "line 4.*row of totals"),
        (HEAD + '"a,1\nb,2', "line 2: is not valid CSV"),
        (HEAD + "a,x\n" * 60, "and 10 more"),
        pytest.param(HEAD + "a,1\n" * 10_001, "more than 10,000 rows", id="long"),
        (HEAD, "no rows"),
        ("", "is empty"),
        ("a,1\n" + HEAD + "b,2", "line 1: may be a row"),
        ("order_id,amount,who\na,1,x", "--ignore-column 'who'"),
        (HEAD.encode() + b"\xe9,1", "line 2: is not UTF-8"),
        ('{"order_id": "a", "amount": 1}\n{', "line 2: .*is not JSON"),
    ],
)
def test_a_refusal_names_the_cause(read, content, cause):
    with pytest.raises(UnusableFile, match=cause):
        read(content)


def sheet(rows):
    return "order_id;amount\n" + rows.replace("|", "\n")


@pytest.mark.parametrize("cell", ["25.00", "25,00", "25.0", "25.5", "2.5e1", "1.000", "0.0000001"])
def test_cents_with_a_decimal_mark_are_refused(read, cell):
    with pytest.raises(UnusableFile, match=f"line 3, column amount: '{cell}'"):
        read(sheet(f"a;2500|b;{cell}"), Payout)


@pytest.mark.parametrize("value", ["25.00", "2.5e1", '"25.00"', '"1.000"', "true"])
def test_cents_in_json_are_an_integer(read, value):
    with pytest.raises(UnusableFile, match=r"line 1, column amount: .* whole number"):
        read(f'{{"order_id": "a", "amount": {value}}}', Payout)


@pytest.mark.parametrize(
    ("content", "mark"),
    [
        (sheet("a;1000"), None),
        (sheet("a;1 000"), None),
        (sheet("a;1.000"), DecimalMark.COMMA),
        (sheet("a;1,000|b;1,000,000"), None),
        ('{"order_id": "a", "amount": 1000}', None),
        ('{"order_id": "a", "amount": "1000"}', None),
    ],
)
def test_plain_cents_are_read(read, content, mark):
    assert read(content, Payout, decimal_mark=mark)[0].view["fields"]["amount"] == 1000


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        *(
            (f"{one};1.250,00|{two};19,90|{label};1.269,90", [4])
            for one, two in [("00417", "00418"), ("ORD-1", "ORD-2"), ("a@x.org", "b2@y.org")]
            for label in [
                "Total amount",
                "Summe",
                "Total (2 orders)",
                "Итого:",
                "合計",
                "Sous-total",
            ]
        ),
        ("ORD-1;10|ORD-2;20|2;30", [4]),
        ("Ann Lee;10|Bo Chen;20|Summe;30", [4]),
        ("ORD-1;10|Summe;10", [3]),
        ("Summe;10|ORD-1;10", [2]),
        ("Summe;30|ORD-1;10|ORD-2;20", [2]),
        ("ORD-1;10|ORD-2;20|;||Summe;30", [6]),
        ("A1;10|A2;20|Nord;30|B1;5|Süd;5|Gesamt;35", [4, 6, 7]),
        ("Nord;30|A1;10|A2;20|Süd;12|B1;5|B2;7", [2, 5]),
        ("A1;10|A2;20|Netto;30|MwSt;5,70|Brutto;35,70", [4]),
        ("A1;10|A2;20|Saldo;-30", [4]),
        ("A1;10|Bonus;5|A2;20|Summe;35", [5]),
        ("ORD-1;10|ORD-2;20|Summe;25", [4]),
        ("Ann;10|Bo;20|Gesamtbetrag:;7", [4]),
        ("A1;10|A2;7|A3;20|A4;9|Total EUR;30|USD Total;16", [6, 7]),
        ("A1;10|A2;7|Total (3 orders);30", [4]),
        ("A1;33,33|A2;33,33|A3;33,33|Summe;100,00", [5]),
    ],
)
def test_a_row_of_totals_is_refused(read, rows, lines):
    with pytest.raises(UnusableFile) as refusal:
        read(sheet(rows))
    named = re.findall(r"line (\d+)[:,] .* row of totals", str(refusal.value))
    assert sorted(map(int, named)) == lines


@pytest.mark.parametrize(
    "rows",
    [
        "ORD-1;10|ORD-2;20|ORD-3;30",
        "999;10|1000;10",
        "pi_3Nx8;10|ch_1b;10|ORD-7a;20",
        "ann@x.org;10|b.chen2@y.com;10",
        "Ann Lee;10|Bo Chen;20|Cy Young;30",
        "ORD-1;10|ORD-2;20|Bonus;50",
        "ORD-1;0|Bonus;0",
        "Total Oil;10|Ann Sum;25|Summer;7",
        "1001;25|A1002;25|1003;40",
    ],
)
def test_a_row_that_is_only_a_sum_or_only_odd_is_paid(read, rows):
    assert len(read(sheet(rows))) == rows.count("|") + 1


def test_options_settle_what_the_file_does_not(read):
    content = b"order_id;amount;Who\n\xe9;1.234;x"
    (row,) = read(content, encoding="cp1252", decimal_mark=DecimalMark.COMMA, ignored=["who"])
    assert json.loads(row.intent.payload) == {"order_id": "\xe9", "amount": 1234}


@pytest.mark.parametrize("name", ["in.csv", "other.csv", "missing/out.csv"])
def test_the_report_destroys_nothing(tmp_path, name):
    for each in ("in.csv", "other.csv"):
        (tmp_path / each).write_text(HEAD)
    with pytest.raises(ConfigError, match="--out"):
        check_report(tmp_path / name, tmp_path / "in.csv")


async def test_an_interrupted_run_accounts_for_every_row(read):
    class Stuck:
        engine = SimpleNamespace(vet=lambda _: asyncio.sleep(0))

        async def submit(self, *_):
            await asyncio.Event().wait()

    submission = Submission(read(HEAD + "".join(f"a{n},1\n" for n in range(AT_ONCE + 1))))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(submission.run(Stuck(), 1, lambda: None), 0.2)
    outcomes = [each["outcome"] for each in submission.results()]
    assert outcomes == ["unknown"] * AT_ONCE + ["not_submitted"]


async def test_a_file_submitted_twice_is_performed_once(
    tmp_path, reference_process, temporal_address, order
):
    # Not started: the command needs no running service.
    service = Service(tmp_path, reference_process, reference_process, temporal_address)
    orders = [f"00{n}-{order}" for n in range(5)]
    (tmp_path / "in.csv").write_text(HEAD + "".join(f"{each},9.50\n" for each in orders))
    try:
        for outcome in ("committed", "duplicate"):
            await service.cli("submit", "in.csv", "--scope", "acme", "--type", "probed")
            with (tmp_path / "in.csv.outcomes.csv").open(encoding="utf-8-sig") as file:
                told = [(row["order_id"], row["outcome"]) for row in csv.DictReader(file)]
            assert told == [(each, outcome) for each in orders]
        misspelt = ("submit", "in.csv", "--scope", "acne", "--type", "probed")
        assert "has line 2 in acme" in (await service.cli(*misspelt, status=2)).stderr
        assert [await service.made(each) for each in orders] == [1] * 5
        await service.cli(*misspelt, "--unseen")
    finally:
        await service.close()
    assert [await service.made(each) for each in orders] == [2] * 5


async def test_a_renamed_type_does_not_pay_the_file_again(
    tmp_path, reference_process, temporal_address, order
):
    service = Service(tmp_path, reference_process, reference_process, temporal_address)
    (tmp_path / "in.csv").write_text(f"{HEAD}{order},9.50\n")
    command = ("submit", "in.csv", "--scope", "acme", "--type")
    try:
        await service.cli(*command, "blind")
        service.config.write_text(
            service.config.read_text().replace('effects."blind"', "effects.v2")
        )
        again = await service.cli(*command, "v2", "--wait", 0, "--json", status=1)
    finally:
        await service.close()
    assert ('"lookalike"' in again.stdout, await service.made(order)) == (True, 1)
