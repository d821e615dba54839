"""`bulk --execute` is held to the dry run before it."""

import json
import os
from functools import partial

import pytest

from onceward.core.model.identity import subject_of
from onceward.core.protocol import operator_actions
from onceward.ledger import Ledger, search
from tests.support.command import onceward
from tests.support.pad import ANA
from tests.upgrade.test_ledgers import execute

EXECUTE = ("--execute", "--reason", "asked for", "--rate", 1000)


@pytest.fixture
async def ledger(sqlite_url):
    async with Ledger(sqlite_url) as opened:
        yield opened


@pytest.fixture
def reopen(sqlite_url, tmp_path):
    return partial(onceward, "bulk", "reopen", "--ledger", sqlite_url, cwd=tmp_path)


async def cancel(ledger, *orders):
    for order in orders:
        subject = subject_of("refund", "acme", {"order": order})
        await ledger.apply(
            subject.effect_id, partial(operator_actions.cancel, subject=subject, by=ANA)
        )


async def reopened(ledger):
    found = await ledger.read(search.find, search.Filter())
    return {it.subject.identity["order"] for it in found.records if it.reopenings}


async def test_it_acts_on_what_was_shown_and_no_more(ledger, reopen):
    await cancel(ledger, *(orders := [f"N-{n:02}" for n in range(12)]))
    assert "without --execute first" in reopen(*EXECUTE, status=2).stderr
    shown = reopen().stdout
    assert all(each in shown for each in orders)
    await cancel(ledger, "late")
    told = json.loads(reopen(*EXECUTE, "--json").stdout)
    assert (told["done"], told["unlisted"]) == (12, 1)
    reopen(*EXECUTE, status=2)
    assert await reopened(ledger) == set(orders)


async def test_another_dry_run_does_not_count(ledger, reopen, tmp_path):
    await cancel(ledger, "1")
    reopen()
    reopen("--scope", "acme", *EXECUTE, status=2)
    reopen("--detached", *EXECUTE, status=2)
    [kept] = (tmp_path / ".onceward").iterdir()
    os.utime(kept, (0, 0))
    reopen(*EXECUTE, status=2)
    reopen()
    reopen("--save", "to-be-edited.csv")
    reopen(*EXECUTE, status=2)
    assert await reopened(ledger) == set()


async def test_a_dry_run_that_the_ledger_has_lost_does_not_widen_to_all(
    ledger, sqlite_url, tmp_path
):
    await cancel(ledger, "1")
    erase = partial(onceward, "bulk", "erase", "--ledger", sqlite_url, cwd=tmp_path)
    erase()
    execute(sqlite_url, "DELETE FROM onceward_plans")
    assert "no longer kept" in erase(*EXECUTE, status=2).stderr
