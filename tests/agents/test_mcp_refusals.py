"""An upstream over HTTP, built on the SDK, that wants OAuth, has pages, and refuses calls."""

import asyncio
import json
import logging
import socket
from base64 import b64encode
from functools import partial

import pytest
import uvicorn
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from onceward import Ambiguous, NotSent, Ok, Rejected
from tests.support.command import onceward
from tests.support.mcp import connect, load, names, opened, settled, told
from tests.support.waiting import eventually

SECRET = "the-clients-own-secret"
LOGIN = b64encode(f"shop:{SECRET}".encode()).decode()
NOTE = {"type": "string", "maxLength": 60, "x-mcp-header": "Note"}
SCHEMA = {"type": "object", "properties": {"note": NOTE, "how": {}, "says": {"type": "integer"}}}


class Notebook:
    def __init__(self):
        self.notes, self.tools, self.issued = [], ["read", "add"], []
        self.token, self.refusal, self.older = None, None, False
        server = Server(
            "notebook",
            on_call_tool=self.call,
            on_list_tools=self.list_tools,
            on_list_resources=self.list_resources,
            on_list_prompts=self.list_prompts,
        )
        self.manager = StreamableHTTPSessionManager(server, json_response=True, stateless=True)

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        if request.url.path == "/token":
            return await self.issue(request)(scope, receive, send)
        body = await request.body()

        async def again():
            nonlocal body
            if body is None:
                return await receive()
            message, body = {"type": "http.request", "body": body}, None
            return message

        answer = self.turn_away(request, body) or self.manager.handle_request
        return await answer(scope, again, send)

    def issue(self, request):
        if request.headers["authorization"] != f"Basic {LOGIN}":
            return JSONResponse({"error": f"unknown: {request.headers['authorization']}"}, 401)
        self.token = f"issued-token-{len(self.issued)}"
        self.issued.append(self.token)
        return JSONResponse({"access_token": self.token, "token_type": "Bearer"})

    def turn_away(self, request, body):
        shown = request.headers["authorization"]
        headers = {"WWW-Authenticate": f'Bearer error="not {shown}"', "Retry-After": "1"}
        if shown != f"Bearer {self.token}":
            return Response(None, 401, headers)
        if self.older and b"server/discover" in body:
            return Response(None, 403)
        if self.refusal and b"tools/call" in body:
            return Response(None, self.refusal, headers)
        return None

    async def call(self, _, asked):
        note, how = asked.arguments["note"], asked.arguments.get("how")
        if how == "gone":
            self.tools.remove("add")
        if how == "gone" or len(note) > NOTE["maxLength"]:
            raise MCPError(types.INVALID_PARAMS, "Invalid params")
        if how == "sign in":
            raise MCPError(types.URL_ELICITATION_REQUIRED, "Sign in first")
        if how == "ask":
            return types.InputRequiredResult(input_requests={"where": types.ListRootsRequest()})
        self.notes.append(note.split()[0])
        if how == "ask later":
            return types.InputRequiredResult(request_state="half done")
        if how == "crash":
            types.Tool.model_validate({})  # The SDK reports this as invalid params.
        return types.CallToolResult(content=[types.TextContent(text=f"Added by {self.token}")])

    async def list_tools(self, _, asked):
        tools = [types.Tool(name=it, input_schema=SCHEMA) for it in self.tools]
        return types.ListToolsResult(**paged("tools", tools, asked))

    async def list_resources(self, _, asked):
        resources = [types.Resource(name=it, uri=f"notes://{it}") for it in ("one", "two")]
        return types.ListResourcesResult(**paged("resources", resources, asked))

    async def list_prompts(self, _, asked):
        prompts = [types.Prompt(name=it) for it in ("one", "two")]
        return types.ListPromptsResult(**paged("prompts", prompts, asked))

    def reach(self, secret=SECRET):
        login = f'client_id = "shop", client_secret = "{secret}"'
        auth = f'{{ kind = "oauth2", token_url = "{self.url}/token", {login} }}'
        return f'url = "{self.url}/mcp"\nauth = {auth}'


def paged(what, items, asked):
    # An empty cursor is a cursor too.
    if asked is None or asked.cursor is None:
        return {what: items[:1], "next_cursor": ""}
    return {what: items[1:]}


@pytest.fixture
async def notebook():
    made = Notebook()
    server = uvicorn.Server(uvicorn.Config(made, lifespan="off", ws="none", log_config=None))

    async def serve(listening):
        async with made.manager.run():
            await server.serve([listening])

    with socket.create_server(("127.0.0.1", 0)) as listening:
        made.url = f"http://127.0.0.1:{listening.getsockname()[1]}"
        serving = asyncio.create_task(serve(listening))
        await eventually(lambda: server.started)
        yield made
        server.should_exit = True
        await serving


@pytest.mark.parametrize("older", [False, True])
async def test_a_call_that_is_turned_away_was_not_sent(tmp_path, notebook, older, caplog):
    caplog.set_level(logging.DEBUG, "onceward")
    notebook.older, answers = older, []
    async with opened(tmp_path, reach=notebook.reach()) as to:
        for notebook.refusal in (401, 403, 429):
            answers.append(answer := await to.send())
            assert isinstance(answer, NotSent)
            assert (f"HTTP {notebook.refusal}" in answer.reason, answer.retry_after) == (True, 1)
        notebook.refusal = 502
        assert isinstance(await to.send(), Ambiguous)

        notebook.refusal, notebook.token = None, "revoked"
        answers += [await to.send(), await to.send()]
        assert [type(it) for it in answers[-2:]] == [NotSent, Ok]
    assert (notebook.notes, len(notebook.issued)) == (["a"], 3)
    assert "issued-token" not in f"{answers} {caplog.text}"


async def test_without_a_token_nothing_is_sent(tmp_path, notebook, caplog):
    async with opened(tmp_path, reach=notebook.reach("a-wrong-secret")) as to:
        answer = await to.send()
    assert isinstance(answer, NotSent)
    assert "no token" in answer.reason
    for secret in ("a-wrong-secret", b64encode(b"shop:a-wrong-secret").decode()):
        assert secret not in f"{answer} {caplog.text}"


@pytest.mark.parametrize(
    ("fields", "proves", "made"),
    [
        ({"note": "x" * 61}, Rejected, []),
        ({"how": "gone"}, NotSent, []),
        ({"how": "crash"}, Ambiguous, ["a"]),
        ({"how": "crash", "says": "5"}, Ambiguous, ["a"]),
        ({"how": "sign in"}, Rejected, []),
        ({"how": "ask"}, Rejected, []),
        ({"how": "ask later"}, Ambiguous, ["a"]),
    ],
)
async def test_a_refusal_is_believed_if_the_tool_cannot_have_acted(
    tmp_path, notebook, fields, proves, made
):
    async with opened(tmp_path, reach=notebook.reach()) as to:
        answer = await to.send(**fields)
    assert isinstance(answer, proves), answer
    assert notebook.notes == made


@pytest.mark.slow
async def test_a_conversation_sees_every_page_and_outlasts_refusals(
    tmp_path, temporal_address, notebook
):
    load(tmp_path, reach=notebook.reach())
    async with connect(tmp_path, temporal_address, "--wait", "1") as client:
        assert await names(client) == {"note", "read", "effect_status"}
        assert [it.name for it in (await client.list_resources()).resources] == ["one", "two"]
        assert [it.name for it in (await client.list_prompts()).prompts] == ["one", "two"]

        notebook.refusal = 401
        first = await told(client, "note", note="first")
        await eventually(lambda: len(notebook.issued) > 1)
        notebook.refusal = None
        await settled(client, first)
        assert (await told(client, "note", note="first"))["status"] == "already_done"

        async def refused():
            answer = await told(client, "note", note="second", how="ask")
            return answer["status"] == "refused" and answer

        second = await eventually(refused)
        # What the first request bound still stands, so it takes an operator to correct it.
        assert (await told(client, "note", note="second"))["differing"] == ["how"]
        effect, queue = second["effect_id"], (tmp_path / "queue").read_text()
        env = {"TEMPORAL_ADDRESS": temporal_address, "ONCEWARD_TASK_QUEUE": queue}
        run = partial(asyncio.to_thread, onceward, cwd=tmp_path, env=env)
        version = json.loads((await run("inspect", effect, "--json")).stdout)["version"]
        corrected = ("--fields", '{"note": "second"}', "--reason", "It needs no input")
        await run("reopen", effect, "--version", version, *corrected)
        await settled(client, second)
        assert (await told(client, "note", note="second"))["status"] == "already_done"
    assert notebook.notes == ["first", "second"]
    stored = [it.read_bytes() for it in tmp_path.rglob("*.db*")]
    assert any(b"Added by [secret]" in it for it in stored)
    assert not any(b"issued-token" in it or SECRET.encode() in it for it in stored)
