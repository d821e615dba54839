"""Outcomes that a test chooses, for testing a workflow with no ledger and no destination."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.plugin import SimplePlugin

from onceward import ConfigError, Effect, OncewardError, Outcome, OutcomeKind, Receipt, State
from onceward.core import messages, values
from onceward.core.messages import Message, Request, reply_of, unpack
from onceward.core.model.effects import intent_of, type_of
from onceward.core.model.identity import reference_of
from onceward.core.model.outcomes import unreachable
from onceward.worker.plugin import pass_through

Canned = OutcomeKind | str | Receipt
_STATES = {
    OutcomeKind.FAILED: State.SETTLED_FAILED,
    OutcomeKind.PENDING: State.PERSISTED,
    OutcomeKind.UNKNOWN: State.AMBIGUOUS,
}


class CannedOutcomes(SimplePlugin):
    """A plugin for a test's worker, in place of `Onceward`.

    Each type has an outcome's name, a `Receipt`, a list of those (the last one repeats), or a
    function from the effect to one. `withdraw` and `status` answer from the latest one given.
    """

    def __init__(
        self, outcomes: Mapping[type[Effect], Canned | Sequence[Canned] | Callable[[Any], Canned]]
    ) -> None:
        self.effects: list[Any] = []
        """Every effect that was asked for, in order."""
        self._outcomes = {
            type_of(model).name: (model, outcome) for model, outcome in outcomes.items()
        }
        self._given: dict[str, Outcome] = {}
        for outcome in outcomes.values():
            if not callable(outcome):
                for each in [outcome] if isinstance(outcome, str | Receipt) else outcome or [""]:
                    _kind(each)
        super().__init__(
            "onceward.CannedOutcomes",
            activities=[self._check, self._first_try, self._perform, self._withdraw, self._status],
            workflow_runner=pass_through,
            workflow_failure_exception_types=[OncewardError],
        )

    @activity.defn(name=messages.CHECK)
    async def _check(self, message: Message) -> Message:
        return {}

    @activity.defn(name=messages.FIRST_TRY)
    async def _first_try(self, message: Message) -> Message:
        return reply_of([unreachable("")])  # So that each request takes one canned outcome.

    @activity.defn(name=messages.PERFORM)
    async def _perform(self, message: Message) -> Message:
        requests = unpack(message, messages.Perform).requests
        try:
            return reply_of([self._answer(each) for each in requests])
        except ApplicationError:
            raise
        except Exception as error:  # A mistake in the test, which retries would turn into a hang.
            kind = type(error).__name__
            raise ApplicationError(str(error), type=kind, non_retryable=True) from error

    @activity.defn(name=messages.WITHDRAW)
    async def _withdraw(self, message: Message) -> Message:
        _, effect_id = self._read(unpack(message, messages.Perform).requests[0])
        outcome = self._given.get(effect_id)
        if outcome is None or outcome.kind is OutcomeKind.PENDING:
            outcome = self._given[effect_id] = Outcome(
                effect_id, OutcomeKind.DENIED, State.CANCELLED, "Withdrawn."
            )
        return reply_of([outcome])

    @activity.defn(name=messages.STATUS)
    async def _status(self, message: Message) -> Message:
        outcome = self._given.get(unpack(message, messages.Inquiry).effect_id)
        return reply_of([outcome] if outcome else [])

    def _read(self, request: Request) -> tuple[Effect, str]:
        if request.effect_type not in self._outcomes:
            problem = f"{request.effect_type} has no canned outcome"
            raise ApplicationError(
                problem, "type", problem, type="InvalidEffect", non_retryable=True
            )
        effect = self._outcomes[request.effect_type][0].from_fields(values.loads(request.payload))
        return effect, intent_of(effect, request.scope).subject.effect_id

    def _answer(self, request: Request) -> Outcome:
        effect, effect_id = self._read(request)
        if (earlier := self._given.get(effect_id)) and earlier.state is State.CANCELLED:
            self.effects.append(effect)
            return earlier
        answer = self._outcomes[request.effect_type][1]
        if callable(answer):
            answer = answer(effect)
        elif not isinstance(answer, str | Receipt):
            answer = answer[
                min(sum(type(it) is type(effect) for it in self.effects), len(answer) - 1)
            ]
        self.effects.append(effect)
        kind, name = _kind(answer), f"canned_{len(self.effects)}"
        if isinstance(answer, Receipt):
            receipt = answer
        else:
            receipt = Receipt(
                effect_id, reference_of(effect_id), name, {"id": name}, kind == "duplicate"
            )
        outcome = Outcome(effect_id, kind, _STATES.get(kind), f"Canned: {kind}.")
        if kind in (OutcomeKind.COMMITTED, OutcomeKind.DUPLICATE):
            outcome = replace(outcome, state=State.SETTLED_COMMITTED, receipt=receipt)
        self._given[effect_id] = outcome
        return outcome


def _kind(outcome: object) -> OutcomeKind:
    if isinstance(outcome, Receipt):
        return OutcomeKind.DUPLICATE if outcome.duplicate else OutcomeKind.COMMITTED
    if outcome not in list(OutcomeKind):
        raise ConfigError(f"{outcome!r} is not a Receipt, or one of {', '.join(OutcomeKind)}")
    return OutcomeKind(str(outcome))
