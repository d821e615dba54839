"""What a tool's results and probes prove, against an imitation upstream."""

import json
import os
import signal

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from onceward import Absent, Ambiguous, ConfigError, Indeterminate, NotSent, Ok, Present, Rejected
from onceward.core.model.answers import Exists, Flaw
from onceward.core.values import dig
from onceward.destinations import upstream
from onceward.service.mcp.bound_arguments import BoundArguments
from onceward.service.mcp.proxy import UpstreamProxy
from tests.support import imitation_mcp
from tests.support.imitation_mcp import notes
from tests.support.mcp import IMITATION, REFERENCE, load, opened
from tests.support.waiting import eventually


async def test_an_upstream_is_kept_and_after_a_death_restarted_for_the_next_call(tmp_path):
    async with opened(tmp_path) as to:
        first, second = [(await to.send(how="pid")).result["text"] for _ in range(2)]
        assert first == second
        assert isinstance(await to.send(note="fatal", how="die"), Ambiguous)
        third = (await to.send(how="pid")).result["text"]
        os.kill(int(third), signal.SIGKILL)
        assert isinstance(await to.send(note="after"), Ok)
    assert [line.split()[0] for line in notes(tmp_path)] == ["a", "a", "fatal", "a", "after"]


async def test_a_hung_upstream_is_replaced_though_no_send_waits_that_long(tmp_path, monkeypatch):
    async with opened(tmp_path) as to:
        assert isinstance(await to.send(how="noise"), Ok)
        monkeypatch.setattr(upstream, "CHECK_WITHIN", 2)
        assert isinstance(await to.send(how="hang", within=1), Ambiguous)

        async def sent():
            answer = await to.send(within=1)
            assert isinstance(answer, Ok | NotSent)
            return isinstance(answer, Ok)

        await eventually(sent)
    assert len(notes(tmp_path)) == 3


async def test_an_upstream_that_cannot_start_was_sent_nothing(tmp_path):
    async with opened(tmp_path, reach='command = ["./missing"]') as to:
        assert isinstance(await to.send(), NotSent)


@pytest.mark.parametrize(
    "answer",
    [
        {"status": 307, "headers": {"Location": "/mcp"}},
        # The stream breaks off, and the request that would resume it is turned away.
        {"text": "id: 1\nretry: 1\ndata:\n\n", "content_type": "text/event-stream"},
    ],
)
async def test_a_call_that_is_answered_elsewhere_is_in_doubt_and_not_repeated(tmp_path, answer):
    calls = []

    async def handle(request):
        if request.method == "GET":
            return web.Response(status=401)
        asked = await request.json()
        if asked["method"] == "tools/call":
            calls.append(asked)
            return web.Response(**answer)
        if "id" not in asked:
            return web.Response(status=202)
        return web.json_response(imitation_mcp.reply(asked))

    app = web.Application()
    app.router.add_route("*", "/mcp", handle)
    async with (
        TestServer(app, host="127.0.0.1") as server,
        opened(tmp_path, reach=f'url = "{server.make_url("/mcp")}"') as to,
    ):
        assert isinstance(await to.send(), Ambiguous)
    assert len(calls) == 1


async def test_an_error_proves_only_what_a_rule_says(tmp_path):
    rules = """replies = [
        { contains = 'no "notes" folder', means = "rejected" },
        { contains = "slow down", where = { is_error = true }, means = "not_sent" },
        { contains = "error", means = "rejected" },
        { where = { code = "taken", is_error = true }, means = "exists" },
    ]"""
    async with opened(tmp_path, rules) as to:
        for says, how, proves in [
            ("Added", "", Ok),
            ("It broke", "fail", Ambiguous),
            ("It broke", "raise", Ambiguous),
            ('{"ok": false}', "", Ambiguous),
            ('There is no "notes" folder', "fail", Rejected),
            ("Please slow down", "fail", NotSent),
            ("Added: slow down", "", Ok),
            ('{"code": "taken"}', "fail", Exists),
        ]:
            (tmp_path / "answer.txt").write_text(says)
            assert isinstance(await to.send(how=how), proves), says


async def test_a_rule_is_not_met_by_words_that_the_model_supplied(tmp_path):
    async with opened(tmp_path, 'replies = [{ contains = "busy", means = "not_sent" }]') as to:
        assert isinstance(await to.send(note="Kim is busy"), Ambiguous)


def script(folder, *blocks, structure=None):
    texts = [it if isinstance(it, str) else json.dumps(it, indent=2) for it in blocks]
    result = {"content": [{"type": "text", "text": it} for it in texts]}
    if structure is not None:
        result["structuredContent"] = structure
    (folder / "result.json").write_text(json.dumps(result))


async def test_a_failure_anywhere_in_a_result_is_doubt(tmp_path):
    failure, made = {"ok": False}, {"id": 7}
    cases = [
        (["ok"], None, Ok),
        (["ok"], {"result": "ok"}, Ok),
        ([], None, Ok),
        (["Created: " + json.dumps(made)], None, Ok),
        (["Created", made], made, Ok),
        ([failure], {"result": failure}, Ambiguous),
        ([], {"result": failure}, Ambiguous),
        ([{"result": failure}], None, Ambiguous),
        ([{"result": json.dumps(failure)}], None, Ambiguous),
        ([{"result": made, "error": "half done"}], None, Ambiguous),
        ([made, failure], {"result": [made, failure]}, Ambiguous),
        (["Error: no ink"], {"result": "Error: no ink"}, Ambiguous),
        (["false"], {"result": False}, Ambiguous),
        (["Working", failure], None, Ambiguous),
        ([made, "Error: no ink"], made, Ambiguous),
        ([made | failure], None, Ambiguous),
        (["Reply: " + json.dumps(failure)], None, Ambiguous),
        (['{"id": 7, "ok": fa'], None, Ambiguous),
    ]
    async with opened(tmp_path) as to:
        assert not to.destination.declares_id
        for blocks, structure, proves in cases:
            script(tmp_path, *blocks, structure=structure)
            assert isinstance(await to.send(), proves), (blocks, structure)
    assert len(notes(tmp_path)) == len(cases)


async def test_a_rule_speaks_only_for_its_own_block(tmp_path):
    rules = """replies = [
        { where = { code = "full" }, contains = "later", means = "not_sent" },
        { contains = "No such project", means = "rejected" },
        { contains = "Created", means = "ok" },
    ]"""
    async with opened(tmp_path, rules) as to:
        for blocks, structure, proves in [
            (["Created", {"id": 7}], None, Ok),
            (["Created", {"error": "no ink"}], None, Ambiguous),
            (["Queued"], None, Ambiguous),
            (["No such project"], {"project": "x"}, Rejected),
            (["No such project"], {"id": 7}, Ambiguous),
            (["Created", "No such project"], None, Ambiguous),
            (["Try later"], {"code": "full"}, NotSent),
            (["Try later"], None, Ambiguous),
        ]:
            script(tmp_path, *blocks, structure=structure)
            assert isinstance(await to.send(), proves), (blocks, structure)


@pytest.mark.parametrize("prefix", ["", "result."])
async def test_a_path_is_read_with_or_without_the_wrapper(tmp_path, prefix):
    declared = f"""
        id_field = "{prefix}number"
        replies = [{{ where = {{ "{prefix}code" = "taken" }}, means = "exists" }}]
        progress = {{ field = "{prefix}status", succeeded = ["done"], failed = ["failed"] }}
        probe = {{ tool = "read", items = "{prefix or "."}", next_page = "none" }}
    """
    async with opened(tmp_path, declared.replace('"result."', '"result"')) as to:
        assert to.destination.declares_id

        async def send(returned):
            script(tmp_path, returned, structure={"result": returned})
            return await to.send()

        made = await send({"number": 7, "status": "failed"})
        assert (made.id, dig(made.result, f"{prefix}status")) == ("7", "failed")
        assert isinstance(await send({"code": "taken", "number": 7}), Exists)
        assert isinstance(await send({"status": "done"}), Ambiguous)

        items = [{"id": 6, "status": "failed"}, {"id": 7, "note": REFERENCE}]
        script(tmp_path, *items, structure={"result": items})
        assert [it.id for it in (await to.probe()).matches] == ["7"]
        script(tmp_path, structure={"result": []})
        assert await to.probe() == Absent()


async def test_text_proves_presence_and_never_absence(tmp_path):
    probe = 'probe = { tool = "read", arguments = { how = "{how}", note = "{note}" } }'
    async with opened(tmp_path, probe) as to:
        for text, asked, proves in [
            (f"Added {REFERENCE}.", {}, Present),
            (rf"'Added\n\n{REFERENCE}'", {}, Present),
            (f"Added{REFERENCE[:20]}\n {REFERENCE[20:]}EUR", {}, Present),
            ("Nothing here", {}, Indeterminate),
            (f"Added {REFERENCE}_1", {}, Indeterminate),
            (f"Can't read {REFERENCE}", {"how": "fail"}, Indeterminate),
            (f"Added {REFERENCE}", {"how": "raise"}, Indeterminate),
            (f"Added {REFERENCE}", {"how": "die"}, Indeterminate),
            (json.dumps({"error": f"no {REFERENCE}"}), {}, Indeterminate),
            (f"No results for {REFERENCE}", {"note": REFERENCE}, Indeterminate),
            (f"No results for tag {REFERENCE}", {"note": f"tag_{REFERENCE}"}, Indeterminate),
        ]:
            (tmp_path / "answer.txt").write_text(text)
            assert isinstance(await to.probe(**asked), proves), text


async def test_only_a_whole_list_proves_absence(tmp_path):
    probe = 'probe = { tool = "read", items = "notes", has_more = "more", reference_field = "ref" }'
    async with opened(tmp_path, probe) as to:
        for data, proves in [
            ({"notes": [{"id": 7, "ref": REFERENCE}], "more": True}, Present),
            ({"notes": [{"id": 7, "ref": "another"}], "more": False}, Absent),
            ({"notes": [], "more": False}, Absent),
            ({"notes": [], "more": True}, Indeterminate),
            ({"notes": []}, Indeterminate),
            ({"more": False}, Indeterminate),
            ({"notes": [], "more": False, "error": "timed out"}, Indeterminate),
            ({"notes": [f"no results for {REFERENCE}"], "more": False}, Indeterminate),
            ({"notes": [{"query": REFERENCE}], "more": False}, Indeterminate),
        ]:
            (tmp_path / "answer.txt").write_text(json.dumps(data))
            assert isinstance(await to.probe(), proves), data


async def test_a_list_is_checked_as_one_over_http_is(tmp_path):
    probe = """[destinations.note.probe]
        tool = "read"
        items = "notes"
        next_page = "none"
        total = "total"
        ignore = [{ where = { status = "cancelled" } }]
    """
    other, ours = {"id": 1}, {"id": 2, "note": f"{REFERENCE[:27]} {REFERENCE[27:]}"}
    async with opened(tmp_path, probe) as to:

        async def among(items, total, *blocks):
            script(tmp_path, {"notes": items, "total": total}, *blocks)
            return await to.probe()

        assert await among([other], 1) == Absent()
        for partial in [
            ([other, other], 2),
            ([other], 2),
            ([other], None),
            ([other], 1, {"next_cursor": "2"}),
            ([other], 1, "Error: one shard is down"),
            ([other], 1, f"Also archived: {REFERENCE}"),
        ]:
            assert isinstance(await among(*partial), Indeterminate), partial
        for items, total, complete in [
            ([ours], 1, True),
            ([ours], 2, False),
            ([ours] * 2, 2, False),
        ]:
            found = await among(items, total)
            assert [(it.id, it.flaw) for it in found.matches] == [("2", None)]
            assert found.complete == complete
        for status, flaw in [("cancelled", Flaw.IGNORED), ("failed", Flaw.SUSPECT)]:
            assert (await among([ours | {"status": status}], 1)).matches[0].flaw is flaw


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        ({"passed": ["reed"]}, "upstreams.notes.pass: the upstream has no tool reed"),
        ({"tool": "append"}, "destinations.note: the upstream has no tool append"),
        ({"more": 'probe = { tool = "find" }'}, "has no tool find"),
        ({"arguments": 'how = "{how}"'}, "the tool add needs the argument note"),
        ({"arguments": 'note = "{note}", to = "x"'}, "the tool add takes no argument to"),
        ({"more": 'probe = { tool = "read", total = "count" }'}, "give items"),
        (
            {"more": 'probe = {tool = "read", items = ".", ignore = [{status = [404]}]}'},
            "no status",
        ),
        ({"passed": ["add"]}, "nothing guards it"),
        ({"more": 'probe = { tool = "add" }'}, "each look would repeat it"),
        ({"more": 'probe = { tool = "read" }\nsettle_within = 5'}, "can prove absence"),
        (
            {"more": 'probe = {tool = "read", items = ".", arguments = {note = "{reference}"}}'},
            "give reference_field",
        ),
    ],
)
async def test_a_file_that_does_not_fit_is_refused_at_the_start(tmp_path, changed, problem):
    async def start():
        upstreams = UpstreamProxy(load(tmp_path, **changed), ())
        try:
            await upstreams.open(patient=True)
        finally:
            await upstreams.close()

    with pytest.raises(ConfigError, match=problem):
        await start()


async def test_an_upstream_that_was_down_at_the_start_is_met_by_a_call(tmp_path):
    upstreams = UpstreamProxy(load(tmp_path, reach='command = ["./late"]'), ())
    try:
        await upstreams.open(patient=True)
        assert upstreams.awaits("read")
        refusal = await upstreams.call("read", {}, BoundArguments({}))
        assert "Nothing was done" in refusal.content[0].text
        (late := tmp_path / "late").write_text(f"#!/bin/sh\nexec {' '.join(json.loads(IMITATION))}")
        late.chmod(0o700)
        answer = await upstreams.call("read", {"says": "here"}, BoundArguments({}))
        assert answer.content[0].text == "here"
    finally:
        await upstreams.close()
