"""Wrapping a method for the length of a block, among other libraries' wrappers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import wrapt

from onceward.destinations.watch import hooks

Call = Callable[..., Any]


@contextmanager
def patched(owner: Any, name: str, hook: Call) -> Iterator[None]:
    """`hook` gets the original, the instance (None in a module), and the arguments.

    It goes beneath the watch, which so sees a fault as it would see a real one.
    """
    on = True

    def dispatch(call: Call, instance: Any, args: Any, named: Any) -> Any:
        return hook(call, instance, *args, **named) if on else call(*args, **named)

    watching = [it for it in _chain(owner, name) if isinstance(it, hooks.Wrapper)]
    holder, slot = (watching[0], "__wrapped__") if watching else (owner, name)
    ours = wrapt.FunctionWrapper(holder.__wrapped__ if watching else vars(owner)[name], dispatch)
    setattr(holder, slot, ours)
    try:
        yield
    finally:
        on = False  # A mock that came later may keep it, and put it back.
        if vars(owner)[name] is ours:
            setattr(owner, name, ours.__wrapped__)
        for above in _chain(owner, name):
            if isinstance(above, wrapt.FunctionWrapper) and above.__wrapped__ is ours:
                above.__wrapped__ = ours.__wrapped__


def _chain(owner: Any, name: str) -> list[Any]:
    chain = [vars(owner)[name]]
    while (inner := getattr(chain[-1], "__wrapped__", None)) is not None:
        chain.append(inner)
    return chain
