"""A codec server, reached as Temporal's CLI reaches one."""

from collections.abc import Sequence
from urllib.parse import quote

import httpx
import msgspec
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, PayloadCodec

from onceward.core.errors import CodecFailed, ConfigError
from onceward.destinations import tls
from onceward.ledger.codec import TIMEOUT, Payloads
from onceward.service.config.settings import variable
from onceward.service.runtime import cluster


def converter(endpoint: str) -> tuple[DataConverter, str]:
    """With that server for its codec, and the namespace that it is asked about."""
    namespace = cluster.configured().get("namespace") or "default"
    codec = RemoteCodec(endpoint, namespace, variable("TEMPORAL_CODEC_AUTH"))
    return DataConverter(payload_codec=codec), namespace


class RemoteCodec(PayloadCodec):
    def __init__(self, endpoint: str, namespace: str, authorization: str | None) -> None:
        self._url = endpoint.replace("{namespace}", quote(namespace, safe="")).rstrip("/")
        if not self._url.lower().startswith(("http://", "https://")):
            raise ConfigError("--codec-endpoint: must be a URL, such as http://127.0.0.1:8081")
        headers = {"Content-Type": "application/json", "X-Namespace": namespace}
        self._headers = headers | ({"Authorization": authorization} if authorization else {})
        self._client = httpx.AsyncClient(timeout=TIMEOUT, verify=tls.trusting())

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return await self._post("encode", payloads)

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return await self._post("decode", payloads)

    async def _post(self, path: str, payloads: Sequence[Payload]) -> list[Payload]:
        body = msgspec.json.encode(Payloads.of(payloads))
        try:
            reply = await self._client.post(
                f"{self._url}/{path}", content=body, headers=self._headers
            )
            if not reply.is_success:
                hint = "; set TEMPORAL_CODEC_AUTH" * (reply.status_code in (401, 403))
                raise CodecFailed(f"the codec server's /{path} answered {reply.status_code}{hint}")
            return msgspec.json.decode(reply.content, type=Payloads).temporals()
        except msgspec.DecodeError:
            raise CodecFailed(f"the codec server's /{path} did not answer with payloads") from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            # Its message could hold the address, with a password.
            raise CodecFailed(
                f"the codec server can't be reached: {type(error).__name__}"
            ) from None
