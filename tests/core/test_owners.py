from datetime import UTC, datetime

import pytest

from onceward import Authority, NotSent, Ok
from onceward.core.errors import ActionRefused
from onceward.core.model import events
from onceward.core.model.callers import Caller
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.record import Nobody, Record
from onceward.core.protocol import operator_actions, transitions
from onceward.core.protocol.next_actions import Claim
from onceward.core.protocol.operator_actions import Detail, Verb
from onceward.core.protocol.pruning import tombstone_of
from onceward.core.protocol.transaction import Transaction
from tests.support.pad import ANA, Pad, Refund

BRIEF = Caller("brief", Authority("grant", datetime.fromtimestamp(1010, UTC)))


class Large(Refund, name="refund.large", approval=True):
    pass


def prune(pad):
    subject, tombstone = pad.record.subject, tombstone_of(pad.record)
    pad.entries, pad.record = [], Record.blank(subject.effect_id)
    pad.apply(Transaction.emit, events.Pruned(subject, "shop", tombstone))


def test_a_denied_owner_leaves_the_effect_listed_for_another_caller():
    pad = Pad(Large)
    pad.ask(BRIEF)
    pad.ask(Caller("plain"))
    pad.now += 60
    assert pad.ask(BRIEF).outcome.kind == "denied"
    pad.apply(operator_actions.act, Verb.APPROVE, ANA, pad.record.version, Detail())
    assert pad.record.accepted == (Caller("plain"),)


def test_a_request_that_was_denied_does_not_take_a_denied_owners_place():
    pad, owner, second = Pad(Large), Caller("owner"), Caller("second", workflow_id="second")
    pad.ask(owner)
    pad.ask(second)
    pad.control(ControlKind.BLOCK, Target.ALL)
    assert [pad.ask(it).outcome.kind for it in (second, owner)] == ["denied"] * 2
    assert pad.record.owner == Nobody()


@pytest.mark.parametrize("had_claimed", [False, True])
def test_a_tombstone_keeps_a_denied_request_denied_after_a_reopening(had_claimed):
    pad, frozen = Pad(), Caller("frozen", workflow_id="frozen")
    if had_claimed:
        pad.answer(pad.ask(frozen), NotSent("429"))
    pad.apply(operator_actions.cancel, pad.intent().subject, ANA)
    assert pad.ask(frozen).outcome.kind == "denied"
    prune(pad)
    pad.apply(operator_actions.act, Verb.REOPEN, ANA, pad.record.version, Detail())
    assert pad.ask(frozen).outcome.kind == "denied"
    assert isinstance(pad.ask(Caller("next", workflow_id="next")), Claim)


def test_a_tombstone_of_what_another_sent_keeps_a_request_withdrawn():
    pad, frozen = Pad(), Caller("frozen", workflow_id="frozen", activity="pay")
    assert pad.apply(transitions.give_up, pad.route, pad.intent(), frozen).withdrawn
    pad.answer(pad.ask(), Ok("obj_1"))
    prune(pad)
    for verb in (Verb.REVERSE, Verb.REOPEN):
        pad.apply(operator_actions.act, verb, ANA, pad.record.version, Detail())
    assert pad.ask(frozen).outcome.kind == "denied"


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
