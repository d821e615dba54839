"""Each client meets an injected fault exactly as it meets the real one, and so does the watch."""

import asyncio
import http.client
import inspect
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import requests

from onceward.core.model.answers import Ambiguous
from onceward.destinations.watch import hooks
from onceward.destinations.watch.rules import WATCH, HiddenRetry, Watch
from onceward.testing.network import Exchange, FaultKind, Network, Sender
from onceward.testing.patching import patched
from tests.once import clients
from tests.once.provider import DROP, FAIL_AFTER, LOSE

REAL = {FaultKind.LOST_REPLY: LOSE, FaultKind.DROPPED: DROP, FaultKind.UNAVAILABLE: FAIL_AFTER}


@contextmanager
def injecting(kind):
    """Into the first write."""
    waiting = [Exchange(kind)]
    sender = Sender((), lambda _: waiting.pop() if waiting else Exchange())
    with Network(lambda: sender).faulty():
        yield


async def watched(send):
    """The classes of its exception and of that one's causes, and what the watch saw."""
    hooks.install()
    watch = Watch(SimpleNamespace(harmless=(), key_window=None), SimpleNamespace(remaining=9))
    token, raised = WATCH.set(watch), []
    try:
        await send()
    except (Exception, HiddenRetry) as caught:
        error = caught
        while error:
            raised.append(type(error))
            error = error.__cause__ or (not error.__suppress_context__ and error.__context__)
    finally:
        WATCH.reset(token)
    seen = [(it.method, it.status, it.left) for it in watch.requests]
    return raised, seen, watch.judge(Ambiguous(""))


@pytest.mark.parametrize("kind", FaultKind)
@pytest.mark.parametrize("wire", clients.WIRES)
async def test_a_client_fails_as_it_really_does(provider, wire, kind):
    def post(path):
        return watched(lambda: clients.WIRES[wire]("POST", provider.url + path, {"cents": 5}, {}))

    provider.script["/real"] = [REAL[kind]]
    real = await post("/real")
    with injecting(kind):
        injected, after = await post("/injected"), await post("/after")
    assert real[0]
    assert (injected, after[0]) == (real, [])
    arrived = int(kind is not FaultKind.DROPPED)
    assert provider.requests.count(("POST", "/injected")) == arrived
    assert len(provider.made["/injected"]) == arrived


@pytest.mark.parametrize(
    "send", [clients.with_urllib3_retry, clients.with_aiohttp_put, clients.with_boto3]
)
async def test_a_librarys_own_retry_runs_unless_the_watch_stops_it(provider, send):
    async def call():
        is_async = inspect.iscoroutinefunction(send)
        await (send(provider.url) if is_async else asyncio.to_thread(send, provider.url))

    made = provider.made[clients.RETRYING[send]]
    with injecting(FaultKind.LOST_REPLY):
        await call()
    assert len(made) == 2
    with injecting(FaultKind.LOST_REPLY):
        raised, _, _ = await watched(call)
    assert (raised[0], len(made)) == (HiddenRetry, 3)


def test_a_read_and_a_request_for_a_token_are_no_writes(provider):
    with injecting(FaultKind.DROPPED), requests.Session() as session:
        session.get(f"{provider.url}/pay")
        session.post(f"{provider.url}/oauth", data={"grant_type": "client_credentials"})
        with pytest.raises(requests.ConnectionError):
            session.post(f"{provider.url}/pay", data=iter([b"a", b"stream"]))
        session.post(f"{provider.url}/large", data=b"x" * 2_000_000)
    assert provider.requests == [("GET", "/pay"), ("POST", "/oauth"), ("POST", "/large")]


def test_a_tunnel_is_not_taken_for_its_request(provider, monkeypatch):
    """The provider answers the CONNECT itself, and then plays the far end."""
    handler = provider.RequestHandlerClass

    def connect(self):
        self.send_response(200)
        self.end_headers()
        self.close_connection = False

    monkeypatch.setattr(handler, "do_CONNECT", connect, raising=False)
    connection = http.client.HTTPConnection("127.0.0.1", provider.server_port)
    connection.set_tunnel("bank.test")
    with injecting(FaultKind.UNAVAILABLE):
        connection.request("POST", "/pay", b"5")
        assert connection.getresponse().status == 503
    assert provider.counts() == {"pay": 1}


@pytest.mark.parametrize("watch_comes_first", [True, False])
def test_a_patch_lies_beneath_the_watch_and_goes_alone(watch_comes_first):
    class Client:
        def send(self):
            return ["sent"]

    def watch():
        Client.send = hooks.Wrapper(vars(Client)["send"], lambda call, *_: ["watch", *call()])

    original = vars(Client)["send"]
    if watch_comes_first:
        watch()
    with patched(Client, "send", lambda call, _: ["kit", *call()]):
        if not watch_comes_first:
            watch()
        assert Client().send() == ["watch", "kit", "sent"]
    assert Client().send() == ["watch", "sent"]
    assert vars(Client)["send"].__wrapped__ is original
