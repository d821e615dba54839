from datetime import UTC, datetime

import pytest

from onceward import Authority
from onceward.core.errors import ActionRefused
from onceward.core.model.callers import Caller
from onceward.core.protocol import operator_actions, transitions
from onceward.core.protocol.operator_actions import Detail, Verb
from tests.support.pad import ANA, Pad, Refund

BRIEF = Caller("brief", Authority("grant", datetime.fromtimestamp(1010, UTC)))


class Large(Refund, name="refund.large", approval=True):
    pass


def test_a_denied_owner_leaves_the_effect_listed_for_another_caller():
    pad = Pad(Large)
    pad.ask(BRIEF)
    pad.ask(Caller("plain"))
    pad.now += 60
    assert pad.ask(BRIEF).outcome.kind == "denied"
    pad.apply(operator_actions.act, Verb.APPROVE, ANA, pad.record.version, Detail())
    assert pad.record.accepted == (Caller("plain"),)


def test_an_approval_that_could_send_nothing_says_so():
    pad = Pad(Large)
    pad.ask(BRIEF)
    pad.apply(transitions.leave, "brief")
    pad.now += 60
    with pytest.raises(ActionRefused, match="expired"):
        pad.apply(operator_actions.act, Verb.APPROVE, ANA, pad.record.version, Detail())
    assert pad.record.attention == "approval"


def test_sleepers_are_woken_once_for_one_change():
    pad = Pad(Large)
    pad.ask()
    pad.apply(transitions.accept, pad.route, pad.intent(), Caller("service"))
    assert pad.record.open.needs_wake
    pad.apply(transitions.observe, pad.route, pad.record.version)
    assert not pad.record.open.needs_wake
