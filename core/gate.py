"""The four checks that stand before every send."""

from msgspec import Struct

from onceward.core.callers import Caller, lineage
from onceward.core.controls import Order, Target
from onceward.core.draft import Draft
from onceward.core.effects import EffectType
from onceward.core.events import Check, CheckName, Verdict
from onceward.core.record import Record
from onceward.core.states import Hold


class Permission(Struct, frozen=True):
    """The first three checks: whether this caller may send, duplicates aside."""

    checks: tuple[Check, ...]

    @property
    def denial(self) -> Check | None:
        return next((check for check in self.checks if check.verdict is Verdict.DENY), None)

    @property
    def hold(self) -> Hold | None:
        """A missing approval comes first, so that it can be given during a pause."""
        holds = [check.hold for check in self.checks if check.hold]
        return max(holds, key=lambda hold: hold.needs_person, default=None)


def permission(draft: Draft, declared: EffectType, caller: Caller) -> Permission:
    return Permission(
        (
            deny_list(draft, declared),
            authority(draft, declared, caller),
            branch_lineage(draft, caller),
        )
    )


def deny_list(draft: Draft, declared: EffectType) -> Check:
    name, record = CheckName.DENY_LIST, draft.record
    if record.round.cancelled is not None:
        return Check(name, Verdict.DENY, record.cancellation)
    controls = [
        control
        for target in (
            (Target.ALL, ""),
            (Target.TYPE, record.subject.effect_type),
            (Target.SCOPE, record.subject.scope),
            (Target.DESTINATION, record.destination),
            (Target.EFFECT, record.effect_id),
        )
        for control in draft.standing.controls(*target)
    ]
    for control in controls:
        if control.order is Order.BLOCK:
            return Check(name, Verdict.DENY, str(control))
    for control in controls:
        if control.order is Order.PAUSE:
            return Check(name, Verdict.WAIT, str(control), Hold.PAUSED)
    if cap := declared.rate_cap:
        sends, _ = draft.standing.recent_sends(declared.name)
        if sends >= cap.sends:
            return Check(name, Verdict.WAIT, f"{sends} of {cap.sends} sends used", Hold.RATE_CAP)
    return Check(name, Verdict.ALLOW, "no pause, block or cap applies")


def authority(draft: Draft, declared: EffectType, caller: Caller) -> Check:
    name, record, held = CheckName.AUTHORITY, draft.record, []
    if grant := caller.authority:
        expiry = grant.expires_at.isoformat(timespec="seconds")
        if revoked := draft.standing.controls(Target.GRANT, grant.name):
            by = revoked[0].signature.by
            return Check(name, Verdict.DENY, f"the grant {grant.name} was revoked by {by}")
        if grant.expires_at.timestamp() <= draft.now:
            return Check(name, Verdict.DENY, f"the grant {grant.name} expired at {expiry}")
        held.append(f"the grant {grant.name} holds until {expiry}")
    if declared.approval:
        if record.binding is None or record.round.approved != record.binding.digest:
            return Check(name, Verdict.WAIT, "no approval covers this payload", Hold.APPROVAL)
        held.append(f"payload {record.binding.digest[:12]} is approved")
    return Check(name, Verdict.ALLOW, "; ".join(held) or "none needed")


def branch_lineage(draft: Draft, caller: Caller) -> Check:
    name = CheckName.BRANCH_LINEAGE
    if caller.branch is None:
        return Check(name, Verdict.ALLOW, "no branch")
    for branch in lineage(caller.branch):
        if cancelled := draft.standing.controls(Target.BRANCH, branch):
            by = cancelled[0].signature.by
            return Check(name, Verdict.DENY, f"the branch {branch} was cancelled by {by}")
    return Check(name, Verdict.ALLOW, f"{caller.branch} and its ancestors are live")


def dedup(record: Record, *, sending: bool, variant: str | None) -> Check:
    """`sending` is whether the tier's rules allow a send now. The evidence cites what they saw."""
    cited = []
    if proof := record.proof:
        if proof.attempt:
            cited.append(f"attempt {proof.attempt}")
        cited.append(f"receipt {proof.destination_id or proof.reference} by {proof.source}")
        if record.classification:
            cited.append(f"finding {record.classification}")
    elif failure := record.round.failure:
        cited.append(f"already {failure.ending}")
    elif doubts := record.doubts:
        cited.append(f"attempt {', '.join(str(attempt.number) for attempt in doubts)} in doubt")
        if sending:
            cited.append("an operator allowed a resend" if record.round.permit else "key replay")
    verdict = Verdict.DENY if cited and not sending else Verdict.ALLOW
    if variant:
        cited.append(f"variant {variant[:12]}")
    return Check(CheckName.DEDUP, verdict, "; ".join(cited) or "nothing done or in doubt")
