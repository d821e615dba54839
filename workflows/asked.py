"""Which effects this run of a workflow has asked for. The ledger may not have heard yet."""

import asyncio
from weakref import WeakKeyDictionary

from onceward.core.model.effects import Effect, type_of

# Each run has a loop of its own, and a replay fills this again.
_RUNS = WeakKeyDictionary[asyncio.AbstractEventLoop, set[tuple[str, ...]]]()


def note(effect: Effect, scope: str) -> None:
    _RUNS.setdefault(asyncio.get_running_loop(), set()).add(_name(effect, scope))


def before(effect: Effect, scope: str) -> bool:
    return _name(effect, scope) in _RUNS.get(asyncio.get_running_loop(), ())


def _name(effect: Effect, scope: str) -> tuple[str, ...]:
    # Not its id, which would take a batch too long to work out in one workflow task.
    declared, fields = type_of(type(effect)), effect.model_dump(by_alias=True)
    return (declared.name, scope, *(str(fields.get(it)) for it in declared.identity))
