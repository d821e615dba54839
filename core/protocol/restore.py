"""There may be a send that the ledger never knew, or has forgotten in a restore.

`possible_sends` says whether there may be one, and `recovery_check` says what would rule it out.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from onceward.core.model.controls import Control, ControlKind, Target
from onceward.core.model.declaration import Declaration, declare
from onceward.core.model.identity import reference_of
from onceward.core.model.possible_sends import Cause, PossibleSend, any_unverified, in_record
from onceward.core.model.record import Record
from onceward.core.model.states import Hold
from onceward.core.protocol import watermarks
from onceward.core.protocol.timing import PATIENCE, Due, Step, Wait, backed_off
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule

# Past this many, looking under every reference for every effect would take too long.
MOST_REFERENCES = 12
# For a process that doesn't know the destination, a forgotten send may land at any time.
_UNKNOWN = replace(declare(probes=False), send_timeout=math.inf)


@dataclass(frozen=True)
class RecoveryCheck:
    """What a restore or a cutover means for one effect that is not known to exist."""

    declared_at: float
    """Of the latest restore. 0 if only a cutover bears on it."""
    record: Record
    declared: Declaration
    now: float
    used: Collection[str]

    @property
    def provable(self) -> bool:
        """Whether a probe would find a forgotten send, wherever and however it was made."""
        elsewhere = (
            watermarks.rerouted(self.used, self.record) or self._last() > self._last_probed()
        )
        return self.declared.settle_within is not None and not (elsewhere or self._after_cutover())

    @property
    def cleared(self) -> bool:
        """Whether a person, or a probe under a bound, has ruled out a forgotten send."""
        current = self.record.generation
        absent_at = current.probes.latest_absent if self.provable else 0
        return max(current.released_at, absent_at) >= self._quiet_at()

    @property
    def clearable(self) -> bool:
        """Whether a probe's absence could still rule out a forgotten send."""
        return self.provable and not self.cleared

    @rule("a restored ledger asks before it refuses")
    def before_refusing(self, patient: bool) -> Step | None:
        """`patient` is for a caller that can't be given a caveat, and waits while there is hope."""
        step = self.before_sending() if patient else None
        if isinstance(step, Wait) and step.hold is Hold.RESTORE:
            return step
        return self._inquiry() if self.declared.probes else None

    @rule("a restored ledger sends nothing that is not cleared")
    def before_sending(self) -> Step | None:
        if step := self._inquiry():
            return step
        if self.cleared:  # A replay waits too: a later reference may have been sent and forgotten.
            return None
        if not self.declared.probes:
            return Wait(None, Hold.RELEASE)
        began, probed_at = self._inquiry_began(), self.record.generation.probes.latest
        narrow = self.record.generation.probes.narrow
        if self.record.generation.probes.blind_at and not narrow:
            return Wait(backed_off(began, probed_at), Hold.BLIND)
        hopeful = self.provable and not narrow and probed_at < began + PATIENCE
        return Wait(backed_off(began, probed_at), Hold.RESTORE if hopeful else Hold.RELEASE)

    @rule("a restored ledger probes for forgotten reopenings")
    def references(self) -> list[str]:
        """Those under which a forgotten send may have been made."""
        return [reference_of(self.record.effect_id, it) for it in range(self._last_probed() + 1)]

    def _last(self) -> int:
        later = self.record.reopenings + watermarks.FORGOTTEN_REOPENINGS * bool(self.declared_at)
        return max(later, watermarks.most_reopenings(self.used))

    def _last_probed(self) -> int:
        return min(self._last(), self.record.reopenings + MOST_REFERENCES)

    def _inquiry(self) -> Step | None:
        """Give a forgotten send time to land, and look for it whenever that is due."""
        quiet_at, probed_at = self._quiet_at(), self.record.generation.probes.latest
        if self.now < quiet_at:
            return Wait(quiet_at, Hold.RESTORE)
        if not self.declared.probes or self.cleared:
            return None
        due = probed_at < quiet_at or self.now >= backed_off(self._inquiry_began(), probed_at)
        return Due.PROBE if due or self._has_new_fields() else None

    @rule("fields that come after a probe are probed with at once")
    def _has_new_fields(self) -> bool:
        """An effect that was pruned and reopened has none, so its probes have asked nothing."""
        current = self.record.generation
        return current.probes.latest < current.bound_at <= self.now

    @rule("a forgotten send is given time to land")
    def _quiet_at(self) -> float:
        landing = self.declared.send_timeout + (self.declared.settle_within or 0)
        return max(
            self.declared_at and self.declared_at + landing, self.record.generation.cutover_at
        )

    @rule("only a person rules out what older code may have sent")
    def _after_cutover(self) -> bool:
        """That code stamped no reference, and kept to no deadline."""
        return self.record.generation.cutover_at > self.record.generation.released_at

    def _inquiry_began(self) -> float:
        return max(self._quiet_at(), self.record.created_at)


def recovery_check(tx: Transaction, declared: Declaration | None = None) -> RecoveryCheck | None:
    """May the ledger have forgotten a send of this effect? None if not, or if it exists anyway."""
    record = tx.record
    if record.proof:
        return None
    known_since = record.created_at or tx.now
    times = [each.at for each in tx.shared.on(Target.ALL, "") if bears(each, known_since)]
    if not (times or record.generation.cutover_at):
        return None
    used = tx.shared.used if times else ()
    return RecoveryCheck(max(times, default=0), record, declared or _UNKNOWN, tx.now, used)


@rule("every send that may exist is admitted")
def possible_sends(tx: Transaction, declared: Declaration | None) -> list[PossibleSend]:
    """Every send of this effect that may exist, and was never seen."""
    known = in_record(tx.record)
    return known + [send for send in _forgotten(tx, declared) if send not in known]


def is_unverified(tx: Transaction, declared: Declaration | None) -> bool:
    return any_unverified(possible_sends(tx, declared))


@rule("a restored ledger admits its doubt")
def _forgotten(tx: Transaction, declared: Declaration | None) -> list[PossibleSend]:
    check = recovery_check(tx, declared)
    if check is None or check.cleared:
        return []
    cause = Cause.RESTORE if check.declared_at else Cause.CUTOVER
    return [PossibleSend(cause, tx.record.reference)]


@rule("ending a restore frees only later effects")
def bears(control: Control, known_since: float) -> bool:
    """Its end says that no forgotten request will come again, and nothing of known effects."""
    return control.kind is ControlKind.RESTORE and known_since < (control.lifted_at or math.inf)
