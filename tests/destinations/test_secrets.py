"""Every `${NAME}` is hidden however it comes back, and hiding it decides nothing."""

import asyncio
import json
import sys
from urllib.parse import parse_qsl

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onceward import ConfigError, FunctionDestination, NotSent, Ok, Progress, Rejected
from onceward.activities import calls
from onceward.core.model.effects import intent_of
from onceward.destinations import echoes, secrets
from onceward.destinations.base import Outbound
from onceward.destinations.secrets import Secrets, public_path
from onceward.service.config import load
from tests.destinations.scripted import REF, outbound, reply
from tests.support.echoes import ECHOES, ESCAPES, FORMS, traces
from tests.support.mcp import IMITATION, opened
from tests.support.waiting import eventually

SECRET = "Hq7xK9mW2v+/&<Tn4pL8rB5c"
EFFECT = """
[effects.order]
destination = "shop"
fields = { id = "string", amount = "integer?", charge = "string?", title = "string?" }
identity = ["id"]
[destinations.shop]
"""


class Shop:
    def __init__(self, path):
        [(self.model, self.to)] = load(path).routes.items()

    def outbound(self, **fields):
        intent = intent_of(self.model(id="A", **fields), "s")
        return Outbound(intent.subject, REF, self.model, intent.payload, outbound().deadline)

    async def send(self, **fields):
        return await asyncio.create_task(calls.send(self.to, self.outbound(**fields), None))

    async def probe(self):
        return await calls.probe(self.to, [self.outbound()])


@pytest.fixture
async def shop(tmp_path, monkeypatch):
    made = []
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(secrets, "_variables", set(), raising=False)
    monkeypatch.setenv("KEY", SECRET)

    def declare(table, effect=EFFECT, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        (tmp_path / "onceward.toml").write_text(effect + table)
        made.append(Shop(tmp_path / "onceward.toml"))
        return made[-1]

    yield declare
    for each in made:
        await each.to.close()


def http(server, more="", path="/o"):
    return f'kind = "http"\nurl = "{server.url}{path}"\nreference_field = "ref"\n{more}'


PIECES = [*"+/&=<>\"' \\%#;é€😀\n", "%41", "&amp;", "\\n", "\\u0041", "aZ", "9"]


@settings(max_examples=500)
@given(
    middle=st.lists(st.sampled_from(PIECES), max_size=8).map("".join),
    form=st.sampled_from(sorted(FORMS)),
    layers=st.lists(st.sampled_from(sorted(ESCAPES)), max_size=3),
    cut=st.integers(1, 60),
)
def test_any_echo_is_hidden_and_no_cut_leaves_a_part(middle, form, layers, cut):
    secret = f"Hq7xK9{middle}pL8rB5"
    echo = FORMS[form](secret)
    for layer in layers[: 2 if form == "form" else 3]:
        echo = ESCAPES[layer](echo)
    text, hiding = f"a &lt; b\\/c {echo} 100%25", Secrets([secret])
    before, after = hiding.scrub(text).split("[secret]")
    assert (before + hiding.scrub(after)).startswith("a &lt; b\\/c ")
    if "64" in form:  # What is left encodes the name before it and the mark after it.
        assert not traces(secret, before + after) or "json, every character" in layers
    else:
        assert (before, after) == ("a &lt; b\\/c ", " 100%25")
    assert (before + "[secret]" + after).startswith(hiding.scrub(text, 12 + cut))


PLACES = {
    "path": lambda it: http(it, path="/o/${KEY}"),
    "query": lambda it: http(it, path="/o?k=${KEY}"),
    "header": lambda it: http(it, 'headers = { X = "a ${KEY}" }'),
    "body": lambda it: http(it, 'body = { a = [{ b = "${KEY}" }] }'),
    "login": lambda it: http(it, 'auth = { kind = "basic", username = "${KEY}", password = "" }'),
    "probe": lambda it: http(it, f'probe = {{ url = "{it.url}/${{KEY}}", next_page = "none" }}'),
    "progress": lambda it: http(
        it,
        f'progress = {{ url = "{it.url}/${{KEY}}/{{destination_id}}", field = "s", '
        "succeeded = [1] }",
    ),
    "stripe": lambda it: f'kind = "stripe"\napi_key = "sk_1"\nbase_url = "{it.url}/${{KEY}}"',
    "github": lambda it: (
        f'kind = "github-issues"\nrepository = "a/b"\ntoken = "ghp_1"\nurl = "{it.url}"\n'
        'body = "${KEY}"'
    ),
}


@pytest.mark.parametrize("place", PLACES)
async def test_a_variable_is_hidden_wherever_it_stands(serve, shop, place):
    # White space is squeezed out of a reason, so it can bring the first cut into view.
    bodies = [f"no {echo(SECRET)}" for echo in ECHOES.values()]
    bodies += ["x" * 475 + SECRET, " " * 19_985 + SECRET]
    server = await serve(*(reply(it.encode(), 500) for it in bodies))
    made = shop(PLACES[place](server), EFFECT.replace("?", ""))
    for body in bodies:
        reason = (await made.send(amount=1, charge="ch_1", title="T")).reason
        assert ("[secret]" in reason, traces(SECRET, reason)) == (True, []), body


async def test_a_fetched_token_is_hidden_in_a_result(serve, shop):
    issuer = await serve(reply({"access_token": SECRET, "token_type": "Bearer"}))
    server = await serve(reply({"id": 7, "saw": [it(SECRET) for it in ECHOES.values()]}))
    auth = f'kind = "oauth2", token_url = "{issuer.url}", client_id = "a", client_secret = "b"'
    answer = await shop(http(server, f"auth = {{ {auth} }}")).send()
    assert (answer.id, traces(SECRET, " ".join(answer.result["saw"]))) == ("7", [])


async def test_of_a_url_only_what_may_be_a_key_is_hidden(serve, shop):
    server = await serve()
    base = f"{server.url}/api/v1"
    plain = {"id": "eu-8080", "self": f"{base}/o/7", "total": "8080", "env": "prod", "in": "eu"}
    server.replies += [reply(plain), reply(b"no T0/x9Kq2Lm7Zp, no x9Kq2Lm7Zp, no q5Rt8Yw1", 500)]
    table = 'kind = "http"\nurl = "${BASE}/o?p=${PORT}"\nheaders = { X = "${ENV} ${REGION}" }'
    made = shop(table, BASE=base, PORT="8080", ENV="prod", REGION="eu")
    assert await made.send() == Ok("eu-8080", plain)
    made = shop('kind = "http"\nurl = "${HOOK}"', HOOK=f"{server.url}/T0/x9Kq2Lm7Zp?k=q5Rt8Yw1")
    assert (await made.send()).reason == "HTTP 500: no [secret], no [secret], no [secret]"


async def test_hiding_changes_no_rule_id_status_or_match(serve, shop):
    thing = {"id": "supportdesk-7", "ref": REF, "supportdesk": "supportdesk_done"}
    server = await serve(
        reply({**thing, "queue": "supportdesk"}),
        reply([{**thing, "queue": "supportdesk"}]),
        reply({"queue": "supportdesk", "full": True}, 400),
    )
    more = f"""headers = {{ X-Queue-Key = "${{QUEUE}}" }}
replies = [{{ where = {{ queue = "supportdesk", full = true }}, means = "rejected" }}]
progress = {{ field = "supportdesk", succeeded = ["supportdesk_done"] }}
[destinations.shop.probe]
url = "{server.url}"
next_page = "none"
match = {{ queue = "${{QUEUE}}", id = ["{{id}}", "supportdesk-7"] }}"""
    made = shop(http(server, more), QUEUE="supportdesk")
    kept = ("supportdesk-7", {**thing, "queue": "[secret]"}, "supportdesk_done")
    for it in (await made.send(), *(await made.probe()).matches):
        assert (it.id, it.result, it.status) == kept
    assert isinstance(await made.send(), Rejected)


async def test_a_body_takes_variables_and_a_field_takes_none(serve, shop, monkeypatch):
    server = await serve(reply({}), reply({}))
    monkeypatch.setenv("amount", "from the environment")
    body = 'body = { k = "${ODD}", t = "{title}", both = "${ODD} {title} ${amount} ${ x }" }'
    for encoding, read in (("json", json.loads), ("form", lambda it: dict(parse_qsl(it)))):
        made = shop(http(server, f'{body}\nencoding = "{encoding}"', "/{id}"), ODD='a"{id}${KEY}')
        await made.send(title="${ODD}${KEY}", amount=5)
        assert read(server.seen[-1][3].decode()) == {
            "k": 'a"{id}${KEY}',
            "t": "${ODD}${KEY}",
            "both": 'a"{id}${KEY} ${ODD}${KEY} $5 ${ x }',
            "ref": REF,
        }
    with pytest.raises(ConfigError, match=r"shop\.body: the environment variable ONCEWARD_UNSET"):
        shop(http(server, 'body = { k = "${ONCEWARD_UNSET}" }'))


async def test_a_function_and_its_requests_show_no_variable(serve, shop):
    shop(http(await serve(), path="/${TOPIC}/${KEY}"), TOPIC="bluewhalecake")
    assert public_path("/v1/topics/bluewhalecake") == "/v1/topics/*"
    said = iter([Rejected(f"no {SECRET}"), {"id": 1, "key": SECRET}])
    function = FunctionDestination("f", lambda *_: next(said), probe=lambda *_: [{"k": SECRET}])
    assert await calls.send(function, outbound(), None) == Rejected("no [secret]")
    assert await calls.send(function, outbound(), None) == Ok("1", {"id": 1, "key": "[secret]"})
    assert (await calls.probe(function, [outbound()])).matches[0].result == {"k": "[secret]"}


async def test_a_mail_server_is_judged_by_its_own_words(shop):
    async def converse(reader, writer):
        for said in ("220 hi", "250 hi", "250 ok", f"550 relaying denied for {SECRET}"):
            writer.write(f"{said}\r\n".encode())
            await reader.readline()
        writer.close()

    async with await asyncio.start_server(converse, "127.0.0.1", 0) as server:
        fields = 'to = "string", subject = "string", body = "string" }'
        table = f"""kind = "smtp"\nhost = "127.0.0.1"\nport = {server.sockets[0].getsockname()[1]}
tls = "none"\nsender = "\\"${{KEY}} ${{WORD}}\\" <shop@example.test>\""""
        made = shop(table, EFFECT.replace('title = "string?" }', fields), WORD="relaying")
        answer = await made.send(to="ada@example.test", subject="s", body="b")
    assert answer == NotSent("SMTP 550: [secret] denied for [secret]")


async def test_a_tool_is_judged_by_its_own_words(tmp_path, shop, monkeypatch):
    monkeypatch.setenv("QUEUE", "supportdesk")
    reach = f'command = {IMITATION[:-1]}, "${{KEY}}"]\nenv = {{ QUEUE = "${{QUEUE}}" }}'
    rule = 'replies = [{ contains = "supportdesk is full", means = "rejected" }]'
    arguments = 'note = "${QUEUE} {note}"'
    async with opened(tmp_path, rule, reach=reach, arguments=arguments) as notes:

        async def answer_to(text):
            (tmp_path / "answer.txt").write_text(text)
            return await notes.send(note="${KEY}")

        refused = await answer_to(f"supportdesk is full, {ECHOES['html'](SECRET)}")
        assert refused == Rejected("add said: [secret] is full, [secret]")
        thing = {"id": "supportdesk-7", "key": SECRET}
        assert await answer_to(json.dumps(thing)) == Ok(thing["id"], thing | {"key": "[secret]"})
        assert (await answer_to("x" * 985 + SECRET)).result["text"].endswith("x[secret]")
    assert (tmp_path / "notes.txt").read_text() == "supportdesk ${KEY}\n" * 3


async def test_an_upstream_logs_no_secret(tmp_path, shop, capfd, caplog):
    noisy = "import sys; print(sys.argv[1], file=sys.stderr); print(sys.argv[1])"
    reach = f"command = {json.dumps([sys.executable, '-c', noisy, '${KEY}'])}"
    async with opened(tmp_path, reach=reach) as notes:
        assert isinstance(await notes.send(), NotSent)
    assert await eventually(lambda: capfd.readouterr().err) == "[secret]\n"
    assert ("Failed to parse" in caplog.text, traces(SECRET, caplog.text)) == (True, [])


def test_the_password_of_an_address_is_hidden(shop):
    secrets.note_variable("postgresql://shop:p%40ss-w0rd@db.test:5432/shop")
    said = "shop:p%40ss-w0rd at db.test has p@ss-w0rd, or c2hvcDpwQHNzLXcwcmQ="
    assert Secrets().scrub(said) == "[secret] at db.test has [secret], or c2hvcDp[secret]Q="


def test_what_the_ledger_would_drop_of_a_result_is_not_searched(monkeypatch):
    searched, hide = [], echoes.hide

    def noting(text, *more):
        searched.append(len(text))
        return hide(text, *more)

    monkeypatch.setattr(echoes, "hide", noting)
    result = {"log": "\\n" * 4_000_000 + SECRET, "key": SECRET, "refund": {"state": "paid"}}
    made = Secrets([SECRET]).scrub_object(Ok("re_1", result), Progress("refund.state", ["paid"]))
    kept = {"truncated": True, "key": "[secret]", "refund": {"state": "paid"}}
    assert made == Ok("re_1", kept, "paid")
    assert max(searched) < 100
