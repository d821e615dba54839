"""Real clients, with their default settings and dummy keys. Each makes one call to a provider."""

import asyncio
import json
import urllib.request
from functools import partial

import aiohttp
import boto3
import httpx
import httpx2
import openai
import requests
import stripe
import tenacity
import urllib3


def with_boto3(url):
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    sqs = boto3.Session(**keys).client("sqs", "eu-west-1", endpoint_url=url)
    sqs.send_message(QueueUrl=f"{url}/1/refunds", MessageBody="refund")


def with_stripe(url):
    stripe.api_base = url
    return stripe.Refund.create(charge="ch_1", api_key="sk_test_dummy").id


def with_openai(url):
    with openai.OpenAI(api_key="dummy", base_url=url) as client:
        client.responses.create(model="dummy", input="refund")


async def with_async_openai(url):
    async with openai.AsyncOpenAI(api_key="dummy", base_url=url) as client:
        await client.responses.create(model="dummy", input="refund")


def with_urllib3_retry(url):
    retry = urllib3.Retry(3, allowed_methods=None, status_forcelist=[503])
    with requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        session.post(f"{url}/pay", json={"cents": 5})


@tenacity.retry(stop=tenacity.stop_after_attempt(3))
def with_tenacity(url):
    requests.post(f"{url}/pay", json={"cents": 5}).raise_for_status()


async def with_aiohttp_put(url):
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await session.get(f"{url}/warm")  # It repeats a PUT on a connection that it has reused.
        await (await session.put(f"{url}/pay", json={"cents": 5})).read()


# Each with the path to which it writes.
RETRYING = {
    with_boto3: "/",
    with_stripe: "/v1/refunds",
    with_openai: "/responses",
    with_async_openai: "/responses",
    with_urllib3_retry: "/pay",
    with_tenacity: "/pay",
    with_aiohttp_put: "/pay",
}


def _urllib(method, url, body, headers):
    data = body and json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method)) as reply:
        reply.read()


def _plain(module, method, url, body, headers):
    module.request(method, url, json=body, headers=headers).raise_for_status()


async def _async(module, method, url, body, headers):
    async with module.AsyncClient(verify=False) as client:
        (await client.request(method, url, json=body, headers=headers)).raise_for_status()


async def _aiohttp(method, url, body, headers):
    async with aiohttp.request(method, url, json=body, headers=headers) as reply:
        reply.raise_for_status()
        await reply.read()


def _in_executor(*given):
    return asyncio.get_running_loop().run_in_executor(None, _plain, requests, *given)


WIRES = {
    "urllib": partial(asyncio.to_thread, _urllib),
    "requests": _in_executor,
    "httpx": partial(asyncio.to_thread, _plain, httpx),
    "httpx2": partial(asyncio.to_thread, _plain, httpx2),
    "async httpx": partial(_async, httpx),
    "async httpx2": partial(_async, httpx2),
    "aiohttp": _aiohttp,
}
