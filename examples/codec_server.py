"""Your payload codec as a codec server, for `--codec-endpoint`. Temporal's CLI and UI use one too.

Whoever can reach it can decode, so serve it on loopback or behind your own authentication:
`web.run_app(codec_server(MyCodec()), host="127.0.0.1", port=8081)`.
"""

from aiohttp import web
from google.protobuf import json_format
from temporalio.api.common.v1 import Payloads
from temporalio.converter import PayloadCodec


def codec_server(codec: PayloadCodec) -> web.Application:
    async def convert(request: web.Request) -> web.Response:
        given = json_format.Parse(await request.text(), Payloads())
        made = await getattr(codec, request.match_info["way"])(given.payloads)
        return web.json_response(json_format.MessageToDict(Payloads(payloads=made)))

    application = web.Application()
    application.router.add_post("/{way:encode|decode}", convert)
    return application
