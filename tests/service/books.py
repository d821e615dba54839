"""A ledger and its operator, with no Temporal and no destination."""

from dataclasses import replace
from functools import partial

from onceward import Ambiguous
from onceward.core.model.callers import Caller
from onceward.core.model.declaration import declare
from onceward.core.model.effects import Route, intent_of, type_of
from onceward.core.protocol import evidence, transitions
from onceward.core.protocol.next_actions import Claim
from onceward.ledger.search import Filter
from onceward.operations import settlement
from onceward.operations.files.statement import StatementRow
from onceward.operations.operator import Operator
from tests.support.pad import ANA, Refund

LOST = Ambiguous("no reply")


class Books:
    """Effects are made by the protocol's own turns, with no destination behind them."""

    def __init__(self, ledger):
        self.ledger, self.operator = ledger, Operator(ledger, self._no_temporal, "none")

    async def _no_temporal(self):
        return None

    async def send(self, order, answer=LOST, *, scope="acme", to="bank", accounts=(), **options):
        declared = replace(declare(probes=False, breaker=False, **options), accounts=accounts)
        route, intent = (
            Route(type_of(Refund), to, declared),
            intent_of(Refund(order_id=order), scope),
        )

        def turn(tx):
            token = f"t{tx.record.version}"
            ask = partial(transitions.request, tx, token, route, intent, Caller("first"), False)
            if isinstance(claim := ask(), Claim) and answer:
                evidence.record_answer(tx, route, claim, answer)
                ask()
            return tx.record

        return await self.ledger.apply(intent.subject.effect_id, turn)

    async def now(self, record):
        return (await self.ledger.history(record.effect_id)).record

    async def act(self, record, verb, **given):
        version = (await self.now(record)).version
        return (await self.operator.act(verb, record.effect_id, ANA, version, **given)).record

    async def settle(self, *pairs, by=ANA, **covered):
        rows = [StatementRow(line, *pair) for line, pair in enumerate(pairs, 2)]
        return await settlement.settle(
            self.operator, rows, Filter(destination="bank", **covered), by
        )
