"""What `pip install onceward` gives, with no extra."""

import json
import os

import pytest

from onceward.local.processes import Child, free_port
from tests.install.venvs import TESTED


@pytest.fixture(scope="module")
def base(new_venv, wheel):
    """Compiled, as pip does by default, since the bytecode counts towards the size."""
    return new_venv().install(wheel, compiled=True)


@pytest.fixture(scope="module")
def beside(new_venv, repository):
    """From a git URL, into an application that has older majors of stripe and mcp."""
    versions = [line for line in TESTED if not line.startswith(("mcp==", "stripe=="))]
    venv = new_venv().install("stripe==11.*", "mcp==1.*", versions=versions)
    venv.install(f"git+{repository.as_uri()}", versions=versions)
    venv.run("pip", "check")
    packages = venv.packages()
    assert [packages[name].split(".")[0] for name in ("stripe", "mcp")] == ["11", "1"]
    return venv


@pytest.fixture(params=["base", "beside"])
def venv(request):
    return request.getfixturevalue(request.param)


def test_it_is_small(base):
    packages, megabytes = base.packages(), base.megabytes()
    print(f"{len(packages)} packages, {megabytes:.0f} MB")
    assert len(packages) <= 45, sorted(packages)
    assert megabytes <= 200
    assert {"temporalio", "pydantic", "sqlmodel", "httpx"} <= packages.keys()


def test_it_guards_an_activity(venv):
    venv.check_guarded_activity()


def test_it_runs_the_demo(venv):
    venv.check_demo()


def test_it_scans(base, temporal_address):
    env = {"TEMPORAL_ADDRESS": temporal_address}
    done = base.run("onceward", "scan", "--json", "--query", "WorkflowId = 'none'", env=env)
    assert json.loads(done.stdout) == {"activities": []}


def test_every_public_name_imports(venv):
    modules = ("onceward", "onceward.agents", "onceward.testing")
    venv.run("python", "-c", "\n".join(f"from {module} import *" for module in modules))


async def test_the_operators_commands_run(base, tmp_path):
    def onceward(*arguments, status=0):
        return base.run("onceward", *arguments, cwd=tmp_path, status=status).stdout

    config, port = tmp_path / "onceward.toml", free_port()
    onceward("init")
    config.write_text(config.read_text().replace("127.0.0.1:9000", f"127.0.0.1:{port}"))
    (tmp_path / "orders.csv").write_text("order_id,amount\n9410,180.00\n")
    command = [base.bin / "onceward", "reference", "--port", port]
    async with Child(command, tmp_path / "reference.log") as reference:
        await reference.ready(port)
        onceward("verify", "shop", "--fields", '{"amount": "0.01"}', "--yes")
        submitted = json.loads(onceward("submit", "orders.csv", "--scope", "acme", "--json"))
        assert submitted["counts"] == {"committed": 1}
        checks = json.loads(onceward("doctor", "--json", status=1))["checks"]
    # The embedded server has ended with `submit`.
    assert [each["check"] for each in checks if each["health"] == "failed"] == ["temporal"]
    [effect] = map(json.loads, onceward("export", "9410", "--format", "jsonl").splitlines())
    assert effect["effect_id"][:12] in onceward("list", "9410")
    assert "SETTLED_COMMITTED" in onceward("inspect", effect["effect_id"])
    onceward("pause", "--reason", "a test")
    assert "a test" in onceward("controls")
    onceward("prune", "--older-than", "90d")
    onceward("tokens", "create", "billing")
    onceward("schema")
    config.unlink()
    checks = json.loads(onceward("doctor", "--json", status=1))["checks"]
    assert [each["check"] for each in checks if each["health"] == "failed"] == ["temporal"]


@pytest.mark.parametrize(
    ("extra", "arguments"),
    [
        ("service", ["serve"]),
        ("service", ["worker"]),
        ("service", ["console"]),
        ("service", ["contrast", "--report", "report.html"]),
        ("mcp", ["mcp", "--scope", "acme"]),
        ("mcp", ["init", "--mcp", "--config", "other.toml", "--", "true"]),
        ("postgres", ["list", "--ledger", f"postgresql://127.0.0.1:{free_port()}/ledger"]),
        ("local", ["demo"]),
    ],
    ids=lambda each: each if isinstance(each, str) else each[0],
)
def test_a_missing_extra_is_one_line_that_names_it(base, tmp_path, extra, arguments):
    base.run("onceward", "init", cwd=tmp_path)
    no_temporal = {"PATH": os.fspath(base.bin)}
    done = base.run("onceward", *arguments, cwd=tmp_path, env=no_temporal, status=2)
    [line] = (done.stdout + done.stderr).splitlines()
    assert f"pip install 'onceward[{extra}]'" in line


def test_an_mcp_that_is_too_old_is_one_line_too(beside, tmp_path):
    beside.run("onceward", "init", cwd=tmp_path)
    done = beside.run("onceward", "mcp", "--scope", "acme", cwd=tmp_path, status=2)
    [line] = done.stderr.splitlines()
    assert "pip install 'onceward[mcp]'" in line
