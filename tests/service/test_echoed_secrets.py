"""A marked secret goes through the service, and is looked for in all that comes out."""

import pytest
from aiohttp import web

from tests.agents.test_mcp_gateway import conversation
from tests.recipes.serving import serving as provider
from tests.support.echoes import ECHOES, traces
from tests.support.mcp import IMITATION, text
from tests.support.service import serving

MARKED = {
    "IN_PATH": "Pa7hK9mW2v+&Tn4pL8rB5c",
    "IN_BODY": "Bo3yR6sD1f+/& <Gj5kM0wE",
    "IN_UPSTREAM": "Up8tC4vX7z+/&Qh2nY6uJ3",
}
TOKEN = "To5kF2bN9e+/&Ws1dV7gA4"
FILE = """
[effects.echoed]
destination = "echoed"
fields = {{ order_id = "string", amount = "decimal", note = "string?" }}
identity = ["order_id"]

[destinations.echoed]
kind = "http"
url = "{url}/orders/${{IN_PATH}}"
body = {{ key = "${{IN_BODY}}", status = "{{amount}}", echo = "{{note}}" }}
auth = {{ kind = "oauth2", token_url = "{url}/token", client_id = "a", client_secret = "b" }}
rejected = [422]

[upstreams.notes]
command = {command}
env = {{ SETTING = "${{IN_UPSTREAM}}" }}
pass = ["read"]
"""


@pytest.mark.slow
async def test_no_echo_is_stored_logged_or_told(tmp_path, temporal_address, reference, monkeypatch):
    async def issue(_):
        return web.json_response({"access_token": TOKEN, "token_type": "Bearer"})

    async def order(request):
        asked = await request.json()
        got = [request.match_info["key"], asked["key"], request.headers["Authorization"][7:]]
        assert got == [MARKED["IN_PATH"], MARKED["IN_BODY"], TOKEN]
        said = " ".join(map(ECHOES[asked["echo"]], got))
        return web.json_response({"id": asked["echo"], "saw": said}, status=int(asked["status"]))

    for name, value in MARKED.items():
        monkeypatch.setenv(name, value)
    async with provider(web.post("/token", issue), web.post("/orders/{key}", order)) as url:
        more, shown = FILE.format(url=url, command=IMITATION), {}
        async with serving(tmp_path, reference, temporal_address, every="1h", more=more) as service:
            for echo in ECHOES:
                for status, outcome in (("201", "committed"), ("422", "failed")):
                    told = await service.post("echoed", echo + status, amount=status, note=echo)
                    assert (told.json()["outcome"], "saw" in told.text) == (outcome, True)
                    shown[f"the caller's {status} for {echo}"] = told.text
            body = {"scope": "acme/prod", "expires_in": "1h"}
            token = (await service.operator.post("/v1/tokens", json=body)).json()["token"]
            async with conversation(service, token) as client:
                said = " ".join(it(MARKED["IN_UPSTREAM"]) for it in ECHOES.values())
                shown["a passed tool"] = await text(client, "read", how="fail", says=said)
            shown["the export"] = (await service.cli("export")).stdout
            for file in [*tmp_path.glob("ledger.db*"), *tmp_path.glob("*.log")]:
                shown[file.name] = file.read_bytes().decode(errors="replace")
    for secret in (*MARKED.values(), TOKEN):
        assert {where: found for where, it in shown.items() if (found := traces(secret, it))} == {}
    assert "[secret]" in shown["the export"]
    assert "[secret]" in shown["ledger.db"] + shown.get("ledger.db-wal", "")
