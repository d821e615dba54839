"""One effect driven through the pure protocol, with no database and a clock moved by hand."""

from decimal import Decimal

from onceward.core import evidence, protocol
from onceward.core.callers import Caller, Signature
from onceward.core.controls import Control
from onceward.core.declaration import declare
from onceward.core.draft import Draft
from onceward.core.effects import Effect, Identity, Wording, intent_of, type_of
from onceward.core.fold import fold
from onceward.core.record import Record

ANA = Signature("ana", "checked")


class Refund(Effect, name="refund.create"):
    order_id: Identity[str]
    amount: Decimal = Decimal(180)
    note: Wording[str] = ""


class Desk:
    """It is its own `Standing`."""

    def __init__(self, model=Refund, *, probes=False, **terms):
        self.model, self.now = model, 1000.0
        self.rules = protocol.Rules(type_of(model), "shop", declare(probes=probes, **terms))
        self.record = Record.blank(self.intent().subject.effect_id)
        self.entries, self.payloads, self.orders = [], {}, []

    def controls(self, target, name):
        return [order for order in self.orders if (order.target, order.name) == (target, name)]

    def recent_sends(self, effect_type):
        return 0, self.now

    def payload(self, effect_id, digest):
        return self.payloads.get(digest)

    def order(self, order, target, name=""):
        self.orders.append(Control(order, target, name, ANA, self.now))

    def intent(self, **fields):
        return intent_of(self.model(order_id="9410", **fields), "acme")

    def apply(self, change, *args, **kwargs):
        draft = Draft(self.record, self.now, self)
        result = change(draft, *args, **kwargs)
        self.entries += draft.entries
        self.payloads |= draft.payloads
        assert fold(self.record.effect_id, self.entries) == self.record
        return result

    def ask(self, caller=None, *, retried=False, **fields):
        caller, token = caller or Caller("first"), f"t{self.record.version}"
        intent = self.intent(**fields)
        return self.apply(protocol.request, self.rules, intent, caller, token, retried=retried)

    def answer(self, claim, answer):
        return self.apply(evidence.record_answer, self.rules, claim, answer)

    def sight(self, lookup, sighting):
        self.apply(evidence.record_probe, self.rules, lookup, sighting)

    def run(self, sighting=None, *, within=3600):
        """Ask, wait as told and answer each probe alike, until a claim or the time is up."""
        end = self.now + within
        for _ in range(1000):
            turn = self.ask()
            if isinstance(turn, protocol.Lookup):
                self.sight(turn, sighting)
            elif isinstance(turn, protocol.Claim) or not turn.delay or self.now >= end:
                return turn
            else:
                self.now += turn.delay
        raise AssertionError("the protocol spins")

    @property
    def findings(self):
        return [finding.kind for finding in self.record.findings]
