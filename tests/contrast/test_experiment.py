import asyncio
import json
import subprocess
import sys
from decimal import Decimal

import pytest

from onceward import Onceward
from onceward.contrast.experiment.results import HARMS
from onceward.contrast.experiment.runner import until_a_breaker_opens
from onceward.contrast.shop import SCOPE, Order
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.testing import Cue, MemoryDestination


def contrast(*arguments):
    command = [sys.executable, "-m", "onceward.cli", "contrast", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def costs_of(*arguments):
    """The harms and parks of each cell that has any, in a run that passes."""
    ran = contrast("--quick", "--json", *arguments)
    assert ran.returncode == 0, ran.stderr
    cells = json.loads(ran.stdout)["cells"]
    costs = {
        (cell["fault"], cell["tier"], cell["arm"]): [it for it in (*HARMS, "parked") if cell[it]]
        for cell in cells
    }
    return {cell: found for cell, found in costs.items() if found}


@pytest.mark.slow
def test_b5_duplicates_only_where_the_key_is_ignored(tmp_path):
    report = tmp_path / "report.html"
    chosen = ("--arms=b5,onceward", "--faults=response-lost,crash-after-commit", "--tiers=C1,c2")
    ran = contrast("--quick", "--json", f"--report={report}", *chosen)
    assert ran.returncode == 0, ran.stderr
    cells = json.loads(ran.stdout)["cells"]
    assert [cell["trials"] for cell in cells] == [1] * 8
    harms = [(cell["arm"], cell["tier"], harm) for cell in cells for harm in HARMS if cell[harm]]
    assert harms == [("b5", "C2", "duplicates")] * 2
    assert "8/8 trials" in ran.stderr
    assert "crash-after-commit" in report.read_text()


@pytest.mark.slow
def test_an_outage_and_a_restore_that_nobody_declares_do_no_harm():
    chosen = ("--arms=no-key,onceward", "--faults=outage,undeclared-restore", "--tiers=C2")
    ran = contrast("--quick", "--json", *chosen)
    assert ran.returncode == 0, ran.stderr
    cells = json.loads(ran.stdout)["cells"]
    costs = [(cell["arm"], cost) for cell in cells for cost in (*HARMS, "parked") if cell[cost]]
    assert costs == [("no-key", "duplicates")] * 2


@pytest.mark.slow
def test_a_hidden_retry_and_a_refusal_after_the_write_fool_only_the_unguarded():
    arms, faults = "b5,once,one-attempt,onceward", "hidden-retry,refusal-after-write"
    assert costs_of(f"--arms={arms}", f"--faults={faults}", "--tiers=C2") == {
        ("hidden-retry", "C2", "b5"): ["duplicates"],
        # Temporal never retries this arm, so the second send is the client's own.
        ("hidden-retry", "C2", "one-attempt"): ["duplicates"],
        ("refusal-after-write", "C2", "b5"): ["duplicates"],
        ("refusal-after-write", "C2", "one-attempt"): ["misreported"],
    }


@pytest.mark.slow
def test_b5_refunds_an_order_that_exists_and_the_same_workflow_with_once_does_not():
    assert costs_of("--arms=b5,once", "--faults=attempts-run-out", "--tiers=C2,C3") == {
        ("attempts-run-out", "C2", "b5"): ["compensated", "misreported"],
        ("attempts-run-out", "C3", "b5"): ["compensated", "misreported"],
        ("attempts-run-out", "C3", "once"): ["parked"],
    }


@pytest.mark.slow
def test_once_meets_the_faults_that_need_the_harness_to_know_of_it():
    faults = "--faults=stale-authority,cancelled-branch,blind-probe,undeclared-restore"
    costs = costs_of("--arms=once", faults, "--tiers=C2")
    assert costs == {("blind-probe", "C2", "once"): ["parked"]}


@pytest.mark.slow
def test_an_arm_that_looks_first_meets_the_refusals_and_is_not_left_in_doubt_by_them():
    faults = "--faults=expired-key,stale-authority,cancelled-branch"
    ran = contrast("--quick", "--json", "--arms=wait-then-check", faults, "--tiers=C2")
    assert ran.returncode == 0, ran.stderr
    cells = json.loads(ran.stdout)["cells"]
    assert [(cell["trials"], cell["parked"], cell["duplicates"]) for cell in cells] == [
        (1, 0, 0)
    ] * 3


def test_an_unknown_name_is_refused_with_the_known_ones():
    ran = contrast("--arms=b6")
    assert ran.returncode == 2
    assert "'b6' is not one of no-key, args-hash" in ran.stderr


async def test_the_experiment_notices_an_open_breaker(sqlite_url):
    down = MemoryDestination(probes=False)
    down.cue(*[Cue.DROP_REQUEST] * 10)
    engine = Onceward(sqlite_url, {Order: down}).engine
    await engine.open()
    opened = asyncio.create_task(until_a_breaker_opens(engine.ledger))
    assert not (await asyncio.wait([opened], timeout=0.2))[0]
    for number in range(10):
        order = Order(order_id=str(number), customer_ref="C-1", amount=Decimal(1))
        await engine.perform(intent_of(order, SCOPE), Caller(str(number)))
    await asyncio.wait_for(opened, 30)
    await engine.close()
