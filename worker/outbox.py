"""Taking in what applications accepted in their own transactions."""

import asyncio
import logging
from itertools import starmap

import msgspec

from onceward.core.errors import InvalidEffect
from onceward.core.messages import CHUNK, Request
from onceward.core.model.states import OutcomeKind
from onceward.ledger import outbox
from onceward.worker.dispatcher import Dispatcher

log = logging.getLogger("onceward.outbox")


class OutboxRelay:
    """Any number of workers may read the outbox. A row goes once its effect is in the ledger."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._engine, self._dispatcher = dispatcher.engine, dispatcher
        self._refused: set[tuple[int, int]] = set()

    async def drain(self) -> None:
        """A job. A row that fails keeps no other waiting."""
        ledger, after, errors = self._engine.ledger, 0, list[BaseException]()
        while True:
            page = await ledger.read(outbox.waiting, self._engine.routes.names, after, CHUNK)
            answers = await asyncio.gather(
                *starmap(self._accept, page.items()), return_exceptions=True
            )
            errors += [each for each in answers if isinstance(each, BaseException)][:1]
            if taken := [row for row, it in zip(page, answers, strict=True) if it is True]:
                await ledger.run(outbox.remove, {row: page[row] for row in taken})
            await self._dispatcher.flush()
            if len(page) < CHUNK:
                break
            after = max(page)
        if errors:
            raise errors[0]

    async def _accept(self, number: int, body: str) -> bool:
        text = await self._engine.ledger.codec.decode(body)
        try:
            request = msgspec.json.decode(text, type=Request)
            result = await self._dispatcher.accept(
                self._engine.routes.read(request), request.caller
            )
        except (InvalidEffect, msgspec.DecodeError) as error:
            if (row := (number, hash(text))) not in self._refused:
                self._refused.add(row)
                log.error("accepted request %d waits for a worker that takes it: %s", number, error)
            return False
        if result.outcome.kind in (OutcomeKind.CONFLICT, OutcomeKind.DENIED):
            log.warning("effect %s: %s", result.outcome.effect_id[:12], result.outcome.message)
        return True
