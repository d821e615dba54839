"""Which failures leave a doubt: Python's from real clients, and other languages' as imitations."""

import asyncio
import socket
import struct
import urllib.request
from contextlib import suppress

import aiohttp
import httpx
import pytest
import requests
from temporalio.api.failure.v1 import ApplicationFailureInfo, Failure
from temporalio.converter import DefaultFailureConverter, PayloadConverter
from temporalio.exceptions import ApplicationError

from onceward.local.processes import free_port
from onceward.operations.scan.failures import Doubt, doubt_of


async def by_httpx(url, timeout):
    async with httpx.AsyncClient(timeout=timeout) as client:
        (await client.post(url)).raise_for_status()


async def by_aiohttp(url, timeout):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=timeout)) as session:
        (await session.post(url)).raise_for_status()


async def by_requests(url, timeout):
    (await asyncio.to_thread(requests.post, url, timeout=timeout)).raise_for_status()


async def by_urllib(url, timeout):
    await asyncio.to_thread(urllib.request.urlopen, url, b"", timeout)


async def answer(reader, writer):
    way = (await reader.readuntil(b"\r\n\r\n")).split()[1].strip(b"/")
    if way == b"silent":
        with suppress(ConnectionError):
            await reader.read()
    elif way == b"reset":
        linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    elif way.isdigit():
        writer.write(b"HTTP/1.1 %s No\r\nContent-Length: 0\r\n\r\n" % way)
    writer.close()


def judged(error, encoded=False):
    converter = DefaultFailureConverter(encode_common_attributes=encoded)
    converter.to_failure(error, PayloadConverter.default, failure := Failure())
    return doubt_of(failure)


@pytest.mark.parametrize("post", [by_httpx, by_aiohttp, by_requests, by_urllib])
@pytest.mark.parametrize(
    ("way", "doubt"),
    [
        ("silent", Doubt.REQUEST_TIMEOUT),
        ("reset", Doubt.CONNECTION),
        ("closed", Doubt.CONNECTION),
        ("502", Doubt.SERVER_ERROR),
        ("402", None),
        ("429", None),
        ("refused", None),
    ],
)
async def test_a_real_clients_failure(post, way, doubt):
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        port = free_port() if way == "refused" else server.sockets[0].getsockname()[1]
        with pytest.raises((OSError, httpx.HTTPError, aiohttp.ClientError)) as caught:
            await post(f"http://127.0.0.1:{port}/{way}", 0.3 if way == "silent" else 30)
    wrapped = ApplicationError("The payment failed", type="PaymentError")
    wrapped.__cause__ = caught.value
    assert judged(caught.value) == judged(wrapped) == doubt
    # With the message hidden a refusal may look like a doubt, but never the other way round.
    assert doubt is None or judged(wrapped, encoded=True)


@pytest.mark.parametrize(
    ("kind", "message", "doubt"),
    [
        ("java.net.SocketTimeoutException", "Read timed out", Doubt.REQUEST_TIMEOUT),
        ("java.net.SocketTimeoutException", "Connect timed out", None),
        ("java.net.http.HttpConnectTimeoutException", "", None),
        ("java.net.SocketException", "Connection reset", Doubt.CONNECTION),
        ("java.net.ConnectException", "", None),
        ("Error", 'Post "https://bank.example": context deadline exceeded', Doubt.REQUEST_TIMEOUT),
        ("Error", 'Post "https://bank.example": EOF', Doubt.CONNECTION),
        ("Error", 'Post "https://bank.example": dial tcp 192.0.2.1:443: i/o timeout', None),
        ("wrapError", "charge: read tcp: connection reset by peer", Doubt.CONNECTION),
        ("Error", "socket hang up", Doubt.CONNECTION),
        ("Error", "connect ETIMEDOUT 192.0.2.1:443", None),
        ("SocketError", "other side closed", Doubt.CONNECTION),
        ("AxiosError", "Request failed with status code 503", Doubt.SERVER_ERROR),
        ("AxiosError", "Request failed with status code 422", None),
        ("HttpRequestException", "Broke at (bank.example:443)", Doubt.HTTP_ERROR),
        ("HttpRequestException", "does not indicate success: 500 (Oops).", Doubt.SERVER_ERROR),
        ("Net::ReadTimeout", "", Doubt.REQUEST_TIMEOUT),
        ("Net::OpenTimeout", "", None),
        ("APIConnectionError", "", Doubt.CONNECTION),
        ("APIError", "An unknown error occurred", Doubt.SERVER_ERROR),
        ("ClientError", "An error occurred (503) when calling SendMessage", Doubt.SERVER_ERROR),
        ("RuntimeError", "provider returned 502", Doubt.SERVER_ERROR),
        ("CardDeclined", "500 is over the limit of order 503", None),
        ("ValueError", "timeout must be positive", None),
    ],
)
def test_an_imitation_of_another_sdks_failure(kind, message, doubt):
    failure = Failure(message=message, application_failure_info=ApplicationFailureInfo(type=kind))
    assert doubt_of(failure) == doubt
