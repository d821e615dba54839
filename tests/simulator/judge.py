"""What must hold, checked against the destination's own record."""

from collections import defaultdict

from onceward import Outcome, OutcomeKind, State
from onceward.core.protocol import Claim, Rest
from onceward.core.states import FindingKind, Hold
from tests.simulator.plan import CHAOS, SEND_TIMEOUT
from tests.simulator.store import EPOCH

NOT_DONE = (OutcomeKind.DENIED, OutcomeKind.FAILED, OutcomeKind.PENDING)


class Judge:
    def __init__(self, world):
        self.world, self.plan = world, world.plan
        self.violations = []
        self.payloads, self.receipts, self.probes, self.sends = {}, [], 0, 0
        self.callers, self.credited = {}, defaultdict(set)
        self.shared_commits, self.ever_claimed = 0, set()

    def require(self, condition, rule):
        if not condition:
            self.violations.append(f"at {self.world.loop.now:.2f} s: {rule}")

    def trusting(self):
        """The ledger can know the truth only if it forgot nothing and was told no lie."""
        return not (self.plan.broken or self.world.restores)

    def sent(self, outbound):
        self.sends += 1
        first = self.payloads.setdefault(outbound.reference, outbound.payload)
        self.require(
            first == outbound.payload or self.world.restores, "one reference, two payloads"
        )

    def landed(self, made):
        copies = len(self.world.provider.live(made.effect_id))
        self.require(copies == 1 or self.plan.broken, "a duplicate")

    def committed(self, results):
        """See each decision at the moment of its commit, before any freeze can make it stale."""
        self.shared_commits += len(results) > 1
        for result in results:
            told = result[0] if isinstance(result, tuple) else result
            told = told.outcome if isinstance(told, Rest) else told
            if isinstance(told, Outcome):
                self._told(told)
            elif isinstance(told, Claim):
                self._claimed(told)

    def _told(self, told):
        provider = self.world.provider
        if told.receipt:
            self.require(provider.live(told.effect_id), f"told {told.kind} of nothing")
        elif told.kind in NOT_DONE and not (self.plan.broken or self._hedged(told)):
            self.require(
                not provider.happened(told.effect_id), f"told {told.kind}, yet it happened"
            )

    def _hedged(self, told):
        return self.world.restores and "may have happened" in told.message

    def _claimed(self, claim):
        self.ever_claimed.add(claim.subject.effect_id)
        operator, caller = self.world.operator, self.callers.get(claim.request_id)
        self.require(claim.subject.effect_id not in operator.cancelled, "a send after a cancel")
        self.require(not operator.paused, "a send during a pause")
        if caller and caller.authority:
            expired = caller.authority.expires_at.timestamp() <= EPOCH + self.world.loop.now
            self.require(not (expired or operator.revoked), "a send without authority")
        if caller and caller.branch:
            self.require(not operator.branch_cancelled, "a send on a cancelled branch")

    def answered(self, request_id, told):
        if told.kind is OutcomeKind.COMMITTED and self.trusting():
            credited = self.credited[told.receipt.reference]
            credited.add(request_id)
            self.require(len(credited) == 1, "two requests were told that they did it")

    def healed(self, record, promised):
        """With no faults and no new caller, nothing may be left that the system could settle."""
        plan, live = self.plan, self.world.provider.live(record.effect_id)
        committed = record.state is State.SETTLED_COMMITTED
        self.require(record.state is not State.DISPATCHED, "a claim never ended")
        self.require(record.state is not State.AMBIGUOUS or not plan.bound, "left in doubt")
        if len(live) > 1:
            self.require(record.classification is FindingKind.DUPLICATE, "an unreported duplicate")
        self.require(len(live) > 1 or record.copies <= 1, "a duplicate that does not exist")
        if record.accepted and record.state is State.PERSISTED:
            self.require(record.hold and record.hold.needs_person, "accepted, and left waiting")
        if self.world.restores:  # The ledger may have forgotten the request, or its receipt.
            return
        heard = any(id_ == made.id and not by.dead for id_, by in self.receipts for made in live)
        self.require(committed or not (live and (plan.probes or heard)), "it exists, unsettled")
        if promised and record.state is State.PERSISTED:
            self.require(record.hold is Hold.RESENDS_SPENT, "accepted, and never sent")

    def finished(self, record, told):
        """A last caller, with every right to send, must get an end or a reason to need a person."""
        plan, live = self.plan, self.world.provider.live(record.effect_id)
        if told.kind.final:
            closed_blind = self._hedged(told) and not plan.probes
            self.require(bool(live) == bool(told.receipt) or closed_blind, f"ended {told.kind}")
            return
        first_claim = (record.round.first_claim_at or 0) - EPOCH
        in_window = plan.window and first_claim + plan.window * 0.9 - SEND_TIMEOUT > CHAOS + 120
        for_a_person = {
            Hold.PARKED: not plan.bound
            and not (live and plan.probes)
            and (not in_window or record.round.cancelled is not None),
            Hold.RESENDS_SPENT: plan.bound and not live,
            Hold.RELEASE: self.world.restores and not plan.bound,
        }
        self.require(for_a_person.get(record.hold), f"stuck: {record.state}, {record.hold}")
