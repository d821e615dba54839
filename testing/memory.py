"""A destination in memory, which fails when it is told to."""

from enum import Enum
from typing import Any, Unpack

from onceward import Absent, Ambiguous, Indeterminate, Match, NotSent, Ok, Rejected
from onceward.core.model.answers import Answer, ProbeResult
from onceward.core.model.declaration import DestinationOptions
from onceward.destinations.base import Destination, Outbound, probe_result_of


class Cue(Enum):
    LOSE_REPLY = "The effect happens, and the sender is not told."
    DROP_REQUEST = "Nothing happens, and the sender is not told."
    LATE_COMMIT = "The sender is not told, and the effect happens when you call `land`."
    REJECT = "The send is refused for good."
    THROTTLE = "The send is refused for now."
    FAIL_PROBE = "The probe fails."
    STALE_PROBE = "The probe sees nothing, whatever is there."


_FOR_PROBES = (Cue.FAIL_PROBE, Cue.STALE_PROBE)


def _match(number: int) -> Match:
    return Match(f"mem_{number}", {"id": f"mem_{number}"})


class MemoryDestination(Destination):
    """Takes the same options as any destination, and honours keys if it has a `key_window`."""

    def __init__(
        self, name: str = "memory", *, probes: bool = True, **options: Unpack[DestinationOptions]
    ):
        options.setdefault("sight_check", False)  # Its probe can't be misspelt.
        super().__init__(name, probes=probes, **options)
        self.attempts = 0
        """Every send that was tried, whatever came of it."""
        self._made: list[Outbound] = []
        self._late: list[Outbound] = []
        self._cues: list[Cue] = []

    @property
    def effects(self) -> list[Any]:
        """What really happened, in order."""
        return [made.effect for made in self._made]

    def cue(self, *cues: Cue) -> None:
        """Each cue strikes one send or probe, in the order given."""
        self._cues += cues

    def land(self) -> None:
        """Let the requests that `LATE_COMMIT` held up arrive."""
        while self._late:
            self._commit(self._late.pop(0))

    async def send(self, outbound: Outbound) -> Answer:
        self.attempts += 1
        cue = self._next(for_probe=False)
        if cue is Cue.REJECT:
            return Rejected("rejected on cue")
        if cue is Cue.THROTTLE:
            return NotSent("throttled on cue")
        if cue is Cue.LATE_COMMIT:
            self._late.append(outbound)
        elif cue is not Cue.DROP_REQUEST:
            made = self._commit(outbound)
            if cue is None:
                return Ok(made.id, made.result)
        return Ambiguous("no reply, on cue")

    async def probe(self, outbound: Outbound) -> ProbeResult:
        if cue := self._next(for_probe=True):
            return Absent() if cue is Cue.STALE_PROBE else Indeterminate("failed on cue")
        return probe_result_of(self._under(outbound))

    def _under(self, outbound: Outbound) -> list[Match]:
        made = enumerate(self._made, 1)
        return [_match(number) for number, each in made if each.reference == outbound.reference]

    def _commit(self, outbound: Outbound) -> Match:
        if self.declaration.key_window is not None and (earlier := self._under(outbound)):
            return earlier[0]
        self._made.append(outbound)
        return _match(len(self._made))

    def _next(self, *, for_probe: bool) -> Cue | None:
        cue = next((each for each in self._cues if (each in _FOR_PROBES) is for_probe), None)
        if cue:
            self._cues.remove(cue)
        return cue
