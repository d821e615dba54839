"""What works without the extras, whose packages may be missing or in the user's own versions."""

import subprocess
import sys

import pytest

from tests.support.command import ROOT

EXTRAS = "mcp httpx2 httpcore2 jsonschema referencing fastapi starlette stripe psycopg oauthlib"
UPSTREAM = '[upstreams.notes]\ncommand = ["notes"]'


def run(program, missing):
    block = f"import sys\nsys.modules.update(dict.fromkeys({missing.split()}))\n"
    command = [sys.executable, "-c", block + program]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_everything_but_mcp_needs_no_extra():
    program = """
from pathlib import Path
from onceward import FunctionDestination, GitHubIssues, Smtp, StripeRefunds, once
from onceward.service import config

FunctionDestination("pager", print, probe=None)
GitHubIssues("tracker", "acme/app", token="token")
Smtp(host="127.0.0.1", sender="shop@example.com")
StripeRefunds(api_key="key")
config.load(Path("service/config/starter.toml"))
config.schema()

@once("pay", identity=["order"], scope="s", probe=None)
def pay(order: str) -> None: ...
"""
    ran = run(program, EXTRAS)
    assert (ran.returncode, ran.stderr) == (0, "")


@pytest.mark.parametrize("older", [False, True])
def test_a_file_with_an_upstream_names_the_extra(tmp_path, older):
    (file := tmp_path / "onceward.toml").write_text(UPSTREAM)
    program = f"""
from pathlib import Path
from types import ModuleType
from onceward import ConfigError
from onceward.service import config

if {older}:
    sys.modules["mcp"] = ModuleType("mcp")
try:
    config.load(Path({str(file)!r}))
except ConfigError as error:
    print(error)
"""
    said = run(program, "mcp").stdout
    assert "mcp is missing or too old: pip install 'onceward[mcp]'" in said
