"""What each run suffers. A plan depends on the seed and the run's number, and not on the arm."""

from dataclasses import dataclass
from random import Random

from examples.transfer.workflow import Transfer

STEPS = ("withdraw", "deposit", "refund")
ATTEMPTS = 3
# Three attempts of 5 s, and the waits of 1 s and 2 s between them, last 18 s at most.
PAUSE = 20
# Less than the example's `settle_within`, which therefore stays true.
LONGEST_LAG = 5

LOST, DROPPED = "replies lost", "requests dropped"
BEFORE, AFTER = "503s before the commit", "503s after the commit"
KILL_BEFORE, KILL_AFTER = "kills before the commit", "kills after the commit"
REFUSED = "requests refused with 429"
WIRE = (LOST, DROPPED, BEFORE, AFTER, REFUSED)

REFUSALS = "runs of refusals as long as the attempts"
LAST_KILL = "kills during a last attempt"
DECLINED = "deposits declined"
PAUSED = "pauses that outlasted the attempts"
LAGGED = "probes that missed a movement"

# Dealt in turn, so that a few runs meet every kind.
MAIN = (LOST, DROPPED, BEFORE, AFTER, REFUSALS, DECLINED, PAUSED, LAGGED, "kill", LAST_KILL)


@dataclass
class Plan:
    transfer: Transfer
    probe: bool
    declined: bool
    faults: dict[str, list[str]]
    """For each step, what happens to its first request, its second, and so on."""
    paused: str | None
    lag: float
    operator_delay: float
    abandons: bool
    """Whether the operator gives up a withdrawal or deposit that the bank lacks."""


def plan(seed, number):
    random, main = Random(f"{seed} {number}"), MAIN[number % len(MAIN)]
    step = random.choices(STEPS, (1, 2, 1))[0]
    faults = {each: [] for each in STEPS}
    kill = random.choice((KILL_BEFORE, KILL_AFTER))
    if main in WIRE:
        faults[step] = [REFUSED] * random.choice((0, 0, 1, ATTEMPTS - 1)) + [main]
    else:
        faults[step] = {
            REFUSALS: [REFUSED] * ATTEMPTS,
            LAGGED: [LOST],
            "kill": [kill],
            LAST_KILL: [REFUSED] * (ATTEMPTS - 1) + [kill],
        }.get(main, [])
    for each in STEPS:
        while random.random() < 0.25:
            faults[each].append(random.choice(WIRE))
    declined = main == DECLINED or step == "refund" or random.random() < 0.1
    lags = main == LAGGED or random.random() < 0.3
    name = f"T-{number}"
    return Plan(
        Transfer(name, f"{name}-source", f"{name}-target", random.randint(1, 10_000)),
        probe=main == LAGGED or random.random() < 0.6,
        declined=declined,
        faults=faults,
        paused=step if main == PAUSED else None,
        lag=random.uniform(3, LONGEST_LAG) if lags else 0,
        operator_delay=random.choice((1, 1, 4, 8)),
        abandons=random.random() < 0.4,
    )
