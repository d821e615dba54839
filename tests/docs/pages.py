"""The pages that users read, and the code that they show."""

import re

from tests.support.command import ROOT

PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
TUTORIAL = "docs/tutorial.md"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page, *languages, under=None):
    """A page's code, or that of the section with the heading `under`."""
    text = PAGES[page]
    if under:
        text = text.split(f"\n## {under}\n")[1].split("\n## ")[0]
    return [code for language, code in FENCE.findall(text) if language in languages]


def spans(text):
    """What stands in backticks, outside the blocks."""
    return re.findall(r"`([^`]+)`", FENCE.sub("", text))


def table_rows(text, *headings):
    """The cells of each row, in the tables whose first column has one of these headings."""
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        head, _, *rows = (re.split(r" ?\| ", line.strip("| ")) for line in table.splitlines())
        if head[0] in headings:
            yield from rows
