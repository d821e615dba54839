"""The README shows only what is tested, and every link to a page leads somewhere."""

import re
import subprocess
import sys

import pytest

from tests.docs.pages import PAGES, TUTORIAL, blocks
from tests.support.command import ROOT


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("language", ["python", "console"])
def test_the_readmes_code_is_made_of_lines_from_the_tested_tutorial(language):
    tutorial = "".join(blocks(TUTORIAL, language, "diff"))
    known = {line.removeprefix("+").strip() for line in tutorial.splitlines()}
    shown = [line.strip() for block in blocks("README.md", language) for line in block.splitlines()]
    assert len(shown) > 3
    assert [line for line in shown if line not in known] == []


def test_the_example_of_perform_runs(tmp_path):
    assert "refunds paid: 1" in python(ROOT / "examples/refund.py", cwd=tmp_path)


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")], ids=lambda p: str(p.relative_to(ROOT))
)
def test_every_link_leads_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"]({page})" not in PAGES["README.md"]] == ["README.md"]


def test_every_page_that_the_source_names_exists():
    files = [*ROOT.glob("*.yml"), *ROOT.glob("[a-z]*/**/*.py"), *ROOT.glob("[a-z]*/**/*.toml")]
    text = "".join(it.read_text("utf-8") for it in files if not it.is_relative_to(ROOT / "build"))
    named = set(re.findall(r"\bdocs/[\w/-]+\.md", text))
    assert len(named) > 5
    assert named - PAGES.keys() == set()
