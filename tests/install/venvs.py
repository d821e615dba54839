"""Fresh virtual environments, used from a folder outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.command import ROOT

TESTED = (ROOT / "constraints.txt").read_text().splitlines()


def run(*command, cwd, env=None, status=0):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


class Venv:
    def __init__(self, folder, temporal):
        self.folder, self.bin = folder, folder / "venv/bin"
        self.env = {**os.environ, "PATH": f"{self.bin}:{temporal.parent}:{os.defpath}"}
        self.env.pop("PYTHONPATH", None)
        run(sys.executable, "-m", "venv", folder / "venv", cwd=folder)

    def run(self, program, *arguments, cwd=None, env=None, status=0):
        env = self.env | (env or {})
        return run(self.bin / program, *arguments, cwd=cwd or self.folder, env=env, status=status)

    def install(self, *requirements, versions=TESTED, compiled=False):
        """At those versions, so that a new release of another package can't fail the test."""
        constraints = self.folder / "constraints.txt"
        constraints.write_text("\n".join(versions))
        path = {"PATH": os.environ["PATH"]}
        options = ("-q", "--constraint", constraints, "--compile" if compiled else "--no-compile")
        self.run("pip", "install", *options, *requirements, env=path)
        return self

    def packages(self):
        """The version of each, but for those that come with an empty venv."""
        listed = json.loads(self.run("pip", "list", "--format=json").stdout)
        versions = {each["name"].lower().replace("_", "-"): each["version"] for each in listed}
        return {name: it for name, it in versions.items() if name not in ("pip", "setuptools")}

    def megabytes(self):
        files = [path for path in self.bin.parent.rglob("*") if not path.is_symlink()]
        return sum(path.stat().st_blocks * 512 for path in files) / 1e6

    def check_guarded_activity(self):
        example = Path(self.folder, "existing.py")
        example.write_bytes((ROOT / "examples/existing.py").read_bytes())
        printed = self.run("python", example).stdout
        assert printed.splitlines() == ["re_1", "re_1", "refunds paid: 1"]

    def check_demo(self):
        summary = json.loads(self.run("onceward", "demo", "--json").stdout)["summary"]
        assert [summary[arm]["destination_effects"] for arm in ("onceward", "b5")] == [1, 2]
