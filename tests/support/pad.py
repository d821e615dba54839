"""One effect driven through the pure protocol, with no database and a clock moved by hand."""

from decimal import Decimal

from onceward.core.model.callers import Caller, Signature
from onceward.core.model.controls import Control
from onceward.core.model.declaration import declare
from onceward.core.model.effects import Effect, Identity, Route, Wording, intent_of, type_of
from onceward.core.model.fold import fold
from onceward.core.model.record import Record
from onceward.core.protocol import evidence, transitions
from onceward.core.protocol.next_actions import Claim, Probe
from onceward.core.protocol.sight_checks import SightCheck
from onceward.core.protocol.transaction import SharedState, Transaction

ANA = Signature("ana", "checked")


class Refund(Effect, name="refund.create"):
    order_id: Identity[str]
    amount: Decimal = Decimal(180)
    note: Wording[str] = ""


class Pad:
    def __init__(self, model=Refund, *, probes=False, **options):
        self.model, self.now = model, 1000.0
        self.route = Route(type_of(model), "shop", declare(probes=probes, **options))
        self.record = Record.blank(self.intent().subject.effect_id)
        self.entries, self.payloads, self.orders = [], {}, {}

    def control(self, control, target, name=""):
        self.orders.setdefault((target, name), []).append(
            Control(control, target, name, ANA, self.now)
        )

    def intent(self, **fields):
        return intent_of(self.model(order_id="9410", **fields), "acme")

    def apply(self, change, *args, **kwargs):
        tx = Transaction(self.record, self.now, SharedState(self.orders), self.payloads)
        result = change(tx, *args, **kwargs)
        self.entries += tx.entries
        self.payloads |= tx.payloads
        assert fold(self.record.effect_id, self.entries) == self.record
        return result

    def ask(self, caller=None, *, retried=False, **fields):
        caller, token = caller or Caller("first"), f"t{self.record.version}"
        intent = self.intent(**fields)
        return self.apply(transitions.request, token, self.route, intent, caller, retried)

    def answer(self, claim, answer):
        return self.apply(evidence.record_answer, self.route, claim, answer)

    def sight(self, probe, sighting):
        look = None if probe.check_since is None else SightCheck(self.now, self.now, self.now)
        self.apply(evidence.record_probe, self.route, probe, sighting, look)

    def run(self, sighting=None, *, within=3600):
        """Ask, wait as told and answer each probe alike, until a claim or the time is up."""
        end = self.now + within
        for _ in range(1000):
            turn = self.ask()
            if isinstance(turn, Probe):
                self.sight(turn, sighting)
            elif isinstance(turn, Claim) or not turn.delay or self.now >= end:
                return turn
            else:
                self.now += turn.delay
        raise AssertionError("the protocol spins")

    @property
    def findings(self):
        return [finding.kind for finding in self.record.findings]
