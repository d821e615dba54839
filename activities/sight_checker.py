"""Trying a destination's probe on effects that are known to exist."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from itertools import product

from onceward.activities import calls
from onceward.activities.routes import Routes
from onceward.core.errors import CodecFailed
from onceward.core.model.answers import Absent, Present
from onceward.core.protocol import sight_checks
from onceward.core.protocol.sight_checks import SightCheck
from onceward.core.rules import rule
from onceward.destinations.base import Outbound
from onceward.ledger import Ledger, witnesses
from onceward.ledger.history import History
from onceward.ledger.witnesses import Sample


class SightChecker:
    """One check serves every effect in this process that it is recent enough for."""

    def __init__(self, ledger: Ledger, routes: Routes) -> None:
        self._ledger, self._routes = ledger, routes
        self._latest: dict[str, SightCheck] = {}
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def check(self, destination: str, account: str, now: float, since: float) -> SightCheck:
        where = witnesses.place(destination, account)
        async with self._locks[where]:
            if where not in self._latest or self._latest[where].began < since:
                self._latest[where] = await self._check(destination, account, now)
            return self._latest[where]

    async def _witnesses(self, name: str, account: str, now: float) -> list[History]:
        declared, read = self._routes.destinations[name].declaration, self._ledger.read
        types = [route.effect_type.name for route in self._routes if route.destination == name]

        def belongs(scope: str) -> bool:
            return declared.account(scope) == account

        async def at(places: list[str]) -> list[History]:
            return [
                it
                for where, age in product(places, sight_checks.ages(declared))
                for it in await read(
                    witnesses.newest, where, types, now - age, sight_checks.WITNESSES
                )
                if belongs(it.record.subject.scope)
            ]

        # Just after the entries have changed is when a wrong account is likeliest.
        own = await at([witnesses.place(name, account)])
        return own or await at(await read(witnesses.regrouped, name, belongs))

    async def _decoded(self, found: History) -> History:
        with suppress(CodecFailed):  # An old one may be under a key that has been retired.
            [found] = await self._ledger.decoded([found])
        return found

    async def _check(self, name: str, account: str, now: float) -> SightCheck:
        destination, clock = self._routes.destinations[name], asyncio.get_running_loop().time
        found = [await self._decoded(it) for it in await self._witnesses(name, account, now)]
        known = {
            it.record.effect_id: (
                Sample(
                    it.record.subject, it.record.stamp(), it.payloads[bound.digest], sends.first_at
                )
            )
            for it in found
            if (sends := it.record.witness)
            and (bound := it.record.binding)
            and bound.digest in it.payloads
        }
        times = _sent_at(found)
        # A sample is often deleted by hand, so missing it is no sign of blindness.
        sample = await self._ledger.read(witnesses.sample, witnesses.place(name, account))
        declared, overdue = destination.declaration, False
        shown_within = declared.send_timeout + (declared.settle_within or 0)
        answered, tried = False, [*known.values(), *filter(None, [sample])]
        for each in sorted(tried, key=lambda it: -it.sent_at):
            if (route := self._routes.get(each.subject.effect_type)) is None:
                continue
            deadline, model = clock() + declared.probe_timeout, route.effect_type.model
            outbound = Outbound(
                each.subject, each.stamp, model, each.payload, deadline, each.sent_at, clock
            )
            if isinstance(probe_result := await calls.probe(destination, [outbound]), Present):
                return SightCheck(now, max([*times, each.sent_at]), each.sent_at, overdue=overdue)
            if isinstance(probe_result, Absent):
                answered = True
                overdue |= each is not sample and each.sent_at + shown_within <= now
        return SightCheck(now, max(times, default=None), None, answered, overdue)


@rule("a witness that can't be decoded counts as missed")
def _sent_at(found: list[History]) -> list[float]:
    """Left out, it would let an older one vouch for an index that has frozen since."""
    return [sends.first_at for it in found if (sends := it.record.witness)]
