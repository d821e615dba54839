"""What a worker process runs: the example as it is, with no probe, or with no decorator."""

import inspect
import logging
import os

from temporalio import activity

from examples.transfer.activities import BANK, deposit, refund, withdraw
from examples.transfer.workflow import MoveMoney
from onceward import Onceward, once

EXAMPLE = {each.__name__: each for each in (withdraw, deposit, refund)}


def setup(bank, ledger, probe):
    os.environ["BANK_URL"] = bank
    # Temporal logs a traceback for each failed attempt. Any other in the log is then a fault.
    logging.getLogger("temporalio.activity").addFilter(
        lambda entry: not entry.getMessage().startswith("Completing activity as failed")
    )
    bare = {name: inspect.unwrap(each) for name, each in EXAMPLE.items()}
    if not ledger:
        return {"workflows": [MoveMoney], "activities": [*map(activity.defn, bare.values())]}
    activities = [
        EXAMPLE[name] if probe else activity.defn(once(f"bank.{name}", probe=None, **BANK)(each))
        for name, each in bare.items()
    ]
    return {"plugins": [Onceward(ledger)], "workflows": [MoveMoney], "activities": activities}
