"""What must hold, checked against the destination's own record."""

import json
import math
from collections import Counter, defaultdict

from onceward import Outcome, OutcomeKind, State
from onceward.core.model.answers import SightVerdict
from onceward.core.model.possible_sends import name_is_taken
from onceward.core.model.states import Attention, FindingKind, Hold
from onceward.core.protocol.next_actions import Claim, Result
from tests.simulator.plan import BUDGET, CAP, FOLLOW_FOR, LIFE, SEND_TIMEOUT
from tests.simulator.store import EPOCH

NOT_DONE = (OutcomeKind.DENIED, OutcomeKind.FAILED, OutcomeKind.PENDING)


class Judge:
    def __init__(self, world):
        self.world, self.plan = world, world.plan
        self.violations = []
        self.payloads, self.receipts, self.probes, self.sends = {}, [], 0, 0
        self.callers, self.credited = {}, defaultdict(set)
        self.shared_commits, self.ever_claimed = 0, set()
        self.claimed_at, self.capped, self.denied = [], 0, set()
        self.spends, self.claims, self.denied_by_the_gate = {}, Counter(), set()
        self.waiting, self.rivals = defaultdict(set), {}
        self.budgeted, self.landings, self.passed = 0, [], set()
        self.unwitnessed, self.refused = 0, set()
        self.had_time_to_record = set()
        self.into_outage, self.quiet = Counter(), (0, 0)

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

    def sent_into_outage(self, effect_id, quiet):
        now = self.world.loop.now
        self.into_outage[effect_id] += 1
        if self.plan.calm:
            self.require(len(self.into_outage) <= 11, "sends went on into an outage")
            self.require(not self.quiet[0] < now < self.quiet[1], "a send before Retry-After")
            self.quiet = (now + 0.2, now + quiet)

    def landed(self, made):
        copies = len(self.world.provider.live(made.effect_id))
        self.require(copies == 1 or self.plan.broken, "a duplicate")
        if self.plan.budgeted and made.reference not in self.passed:
            # By when each was claimed, which is what a budget goes by.
            self.landings.append(made.reference)
            self._within_budget()

    def _within_budget(self):
        landed = [self.spends[each] for each in set(self.landings) if each in self.spends]
        for start, *_ in landed:
            within = (
                cost
                for first, last, cost in landed
                if start <= first and last < start + BUDGET[1] - 1e-3
            )
            self.require(sum(within) <= BUDGET[0], "a budget was passed")

    def committed(self, writes, results):
        """See each decision at the moment of its commit, before any freeze can make it stale."""
        self.shared_commits += len(results) > 1
        for write, result in zip(writes, results, strict=True):
            told = result.outcome if isinstance(result, Result) else result
            caller = getattr(write.change, "keywords", {}).get("caller")
            if caller and caller.request_id.startswith("withdrawal") and isinstance(told, Outcome):
                self._withdrawn(told)
            if isinstance(told, Outcome):
                self._told(told)
            elif isinstance(told, Claim):
                self._claimed(told)

    def _told(self, told):
        provider = self.world.provider
        if all(told.effect_id != intent.subject.effect_id for intent in self.world.intents):
            return  # A beacon.
        self.capped += told.hold is Hold.RATE_CAP
        self.unwitnessed += "no witness" in told.message
        if told.progress == "failed":
            self.require(provider.failed(told.effect_id), "told of another object's failure")
        self.budgeted += told.hold is Hold.BUDGET
        if told.kind is OutcomeKind.DENIED:
            self.denied.add(told.effect_id)
            if "gave up" in told.message:
                self.rivals[told.effect_id] = set(self.waiting[told.effect_id])
            else:
                self.denied_by_the_gate.add(told.effect_id)
        if told.receipt:
            made = provider.live(told.effect_id) or provider.failed(told.effect_id)
            self.require(made, f"told {told.kind} of nothing")
        elif told.kind in NOT_DONE and not (self.plan.broken or self._hedged(told)):
            self.require(
                not provider.happened(told.effect_id), f"told {told.kind}, yet it happened"
            )

    def _withdrawn(self, told):
        if told.kind.final and not told.receipt:
            self.world.operator.cancelled.add(told.effect_id)
            happened = self.world.provider.happened(told.effect_id)
            self.require(not happened or self.plan.broken, "withdrawn, yet it happened")

    def _hedged(self, told):
        resent = told.progress and told.effect_id in self.world.operator.resent
        return (self.world.restores or resent) and "may have happened" in told.message

    def _claimed(self, claim):
        self.ever_claimed.add(claim.subject.effect_id)
        self.claims[claim.request_id] += 1
        operator, caller = self.world.operator, self.callers.get(claim.request_id)
        self.require(claim.subject.effect_id not in operator.cancelled, "a send after a cancel")
        self.require(not operator.paused, "a send during a pause")
        self.require(claim.request_id != "nobody", "a send that nobody asked for")
        now, record = self.world.loop.now, self.world.record(claim.subject.effect_id)
        self.require(claim.subject.scope != "S", "a look-alike was sent")
        told_no = (claim.request_id, claim.reference) in self.refused
        self.require(not told_no, "a send for a workflow that was told `denied`")
        probes, first_send = record.generation.probes, record.last_claim.number == 1
        unanswered = probes.latest and not (probes.answered or record.generation.released_at)
        explained = (
            record.generation.waited or operator.probed or self.plan.change or self.plan.outage
        )
        self.require(not (first_send and unanswered) or explained, "sent after its probe failed")
        first = self.spends.get(claim.stamp, [now])[0]
        self.spends[claim.stamp] = (first, now, json.loads(claim.payload)["amount"])
        if self.plan.expiring and len(record.attempts) == 1:
            self.require(EPOCH + now < record.generation.bound_at + LIFE, "a send after its expiry")
        if self.plan.approval:
            approved = (claim.reference, claim.payload) in operator.approved
            self.require(approved, "a send that was not approved")
        if self.plan.capped and not self.world.restores:
            self.claimed_at.append(now := self.world.loop.now)
            recent = sum(at > now - CAP[1] + 1e-3 for at in self.claimed_at)
            self.require(recent <= CAP[0], "a send past the rate cap")
        if caller and caller.authority:
            expired = caller.authority.expires_at.timestamp() <= EPOCH + self.world.loop.now
            self.require(not (expired or operator.revoked), "a send without authority")
        if caller and caller.branch:
            self.require(not operator.branch_cancelled, "a send on a cancelled branch")

    def answered(self, request_id, told):
        workflow = request_id in self.callers and self.callers[request_id].workflow_id
        if told.kind is OutcomeKind.DENIED and workflow and self.plan.blocked:
            self.refused.add((request_id, self.world.record(told.effect_id).reference))
        if told.kind is OutcomeKind.COMMITTED and self.trusting():
            credited = self.credited[told.receipt.reference]
            credited.add(request_id)
            self.require(len(credited) == 1, "two requests were told that they did it")

    def healed(self, record, promised):
        """With no faults and no new caller, nothing may be left that the system could settle."""
        plan, live = self.plan, self.world.provider.live(record.effect_id)
        committed = record.state is State.SETTLED_COMMITTED
        found = [finding.kind for finding in record.findings]
        nameless = plan.by_id and not plan.probes and committed and not record.proof.destination_id
        if plan.finishing and not (self._sightless() or nameless):
            self.require(live or not committed, "it failed later, and nobody noticed")
        if record.progress == "pending" and record.proof.at + FOLLOW_FOR + 15 < self.world.clock():
            self.require(FindingKind.STILL_PENDING in found, "pending for ever, on no list")
        if self.trusting() and not (plan.blind or plan.change):
            self.require(FindingKind.BLIND not in found, "a probe that sees was called blind")
        self.require(record.state is not State.DISPATCHED, "a claim never ended")
        provable = plan.bound and not (
            self._rerouted(record) or self._undecided() or name_is_taken(record)
        )
        self.require(record.state is not State.AMBIGUOUS or not provable, "left in doubt")
        if len(live) > 1:
            self.require(record.classification is FindingKind.DUPLICATE, "an unreported duplicate")
        standing = len(live) + len(self._failed_unseen(record))
        self.require(standing > 1 or record.copies <= 1, "a duplicate that does not exist")
        if record.accepted and record.state is State.PERSISTED:
            self.require(record.hold and record.hold.needs_person, "accepted, and left waiting")
        if plan.outage == "errors" and plan.window == 12 and record.attempts_in_doubt:
            ownerless = record.sender.workflow_id in self.world.terminated  # Only an owner replays.
            replayed = record.generation.sends.count > 1
            self.require(replayed or ownerless, "its key's window closed with no replay")
        if self.world.restores:  # The ledger may have forgotten the request, or its receipt.
            return
        if record.state is State.PERSISTED and record.effect_id not in self.denied:
            self.require(record.attention or record.hold is Hold.BUDGET, "unsent, and on no list")
        heard = any(id_ == made.id and not by.dead for id_, by in self.receipts for made in live)
        heard = heard or any(made.id in self.had_time_to_record for made in live)
        visible = plan.probes and not (self._rerouted(record) or self._sightless())
        self.require(committed or not (live and (visible or heard)), "it exists, unsettled")
        # A block denies the requests that wait, accepted or not.
        blocked = plan.blocked and record.effect_id in self.denied_by_the_gate
        if promised and record.state is State.PERSISTED and not blocked:
            # A retry that the ledger can't explain is probed for first, and another effect's
            # object shows neither presence nor absence.
            unclear = plan.confusion == "another's" and (
                record.generation.probes.blindness is SightVerdict.UNCLEAR
            )
            waits = (Hold.RESENDS_SPENT, plan.approval and Hold.APPROVAL, unclear and Hold.BLIND)
            self.require(record.hold in waits, "accepted, and never sent")

    def _failed_unseen(self, record):
        """With no probe, only the receipt's own object is followed, and not a second one."""
        if not (self.plan.by_id and record.proof) or self.plan.probes:
            return []
        failed, proof = self.world.provider.failed(record.effect_id), record.proof
        return [
            it for it in failed if it.reference == proof.reference and it.id != proof.destination_id
        ]

    def raced(self, records):
        shared = all(record.proof for record in records)
        heard = any(record.attention for record in records)
        self.require(heard or not shared, "one object is two effects, and nobody was told")

    def let_go(self, record):
        """An operator approved it after the faults had healed, and nobody has asked since."""
        waits = record.attention in (Attention.APPROVAL, Attention.UNOWNED)
        self.require(not waits, "approved, and never sent")

    def _sightless(self):
        return self.plan.blind in ("for good", "frozen index")

    def _undecided(self):
        """Whether the probe may be unable to show absence."""
        plan = self.plan
        return self._sightless() or plan.witness == "never" or plan.confusion == "another's"

    def _rerouted(self, record):
        return record.destination != ("payment" if self.plan.guarded else "provider")

    def failed(self, transfer, failure):
        """A guarded activity has failed, and its workflow compensates."""
        self.require(failure not in ("EffectUnknown", "EffectPending"), "a wait became a failure")
        transfer.rivals = self.rivals.get(transfer.effect_id, set())
        used_up = self.claims[transfer.request_id] >= (transfer.attempts or math.inf)
        gave_up = failure in ("Busy", "Lost", "TimeoutError", "EffectWithdrawn")
        excused = transfer.out_of_time() or transfer.effect_id in self.denied_by_the_gate
        self.require(not gave_up or used_up or excused, "it failed with attempts left")

    def transferred(self, transfer):
        """At the end, by what the workflow did and what the destination holds."""
        provider, effect_id = self.world.provider, transfer.effect_id
        self.require(transfer.ended, "a workflow never ended")
        if transfer.result:
            made = [it.id for it in provider.made if it.effect_id == effect_id]
            self.require(transfer.result in made, "it returned what does not exist")
        record = self.world.record(effect_id)
        if transfer.compensated and record.unowned and not self.world.restores:
            listed = record.owner.caller.request_id == transfer.request_id
            self.require(not listed, "it was compensated, and is listed to be sent")
        if transfer.compensated and not (self.plan.broken or transfer.hedged):
            senders = {each.sender for each in provider.live(effect_id)}
            self.require(transfer.request_id not in senders, "it happened, and was compensated")
            if self.world.restores:  # The ledger may have forgotten who asked.
                return
            self.require(not transfer.rivals & senders, "an earlier request sent it afterwards")
            detached = effect_id in self.world.transfers.detached
            self.require(detached or "service" not in senders, "sent for a workflow that went on")

    def finished(self, record, told):
        """A last caller, with every right to send, must get an end or a reason to need a person."""
        plan, live = self.plan, self.world.provider.live(record.effect_id)
        self.require(not record.renewable, "a withdrawal barred a later request")
        if told.kind.final:
            closed_blind = self._hedged(told) and (
                self._sightless() or plan.picky or not plan.probes
            )
            nameless = plan.by_id and record.proof and not record.proof.destination_id
            closed_blind = closed_blind or (plan.finishing and self._sightless()) or nameless
            self.require(bool(live) == bool(told.receipt) or closed_blind, f"ended {told.kind}")
            return
        sends = record.generation.sends
        closes = plan.window and sends and sends.first_at + plan.window * 0.9 - SEND_TIMEOUT
        unkeyed = plan.change == "no key" and sends and not sends.keyed
        in_window = closes and closes > self.world.clock() and not unkeyed
        for_a_person = {
            Hold.PARKED: self._rerouted(record)
            or (name_is_taken(record) and not (live and plan.probes and not self._sightless()))
            or not (
                plan.bound or (live and plan.probes) or (in_window and not record.generation.end)
            ),
            Hold.BLIND: self._undecided(),
            Hold.RESENDS_SPENT: plan.bound and not live,
            Hold.RELEASE: self.world.restores
            and (plan.after_cutover or plan.picky or not plan.bound),
        }
        self.require(for_a_person.get(record.hold), f"stuck: {record.state}, {record.hold}")
