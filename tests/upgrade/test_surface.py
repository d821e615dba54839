"""A released configuration file still loads, and the package's stub has the public names."""

import re
import tomllib

import certifi

import onceward
from onceward.service.config import load
from tests.support.command import ROOT
from tests.upgrade.declared import fixtures

RELEASE = fixtures() / "format-1"
# every-key.toml names this as a destination that is written in Python.
IN_PYTHON = onceward.HttpDestination("unnamed", "http://127.0.0.1/refunds")


def test_every_released_toml_key_still_loads(monkeypatch):
    monkeypatch.setenv("SOME_SECRET", "sk_test_not_a_real_one")
    monkeypatch.setenv("SOME_CA_FILE", certifi.where())
    path = RELEASE / "every-key.toml"
    written, config = tomllib.loads(path.read_text(encoding="utf-8")), load(path)
    assert list(config.destinations) == list(written["destinations"])
    assert [each.name for each in config.routes.values()] == [
        each["destination"] for each in written["effects"].values()
    ]
    assert (config.reconcile_every, config.sweep_every) == (20, 600)
    for name, table in written["destinations"].items():
        if "concurrency" in table:
            declared = config.destinations[name].declaration
            assert (declared.concurrency, declared.send_timeout) == (3, 5), name


def test_the_stub_names_what_the_package_gives():
    stub = (ROOT / "sdk/__init__.pyi").read_text()
    assert sorted(re.findall(r" as (\w+)", stub)) == onceward.__all__
