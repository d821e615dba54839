import json
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.command import ONCEWARD, ROOT, unforked

EFFECT_ID = "0bb7e8d64711e0cc5ec277fb9bb64d3d321fdd53dd92b8ebb1752fde822785f5"


@pytest.mark.slow
def test_the_demo_shows_the_contrast_and_keeps_its_evidence(tmp_path):
    report = json.loads(unforked("demo", "--json", "--keep", cwd=tmp_path).stdout)
    assert report["summary"] == {
        "onceward": {
            "effect_id": EFFECT_ID,
            "destination_effects": 1,
            "state": "SETTLED_COMMITTED",
            "classification": "CONFIRMED_UNIQUE",
            "duplicate_rejected": True,
        },
        "b5": {"destination_effects": 2},
        "contrast_holds": True,
    }
    assert [beat["arm"] for beat in report["events"]] == ["onceward"] * 12 + ["b5"] * 4
    assert sum("exit status -9" in beat["evidence"] for beat in report["events"]) == 2

    story = unforked("inspect", EFFECT_ID[:12], cwd=tmp_path).stdout
    beats = [
        "Decision 1: allowed",
        "is in doubt",
        "PRESENT, 1 match",
        "Decision 2: denied by dedup",
    ]
    assert sorted(beats, key=story.index) == beats
    assert "no effect has the id" in unforked("inspect", "f" * 64, cwd=tmp_path, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_demo_leaves_nothing_running(tmp_path, interrupt):
    with subprocess.Popen([*ONCEWARD, "demo"], cwd=tmp_path, stdout=subprocess.PIPE) as demo:
        next(line for line in demo.stdout if b"Business facts" in line)
        children = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(interrupt)
        demo.communicate()
    assert demo.returncode == 130
    assert len(children) >= 2
    assert [child for child in children if child.is_running()] == []


def test_inspect_does_not_invent_a_ledger(tmp_path):
    assert "there is no ledger" in unforked("inspect", EFFECT_ID, cwd=tmp_path, status=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_the_refund_example(tmp_path):
    example = [sys.executable, ROOT / "examples/refund.py"]
    printed = subprocess.run(example, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert printed.stdout.splitlines() == [
        "re_1, duplicate=False",
        "re_1, duplicate=True",
        "refunds paid: 1",
    ]
