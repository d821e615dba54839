"""Taking in what applications accepted in their own transactions."""

import asyncio
import logging
from collections.abc import Callable
from itertools import starmap

import msgspec
from temporalio.client import Client

from onceward.activities import dispatch
from onceward.activities.engine import Engine
from onceward.core.errors import InvalidEffect
from onceward.core.messages import CHUNK, Request, Ticket
from onceward.core.model.states import OutcomeKind
from onceward.core.protocol.moves import Told
from onceward.ledger import inbox

log = logging.getLogger("onceward.inbox")


class Inbox:
    """Any number of workers may read it. A row goes only once its effect is in the ledger."""

    def __init__(self, engine: Engine, client: Callable[[], Client], task_queue: str) -> None:
        self._engine, self._client, self._task_queue = engine, client, task_queue
        self._refused: set[tuple[int, int]] = set()

    async def drain(self) -> None:
        """A job. What it takes in and fails to start, the reconciler starts."""
        ledger, after, errors = self._engine.ledger, 0, list[BaseException]()
        while page := await ledger.read(inbox.waiting, self._engine.routes.names, after, CHUNK):
            answers = await asyncio.gather(
                *starmap(self._admit, page.items()), return_exceptions=True
            )
            errors += [each for each in answers if isinstance(each, BaseException)][:1]
            taken = {
                row: it for row, it in zip(page, answers, strict=True) if isinstance(it, tuple)
            }
            if taken:
                await ledger.run(inbox.remove, {row: page[row] for row in taken})
            if tickets := [ticket for ticket, told in taken.values() if told.needs_driver]:
                await dispatch.start_accepted(self._client(), ledger, self._task_queue, tickets)
            after = max(page)
        if errors:
            raise errors[0]

    async def _admit(self, number: int, text: str) -> tuple[Ticket, Told] | None:
        try:
            request = msgspec.json.decode(text, type=Request)
            told = await self._engine.accept(self._engine.routes.read(request), request.caller)
        except (InvalidEffect, msgspec.DecodeError) as error:
            if (row := (number, hash(text))) not in self._refused:
                self._refused.add(row)
                log.error("accepted request %d waits for a worker that takes it: %s", number, error)
            return None
        if told.outcome.kind in (OutcomeKind.CONFLICT, OutcomeKind.DENIED):
            log.warning("effect %s: %s", told.outcome.effect_id[:12], told.outcome.message)
        return Ticket(told.outcome.effect_id, request.effect_type), told
