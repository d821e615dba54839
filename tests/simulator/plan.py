"""What a seed chooses before the run begins."""

from dataclasses import dataclass

CHAOS = 20.0
"""Virtual seconds of faults. After that everything heals."""
SEND_TIMEOUT = 2.0
BOUND = 3.0
WATCH_FOR = 40.0

TIERS = {
    "C1": {"probes": False, "keyed": True, "bounded": False},
    "C1 probed": {"probes": True, "keyed": True, "bounded": False},
    "C1 bounded": {"probes": True, "keyed": True, "bounded": True},
    "C2 bounded": {"probes": True, "keyed": False, "bounded": True},
    "C2": {"probes": True, "keyed": False, "bounded": False},
    "C3": {"probes": False, "keyed": False, "bounded": False},
}
FAULTS = {
    "crash": 0.01,
    "freeze": 0.025,
    "commit_fails": 0.1,
    "commit_unknown": 0.1,
    "drop": 0.6,
    "delay": 0.6,
    "repeat": 0.3,
    "lose_reply": 0.5,
    "refuse": 0.4,
    "lag": 0.6,
    "probe_fails": 0.6,
}


@dataclass(frozen=True)
class Plan:
    tier: str
    probes: bool
    window: float | None
    bound: float | None
    broken: bool
    """The destination does not keep to its declared bound."""
    restore: bool
    workers: int
    effects: int
    rates: dict

    @classmethod
    def draw(cls, random):
        tier = random.choice([*TIERS, "C2 bounded"])
        traits = TIERS[tier]
        broken = tier == "C2 bounded" and random.random() < 0.4
        return cls(
            tier=tier,
            probes=traits["probes"],
            window=random.choice([6.0, 12.0, 200.0]) if traits["keyed"] else None,
            bound=BOUND if traits["bounded"] else None,
            broken=broken,
            restore=not broken and random.random() < 0.2,
            workers=random.randint(2, 4),
            effects=random.choice([1, 1, 1, 1, 2, 3]),
            # Leaving some faults out altogether reaches states that a uniform mix drowns.
            rates={
                fault: most * random.choice([0, 0, 0.3, 1, 1]) for fault, most in FAULTS.items()
            },
        )
