"""The checks that stand before every send."""

from decimal import Decimal

from msgspec import Struct

from onceward.core import values
from onceward.core.model.callers import Caller, lineage
from onceward.core.model.controls import Control, ControlKind, Target
from onceward.core.model.effects import EffectType, Intent
from onceward.core.model.events import Check, CheckName, Held, Verdict
from onceward.core.model.limits import Approval
from onceward.core.model.record import Record, answer_key
from onceward.core.model.states import APPROVABLE, Hold, OutcomeKind
from onceward.core.protocol import budgets
from onceward.core.protocol.transaction import Spent, Transaction
from onceward.core.rules import rule

_EXPLAINED = (*APPROVABLE, Hold.LOOKALIKE)


class Permission(Struct, frozen=True):
    """Whether this caller may send, duplicates aside."""

    caller: Caller
    checks: tuple[Check, ...]
    """Those that found something. For most sends there are none."""
    changes_at: tuple[float, ...] = ()
    """When time alone can change a verdict."""

    @property
    def denial(self) -> Check | None:
        for check in self.checks:
            if check.verdict is Verdict.DENY:
                return check
        return None

    @property
    def hold(self) -> Hold | None:
        """A missing approval comes first, so that it can be given during a pause."""
        holds = [check.hold for check in self.checks if check.hold]
        return max(holds, key=lambda hold: hold.needs_person, default=None)

    def held(self, hold: Hold) -> Held:
        """With what an approver must know, and whether approving it lifts a budget."""
        causes = [it for it in self.checks if it.hold is hold and hold in _EXPLAINED]
        budget = any(check.name is CheckName.BUDGET for check in causes)
        return Held(hold, "; ".join(check.evidence for check in causes), budget)

    @property
    def passes(self) -> bool:
        return not self.checks or all(check.verdict is Verdict.ALLOW for check in self.checks)


@rule("every send passes the gate")
def permission(
    tx: Transaction, declared: EffectType, caller: Caller, intent: Intent | None = None
) -> Permission:
    payload = tx.payload(intent)
    checks = [
        _deny_list(tx, declared, caller),
        _lookalike(tx.record),
        _authority(tx, declared, caller, payload),
        _branch_lineage(tx, caller),
    ]
    changes_at = [caller.authority.expires_at.timestamp()] if caller.authority else []
    if cap := declared.rate_cap:
        changes_at.append(tx.shared.recent_sends[declared.name][1] + cap.period)
    if declared.budgets:
        owed = budgets.owed(tx, declared, payload)
        checks.append(_budget(tx, owed))
        # One that was not read, since its payload has only just come, is looked at again at once.
        unread = Spent(Decimal(0), tx.now + 0.05)
        frees = (tx.shared.spent.get(each.key, unread).frees_at for each in owed)
        changes_at += filter(None, frees)
    if expiry := expires_at(tx, declared):
        changes_at.append(expiry)
    return Permission(caller, tuple(filter(None, checks)), tuple(changes_at))


def expires_at(tx: Transaction, declared: EffectType) -> float | None:
    bound_at = tx.record.generation.bound_at or tx.now
    return declared.expires_after and bound_at + declared.expires_after


def _lookalike(record: Record) -> Check | None:
    if record.resembles is None:
        return None
    why = f"it looks like {record.resembles}"
    return Check(CheckName.LOOKALIKE, Verdict.WAIT, why, Hold.LOOKALIKE)


def _budget(tx: Transaction, owed: list[budgets.Charge]) -> Check:
    name = CheckName.BUDGET
    if _approved(tx.record) and tx.record.generation.past_budget:
        return Check(name, Verdict.ALLOW, "an operator let it pass its budgets")
    # All of them, since one approval lifts all.
    if short := [each for each in owed if each.oversized or not budgets.fits(tx, each)]:
        why = (
            f"it {'is larger than' if it.oversized else 'would pass'} {it.budget}" for it in short
        )
        hold = Hold.APPROVAL if any(each.oversized for each in short) else Hold.BUDGET
        return Check(name, Verdict.WAIT, "; ".join(why), hold)
    return Check(name, Verdict.ALLOW, "there is room")


def _deny_list(tx: Transaction, declared: EffectType, caller: Caller) -> Check | None:
    name, record = CheckName.DENY_LIST, tx.record
    if cancellation := record.cancellation:
        return Check(name, Verdict.DENY, cancellation)
    if caller.request_id in record.withdrawn:
        return Check(name, Verdict.DENY, "the request was withdrawn")
    controls = _controls(tx) if tx.shared.controls else []
    for control in controls:
        if control.kind is ControlKind.BLOCK:
            return Check(name, Verdict.DENY, str(control))
    if record.recent_answers and _denied_before(record, caller):
        return Check(name, Verdict.DENY, "this request has been denied before")
    for control in controls:
        if control.kind is ControlKind.PAUSE:
            return Check(name, Verdict.WAIT, str(control), Hold.PAUSED)
    return _capped(tx, declared)


def _controls(tx: Transaction) -> list[Control]:
    record = tx.record
    targets = (
        (Target.ALL, ""),
        (Target.TYPE, record.subject.effect_type),
        (Target.SCOPE, record.subject.scope),
        (Target.DESTINATION, record.destination),
        (Target.EFFECT, record.effect_id),
    )
    return [control for target in targets for control in tx.shared.on(*target)]


@rule("a workflow's denied request stays denied")
def _denied_before(record: Record, caller: Caller) -> bool:
    """Its workflow has gone on, and an attempt that froze may wake once the block is lifted."""
    outcome = answer_key(caller.request_id, OutcomeKind.DENIED) in record.recent_answers
    return outcome and caller.workflow_id is not None and caller not in record.accepted


@rule("a rate cap counts every claim")
def _capped(tx: Transaction, declared: EffectType) -> Check | None:
    cap = declared.rate_cap
    if cap and (sends := tx.shared.recent_sends[declared.name][0]) >= cap.sends:
        used = f"{sends} of {cap.sends} sends used"
        return Check(CheckName.DENY_LIST, Verdict.WAIT, used, Hold.RATE_CAP)
    return None


def refusal(tx: Transaction, caller: Caller) -> str | None:
    """Why this request can never be sent, whatever its type."""
    checks = filter(None, (_grant(tx, caller), _branch_lineage(tx, caller)))
    return next((check.evidence for check in checks if check.verdict is Verdict.DENY), None)


def _grant(tx: Transaction, caller: Caller) -> Check | None:
    if (grant := caller.authority) is None:
        return None
    name, expiry = CheckName.AUTHORITY, grant.expires_at.isoformat(timespec="seconds")
    if revoked := tx.shared.on(Target.GRANT, grant.name):
        by = revoked[0].signature.by
        return Check(name, Verdict.DENY, f"the grant {grant.name} was revoked by {by}")
    if grant.expires_at.timestamp() <= tx.now:
        return Check(name, Verdict.DENY, f"the grant {grant.name} expired at {expiry}")
    return Check(name, Verdict.ALLOW, f"the grant {grant.name} holds until {expiry}")


def _authority(
    tx: Transaction, declared: EffectType, caller: Caller, payload: str | None
) -> Check | None:
    granted = _grant(tx, caller)
    if not declared.approval or (granted and granted.verdict is Verdict.DENY):
        return granted
    name, held = CheckName.AUTHORITY, [granted.evidence] if granted else []
    needed: bool | Approval = declared.approval
    why = "no approval covers this payload"
    if isinstance(needed, Approval):
        why = f"its {needed.field} is over {needed.over}, and {why}"
        needed = needed.needed(values.loads(payload or "{}"))
    if needed:
        if not (digest := _approved(tx.record)):
            return Check(name, Verdict.WAIT, why, Hold.APPROVAL)
        held.append(f"payload {digest[:12]} is approved")
    return Check(name, Verdict.ALLOW, "; ".join(held)) if held else None


@rule("an approval covers one payload under one reference")
def _approved(record: Record) -> str | None:
    approved = record.generation.approved
    return approved if record.binding and record.binding.digest == approved else None


def _branch_lineage(tx: Transaction, caller: Caller) -> Check | None:
    if caller.branch is None:
        return None
    name = CheckName.BRANCH_LINEAGE
    for branch in lineage(caller.branch):
        if cancelled := tx.shared.on(Target.BRANCH, branch):
            by = cancelled[0].signature.by
            return Check(name, Verdict.DENY, f"the branch {branch} was cancelled by {by}")
    return Check(name, Verdict.ALLOW, f"{caller.branch} and its ancestors are live")


def dedup(record: Record, *, sending: bool, variant: str | None) -> list[Check]:
    """`sending` is whether the tier's rules allow a send now. The evidence cites what they saw."""
    cited = []
    if proof := record.proof:
        if proof.attempt:
            cited.append(f"attempt {proof.attempt}")
        cited.append(f"receipt {proof.destination_id or proof.reference} by {proof.source}")
        if record.classification:
            cited.append(f"finding {record.classification}")
    elif failure := record.failure:
        cited.append(f"already {failure.ending}")
    elif doubts := record.attempts_in_doubt:
        cited.append(f"attempt {', '.join(str(attempt.number) for attempt in doubts)} in doubt")
        if sending:
            cited.append("an operator allowed a resend" if record.permit else "key replay")
    verdict = Verdict.DENY if cited and not sending else Verdict.ALLOW
    if variant:
        cited.append(f"variant {variant[:12]}")
    return [Check(CheckName.DEDUP, verdict, "; ".join(cited))] if cited else []
