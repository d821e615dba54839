"""The application's own client for the destination. It knows nothing of Onceward."""

import asyncio
from contextlib import suppress
from typing import Any

import httpx

from onceward.contrast.experiment import calls
from onceward.contrast.experiment.calls import SEND_TIMEOUT, Call

Item = dict[str, Any]
RETRY_COUNT = "retry"
"""The query parameter in which the retrying client numbers its tries, as SDKs do in a header."""


class Throttled(Exception):
    """A 429, which the application takes for "not sent"."""


class KeyReused(Exception):
    """The destination has this key with another body."""


class _Retrying(httpx.AsyncHTTPTransport):
    """Like the SDKs of Stripe and OpenAI, it tries a broken connection twice more, unasked."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        for number in range(2):
            with suppress(httpx.TransportError):
                return await self._try(request, number)
            await asyncio.sleep(0.5 * 2**number)
        return await self._try(request, 2)

    async def _try(self, request: httpx.Request, number: int) -> httpx.Response:
        request.url = request.url.copy_set_param(RETRY_COUNT, number)
        return await super().handle_async_request(request)


def fields(call: Call) -> dict[str, str]:
    return {
        "order_id": call.order_id,
        "customer_ref": "C-0007",
        "amount": call.amount,
        "note": call.note,
    }


class Orders:
    def __init__(self, base_url: str) -> None:
        # Plain HTTP on loopback, so there is no need to spend time on loading certificates.
        self._http, self._retrying = (
            httpx.AsyncClient(
                base_url=base_url, timeout=None, trust_env=False, transport=kind(verify=False)
            )
            for kind in (httpx.AsyncHTTPTransport, _Retrying)
        )

    async def place(self, call: Call, key: str | None) -> Item:
        http = self._retrying if call.collection == calls.RETRIED else self._http
        headers = {"Idempotency-Key": key} if key else {}
        async with asyncio.timeout(SEND_TIMEOUT):
            made = _body(await http.post(_path(call), json=fields(call), headers=headers))
            if call.collection == calls.RECEIPTED:
                receipt = f"{_path(call)}/{made['id']}/receipt"
                return _body(await http.get(receipt, params={"order_id": call.order_id}))
        return made

    async def find(self, call: Call) -> list[Item]:
        async with asyncio.timeout(SEND_TIMEOUT):
            page = await self._http.get(_path(call), params={"order_id": call.order_id})
        return list(_body(page)["data"])

    async def refund(self, call: Call) -> None:
        path, key = f"/{call.tier.lower()}/{calls.REFUNDS}", f"order.refund:{call.order_id}"
        async with asyncio.timeout(SEND_TIMEOUT):
            _body(await self._http.post(path, json=fields(call), headers={"Idempotency-Key": key}))


def _path(call: Call) -> str:
    return f"/{call.tier.lower()}/{call.collection}"


def _body(reply: httpx.Response) -> Item:
    if reply.status_code == httpx.codes.TOO_MANY_REQUESTS:
        raise Throttled
    if reply.status_code == httpx.codes.UNPROCESSABLE_ENTITY:
        raise KeyReused
    return dict(reply.raise_for_status().json())
