"""docker-compose.yml, used as docs/guides/deployment.md says."""

import json
import os
import secrets
import shutil
import subprocess

import httpx
import pytest

from tests.containers.rig import ROOT, answers
from tests.support.waiting import eventually


@pytest.fixture
def compose(image, tmp_path):
    if subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0:
        tool = ["docker", "compose"]
    elif shutil.which("docker-compose") or os.environ.get("CONTAINERS_REQUIRED"):
        tool = ["docker-compose"]
    else:
        pytest.skip("neither `docker compose` nor `docker-compose` is installed")
    # A developer's own .env and project are left alone. An empty port is any free one.
    env_file = tmp_path / ".env"
    env_file.write_text(f"POSTGRES_PASSWORD=needs@no/escaping{secrets.token_hex(8)}\n")
    tool += [f"--project-name=onceward-test-{secrets.token_hex(4)}", f"--env-file={env_file}"]
    tool += ["--file=docker-compose.yml"]
    ports = {f"PORT_{name}": "" for name in ("SERVICE", "TEMPORAL", "TEMPORAL_UI", "REFERENCE")}
    env = {**os.environ, **ports, "IMAGE_ONCEWARD": image}

    def run(command, stdin=b""):
        return subprocess.run(
            [*tool, *command.split()],
            cwd=ROOT,
            env=env,
            input=stdin,
            stdout=subprocess.PIPE,
            check=True,
        ).stdout

    yield run
    try:
        print(run("logs --no-color --tail=30").decode())
    finally:
        run("down --volumes --timeout 0")


def inspect(ids):
    return json.loads(subprocess.check_output(["docker", "inspect", *ids.decode().split()]))


async def test_an_order_is_made_once_across_new_containers_and_a_restore(compose):
    def url(name, port):
        address = compose(f"port {name} {port}").decode().strip()
        assert address.startswith("127.0.0.1:")
        return f"http://{address}"

    async def up():
        compose("up --detach --no-build")
        service = url("service", 8080)
        await answers(f"{service}/healthz")
        return service

    def post(order_id, token):
        fields = {"order_id": order_id, "amount": "180.00"}
        return httpx.post(
            f"{service}/v1/effects?wait=60",
            json={"type": "order.create", "scope": "acme/prod", "fields": fields},
            headers={"Authorization": f"Bearer {token}"},
            timeout=70,
            trust_env=False,
        )

    service = await up()
    token = compose("exec -T service onceward token").decode().strip()
    assert post("before", "not-the-token").status_code == 401
    assert post("before", token).json()["outcome"] == "committed"
    backup = compose("exec -T postgres pg_dump -U onceward -Fc onceward")
    assert post("after", token).json()["outcome"] == "committed"

    assert compose("exec -T service id -u").strip() != b"0"
    ids = compose("ps -q service")
    await eventually(lambda: inspect(ids)[0]["State"]["Health"]["Status"] == "healthy")
    workers = inspect(compose("ps -q worker"))
    assert [(each["State"]["Status"], each["RestartCount"]) for each in workers] == [
        ("running", 0)
    ] * 2

    # Only the volumes, and the destination, survive this.
    compose("rm --stop --force service worker")
    compose("rm --stop --force temporal postgres")
    compose("up --detach --no-build postgres temporal")
    ui = url("temporal", 8233)
    await answers(f"{ui}/api/v1/namespaces/default/workflows")
    listed = httpx.get(f"{ui}/api/v1/namespaces/default/workflows", trust_env=False).json()
    assert any("reconcile" not in each["execution"]["workflowId"] for each in listed["executions"])
    ids = compose("ps -q postgres")
    await eventually(lambda: inspect(ids)[0]["State"]["Health"]["Status"] == "healthy")

    compose("exec -T postgres pg_restore -U onceward -d onceward --clean -1", backup)
    compose("run --rm -T --no-deps service declare-restore --by on-call --reason drill")
    service = await up()
    assert post("before", token).json()["outcome"] == "duplicate"
    # The ledger has forgotten this one, and finds it at the destination.
    assert post("after", token).json()["outcome"] in ("committed", "duplicate")
    made = httpx.get(f"{url('reference', 9000)}/orders", trust_env=False).json()["data"]
    assert [each["order_id"] for each in made] == ["before", "after"]
