"""No refusal commits an effect, however it is encoded, framed or cut.

Each sample goes over loopback to the destination as it is shipped: with each change alone, with
seeded mixes of changes and, if its status is that of success, cut at every byte (or at MOST_CUTS).
"""

import asyncio
import gzip
import random
import re
import shutil
import sys
import time
import uuid
import zlib
from collections import Counter
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import pytest
import trustme

from onceward import Ambiguous, Exists, NotSent, Ok, Outbound, Rejected
from onceward.activities import calls
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.destinations import forge
from onceward.destinations._http.transport import MAX_REPLY_BYTES
from onceward.destinations._http.wire import Reply
from onceward.ledger import Ledger
from onceward.service.config import load
from tests.recipes import samples
from tests.recipes.rig import RECIPES
from tests.recipes.test_wechat_pay import KEY

SEED, MIXES, MOST_CUTS = 1, 10, 128
SAMPLES = samples.RECIPES | samples.BUILT_IN
NOTICE = b"<br />\n<b>Notice</b>:  Undefined index: id in <b>/var/www/api.php</b><br />\n"
PAGE = b"<!DOCTYPE html><html><body>Thank you</body></html>"


def body(change, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda it, _: replace(it, body=change(it.body), headers=it.headers | named)


def with_note(value):
    """One more member in JSON, or a comment in XML."""
    return body(
        lambda it: it.replace(b"{", b'{"note":%b,' % value, 1).replace(
            b"<xml>", b"<xml><!--%b-->" % value
        )
    )


def recoded(codec, mark=""):
    return body(lambda it: (mark + it.decode(errors="replace")).encode(codec))


def brotli(data):
    """One block that is stored as it is (RFC 7932, 9.2)."""
    return ((len(data) - 1) << 4 | 1 << 20).to_bytes(3, "little") + data + b"\x03"


def cut(it, rng):
    return replace(it, body=it.body[: rng.randrange(len(it.body) or 1)])


def on_wire(it, framing=None, content=None):
    framing = {"Content-Length": len(it.body)} if framing is None else framing
    headers = it.headers | framing | {"Connection": "close"}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {it.status} X\r\n{head}\r\n".encode() + (content or it.body)


def chunked(it, rng, end=b"0\r\n\r\n"):
    size = rng.randint(1, 64)
    parts = [it.body[at : at + size] for at in range(0, len(it.body), size)]
    content = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts)
    return on_wire(it, {"Transfer-Encoding": "chunked"}, content + end)


# A mix takes at most one change from each stage, in this order, and then one of FRAMINGS.
STAGES = [
    {
        "NaN": with_note(b"NaN"),
        "Latin-1": with_note('"Désolé"'.encode("latin-1")),
        "half an emoji, escaped": with_note(rb'"\ud83d"'),
        "half an emoji, raw": with_note(b'"\xf0\x9f"'),
    },
    {
        "a notice before": body(lambda it: NOTICE + it),
        "a plain notice before": body(lambda it: b"Deprecated: strlen(): null\n" + it),
        "a notice after": body(lambda it: it + NOTICE),
        "a page before": body(lambda it: PAGE + it),
        "a page after": body(lambda it: it + PAGE),
        "in a list": body(lambda it: b"[%b]" % it),
        "padded": body(lambda it: b" \r\n" * 1000 + it + b"\n"),
    },
    {
        "a UTF-8 mark": body(lambda it: b"\xef\xbb\xbf" + it),
        "two UTF-8 marks": body(lambda it: b"\xef\xbb\xbf" * 2 + it),
        "UTF-16 with a mark": recoded("utf-16-le", "\ufeff"),
        "UTF-16 without": recoded("utf-16-be"),
        "UTF-32": recoded("utf-32-be", "\ufeff"),
    },
    {
        "gzip": body(lambda it: gzip.compress(it, mtime=0), Content_Encoding="gzip"),
        "deflate": body(zlib.compress, Content_Encoding="deflate"),
        "br": body(brotli, Content_Encoding="br"),
        "an unknown encoding": body(bytes, Content_Encoding="x-unknown"),
        "gzip, unsaid": body(lambda it: gzip.compress(it, mtime=0)),
        "gzip, only said": body(bytes, Content_Encoding="gzip"),
    },
    {"cut": cut, "empty": body(lambda _: b"")},
    {
        "typed as HTML": body(bytes, Content_Type="text/html; charset=iso-8859-1"),
        "typed as bytes": body(bytes, Content_Type="application/octet-stream"),
    },
]
FRAMINGS = {
    "a true length": lambda it, _: on_wire(it),
    "no length": lambda it, _: on_wire(it, {}),
    "cut, with the whole length": lambda it, rng: on_wire(
        cut(it, rng), {"Content-Length": len(it.body)}
    ),
    "too short a length": lambda it, rng: on_wire(it, {"Content-Length": len(cut(it, rng).body)}),
    "chunked": chunked,
    "chunked, with no end": lambda it, rng: chunked(it, rng, b""),
}


def changed(sample, success, rng):
    """Yields what was changed, and the bytes to serve."""
    # A script that prints a notice has sent its status already, and some gateways have only one.
    masked = replace(sample, status=success)
    for stage in STAGES:
        for name, change in stage.items():
            yield [name], on_wire(change(sample, rng))
    for name, frame in FRAMINGS.items():
        yield [name], frame(sample, rng)
    if masked != sample:
        yield ["the status of success"], on_wire(masked)
    for _ in range(MIXES):
        it, names = rng.choice([(sample, []), (masked, ["the status of success"])])
        for stage in STAGES:
            if rng.random() < 0.4:
                names.append(rng.choice([*stage]))
                it = stage[names[-1]](it, rng)
        framing = rng.choice(["a true length"] * 3 + [*FRAMINGS])
        yield [*names, framing], FRAMINGS[framing](it, rng)


def cut_everywhere(sample, rng):
    length = len(sample.body)
    for at in rng.sample(range(length), min(length, MOST_CUTS)):
        yield [f"cut at {at}"], on_wire(replace(sample, body=sample.body[:at]))


def oversized(sample):
    padded = replace(sample, body=sample.body + b" " * MAX_REPLY_BYTES)
    yield ["past the size limit"], on_wire(padded)
    packed = body(lambda it: gzip.compress(it, 1), Content_Encoding="gzip")(padded, None)
    yield ["past the size limit once inflated"], on_wire(packed)


class Bench:
    """A destination, and a server that answers its sends with given bytes."""

    def __init__(self, name, folder):
        self.name, self.samples, self._folder = name, SAMPLES[name], folder
        self._replies = []

    def load(self, path):
        self._routes = load(path).routes
        [(self._model, self.destination)] = self._routes.items()
        self._intent = intent_of(self._model(**self.samples.fields), "acme")

    async def handle(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        await reader.readexactly(int(length[1]) if length else 0)
        # A token is asked for, or a forge's issue is read, beside the send.
        beside = re.match(rb"GET |POST \S*token", head)
        other = samples.said(Ok, 200, {"id": 1, "access_token": "a-token", "expires_in": 3600})
        writer.write(on_wire(other) if beside else self._replies.pop())
        writer.close()
        with suppress(OSError):  # The client may stop reading.
            await writer.wait_closed()

    async def answer(self, raw):
        """As the engine gets it, but with no watch, which could only add doubt."""
        self._replies.append(raw)
        subject, payload = self._intent.subject, self._intent.payload
        outbound = Outbound(subject, samples.REFERENCE, self._model, payload, time.monotonic() + 60)
        answer = await asyncio.create_task(calls.send(self.destination, outbound, None))
        assert not self._replies, f"nothing was sent: {answer}"
        return answer

    async def outcome(self, raw):
        self._replies.append(raw)
        engine = Engine(Ledger(f"sqlite:///{self._folder}/ledger.db"), Routes(self._routes))
        await engine.open()
        try:
            intent = intent_of(self._model(**self.samples.fields), uuid.uuid4().hex)
            return (await engine.perform(intent, Caller("1"))).outcome.kind
        finally:
            await engine.close()

    async def check_refusals(self):
        rng, seen, objects = random.Random(f"{SEED} {self.name}"), Counter(), {}
        success, refusals = self.samples.successes[0].status, self.samples.refusals
        for sample in refusals:
            for changes, raw in (
                *changed(sample, success, rng),
                *(cut_everywhere(sample, rng) if sample.status < 300 else ()),
                *(oversized(sample) if sample is refusals[-1] else ()),
            ):
                answer = await self.answer(raw)
                seen[type(answer).__name__] += 1
                story = f"{sample} with {changes} is {answer}"
                if isinstance(answer, Ok):  # The engine decides by these two alone.
                    objects[answer.id, answer.status] = raw, story
                assert not isinstance(answer, Exists), f"it commits: {story}"
                # To take these for a refusal would permit a second send.
                if sample.means in (Ambiguous, Ok):
                    assert not isinstance(answer, Rejected | NotSent), f"it refuses: {story}"
        for raw, story in objects.values():
            assert await self.outcome(raw) == "failed", f"it commits: {story}"
        return seen


def configuration(name):
    if name in samples.RECIPES:
        return (RECIPES / f"{name}.toml").read_text()
    kinds = {str: "string", int: "integer"}
    fields = {field: kinds[type(it)] for field, it in SAMPLES[name].fields.items()}
    stripe = 'api_key = "${KEY}"\nbase_url = "${URL}"'
    other = 'token = "${TOKEN}"\nurl = "${URL}"\nrepository = "acme/app"'
    return f"""
        [effects."thing.create"]
        destination = "it"
        fields = {{ {", ".join(f'{field} = "{it}"' for field, it in fields.items())} }}
        identity = ["{next(iter(fields))}"]
        [destinations.it]
        kind = "{name}"
        {stripe if name == "stripe" else other}
    """


@pytest.fixture
def bench_for(tmp_path, monkeypatch):
    # A forge would send nothing for a minute after a rate limit.
    monkeypatch.setattr(forge._RateLimitedWire, "pause", 0)

    @asynccontextmanager
    async def start(name, edit=str):
        bench, text = Bench(name, tmp_path), edit(configuration(name))
        (tmp_path / "onceward.toml").write_text(text)
        variables = re.findall(r"\$\{(\w+)\}", text)
        for module in RECIPES.glob(f"{name}.py"):
            shutil.copy(module, tmp_path)
            sys.modules.pop(name, None)  # It reads its variables when imported.
            variables += re.findall(r'environ\["(\w+)"\]', module.read_text())
        pem = tmp_path / "merchant.pem"
        trustme.CA().issue_cert("merchant.test").private_key_and_cert_chain_pem.write_to_path(pem)
        async with await asyncio.start_server(bench.handle, "127.0.0.1", 0) as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            values = {"TOKEN_URL": f"{url}/token", "URL": url, "CERT": str(pem), "": KEY}
            for variable in variables:
                ending = next(filter(variable.endswith, values))
                monkeypatch.setenv(variable, values[ending])
            bench.load(tmp_path / "onceward.toml")
            try:
                yield bench
            finally:
                await bench.destination.close()

    return start


def test_every_recipe_has_samples():
    assert {it.stem for it in RECIPES.glob("*.*") if it.is_file()} == samples.RECIPES.keys()
    assert all(it.successes and it.refusals for it in SAMPLES.values())


@pytest.mark.parametrize("name", SAMPLES)
async def test_unchanged_replies_mean_what_they_should(bench_for, name):
    listed = SAMPLES[name].successes + SAMPLES[name].refusals
    async with bench_for(name) as bench:
        for sample in listed:
            assert type(answer := await bench.answer(on_wire(sample))) is sample.means, answer
    replies = [
        Reply(it.status, {name.lower(): value for name, value in it.headers.items()}, it.body)
        for it in listed
    ]
    for rule in bench.destination.reader.rules if hasattr(bench.destination, "reader") else ():
        assert any(map(rule.holds, replies)), f"no sample fits {rule}"


@pytest.mark.parametrize("name", SAMPLES)
async def test_no_changed_refusal_commits(bench_for, name, record_property):
    async with bench_for(name) as bench:
        record_property("answers", dict(await bench.check_refusals()))


@pytest.mark.parametrize("name", SAMPLES)
async def test_no_changed_success_is_taken_for_a_refusal(bench_for, name, record_property):
    rng, successes, seen = random.Random(f"{SEED} {name}"), SAMPLES[name].successes, Counter()
    async with bench_for(name) as bench:
        for sample in successes:
            for changes, raw in changed(sample, successes[0].status, rng):
                answer = await bench.answer(raw)
                seen[type(answer).__name__] += 1
                read = changes in (["a UTF-8 mark"], ["gzip"], ["chunked"], ["typed as HTML"])
                allowed = [sample.means] if read else [sample.means, Ambiguous]
                assert type(answer) in allowed, f"{sample} with {changes} is {answer}"
    record_property("answers", dict(seen))


@pytest.mark.parametrize(
    ("name", "removed"),
    [
        ("square", r"\[destinations.square.progress\].*?\n\n"),
        ("dagster", r'id_field = "data.*?\n|\[\[destinations.dagster.replies\]\].*?\n\n'),
    ],
    ids=["progress", "replies"],
)
async def test_the_check_catches_a_weakened_recipe(bench_for, name, removed):
    async with bench_for(name, lambda text: re.sub(removed, "", text, flags=re.DOTALL)) as bench:
        with pytest.raises(AssertionError, match="it commits"):
            await bench.check_refusals()
