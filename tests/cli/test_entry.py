"""What every command has in common."""

import json
import re
import subprocess
import sys
from importlib.metadata import version

import pytest
import typer

from onceward.cli.main import GROUPS, app
from tests.support.command import unforked

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_the_version(tmp_path):
    assert unforked("--version", cwd=tmp_path).stdout == f"onceward {version('onceward')}\n"


def test_help_lists_each_command_once_under_a_title(tmp_path):
    text = unforked("--help", cwd=tmp_path).stdout
    assert re.findall(r"(?m)^(\w.*):$", text) == ["Options", *GROUPS]
    listed = re.findall(r"(?m)^  ([a-z-]+)  ", text.partition("Show this message")[2])
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
    assert listed.index("init") < listed.index("serve") < listed.index("list")


def test_help_imports_nothing_heavy():
    code = "import sys, onceward.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "typer" in loaded
    assert not {"fastapi", "httpx", "sqlalchemy", "temporalio"} & set(loaded)


@pytest.mark.slow
@pytest.mark.parametrize("env", [ASCII, {"PYTHONIOENCODING": "latin-1"}], ids=["C", "latin-1"])
def test_text_survives_any_locale(tmp_path, env):
    unforked("init", cwd=tmp_path, env=env)
    (tmp_path / "é.csv").write_text("order_id,amount\né€,1\n", encoding="utf-8")
    command = ("submit", "é.csv", "--scope", "café", "--dry-run")
    [effect] = json.loads(unforked(*command, "--json", cwd=tmp_path, env=env).stdout)["effects"]
    assert (effect["scope"], effect["fields"]["order_id"]) == ("café", "é€")
    (tmp_path / "é.csv").write_text("order_id,amount\na,5€\n", encoding="utf-8")
    refusal = unforked(*command, cwd=tmp_path, env=env, status=2).stderr
    assert re.search(r"(?s)é\.csv.*'5€'", refusal)


def test_a_misspelt_command_is_offered_the_right_one(tmp_path):
    assert "Did you mean 'cancel'" in unforked("cancle", cwd=tmp_path, status=2).stderr
    assert {type(name) for name in typer.main.get_command(app).commands} == {str}


def test_the_warnings_of_temporals_core_go_to_standard_error(tmp_path, temporal_address):
    (tmp_path / "onceward.toml").write_text(
        '[effects.note]\ndestination = "pad"\nfields = { key = "string" }\nidentity = ["key"]\n'
        '[destinations.pad]\nkind = "http"\nurl = "http://127.0.0.1:1"\nsend_timeout = "0.1s"\n'
    )
    (tmp_path / "in.csv").write_text("key\na\n")
    # A namespace that is missing draws a warning at once, where an outage takes seconds.
    env = {"TEMPORAL_ADDRESS": temporal_address, "TEMPORAL_NAMESPACE": "missing"}
    command = ("submit", "in.csv", "--scope", "acme", "--wait", 0, "--json")
    done = unforked(*command, cwd=tmp_path, env=env, status=1)
    assert json.loads(done.stdout)["counts"] == {"pending": 1}
    assert "sdk_core" in done.stderr


def test_importing_sets_no_temporal_runtime():
    modules = "onceward.worker.plugin, onceward.cli.main, onceward.service.runtime.node"
    code = f"import {modules}, temporalio.runtime as it; it.Runtime.prevent_default()"
    subprocess.run([sys.executable, "-c", code], check=True)
