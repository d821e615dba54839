"""What `perform` raises, so that a workflow can't carry on as if the effect existed."""

from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from onceward.core.errors import OncewardError
from onceward.core.model.outcomes import Outcome, Receipt, summary
from onceward.core.model.states import OutcomeKind


class EffectError(ApplicationError, OncewardError):
    """The effect is not known to exist. Uncaught, it fails the workflow with this class's name.

    Its details are the effect's id and `outcome.message`, which may quote the destination.
    """

    def __init__(self, outcome: Outcome, *, benign: bool = False) -> None:
        categories = ApplicationErrorCategory
        super().__init__(
            summary(outcome),
            outcome.effect_id,
            outcome.message,
            type=type(self).__name__,
            non_retryable=outcome.kind.final,
            category=categories.BENIGN if benign else categories.UNSPECIFIED,
        )
        self.outcome = outcome

    def __str__(self) -> str:
        return self.message  # The SDK's begins with the type, which a traceback has just printed.


class EffectConflict(EffectError):
    """The same identity was requested with other values: see `outcome.differing`."""


class EffectDenied(EffectError):
    """The gate refused, or the effect was cancelled."""


class EffectFailed(EffectError):
    """The destination rejected it, or an operator closed it."""


class EffectPending(EffectError):
    """`wait` ran out before it was sent. Ask again to send it, or cancel it to rule that out.

    With `until_final` it may exist and be unfinished, and `outcome.receipt` is then set.
    """


class EffectUnknown(EffectError):
    """`wait` ran out while it was in doubt. It may have happened: don't treat it as failed."""


_ERRORS = {
    OutcomeKind.CONFLICT: EffectConflict,
    OutcomeKind.DENIED: EffectDenied,
    OutcomeKind.FAILED: EffectFailed,
    OutcomeKind.PENDING: EffectPending,
    OutcomeKind.UNKNOWN: EffectUnknown,
}


def error_of(outcome: Outcome, *, benign: bool = False) -> EffectError:
    return _ERRORS[outcome.kind](outcome, benign=benign)


def receipt_of(outcome: Outcome) -> Receipt:
    if outcome.receipt is None:
        raise error_of(outcome)
    return outcome.receipt
