"""The course of a send and of a probe, which is the same for every HTTP destination."""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable
from typing import TypeVar

from onceward.core.model.answers import (
    Absent,
    Answer,
    Indeterminate,
    Match,
    NotSent,
    Ok,
    Present,
    ProbeResult,
    Rejected,
)
from onceward.core.model.declaration import DestinationOptions, common_options
from onceward.destinations._http.wire import Reply, Request, ScanFailed, Wire
from onceward.destinations.base import Destination, Outbound

T = TypeVar("T")


class WireDestination(Destination):
    watched = False

    def __init__(
        self,
        name: str,
        wire: Wire,
        options: DestinationOptions,
        *,
        probes: bool,
        lists: bool = False,
    ) -> None:
        super().__init__(name, probes=probes, lists=lists, **common_options(options))
        self._wire, self._known_secrets = wire, wire.secrets

    @abstractmethod
    def request(self, outbound: Outbound) -> Request:
        """It depends on nothing but payload and reference. `ValueError` if they can't make one."""

    @abstractmethod
    def classify(self, reply: Reply) -> Answer:
        """What a reply proves."""

    @abstractmethod
    async def _find(self, outbound: Outbound, matches: dict[str, Match]) -> None:
        """Add every object with the reference. Raises `ScanFailed` unless the scan was complete.

        They go by id, because a page can repeat an item when the list shifts under the scan.
        """

    def _wire_for(self, outbound: Outbound) -> Wire:
        return self._wire

    async def _preflight(self, outbound: Outbound) -> Answer | None:
        """An answer, if the request shouldn't be made."""
        return None

    async def _answer(self, outbound: Outbound, reply: Reply) -> Answer:
        """What a reply proves, for a destination that must ask more to be sure."""
        return self.classify(reply)

    async def send(self, outbound: Outbound) -> Answer:
        if self.declaration.account(outbound.subject.scope) is None:
            return NotSent("its scope has no credentials any more")
        try:
            request = self.request(outbound)
        except ValueError as error:
            return Rejected(str(error))
        if refusal := await self._preflight(outbound):
            return refusal
        reply = await self._wire_for(outbound).send(outbound, *request)
        if not isinstance(reply, Reply):
            return reply
        answer = await self._answer(outbound, reply)
        return self.without_secrets(answer) if isinstance(answer, Ok) else answer

    async def probe(self, outbound: Outbound) -> ProbeResult:
        matches: dict[str, Match] = {}
        doubt = await self._within(outbound.remaining, self._find(outbound, matches))
        found = tuple(map(self.without_secrets, matches.values()))
        return Present(found, complete=not doubt) if found else doubt or Absent()

    async def close(self) -> None:
        await self._wire.close()

    async def _within(self, allowed: float, scanning: Awaitable[T]) -> T | Indeterminate:
        try:
            async with asyncio.timeout(allowed):
                return await scanning
        except TimeoutError:
            return Indeterminate("the scan ran out of time")
        except (ScanFailed, ValueError) as failure:
            return Indeterminate(self._wire.secrets.scrub(str(failure)))
