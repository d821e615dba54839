"""What a person is told when an effect comes to need one."""

from dataclasses import dataclass

from onceward.core.model.origins import Origin, origin_of
from onceward.core.model.record import Record
from onceward.core.model.states import Attention, Hold
from onceward.core.values import printable


@dataclass(frozen=True)
class Alert:
    """What `on_attention` is given. It holds no result, and no field but the identity."""

    key: str
    """The same if this alert is repeated, and new when the effect needs a person again."""
    effect_id: str
    effect_type: str
    scope: str
    identity: dict[str, str]
    reason: Attention
    why: str
    workflow_id: str | None
    run_id: str | None
    command: str
    """Shows the evidence, and the actions that are legal."""

    def __str__(self) -> str:
        names = " ".join(f"{field}={value}" for field, value in self.identity.items())
        workflow = f" {Origin(self.workflow_id, self.run_id)}." if self.workflow_id else ""
        return printable(
            f"{self.effect_type} {names} in {self.scope} needs a person ({self.reason}). "
            f"{self.why}{workflow} See `{self.command}`."
        )


def alert_of(record: Record, reason: Attention, since_version: int) -> Alert:
    subject, origin = record.subject, origin_of(record)
    return Alert(
        f"{subject.effect_id[:32]}-{since_version}",
        subject.effect_id,
        subject.effect_type,
        subject.scope,
        dict(subject.identity),
        reason,
        _why(record, reason),
        origin.workflow_id,
        origin.run_id,
        f"onceward inspect {subject.effect_id[:12]}",
    )


def _why(record: Record, reason: Attention) -> str:
    match reason:
        case Attention.UNOWNED:
            return "It may be sent, but its caller has gone; an operator must approve or cancel it."
        case Attention.RESULT:
            return "It happened, and its workflow waits for a result that an operator must give."
        case Attention.FINDING:
            # Not a finding's detail, which can quote the destination.
            kinds = dict.fromkeys(finding.kind for finding in record.findings if finding.open)
            return f"It has an open finding: {', '.join(kinds)}."
    return record.why(Hold(reason.value))
