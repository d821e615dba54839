"""Containers on two private networks, so that a worker can lose one and keep the other.

`core` has PostgreSQL and Temporal. `edge` has the destination and the fault proxy.
"""

import asyncio
import json
import os
import secrets
from contextlib import ExitStack
from pathlib import Path

import httpx
from temporalio.client import Client
from testcontainers.core.container import DockerContainer
from testcontainers.core.network import Network

from onceward.contrast import worker
from onceward.core.messages import DEFAULT_TASK_QUEUE
from tests.support.waiting import eventually

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
POSTGRES = os.environ.get("IMAGE_POSTGRES") or "postgres:16"
TEMPORAL = os.environ.get("IMAGE_TEMPORAL") or "temporalio/temporal:1.8.2"


def start(stack, image, network, command=None, *, alias=None, port=None, env=None, **options):
    """Run a container until the stack closes, and return Docker's handle on it."""
    container = DockerContainer(image, command=command, env=env).with_network(network)
    container.with_kwargs(healthcheck={"test": ["NONE"]}, **options)
    container.with_volume_mapping(HERE, "/etc/onceward")
    if alias:
        container.with_network_aliases(alias)
    if port:
        container.ports[f"{port}/tcp"] = ("127.0.0.1", None)
    stack.callback(container.stop)
    running = container.start().get_wrapped_container()
    # pytest shows this if the test fails.
    stack.callback(lambda: print(alias or command, running.logs(tail=40).decode(), sep="\n"))
    return running


def published(container):
    container.reload()
    (binding,) = [each for bound in container.ports.values() for each in bound or ()]
    assert binding["HostIp"] == "127.0.0.1"
    return f"127.0.0.1:{binding['HostPort']}"


async def answers(url):
    async def asked():
        try:
            async with httpx.AsyncClient(trust_env=False, verify=False) as http:
                return (await http.get(url)).is_success
        except httpx.TransportError:
            return False

    await eventually(asked, 90)


class Rig:
    def __init__(self, stack, image):
        self.image, self.workers = image, ExitStack()
        self.core, self.edge = stack.enter_context(Network()), stack.enter_context(Network())
        password = secrets.token_hex(8)
        login = {"POSTGRES_USER": "ledger", "POSTGRES_DB": "ledger", "POSTGRES_PASSWORD": password}
        postgres = start(stack, POSTGRES, self.core, alias="postgres", port=5432, env=login)
        command = "server start-dev --ip=0.0.0.0 --headless --log-level=error"
        temporal = start(stack, TEMPORAL, self.core, command, alias="temporal", port=7233)
        command = "reference --host=0.0.0.0"
        reference = start(stack, image, self.edge, command, alias="reference", port=9000)
        proxy = start(
            stack, image, self.edge, "proxy.py", alias="proxy", port=9001, entrypoint="python"
        )
        self.env = {
            "ONCEWARD_LEDGER": f"postgresql://ledger:{password}@postgres/ledger",
            "TEMPORAL_ADDRESS": "temporal:7233",
        }
        self.ledger_url = f"postgresql://ledger:{password}@{published(postgres)}/ledger"
        self.address = published(temporal)
        self.reference, self.proxy = (f"http://{published(each)}" for each in (reference, proxy))
        self.http = stack.enter_context(httpx.Client(trust_env=False, timeout=30))
        asyncio.run(self._ready(postgres, temporal))

    async def _ready(self, postgres, temporal):
        await eventually(lambda: postgres.exec_run("pg_isready --host=127.0.0.1").exit_code == 0)
        await eventually(lambda: temporal.exec_run("temporal workflow count").exit_code == 0)
        await answers(f"{self.reference}/_record")
        await answers(f"{self.proxy}/log?marker=")

    async def client(self):
        return await Client.connect(self.address)

    async def worker(self):
        return await self._worker("worker started", "worker", env=self.env)

    async def b5_worker(self):
        given = {"base_url": "http://proxy:9000", "headers": {}}
        spec = ["temporal:7233", f"{DEFAULT_TASK_QUEUE}-b5", worker.name_of(worker.b5_arm), given]
        env = {"CONTRAST_WORKER": json.dumps(spec)}
        command = f"-m {worker.__name__}"
        return await self._worker(worker.READY, command, env=env, entrypoint="python")

    async def _worker(self, sign, command, **options):
        container = await asyncio.to_thread(
            start, self.workers, self.image, self.core, command, **options
        )
        self.edge.connect(container.id)

        def started():
            container.reload()
            assert container.status == "running"
            return sign in container.logs().decode()

        await eventually(started)
        return container

    def cut_off(self, container):
        container.client.networks.get(self.core.id).disconnect(container)

    def fault(self, action, marker, **more):
        fault = {"action": action, "marker": marker, **more}
        self.http.post(f"{self.proxy}/faults", json=fault).raise_for_status()

    def requests(self, marker):
        return self.http.get(f"{self.proxy}/log", params={"marker": marker}).json()

    def sends(self, marker):
        return [each for each in self.requests(marker) if each["method"] == "POST"]

    async def struck(self, action, marker):
        await eventually(lambda: any(each["fault"] == action for each in self.requests(marker)))

    def made(self, order_id):
        record = self.http.get(f"{self.reference}/_record").json()["committed"]
        return sum(each["item"]["order_id"] == order_id for each in record)


async def stop(container):
    """SIGTERM, and the exit status."""
    await asyncio.to_thread(container.stop, timeout=40)
    return container.wait()["StatusCode"]


def kill(container):
    container.kill()
    assert container.wait()["StatusCode"] == 128 + 9
