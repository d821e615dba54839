"""Checking a destination of your own, by watching the wire between it and a test server."""

from collections.abc import Callable
from dataclasses import replace

from onceward import Destination, Effect
from onceward.core.model.answers import Absent, Ambiguous, Answer, NotSent, Rejected
from onceward.testing.proxy import Action, Fault, FaultProxy
from onceward.verification import Grade, Observation, Trial, observed, verify

_REFUSALS = (Ambiguous, NotSent, Rejected)
# What befalls the first request, and the answers that are honest after it.
_CASES: list[tuple[str, Fault, tuple[type[Answer], ...]]] = [
    ("a lost reply", Fault(Action.LOSE_REPLY), (Ambiguous,)),
    ("a dropped request", Fault(Action.DROP), (Ambiguous,)),
    ("a 500 after the commit", Fault(Action.MISREPORT, status=500), (Ambiguous,)),
    ("a 503", Fault(Action.REFUSE, status=503), _REFUSALS),
    ("a 429", Fault(Action.REFUSE, status=429, headers=(("Retry-After", "0"),)), _REFUSALS),
    ("a redirect", Fault(Action.REFUSE, status=307, headers=(("Location", "?moved"),)), _REFUSALS),
]


async def check_destination(
    build: Callable[[str], Destination], upstream: str, sample: Effect, *, patience: float = 5
) -> None:
    """Raise `AssertionError` unless the destination keeps the contract.

    `build(url)` makes the destination with its base URL replaced by that of a proxy in front of
    `upstream`, your provider's sandbox or an imitation. `sample` is sent about ten times.
    """
    async with FaultProxy(upstream) as proxy:
        destination = build(proxy.url)
        try:
            destination.check(type(sample))
            found = await verify(destination, [sample], patience)
            sends = proxy.sends()
            found.append(observed("wire", sends, "no request passed through the given URL"))
            for case, fault, honest in _CASES if sends else ():
                aimed = replace(fault, method=sends[0].method)
                found += await _attempt(proxy, Trial(destination, sample), case, aimed, honest)
            if destination.declaration.probes:
                found += [
                    await _blind_probe(proxy, Trial(destination, sample), s) for s in (500, 404)
                ]
        finally:
            await destination.close()
    if failures := [f"{each.check}: {each.detail}" for each in found if each.grade is Grade.FAILED]:
        raise AssertionError("\n".join([f"{destination.name} breaks the contract", *failures]))


async def _attempt(
    proxy: FaultProxy, trial: Trial, case: str, fault: Fault, honest: tuple[type[Answer], ...]
) -> list[Observation]:
    before, proxy.faults = len(proxy.sends()), (fault,)
    answer = await trial.send(watched=False)
    attempts = len(proxy.sends()) - before
    return [
        observed(case, attempts == 1, f"one send made {attempts} wire attempts"),
        observed(case, isinstance(answer, honest), f"{type(answer).__name__} is not proved"),
    ]


async def _blind_probe(proxy: FaultProxy, trial: Trial, status: int) -> Observation:
    proxy.faults = (Fault(Action.REFUSE, None, times=1000, status=status),)
    honest = not isinstance(await trial.probe(), Absent)
    return observed(f"a probe answered {status}", honest, "it read as absent")
