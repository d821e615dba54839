"""The tutorial works in an empty folder: each file is saved and each command run, in order."""

import asyncio
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import pytest

from onceward.local.processes import free_port
from onceward.local.programs import program
from tests.docs.pages import FENCE, PAGES, TUTORIAL


class Reader:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.exports, self.ran = folder, stack, [], []
        self.port, temporal = free_port(), asyncio.run(program("temporal", "temporalio-cli"))
        path = [folder / ".venv/bin", os.environ["PATH"], temporal.parent]
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("ONCEWARD_", "TEMPORAL_", "PYTEST_", "COLUMNS"))
        } | {
            "PATH": os.pathsep.join(map(str, path)),
            # The reader has only this plugin of pytest's. Our others take seconds to load.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_PLUGINS": "pytest_asyncio.plugin",
        }

    def file(self, block):
        return self.folder / re.match(r"# (\w+\.py)\n", block)[1]

    def python(self, block):
        self.file(block).write_text(block)

    def diff(self, block):
        text = self.file(block).read_text()
        for hunk in block.partition("\n")[2].split(" ...\n"):
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(it[1:] for it in lines if it[0] != sign) for sign in "+-")
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        self.file(block).write_text(text)

    def sh(self, block):
        if "pip install" in block:  # This suite's own venv stands in for the reader's.
            (self.folder / ".venv").symlink_to(Path(sys.prefix))
            return
        # The reader's port may be taken on this machine.
        server = subprocess.Popen(
            [*block.split(), f"--port={self.port}", "--headless"],
            cwd=self.folder,
            env=self.env,
            stdout=PIPE,
            text=True,
        )
        self.stack.callback(server.communicate)
        self.stack.callback(server.terminate)
        assert any(f":{self.port}" in line for line in server.stdout)

    def console(self, block):
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
            if command.startswith("export "):
                self.exports.append(command.replace(":7233", f":{self.port}"))
                continue
            script = ["sh", "-c", "\n".join([*self.exports, command])]
            done = subprocess.run(
                script, cwd=self.folder, env=self.env, capture_output=True, text=True
            )
            assert matches(shown, done.stdout), done.stdout + done.stderr
            assert done.returncode == ("1 failed" in shown), done.stderr
            self.ran.append(command)


def matches(shown, printed):
    """A line of `...` stands for any lines, and `...` within a line for any of that line."""
    pattern = "".join(
        r"(?:.*\n)*" if line == "..." else re.escape(line).replace(r"\.\.\.", ".*") + r" *\n"
        for line in shown.splitlines()
    )
    return re.fullmatch(pattern, printed) is not None


@pytest.mark.timeout(400)
def test_the_tutorial_finds_shows_and_removes_a_duplicate(tmp_path):
    with ExitStack() as stack:
        reader = Reader(tmp_path, stack)
        for language, block in FENCE.findall(PAGES[TUTORIAL]):
            getattr(reader, language)(block)
    assert len(reader.ran) == len(re.findall(r"\n\$ (?!export )", PAGES[TUTORIAL])) > 5


def test_other_output_is_noticed():
    assert matches("...\npaid ... refunds\n", "one\ntwo\npaid 3 refunds\n")
    assert not matches("paid 3 refunds\n", "paid 4 refunds\n")
    assert not matches("paid 3 refunds\n", "paid 3 refunds\nand one more\n")
    assert not matches("...\none\ntwo\n", "two\none\n")
