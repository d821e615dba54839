"""For your own test suite. Add `pytest_plugins = ["onceward.testing.fixtures"]` for the fixture."""

from onceward.testing.canned import CannedOutcomes
from onceward.testing.conformance import check_destination
from onceward.testing.environment import Environment, environment
from onceward.testing.faults import Round, each_fault
from onceward.testing.memory import Cue, MemoryDestination

__all__ = [
    "CannedOutcomes",
    "Cue",
    "Environment",
    "MemoryDestination",
    "Round",
    "check_destination",
    "each_fault",
    "environment",
]
