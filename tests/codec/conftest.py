import pytest
from aiohttp.test_utils import TestServer

from examples.codec_server import codec_server
from tests.support.codec import Scrambling


@pytest.fixture
def codec():
    return Scrambling()


@pytest.fixture
async def endpoint(codec, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    async with TestServer(codec_server(codec), host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}"
