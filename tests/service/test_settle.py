"""Settling from a statement, on a real ledger."""

import asyncio
import json
from functools import partial

import pytest

from onceward import Ok
from onceward.core.errors import ActionRefused
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.identity import stamp_of
from onceward.core.protocol.operator_actions import Verb
from onceward.ledger import Ledger, controls
from onceward.ledger.search import Filter
from onceward.operations import settlement
from onceward.operations.files import statement
from onceward.operations.files.reader import UnusableFile
from onceward.operations.operator import Operator
from onceward.testing.proxy import Action, Fault
from tests.service.books import Books
from tests.support.command import onceward
from tests.support.pad import ANA
from tests.support.waiting import eventually


def told(report):
    lists = {name: items for name, items in vars(report).items() if isinstance(items, list)}
    return {
        name: sorted(it.identity["order_id"] if it.identity else it.reference for it in items)
        for name, items in lists.items()
        if items
    }


async def test_a_statement_settles_what_it_shows_and_reports_the_rest(books):
    shown, double, absent = [await books.send(it) for it in ("shown", "double", "absent")]
    hashed = await books.send("hashed", reference_style="uuid")
    _, other = await books.send("done", Ok("re_5")), await books.send("other", Ok("re_6"))
    sending, elsewhere = await books.send("sending", None), await books.send("far", to="mail")
    gone = await books.act(await books.send("gone"), Verb.ABANDON)
    await books.send("unlisted", Ok("re_0"))
    rows = [
        *[(shown.reference, "re_1")] * 2,
        (double.reference, "re_2"),
        (double.reference, "re_3"),
        (hashed.stamp(), None),
        (None, "re_5"),
        (other.reference, "re_7"),
        (sending.reference, "re_8"),
        (elsewhere.reference, "re_9"),
        (gone.reference, "re_10"),
    ]
    rest = {
        "refused": ["sending"],
        "twice": ["double"],
        "differing": ["gone", "other"],
        "unknown": [elsewhere.reference],
        "missing": ["absent", "unlisted"],
    }
    expected = {"settled": ["double", "hashed", "shown"], **rest}
    assert told(await books.settle(*rows, by=None)) == expected
    assert await books.now(shown) == shown
    assert told(await books.settle(*rows)) == expected
    assert (first := await books.now(shown)).proof.destination_id == "re_1"
    assert told(await books.settle(*rows)) == rest
    assert [await books.now(it) for it in (shown, absent, elsewhere)] == [first, absent, elsewhere]
    assert told(await books.settle(until=absent.created_at)) == {"missing": ["double", "shown"]}


async def test_an_earlier_object_does_not_commit_a_reopened_effect(books):
    abandoned = await books.act(await books.send("abandoned"), Verb.ABANDON)
    undone = await books.act(await books.send("undone", Ok("re_1")), Verb.REVERSE)
    typed = await books.act(await books.send("typed"), Verb.MARK_DONE, destination_id="re_2")
    await books.act(typed, Verb.REVERSE)
    rows = [(abandoned.reference, "re_0"), (undone.reference, "re_1"), (typed.reference, "re_2")]
    assert told(await books.settle(*rows)) == {"differing": ["abandoned"]}
    again = {}
    for record in (abandoned, undone, typed):
        await books.act(record, Verb.REOPEN)
        order = record.subject.identity["order_id"]
        again[order] = await books.send(order)
    rows += [(None, "re_1"), (again["typed"].reference, "re_2")]
    report = told(await books.settle(*rows))
    assert report == {"differing": ["abandoned"], "missing": ["abandoned", "typed", "undone"]}
    assert [(await books.now(it)).hold for it in again.values()] == ["parked"] * 3

    report = told(await books.settle(*((again["undone"].reference, it) for it in ("a", "b"))))
    assert (report["settled"], report["twice"]) == (["undone"], ["undone"])


async def test_a_send_that_a_restore_forgot_is_found_in_any_form(books):
    await books.ledger.run(controls.place, ControlKind.RESTORE, Target.ALL, "", ANA)

    async def held(style):
        record = await books.send(str(style), reference_style=style, send_timeout=0.01)
        return record if record.hold == "release" else None

    rows = []
    for style in (None, "uuid", "hex:20"):
        record = await eventually(partial(held, style))
        rows.append((stamp_of(record.reference, style), None))
    assert told(await books.settle(*rows)) == {"settled": ["None", "hex:20", "uuid"]}


async def test_one_object_is_not_two_effects(books):
    send = partial(books.send, accounts=("acme*", "zeta"))
    await send("first", Ok("7"))
    second, third = await send("second", scope="acme/eu"), await send("third")
    with pytest.raises(ActionRefused, match=r"7 is also the id of first \(refund.create in acme"):
        await books.act(second, Verb.MARK_DONE, destination_id=" 7 ")
    [refused] = (await books.settle((second.reference, "7"))).refused
    assert "id of first" in refused.message
    both = told(await books.settle((second.reference, "8"), (third.reference, "8")))
    assert (both["refused"], both.get("settled")) == (["second", "third"], None)

    for apart in (await send("tenant", scope="zeta"), await send("mail", to="mail")):
        await books.act(apart, Verb.MARK_DONE, destination_id="7")
    await books.act(second, Verb.MARK_DONE, destination_id="third")  # Only a business id.


REF = "ow_" + "ab" * 16


@pytest.mark.parametrize(
    "content",
    [
        f"reference,destination_id\n{REF},007\nreference,destination_id\n",
        f'Payouts\r\n\r\nDestination ID;Sum;Reference\r\n="007";1,5;{REF.upper()}\r\n;1,5;\r\n',
        f"reference\tdestination_id\nRefund <{REF}@shop>\t007",
    ],
)
def test_saved_forms_give_the_same_row(tmp_path, content):
    (file := tmp_path / "f.csv").write_text(content, "utf-8-sig", newline="")
    [row], _ = statement.read(file, "", "reference", None)
    assert (REF in row.reference, row.destination_id) == (True, "007")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("memo,id\na,b", "must name 'reference'.* it has 'memo', 'id'"),
        ("reference,number\na,b", "--id-column"),
        ("reference,id,id\na,b,c", "once"),
        ("reference,id\n\xe9,1", "--encoding cp1252"),
    ],
)
def test_a_refusal_names_the_cause(tmp_path, content, cause):
    (file := tmp_path / "f.csv").write_text(content, "cp1252")
    with pytest.raises(UnusableFile, match=cause):
        statement.read(file, "", "reference", "id")


@pytest.fixture
async def desk(sqlite_url, tmp_path):
    """Books with the effect "a" in doubt, and a dry run of a file in which REF is its reference."""
    async with Ledger(sqlite_url) as ledger:
        books = Books(ledger)
        books.a = await books.send("a")

        async def read(content, *where, encoding="utf-8"):
            (file := tmp_path / "f.csv").write_text(
                content.replace("REF", books.a.reference), encoding
            )
            rows, _ = statement.read(file, "", "reference", None, where)
            return await settlement.settle(books.operator, rows, Filter(destination="bank"), None)

        books.read = read
        yield books


HEAD = "reference,destination_id"
SETTLED, REFUSED = {"settled": ["a"]}, {"refused": ["a"]}


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("Status", "succeeded|PAID|Completed|pending|in_transit|Abgeschlossen"),
        ("Transaction Status", "S|SUCCESS"),
        ("State", "COMPLETED"),
        ("Type", "Refunded|refund|Payout|"),
        ("Status,Address Status,State,Dispute Status", "Completed,Non-Confirmed,CA,"),
        ("Description,Failure Code,Cancelled", "Refund of a cancelled order,,false"),
    ],
)
async def test_an_ordinary_row_settles(desk, heading, cells):
    for cell in cells.split("|"):
        assert told(await desk.read(f"{HEAD},{heading}\nREF,re_1,{cell}")) == SETTLED, cell


@pytest.mark.parametrize(
    ("heading", "cells", "why"),
    [
        ("status", "failed|Canceled|CANCELLED|Denied|Reversed|Returned|Storniert", "failed or"),
        ("Payout State", "DECLINED|REVERTED|voided|RJCT", "failed or"),
        ("Record Type", "RefundFailed|RefundedReversed|BankInstructionReturned", "failed or"),
        ("reporting_category", "refund_failure|payout_cancel", "failed or"),
        ("Failure Code", "account_closed", "failed or"),
        ("Cancelled", "true", "failed or"),
        ("State", "FAILED", "failed or"),
        ("Return Code", "R03", "failed or"),
        ("Failed At", "2026-12-01", "failed or"),
        ("Paid", "No", "failed or"),
        ("Card refund result", "DECLINED", "failed or"),
        ("Status message", "Not paid|Unsuccessful|unpaid", "failed or"),
        ("Status", "requires_action|Unclaimed|Geweigerd|", "add --where"),
        ("Transaction Status", "D|V", "add --where"),
        ("success", "false", "failed or"),
    ],
)
async def test_a_row_that_does_not_show_success_is_left_alone(desk, heading, cells, why):
    for cell in cells.split("|"):
        report = await desk.read(f"{HEAD},{heading}\n\nREF,re_1,{cell}")
        assert told(report) == REFUSED, cell
        [item] = report.refused
        assert (item.lines, why in item.message, cell in item.message) == ([3], True, True)


@pytest.mark.parametrize(
    "rest",
    [
        "type\nREF,re_1,refund\nREF,re_1,refund_failure",
        "type\nREF,re_1,refund\n,re_1,refund_failure",
        "status\nREF,re_1,succeeded\nREF,re_2,failed",
        "Betrag\nREF,,-25.00\nRetoure REF,,25.00",
        "Debit,Credit\nREF,1,25.00,0.00\nREF,2,0.00,25.00",
        "Soort\nREF,re_1,Betaling\nREF,re_1,Terugboeking",
    ],
)
async def test_rows_that_disagree_are_left_alone(desk, rest):
    report = await desk.read(f"{HEAD},{rest}")
    [item] = report.refused
    assert (report.settled, report.missing, "3" in item.message) == ([], [], True)


async def test_rows_of_one_objects_progress_agree(desk):
    rows = "REF,re_1,pending,2024-03-01 10:00,txn_1a\nREF,re_1,paid,2024-03-02 11:15,txn_2b"
    assert told(await desk.read(f"{HEAD},status,at,entry\n{rows}")) == SETTLED


async def test_the_failure_of_what_is_done_differs(desk):
    await desk.act(desk.a, Verb.MARK_DONE, destination_id="re_1")
    report = await desk.read(f"{HEAD},status\n,re_1,failed")
    assert (told(report), report.agreed) == ({"differing": ["a"]}, 0)


@pytest.mark.parametrize(
    ("rows", "where", "expected"),
    [
        ("REF,1,Uitbetaald,x", ["STATUS = uitbetaald"], SETTLED),
        ("REF,1,paid,x", ["status=paid", "status=sent"], SETTLED),
        ("REF,1,paid,x", ["status=paid", "type=y"], {"missing": ["a"]}),
        ("REF,1,paid,a=b", ["type=a=b"], SETTLED),
        ("REF,1,paid,transfer_reversal", ["type=transfer_reversal"], SETTLED),
        ("REF,1,failed,x\nREF,2,paid,x", ["status=paid"], SETTLED),
        ("REF,1,paid,refund\nREF,1,paid,fee", ["type=refund"], SETTLED),
        ("REF,1,failed,x", ["type=x"], REFUSED),
        ("REF,1,Geweigerd,x", ["type=x"], REFUSED),
        ("REF,1,paid,refund\n,1,paid,refund_failure", ["type=refund"], REFUSED),
        ("REF,1,paid,refund\nREF,2,paid,refund_failure", ["type=refund"], REFUSED),
    ],
)
async def test_where_chooses_rows_and_vouches_for_its_columns(desk, rows, where, expected):
    report = await desk.read(f"{HEAD},Status,Type\n{rows}", *where)
    assert told(report) == expected
    assert all((it.lines, it.message) == ([2], "left out by --where") for it in report.missing)


async def test_a_state_beside_a_country_may_still_say_failed(desk):
    assert told(await desk.read(f"{HEAD},Country,State\nREF,1,NL,FAILED")) == REFUSED


@pytest.mark.parametrize(
    ("where", "cause"),
    [("Stauts=paid", "'Stauts', once; it has 'Status'$"), ("paid", "must be COLUMN=VALUE")],
)
async def test_a_wrong_where_is_refused(desk, where, cause):
    with pytest.raises(UnusableFile, match=cause):
        await desk.read(f"{HEAD},Status\nREF,1,paid", where)


@pytest.mark.parametrize(
    ("row", "cause"), [("REF,1.23E+11", "turned into a number"), ("x,REF,5", "more cells")]
)
async def test_only_an_unreadable_row_of_ours_stops_it(desk, row, cause):
    with pytest.raises(UnusableFile, match=f"line 2: .*{cause}"):
        await desk.read(f"{HEAD}\n{row}")
    others = f"{row.replace('REF', 'rent')}\n#N/A,7\n3 rows,Total\nEnd"
    assert told(await desk.read(f"{HEAD}\nREF,1\n{others}"))["settled"] == ["a"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
async def test_utf_16_needs_no_option(desk, encoding):
    report = await desk.read("\ufeffreference\tname\nREF\tZoë\n", encoding=encoding)
    assert told(report) == SETTLED


def mangled(reference):
    """As banks show it: broken at every place, and glued to words."""
    for lead in range(27):
        text = f"{'x' * lead}{reference}".upper()
        yield " \n"[lead % 2].join(text[at : at + 27] for at in range(0, len(text), 27))
    yield from (f"SVWZ+Ref{reference}Danke", f"cafe{reference}face", f"{reference} 2024")


async def found(books, text):
    report = await books.settle((text.lower(), None), by=None)
    return {name: its for name, its in told(report).items() if name != "missing" or "b" in its}


@pytest.mark.parametrize("style", [None, "uuid", "hex:16", "hex:40"])
async def test_a_broken_or_glued_reference_is_found(desk, style):
    record = await desk.send("b", reference_style=style)
    for text in mangled(record.stamp()):
        assert await found(desk, text) == {"settled": ["b"]}, text


async def reopened(books, times):
    record = await books.send("b")
    for _ in range(times):
        await books.act(await books.act(record, Verb.ABANDON), Verb.REOPEN)
        record = await books.send("b")
    return record


async def test_the_start_of_a_reopenings_reference_is_not_the_first(desk):
    never = await desk.send("c")
    for text in mangled(f"{never.reference}_1"):
        assert await found(desk, text) == {"refused": ["c"]}, text
    for text in mangled((await reopened(desk, 1)).reference):
        assert await found(desk, text) == {"settled": ["b"]}, text


async def test_an_ambiguous_reference_is_reported_and_not_missing(desk):
    first = (await reopened(desk, 10)).reference.removesuffix("_10")
    assert await found(desk, f"{first}_10") == {"settled": ["b"]}
    for text in (f"{first}_1 0", f"{first}_", f"{first}_102024", f"{first}_10 {REF}"):
        assert await found(desk, text) == {"refused": ["b"]}, text
    assert await found(desk, f"{first}_10 {desk.a.reference}") == {"refused": ["a", "b"]}


async def test_the_command_says_what_it_left_alone(desk, sqlite_url, tmp_path):
    b = await desk.send("b")
    rows = f"{desk.a.reference},1,paid\n{b.reference},2,\x1b[2Jfailed\nRent,3,failed\nSum,Total,,9"
    (tmp_path / "s.csv").write_text(f"{HEAD},Status\n{rows}", "utf-16")

    def run(*more, status):
        command = ("settle", "s.csv", "--destination", "bank", "--ledger", sqlite_url, *more)
        return onceward(*command, cwd=tmp_path, status=status).stdout

    [item] = json.loads(run("--execute", "--reason", "March", "--json", status=1))["refused"]
    assert (item["lines"], "\x1b" in item["message"]) == ([3], False)
    assert item["message"] in run(status=1)
    assert [bool((await desk.now(it)).proof) for it in (desk.a, b)] == [True, False]
    where = ("--where", "Status=paid", "--where", "Status=sent")
    assert json.loads(run(*where, "--json", status=0))["unmatched"] == ["Status=sent"]
    assert "No row has --where Status=sent" in run(*where[2:], status=1)


async def test_a_refusal_at_the_last_moment_gives_its_reason(desk, monkeypatch):
    async def refuse(*_):
        raise ActionRefused("7 is another effect's id")

    monkeypatch.setattr(Operator, "apply", refuse)
    [item] = (await desk.settle((desk.a.reference, "7"))).refused
    assert item.message == "7 is another effect's id"


async def spreadsheet_of_parked(url, file, count):
    async with Ledger(url) as ledger:
        records = await asyncio.gather(*(Books(ledger).send(f"ORD-{n}") for n in range(count)))
    rows = [f'po_{n};"Zoë; Ltd";12,50;{it.reference}' for n, it in enumerate(records)]
    lines = ["Payouts in March;;;", ";;;", "Payout;Name;Amount;Client ref", *rows, ""]
    await asyncio.to_thread(file.write_text, "\r\n".join(lines), "utf-8-sig", newline="")


async def test_the_command_needs_only_the_ledger(sqlite_url, tmp_path):
    await spreadsheet_of_parked(sqlite_url, tmp_path / "march.csv", 1200)
    env = {"ONCEWARD_LEDGER": sqlite_url, "ONCEWARD_HOME": str(tmp_path)}
    run = partial(onceward, cwd=tmp_path, env=env)
    command = ("settle", "march.csv", "--reference-column", "client ref", "--id-column", "Payout")
    assert "no effect for 'bnk'" in run(*command, "--destination", "bnk", status=2).stderr
    command += ("--destination", "bank")
    assert "To mark done: 1,200" in run(*command).stdout
    done = json.loads(run(*command, "--execute", "--reason", "March", "--json").stdout)
    assert (len(done["settled"]), done["missing"]) == (1200, [])
    assert "Did you mean: ORD-1005" in run("list", "ord-1005", "--since", "2020-01-01").stdout


@pytest.mark.asyncio(loop_scope="module")
async def test_a_waiting_workflow_is_woken_and_nothing_is_sent_again(service):
    service.proxy.add(Fault(Action.LOSE_REPLY, marker="ORD-1005"))
    effect_id = await service.accepted("blind", "ORD-1005")
    parked = await service.until(effect_id, hold="parked")
    workflow, _ = await service.pending_activity(effect_id)
    (service.folder / "s.csv").write_text(f"reference\n{parked['reference']}\now_stranger\n")
    command = ("settle", "s.csv", "--destination", "blind", "--execute", "--reason", "statement")
    assert "Marked done: 1" in (await service.cli(*command)).stdout
    await workflow.result()
    assert await service.made("ORD-1005") == 1

    async def get(path, **params):
        return await service.operator.get(path, params=params)

    assert (await get("/v1/effects", q="1005")).json()["near"][0] == "ORD-1005"
    for path in ("/v1/effects", "/v1/export"):
        assert effect_id in (await get(path, since="2020-01-01")).text
        assert effect_id not in (await get(path, until="2020-01-01")).text
        assert (await get(path, since="soon")).status_code == 422
