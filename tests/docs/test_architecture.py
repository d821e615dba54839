"""The architecture page says what the code does."""

import re
from contextlib import suppress
from itertools import pairwise
from random import Random

from onceward import Absent, Ambiguous, Match, NotSent, Ok, Present, Rejected
from onceward.core.errors import ActionRefused
from onceward.core.model.callers import Caller
from onceward.core.model.controls import ControlKind, Target
from onceward.core.protocol import operator_actions, transitions, withdrawal
from onceward.core.protocol.next_actions import Claim, Probe
from tests.support.command import ROOT
from tests.support.pad import ANA, Pad

PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def wander(random):
    """The states that one effect passes through, with answers and decisions made at random."""
    pad = Pad(probes=True, settle_within=5, max_resends=0, key_window=random.choice([None, 30]))
    claims, subject = [], pad.intent().subject
    for _ in range(25):
        pad.now += random.choice([0, 0, 2, 20])
        choice = random.random()
        if choice < 0.5:
            watching = choice < 0.1 and pad.record.version
            move = pad.apply(transitions.observe, pad.route) if watching else pad.ask()
            if isinstance(move, Claim):
                claims.append(move)
            elif isinstance(move, Probe):
                found = Present((Match("1", reference=move.reference),))
                pad.sight(move, found if random.random() < 0.1 else Absent())
        elif choice < 0.68 and claims:
            answer = random.choice([Ok("2"), Rejected(""), NotSent(""), Ambiguous("")])
            pad.answer(claims.pop(random.randrange(len(claims))), answer)
        elif 0.68 <= choice < 0.7:
            pad.apply(
                transitions.give_up, pad.route, pad.intent(), pad.record.waiter or Caller("x")
            )
            pad.apply(withdrawal.renew, pad.intent(), Caller("afresh"))
        elif choice > 0.98:
            pad = Pad(probes=True)  # The ledger forgets it, while answers are still to come.
            pad.control(ControlKind.RESTORE, Target.ALL)
        elif not pad.record.version:
            pad.apply(operator_actions.cancel, subject, ANA)
        elif verbs := operator_actions.legal(pad.record):
            with suppress(ActionRefused):
                pad.apply(
                    operator_actions.act,
                    random.choice(verbs),
                    ANA,
                    pad.record.version,
                    operator_actions.Detail(),
                )
    return [None, *(entry.state for entry in pad.entries)]


def test_the_diagram_has_exactly_the_moves_that_the_core_makes():
    drawn = set(re.findall(r"^ +(\S+) --> ([^\s:]+)", PAGE, re.MULTILINE))
    made = {pair for seed in range(1200) for pair in pairwise(wander(Random(seed)))}
    assert {(one or "[*]", other or "[*]") for one, other in made if one != other} == drawn


def test_every_file_that_it_names_exists():
    named = re.findall(r"`(\w+/[\w/.]*)`", PAGE)
    assert len(named) > 30
    parents = (ROOT, ROOT / "service", ROOT / "core")
    assert [each for each in named if not any((at / each).exists() for at in parents)] == []
