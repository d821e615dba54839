"""What works without the packages that only an extra installs."""

import os
import subprocess
import sys

import pytest

from onceward.cli import lazy
from onceward.local.processes import Child
from tests.support.command import unforked
from tests.support.service import Service


def without(folder, *packages):
    """The environment of a process in which these can't be imported."""
    (site := folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({packages}))"
    )
    return {"PYTHONPATH": str(site)}


def test_only_the_servers_commands_import_an_extra(tmp_path):
    packages = (
        *("fastapi", "starlette", "uvicorn", "jinja2", "itsdangerous", "prometheus_client"),
        *("standardwebhooks", "psycopg", "mcp", "httpx2", "platformdirs", "rattler"),
    )
    names = {*" ".join(lazy._HOMES.values()).split()} - {"server", "gateway", "scaffold"}
    program = f"import onceward.cli.main\nfrom onceward.cli.lazy import {', '.join(names)}"
    env = {**os.environ, **without(tmp_path, *packages)}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=env, check=True)


@pytest.mark.slow
async def test_the_service_needs_no_mcp(tmp_path, reference_process, temporal_address, order):
    service = Service(tmp_path, reference_process, reference_process, temporal_address)
    service.env |= without(tmp_path, "mcp")
    service.child_type = Child
    try:
        await service.start()
        assert (await service.post("blind", order)).status_code == 201
        refusal = await service.caller.post("/mcp")
    finally:
        await service.close()
    assert (refusal.status_code, "onceward[mcp]" in refusal.text) == (501, True)
    assert await service.made(order) == 1


@pytest.mark.parametrize("command", [("serve",), ("mcp", "--scope", "acme")])
def test_an_upstream_needs_mcp(tmp_path, command):
    (tmp_path / "onceward.toml").write_text('[upstreams.files]\ncommand = ["true"]\n')
    refusal = unforked(*command, cwd=tmp_path, env=without(tmp_path, "mcp"), status=2).stderr
    assert "pip install 'onceward[mcp]'" in refusal
