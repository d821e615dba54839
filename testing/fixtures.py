"""A pytest plugin. Its fixtures are synchronous, so they suit any async test runner."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial

import pytest

from onceward.local.processes import free_port
from onceward.local.temporal import start_dev_server
from onceward.testing.environment import Environment, environment


@pytest.fixture(scope="session")
def temporal_address(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """One Temporal dev server for the whole run. Override this to use your own."""
    port = free_port()
    server = asyncio.run(start_dev_server(tmp_path_factory.mktemp("temporal"), port))
    yield f"127.0.0.1:{port}"
    asyncio.run(server.kill())


@pytest.fixture
def onceward_env(temporal_address: str) -> Callable[..., AbstractAsyncContextManager[Environment]]:
    """`environment`, on the shared server."""
    return partial(environment, address=temporal_address)
