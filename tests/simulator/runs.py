"""What each process of a long run does. A spawned process can't import it from `__main__`."""

import gc
import logging
from collections import Counter

from tests.simulator.world import World


def begin():
    logging.disable()
    gc.freeze()
    gc.disable()


def run(seeds):
    tally, failures = Counter(), []
    for seed in seeds:
        report = World(seed).run()
        tally.update(report.tally)
        failures += [str(report)] if report.violations else []
        gc.collect(0)
    gc.collect()
    return tally, failures
