"""The watch, on real clients and real sockets."""

import asyncio
import subprocess
import sys
import threading
from contextlib import suppress

import aiohttp
import httpx
import pytest
import requests
import responses
import respx
from opentelemetry.instrumentation.aiohttp_client import AioHttpClientInstrumentor
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.instrumentation.urllib3 import URLLib3Instrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from onceward import Ambiguous, ConfigError, FunctionDestination, NotSent, Ok, Rejected
from onceward.activities import calls
from onceward.destinations.secrets import public_path
from onceward.destinations.watch.rules import HiddenRetry
from onceward.local.processes import free_port
from tests.destinations.scripted import outbound
from tests.once.clients import WIRES
from tests.once.provider import CUT, CUT_CHUNKS, FAIL_AFTER, HANG, LOSE
from tests.support.waiting import eventually

BODY = {"cents": 5}


async def send(function, **options):
    async def called(effect, reference):
        return await function()

    destination = FunctionDestination("shop", called, probe=None, **options)
    watch = calls.new_watch(destination, sent := outbound())
    answer = await asyncio.create_task(calls.send(destination, sent, watch))
    return answer, watch and [(it.method, it.path, it.status) for it in watch.requests]


@pytest.fixture(params=WIRES)
def call(request, provider):
    def call(path, body=BODY, method="POST", headers=None, url=provider.url):
        return WIRES[request.param](method, url + path, body, headers or {})

    return call


def retrying(attempt):
    async def function():
        with suppress(Exception):
            return await attempt()
        return await attempt()

    return function


def refusing(*steps):
    """Takes every exception for proof that nothing was sent."""

    async def function():
        try:
            for step in steps:
                await step()
        except Exception:
            return NotSent("it raised")

    return function


@pytest.mark.parametrize("fault", [LOSE, FAIL_AFTER, CUT, CUT_CHUNKS, 408])
async def test_a_write_in_doubt_does_not_leave_again(provider, call, fault):
    provider.script["/pay"] = [fault]
    answer, _ = await send(retrying(lambda: call("/pay")))
    assert isinstance(answer, Ambiguous)
    assert "its retry was stopped" in answer.reason
    assert provider.requests == [("POST", "/pay")]


async def test_what_is_safe_to_repeat_is_repeated(provider, call):
    provider.script |= {"/pay": [429], "/read": [503], "/token": [503], "/a/search": [LOSE]}

    async def function():
        await retrying(lambda: call("/token", {"grant_type": "client_credentials"}))()
        await retrying(lambda: call("/read", None, "GET"))()
        await retrying(lambda: call("/a/search?q=1"))()
        await retrying(lambda: call("/pay"))()
        await asyncio.gather(call("/line", {"n": 1}), call("/line", {"n": 2}))
        await asyncio.gather(call("/line?to=a"), call("/line?to=b"))
        await call("/line", {"n": 3})
        await call("/a/search?q=1")

    answer, seen = await send(function, harmless=["*/search"])
    assert isinstance(answer, Ok)
    assert provider.counts() == {"token": 1, "a/search": 3, "pay": 1, "line": 5}
    assert seen[6:8] == [("POST", "/pay", 429), ("POST", "/pay", 200)]


@pytest.mark.parametrize(
    ("window", "keys", "bodies", "sent"),
    [("1h", "aa", "aa", 2), ("1h", "ab", "aa", 1), ("1h", "aa", "ab", 1), (None, "aa", "aa", 1)],
)
async def test_only_a_true_replay_may_go(provider, call, window, keys, bodies, sent):
    provider.script["/pay"], provider.honours_keys, tries = (
        [LOSE],
        True,
        zip(keys, bodies, strict=True),
    )

    def attempt():
        key, body = next(tries)
        return call("/pay", {"for": body}, headers={"Idempotency-Key": key})

    answer, _ = await send(retrying(attempt), key_window=window)
    assert (len(provider.requests), isinstance(answer, Ok)) == (sent, sent == 2)
    assert provider.counts() == {"pay": 1}


async def test_a_refusal_speaks_only_for_its_own_request(provider, call):
    nowhere = f"127.0.0.1:{free_port()}"

    def pay():
        return call("/pay")

    for script, steps, believed in [
        ({"/pay": [402]}, [pay], True),
        ({"/pay": [503]}, [pay], True),
        ({}, [lambda: call("/pay", url=f"http://{nowhere}")], True),
        ({"/pay": [LOSE]}, [pay], False),
        ({"/pay": [CUT]}, [pay], False),
        ({"/receipt": [429]}, [pay, lambda: call("/receipt", None, "GET")], False),
        ({"/capture": [402]}, [pay, lambda: call("/capture")], False),
        ({}, [pay, lambda: call("/receipt", None, "GET", url=f"http://{nowhere}")], False),
    ]:
        provider.script |= script
        answer, seen = await send(refusing(*steps))
        assert isinstance(answer, NotSent if believed else Ambiguous), seen
        assert believed or answer.refusal == NotSent("it raised")


async def test_a_loop_around_a_charge_and_its_receipt_charges_once(provider, call):
    provider.script["/receipt"] = [429]

    async def charge():
        await call("/pay")
        await call("/receipt", None, "GET")

    assert (type((await send(retrying(charge)))[0]), provider.counts()) == (Ambiguous, {"pay": 1})


@pytest.mark.parametrize(
    ("window", "keys", "sent"), [(None, "aa", 1), ("1h", "ab", 1), ("1h", "aa", 2)]
)
async def test_a_loop_around_a_parse_error_pays_once(provider, call, window, keys, sent):
    provider.honours_keys = bool(window)

    async def function():
        for key in keys:
            with suppress(Exception):
                await call("/pay", headers={"Idempotency-Key": key})
                raise ValueError("can't parse the reply")

    answer, _ = await send(function, key_window=window)
    assert (len(provider.requests), provider.counts()) == (sent, {"pay": 1})
    assert answer == Ok() if sent == 2 else "got 200, and its retry was stopped" in answer.reason


@pytest.mark.parametrize(("status", "sent"), [(303, 1), (307, 2)])
async def test_only_a_redirect_that_asks_for_it_gets_a_repeat(provider, status, sent):
    provider.script["/pay"] = [status]
    await send(lambda: asyncio.to_thread(lambda: [httpx.post(f"{provider.url}/pay") for _ in "12"]))
    assert len(provider.requests) == sent


async def test_a_body_that_only_mentions_a_grant_is_a_write(provider, call):
    provider.script["/pay"], body = [LOSE], {"connection": {"grant_type": "client_credentials"}}
    await send(retrying(lambda: call("/pay", body)))
    assert provider.counts() == {"pay": 1}


async def test_half_of_a_streamed_reply_is_no_reply(provider):
    provider.script["/pay"] = [CUT]

    async def pay():
        async with aiohttp.request("POST", f"{provider.url}/pay", json=BODY) as reply:
            await reply.content.read()

    await send(retrying(pay))
    assert provider.counts() == {"pay": 1}


async def test_no_write_leaves_after_a_refusal_and_later_work_is_left_alone(provider, call):
    over, tasks = asyncio.Event(), []

    async def later(body):
        await over.wait()
        await call("/pay", body)

    async def refuses():
        tasks.append(asyncio.create_task(later(BODY)))
        return NotSent("its other half failed")

    async def doubts():
        tasks.append(asyncio.create_task(later({"unrelated": True})))
        await call("/pay")

    provider.script["/pay"] = [LOSE]
    await send(refuses)
    await send(doubts)
    over.set()
    straggler, unrelated = await asyncio.gather(*tasks, return_exceptions=True)
    assert (type(straggler), unrelated, provider.counts()) == (HiddenRetry, None, {"pay": 2})


async def test_a_failed_tls_connection_shows_that_a_request_came_after(provider):
    def pay():
        requests.post(f"{provider.url}/pay")
        requests.get(f"https://127.0.0.1:{free_port()}/receipt")

    answer, _ = await send(refusing(lambda: asyncio.to_thread(pay)))
    assert isinstance(answer, Ambiguous)


async def test_of_two_writes_at_once_neither_is_the_last(provider):
    provider.script["/first"], post = [HANG], WIRES["aiohttp"]

    async def function():
        first = asyncio.ensure_future(post("POST", f"{provider.url}/first", BODY, {}))
        await eventually(lambda: provider.requests)
        await post("POST", f"{provider.url}/second", BODY, {})
        first.cancel()
        return Rejected("no")

    assert isinstance((await send(function))[0], Ambiguous)


async def test_a_stopped_retry_is_doubt_whatever_the_function_makes_of_it(provider, call):
    async def swallowing():
        with suppress(BaseException):
            await retrying(lambda: call("/pay"))()
        return "made up"

    async def grouping():
        async with asyncio.TaskGroup() as group:
            group.create_task(retrying(lambda: call("/pay"))())

    for function in (swallowing, grouping):
        provider.script["/pay"] = [LOSE]
        assert isinstance((await send(function))[0], Ambiguous)
    assert provider.counts() == {"pay": 2}


async def test_a_thread_that_outlives_its_send_does_not_retry(provider):
    provider.script["/pay"], over, ended = [LOSE], threading.Event(), threading.Event()

    def pay():
        with suppress(requests.ConnectionError):
            requests.post(f"{provider.url}/pay")
        over.wait()
        with suppress(BaseException):
            requests.post(f"{provider.url}/pay")
        ended.set()

    async def function():
        asyncio.get_running_loop().run_in_executor(None, pay)
        await eventually(lambda: provider.requests)
        raise TimeoutError

    await send(function)
    over.set()
    await eventually(ended.is_set)
    assert provider.counts() == {"pay": 1}


async def test_a_twin_of_a_write_that_still_waits_is_stopped(provider, call):
    provider.script["/pay"] = [HANG]

    async def function():
        waiting.append(asyncio.ensure_future(call("/pay")))
        await eventually(lambda: provider.requests)
        await call("/pay")

    waiting = []
    answer, _ = await send(function)
    provider.ended.set()
    await asyncio.gather(*waiting, return_exceptions=True)
    assert (type(answer), provider.counts()) == (Ambiguous, {"pay": 1})


async def test_outside_a_send_and_with_watch_off_nothing_changes(provider, call):
    later = asyncio.Event()

    async def flush():
        await later.wait()
        await retrying(lambda: call("/pay"))()

    async def function():
        tasks.append(asyncio.create_task(flush()))

    tasks, provider.script["/pay"] = [], [LOSE, None] * 3
    await send(function)
    later.set()
    await tasks[0]
    await retrying(lambda: call("/pay"))()
    assert await send(retrying(lambda: call("/pay")), watch=False) == (Ok(), None)
    assert provider.counts() == {"pay": 6}


async def test_it_names_the_declaration_that_would_spare_the_doubt(provider):
    post, nowhere = WIRES["requests"], f"http://127.0.0.1:{free_port()}/pay"
    answer, _ = await send(lambda: post("POST", nowhere, BODY, {}))
    assert "requests.ConnectionError in not_sent" in answer.reason
    steps = [lambda: post("POST", f"{provider.url}/v1/search", BODY, {})]
    answer, _ = await send(refusing(*steps, lambda: post("POST", nowhere, BODY, {})))
    assert 'harmless=["*/v1/search"]' in answer.reason
    answer, _ = await send(refusing(*steps, lambda: post("GET", nowhere, None, {})))
    assert "harmless" not in answer.reason  # Its only write must be the effect.
    masked = [lambda: post("POST", f"{provider.url}/customerSearch", BODY, {})]
    answer, _ = await send(refusing(*masked, lambda: post("POST", nowhere, BODY, {})))
    assert "harmless" not in answer.reason  # "*/*" would cover the payment too.
    with pytest.raises(ConfigError, match="harmless"):
        await send(None, harmless=["/search"])


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("/v1/charges/ch_3Nx9/refunds", "/v1/charges/*/refunds"),
        ("/services/T0001/B0002/aBcDeFgH", "/services/*/*/*"),
        ("/bot123:AAE-xyz/sendMessage", "/*/*"),
        ("/hooks/catch/abcdef/", "/hooks/*/*/"),
        ("/api/my-secret/orders", "/api/*/*"),
        ("/users/ana@example.com", "/users/*"),
        ("/api/chat.postMessage", "/api/chat.postMessage"),
    ],
)
def test_no_secret_of_a_path_is_shown(path, shown):
    assert public_path(path) == shown


@pytest.mark.parametrize("ours_first", [True, False])
async def test_beside_opentelemetry(provider, call, ours_first):
    spans, tracing = InMemorySpanExporter(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    kinds = (
        AioHttpClientInstrumentor,
        HTTPXClientInstrumentor,
        RequestsInstrumentor,
        URLLib3Instrumentor,
    )

    async def stopped():
        provider.script["/pay"], before = [LOSE], len(provider.requests)
        answer, _ = await send(retrying(lambda: call("/pay")))
        return isinstance(answer, Ambiguous) and len(provider.requests) == before + 1

    assert not ours_first or await stopped()
    for kind in kinds:
        kind().instrument(tracer_provider=tracing)
    try:
        assert await stopped()
        await send(lambda: WIRES["async httpx"]("POST", f"{provider.url}/traced", BODY, {}))
    finally:
        for kind in kinds:
            kind().uninstrument()
    traced = spans.get_finished_spans()
    assert "/traced" in str(traced[-1].attributes)
    assert await stopped()
    assert spans.get_finished_spans() == traced


async def test_beside_respx_and_responses(provider):
    url = f"{provider.url}/pay"

    async def mocked():
        async with httpx.AsyncClient() as client:
            return [
                it.json()["id"]
                for it in (await client.post(url), httpx.post(url, json=BODY), requests.post(url))
            ]

    for _ in range(2):
        with respx.mock() as routes, responses.RequestsMock() as replies:
            routes.post(url).respond(201, json={"id": "respx"})
            replies.post(url, json={"id": "responses"})
            assert (await send(mocked))[0].result == ["respx", "respx", "responses"]
        provider.script["/pay"] = [LOSE]
        answer, _ = await send(retrying(lambda: WIRES["async httpx"]("POST", url, BODY, {})))
        assert isinstance(answer, Ambiguous)
    assert provider.counts() == {"pay": 2}


def test_it_imports_no_client_and_sees_one_that_a_send_imports(provider):
    program = f"""
import asyncio, sys, time
from onceward import FunctionDestination, Outbound, Effect, Identity
from onceward.activities import calls
from onceward.core.model.effects import intent_of

class Order(Effect, name="order"):
    key: Identity[str]

def pay(*_):
    assert not {{"aiohttp", "httpx", "httpx2", "httpcore", "urllib3"}} & sys.modules.keys()
    import httpx2
    httpx2.post("{provider.url}/pay")

shop, intent = FunctionDestination("shop", pay, probe=None), intent_of(Order(key="1"), "s")
outbound = Outbound(intent.subject, "ref", Order, intent.payload, time.monotonic() + 60)
watch = calls.new_watch(shop, outbound)
asyncio.run(calls.send(shop, outbound, watch))
print([each.status for each in watch.requests])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[200]\n", done.stderr
