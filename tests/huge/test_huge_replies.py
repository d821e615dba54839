"""A reply of too many values, or too deep, costs little and proves nothing false."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from mcp import types

from onceward import Absent, Ambiguous, FunctionDestination, Indeterminate, Ok, Present
from onceward.activities import calls
from onceward.destinations._http import reply_limits
from onceward.destinations._http.reply_limits import MAX_DEPTH, MAX_VALUES
from onceward.destinations._http.transport import Stop
from onceward.destinations.secrets import Secrets
from onceward.destinations.tool_results import ToolResult
from tests.destinations.scripted import OURS, Server, outbound, reply
from tests.support.capped import capped, needs_caps
from tests.support.mcp import opened

CUT = {"truncated": True}


def repeated(item, size=7_000_000):
    return (item + b",") * (size // (len(item) + 1)) + item


def nested(depth):
    return b'{"a":' * depth + b"1" + b"}" * depth


@asynccontextmanager
async def shop_that_says(*replies):
    server = Server(list(replies))
    async with await asyncio.start_server(server.handle, "127.0.0.1", 0) as listener:
        server.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        shop = server.listed("none", headers={"Authorization": "Bearer key-1234567890"})
        yield shop
        await shop.close()


def tiny_values():
    async def check(item):
        body = b'{"id": "made", "data": [%s]}' % repeated(item)
        async with shop_that_says(reply(body, 201), reply(body, 422), reply(body)) as shop:
            doubt = "the reply holds more than 500,000 values"
            for _ in range(2):
                assert await calls.send(shop, outbound(), None) == Ambiguous(doubt)
            assert await calls.probe(shop, [outbound()]) == Indeterminate(doubt)

    for item in (b"{}", b"0.1", b'""'):
        asyncio.run(check(item))


@needs_caps
def test_seven_megabytes_of_tiny_values_are_a_doubt():
    capped(tiny_values)


def deep_replies():
    async def check(depth):
        made, failed = (
            b'{"id": "made", "%s": %s}' % (it, nested(depth)) for it in (b"x", b"error")
        )
        page = b'{"data": [{"id": "made", "ref": "ow_ref", "x": %s}]}' % nested(depth)
        async with shop_that_says(reply(made, 201), reply(failed, 201), reply(page)) as shop:
            answers = [await calls.send(shop, outbound(), None) for _ in range(2)]
            return *answers, await calls.probe(shop, [outbound()])

    for depth in (40, 500, MAX_DEPTH - 3):
        made, failed, found = asyncio.run(check(depth))
        assert (made.id, made.result["truncated"]) == ("made", True)
        assert failed.reason.startswith("it does not look like success")
        assert [it.id for it in found.matches] == ["made"]
    doubt = "the reply is nested more than 512 deep"
    for depth in (MAX_DEPTH, 950, 100_000):
        assert asyncio.run(check(depth)) == (*[Ambiguous(doubt)] * 2, Indeterminate(doubt))


@needs_caps
def test_a_deep_reply_is_cut_as_a_result_and_past_what_can_be_read_is_a_doubt():
    capped(deep_replies)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_the_structure_of_json_counts(encoding):
    text = json.dumps(["\\", '\\"' + "[," * MAX_VALUES, *[0] * (MAX_VALUES - 2)])
    reply_limits.check(text.encode(encoding))
    reply_limits.check(("a,[" * 2 * MAX_VALUES).encode(encoding))
    with pytest.raises(Stop, match="values"):
        reply_limits.check(f"[0,{text[1:]}".encode(encoding))


async def test_a_long_page_takes_turns_with_other_work():
    page, turns = {"data": [{"id": n} for n in range(20_000)]}, []
    async with shop_that_says(reply(page), reply({"data": [*page["data"], OURS]})) as shop:
        assert await shop.probe(outbound()) == Absent()
        lookup, loop, read = shop._probe, asyncio.get_running_loop(), []
        is_ours = lookup.is_ours

        def noted(item, known):
            if not read:
                loop.call_soon(lambda: turns.append(len(read)))
            read.append(item)
            return is_ours(item, known)

        object.__setattr__(lookup, "is_ours", noted)
        assert isinstance(await shop.probe(outbound()), Present)
    assert turns[0] < 2000


def tool_results():
    def text(body):
        return types.TextContent(type="text", text=body.decode())

    wide = b"[%s]" % repeated(b"{}")
    for why, result in (
        ("values", types.CallToolResult(content=[text(wide)])),
        ("values", types.CallToolResult(content=[], structured_content={"v": [0] * 2_000_000})),
        ("values", types.CallToolResult(content=[], structured_content={"result": wide.decode()})),
        ("deep", types.CallToolResult(content=[text(nested(950))])),
        ("wrapped", types.CallToolResult(content=[text(nested(400).replace(b"a", b"result"))])),
        ("blocks", types.CallToolResult(content=[text(b"1")] * 100_000)),
    ):
        with pytest.raises(Stop, match=why):
            ToolResult(result, Secrets())


@needs_caps
def test_a_tools_result_has_the_same_limits():
    capped(tool_results)


async def test_a_tools_result_past_a_limit_is_a_doubt(tmp_path):
    probe = 'probe = { tool = "read", items = ".", next_page = "none" }'
    async with opened(tmp_path, probe) as to:
        (tmp_path / "answer.txt").write_text("[]")
        assert (type(await to.send()), await to.probe()) == (Ok, Absent())
        (tmp_path / "answer.txt").write_bytes(b"[%s]" % repeated(b"{}", 2_000_000))
        doubt = "the reply holds more than 500,000 values"
        assert (await to.send(), await to.probe()) == (Ambiguous(doubt), Indeterminate(doubt))


def function_results():
    async def refund(*_):
        return {"id": "made", "lines": [0] * 8_000_000}

    answer = asyncio.run(
        calls.send(FunctionDestination("shop", refund, probe=None), outbound(), None)
    )
    assert answer == Ok("made", {"id": "made", "lines": CUT})


@needs_caps
def test_what_a_function_returns_is_not_walked_past_what_could_be_kept():
    capped(function_results)
