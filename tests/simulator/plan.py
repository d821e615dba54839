"""What a seed chooses before the run begins."""

from dataclasses import dataclass, replace
from random import Random

CHAOS = 20.0
"""Virtual seconds of faults. After that everything heals."""
SEND_TIMEOUT = 2.0
BOUND = 3.0
WATCH_FOR = 40.0
BUDGET = (5, 12.0)
"""So much in so many seconds. The effects cost 2, 3 and 4."""
LIFE = 8.0
FOLLOW_FOR = 40.0
CAP = (2, 4.0)
"""So many sends in so many seconds."""
# With a restore, one absent probe is trusted beside a recent check, which a brief outage can fool.
PLAIN = 92289
"""The one seed known to catch `a_tombstone_denies_without_a_record`, which a codec would shift."""
BLINDNESS = ("for a while", "for good", "frozen index")
OUTAGES = ("errors", "throttled", "stormy")
CODECS = ("from the start", "after a deploy")
QUIET = 5
"""What a throttled destination asks for."""
CHANGES = ("no probe", "no bound", "no key", "another destination", "fewer fields", "hashed")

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
    "lose_signal": 0.5,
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
    approval: bool
    capped: bool
    change: str | None
    """What some of the workers declare differently, until the faults heal."""
    blind: str | None
    """How the probe answers "nothing" although something is there."""
    replays: str | None
    """What a key's replay gets, if not the first success again."""
    after_cutover: bool
    """Code without Onceward may have sent the first effect."""
    withdrawals: int
    outage: str | None
    """How the destination answers every send while the faults last, and many effects come."""
    undeclared: bool
    """Nobody declares the restore, wherever a mark can show it."""
    budgeted: bool
    expiring: bool
    finishing: bool
    """Objects are pending at first, and some fail later."""
    prunings: int
    busy: bool
    """The operator reverses and reopens whatever can be, as soon as it can be."""
    guarded: bool
    """Its requests come from guarded activities, in workflows that compensate on a failure."""
    scripted: bool
    """It begins with a reversal and a reopening, or its restore forgets the end of a cancel."""
    picky: bool
    """The probe goes by the wording too."""
    witness: str
    """When the account gets a witness other than its own effects: early, late or never."""
    confusion: str | None
    """What else the probe finds: another effect's object, a void one, or a container's id."""
    by_id: bool
    """Progress is read by the object's id, and no webhook comes."""
    uncopied: bool
    """Temporal refuses the copy of the marks for a while."""
    misspelt: bool
    """The first effect is asked for under another spelling too."""
    blocked: bool
    """A block is placed and lifted while an attempt may be frozen."""
    codec: str | None
    """When the workers have a payload codec."""
    max_resends: int
    concurrency: int
    workers: int
    effects: int
    rates: dict

    @classmethod
    def draw(cls, random, seed):
        rare, proof = Random(f"rare {seed}"), Random(f"proof {seed}")
        tier = random.choice([*TIERS, "C2 bounded"])
        traits = TIERS[tier]
        broken = tier == "C2 bounded" and random.random() < 0.4
        restore = not broken and random.random() < 0.2
        mixed = not (broken or restore) and random.random() < 0.25
        may_go_blind = traits["bounded"] and not (broken or mixed) and rare.random() < 0.3
        outage = rare.choice(OUTAGES) if not restore and rare.random() < 0.02 else None
        plan = cls(
            tier=tier,
            probes=traits["probes"],
            window=random.choice([6.0, 12.0, 200.0]) if traits["keyed"] else None,
            bound=BOUND if traits["bounded"] else None,
            broken=broken,
            restore=restore,
            approval=random.random() < 0.15,
            capped=random.random() < 0.15,
            change=random.choice(CHANGES) if mixed else None,
            blind=rare.choice(BLINDNESS[1:2] if restore else BLINDNESS) if may_go_blind else None,
            replays=rare.choice([None, "exists", "stored"]) if traits["keyed"] else None,
            after_cutover=not (mixed or broken or may_go_blind) and rare.random() < 0.06,
            withdrawals=rare.choice([0, 0, 0, 1, 2]),
            outage=outage,
            undeclared=restore and rare.random() < 0.5,
            budgeted=not (restore or broken) and rare.random() < 0.15,
            expiring=not restore and rare.random() < 0.08,
            finishing=not (restore or mixed or broken) and rare.random() < 0.15,
            prunings=0 if may_go_blind else rare.choice([0, 0, 0, 0, 3, 8]),
            picky=restore and traits["bounded"] and rare.random() < 0.25,
            busy=not outage and Random(f"busy {seed}").random() < 0.1,
            guarded=seed % 6 == 3 and not outage,
            scripted=seed % 7 == 5,
            witness=proof.choice(["early"] * (2 if may_go_blind else 8) + ["late", "never"]),
            confusion=None,
            by_id=False,
            uncopied=seed % 30 == 20 and not restore,
            misspelt=seed % 31 == 7 and seed % 6 != 3 and not (restore or outage),
            blocked=seed % 31 == 9 and not (restore or outage),
            codec=CODECS[seed % 2] if seed % 17 == 13 and not (outage or seed == PLAIN) else None,
            max_resends=random.choice([0, 1, 1, 3]),
            concurrency=random.choice([1, 8]),
            workers=random.randint(2, 4),
            effects=random.choice([1, 1, 1, 1, 2, 3]),
            # Leaving some faults out altogether reaches states that a uniform mix drowns.
            rates={
                fault: most * random.choice([0, 0, 0.3, 1, 1]) for fault, most in FAULTS.items()
            },
        )
        if plan.misspelt:  # Pruned and reopened, the first would be the one that is held.
            plan = replace(plan, prunings=0)
        if plan.budgeted:
            plan = replace(plan, effects=3, after_cutover=False)
        if plan.guarded:
            simple = {"change": None, "blind": None, "after_cutover": False, "finishing": False}
            plan = replace(plan, replays=None, picky=False, scripted=False, busy=False, **simple)
        if plan.finishing:
            plan = replace(plan, by_id=proof.random() < 0.4)
        plain = not (restore or mixed or broken or plan.blind or plan.after_cutover or plan.guarded)
        if plain and plan.probes and not (outage or plan.second_life) and proof.random() < 0.25:
            kinds = ["void"] if plan.finishing else ["another's", "container"]
            plan = replace(plan, confusion=proof.choice(kinds))
        if plan.guarded or outage:
            plan = replace(plan, witness="early")
        if outage:
            # Alone, unless it is stormy, so that the sends which it draws can be counted.
            rates = plan.rates if outage == "stormy" else dict.fromkeys(FAULTS, 0)
            alone = {"approval": False, "capped": False, "after_cutover": False, "withdrawals": 0}
            alone |= {"budgeted": False, "expiring": False, "finishing": False, "by_id": False}
            plan = replace(plan, effects=14, rates=rates, change=None, blind=None, **alone)
        return plan

    @property
    def calm(self):
        return self.outage in ("errors", "throttled")

    @property
    def unchecked(self):
        """Some go without the sight check, which would cover for a probe that is dated wrongly."""
        return (
            not self.blind
            and min(self.rates["lag"], self.rates["delay"]) > 0.5
            and self.workers > 2
        )

    @property
    def second_life(self):
        plain = not (
            self.restore or self.approval or self.change or self.after_cutover or self.outage
        )
        return (
            self.scripted
            and plain
            and self.tier == "C2 bounded"
            and self.rates["probe_fails"] > 0.5
        )
