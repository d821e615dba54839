"""The examples of a saga and of a shared database run, and the page shows the code that runs."""

import textwrap

from tests.docs.pages import blocks
from tests.docs.test_examples import python
from tests.support.command import ROOT


def test_the_saga_refunds_what_was_on_the_wire(tmp_path):
    example = ROOT / "examples/saga.py"
    [shown] = blocks("docs/guides/perform.md", "python", under="Sagas")
    assert textwrap.indent(shown, " " * 8) in example.read_text()
    assert python(example, cwd=tmp_path).splitlines() == [
        "cancelled: refunded",
        "run again: nothing to refund",
        "at the bank: charge, refund",
    ]


def test_the_outbox_charges_only_what_was_committed(tmp_path):
    assert python(ROOT / "examples/outbox.py", cwd=tmp_path) == "charged: 9410\n"
