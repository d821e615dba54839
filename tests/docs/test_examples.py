"""The examples in the README and the tutorial run as they are printed."""

import re
import subprocess
import sys

import pytest

from tests.docs.pages import blocks
from tests.support.command import ROOT, onceward


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_tutorial_settles_a_lost_reply(tmp_path):
    (tmp_path / "shop.py").write_text("\n\n".join(blocks("docs/tutorial.md", "python")))
    running, reading = (each.splitlines() for each in blocks("docs/tutorial.md", "console"))
    assert python(*running[0].split()[2:], cwd=tmp_path).splitlines() == running[1:]
    effect = onceward(*reading[0].split()[2:], cwd=tmp_path).stdout.splitlines()[1].split()[0]
    timeline = onceward(*reading[1].replace("EFFECT", effect).split()[2:], cwd=tmp_path).stdout
    assert [line for line in reading[2:] if line not in timeline] == []


def test_the_readmes_python_is_made_of_lines_from_the_tested_examples():
    examples = "".join(path.read_text() for path in (ROOT / "examples").glob("*.py"))
    known = {line.strip() for line in examples.splitlines()}
    shown = [line.strip() for block in blocks("README.md", "python") for line in block.splitlines()]
    assert len(shown) > 5
    assert [line for line in shown if line not in known and not line.startswith("#")] == []


def test_the_readmes_program_runs(tmp_path):
    assert "refunds paid: 1" in python(ROOT / "examples/refund.py", cwd=tmp_path)


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")], ids=lambda p: p.name
)
def test_every_link_leads_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
