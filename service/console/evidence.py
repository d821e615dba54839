"""One effect's history, arranged for a person to read."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from onceward.core import values
from onceward.core.errors import CodecFailed
from onceward.core.model import events
from onceward.core.model.callers import Caller
from onceward.core.model.events import Entry
from onceward.core.model.limits import EXACT, amount_of
from onceward.core.model.timeline import Line, describe
from onceward.core.protocol import budgets
from onceward.ledger import spending
from onceward.ledger.history import History
from onceward.operations.operator import Operator

LONGEST = 300


@dataclass
class Step:
    entry: Entry
    line: Line
    changed: bool
    """Whether it moved the effect to another state."""
    diff: list[tuple[str, Any, Any]]
    """For a repeat that differed: each field, what stands, and what was asked."""
    times: int = 1


def callers_in(history: History) -> list[Caller]:
    return [it for entry in history.entries if (it := getattr(entry.event, "caller", None))]


def fields_in(history: History, digest: str | None) -> dict[str, Any] | None:
    text = history.payloads.get(digest or "")
    return None if text is None else dict(values.loads(text))


def steps_of(history: History) -> list[Step]:
    steps: list[Step] = []
    bound: dict[str, Any] = {}
    for entry in history.entries:
        event, line, diff = entry.event, describe(entry), []
        if isinstance(event, events.Probed) and steps and steps[-1].line == line:
            steps[-1].entry, steps[-1].times = entry, steps[-1].times + 1
            continue
        if isinstance(event, events.Bound):
            bound = fields_in(history, event.digest) or {}
        if isinstance(event, events.Decided) and (asked := fields_in(history, event.variant)):
            pairs = [(name, bound.get(name), asked.get(name)) for name in {**bound, **asked}]
            diff = [(name, old, new) for name, old, new in pairs if old != new]
        before = steps[-1].entry.state if steps else None
        steps.append(Step(entry, line, entry.state not in (None, before), diff))
    return steps if len(steps) <= LONGEST else steps[: LONGEST // 3] + steps[-LONGEST * 2 // 3 :]


async def facts_of(operator: Operator, seen: History) -> list[tuple[str, str]]:
    """What somebody who decides on it should know, each with a label."""
    record = seen.record
    callers = callers_in(seen)
    askers = dict.fromkeys(it.token or it.workflow_id or "the shared token" for it in callers)
    facts = [("Asked for by", ", ".join([*askers][:5]))] * bool(askers)
    if record.held and record.held.why:
        facts.append(("Waits because", record.held.why))
    if latest := record.progress and record.generation.progress:
        facts.append(("Progress", f"{latest.stage} (its status is {latest.status or 'not given'})"))
    route = operator.routes and operator.routes.get(record.subject.effect_type)
    if route and record.binding and route.effect_type.budgets:
        payload, charges = seen.payloads.get(record.binding.digest), []
        with suppress(CodecFailed):
            salt = await operator.ledger.salt(record.subject.effect_type)
            charges = budgets.charges(route.effect_type, record.subject, payload, salt)
        spent = await operator.ledger.run(spending.spent, [each.key for each in charges])
        for each in charges:
            left = max(EXACT.subtract(amount_of(each.budget.limit), spent[each.key].total), 0)
            facts.append(("Budget", f"{left} is left of {each.budget}; this takes {each.cost}"))
    return facts
