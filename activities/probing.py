"""Making the probe that a transition asks for, and recording what it shows."""

import asyncio
import dataclasses
import itertools
from collections.abc import Mapping
from typing import NoReturn

from onceward.activities import calls, object_ids, replies, tracing
from onceward.activities.limiter import Limiter
from onceward.activities.routes import Routes
from onceward.activities.sight_checker import SightChecker
from onceward.core.model.answers import Indeterminate, Present, ProbeResult, reached
from onceward.core.model.effects import Route
from onceward.core.protocol import evidence
from onceward.core.protocol.next_actions import Probe
from onceward.core.rules import rule
from onceward.destinations.base import Outbound
from onceward.ledger import Ledger, ReadSet

SKIPPED = Indeterminate("not asked, since the destination's probes are failing")


class Prober:
    def __init__(self, ledger: Ledger, routes: Routes) -> None:
        self._ledger = ledger
        self._routes = routes
        self._sight_checker = SightChecker(ledger, routes)
        self._limiters: dict[tuple[str, str], Limiter] = {}
        """By destination and account. Not those of the sends, which may be hanging."""

    async def probe(self, route: Route, probe: Probe) -> None:
        declared, sight_check, narrow = route.declaration, None, False
        place = (route.destination, declared.account(probe.subject.scope) or "")
        if place not in self._limiters:
            self._limiters[place] = Limiter(declared.concurrency)
        probe_result: ProbeResult = (
            SKIPPED if probe.payloads else Indeterminate("the payload was erased")
        )
        limiter, answered = self._limiters[place], None
        await limiter.acquire()
        try:
            if probe.payloads and (limiter.is_worth_trying(probe.began) or not declared.breaker):
                if probe.check_since is not None:
                    sight_check = await self._sight_checker.check(
                        *place, probe.began, probe.check_since
                    )
                with tracing.span("probe", route, probe.subject.effect_id) as span:
                    probe_result = await self._scan(route, probe, {})
                    span.outcome = type(probe_result).__name__.upper()
                if (answered := reached(probe_result)) and probe.by_identity:
                    narrow = await self._narrow(route, probe, probe_result)
        finally:
            limiter.release(probe.subject.effect_id, answered)
        found = []
        if isinstance(probe_result, Present):
            matches = await object_ids.salted(
                self._ledger, route.destination, probe.salt, probe_result.matches
            )
            probe_result = Present((*matches,), probe_result.complete)
            found = [match.id for match in matches]
        elif answered is None:  # The reason is our own.
            route = dataclasses.replace(route, quotes=False)
        if found and declared.by_facts:
            await replies.wait_for(self._ledger, route, probe.subject, found)
        await self._ledger.apply(
            probe.subject.effect_id,
            lambda tx: evidence.record_probe(tx, route, probe, probe_result, sight_check, narrow),
            ReadSet.of_objects(route.destination, found, salt=probe.salt),
        )

    @rule("a forgotten send may have had other fields")
    async def _narrow(self, route: Route, probe: Probe, probe_result: ProbeResult) -> bool:
        """Whether it fails to give the same answer from the identity alone."""
        declared, stand_in = route.effect_type, _Withheld()
        withheld = dict.fromkeys(
            (declared.roles.keys() - declared.identity) | declared.caseless, stand_in
        )
        if not withheld:
            return False
        again = await self._scan(route, probe, withheld)
        return stand_in.touched or type(again) is not type(probe_result)

    async def _scan(
        self, route: Route, probe: Probe, withheld: Mapping[str, object]
    ) -> ProbeResult:
        clock, timeout = asyncio.get_running_loop().time, route.declaration.probe_timeout
        # References are scanned in turn, and each adds its own allowance.
        deadlines, model = itertools.count(clock() + timeout, timeout), route.effect_type.model
        scanned = [(reference, None) for reference in probe.payloads if probe.scans]
        outbounds = [
            Outbound(
                probe.subject,
                probe.stamps[reference],
                model,
                probe.payloads[reference],
                next(deadlines),
                probe.since,
                clock,
                withheld,
                object_id,
            )
            for reference, object_id in [*scanned, *filter(None, [probe.follows])]
            if reference in probe.payloads
        ]
        return await calls.probe(self._routes.destinations[route.destination], outbounds)


class _Withheld:
    """Stands in for a field, and notices any use of it."""

    touched = False

    def _touch(self, *_: object) -> NoReturn:
        self.touched = True
        raise ValueError("the probe goes by a field that is not identity")

    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __hash__ = __eq__ = _touch
    __str__ = __format__ = __int__ = __float__ = __lt__ = __gt__ = __mul__ = __add__ = _touch
