"""Operator actions, the same behind the API, the console and the command line."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from temporalio.client import Client
from temporalio.service import RPCError

from onceward.activities import dispatch
from onceward.activities.routes import Routes
from onceward.core import actions, protocol
from onceward.core.actions import Detail, Result, Verb
from onceward.core.callers import Caller, Signature, clean_branch
from onceward.core.controls import Control, Order, Target
from onceward.core.errors import ActionRefused, ConfigError, InvalidEffect
from onceward.core.identity import clean_name, subject_of
from onceward.core.record import Record
from onceward.core.states import OutcomeKind
from onceward.ledger import Ledger, controls, history, schema, search, waiters

log = logging.getLogger("onceward.operator")


@dataclass(frozen=True)
class Acted:
    result: Result
    record: Record


@dataclass(frozen=True)
class Operator:
    """Each action is decided in the ledger. Temporal is told afterwards, if it can be reached."""

    ledger: Ledger
    temporal: Callable[[], Awaitable[Client | None]]
    task_queue: str
    routes: Routes | None = None

    async def act(
        self,
        verb: Verb,
        effect: str,
        by: Signature,
        version: int | None,
        *,
        destination_id: str | None = None,
        fields: Mapping[str, Any] | None = None,
        finding: int | None = None,
    ) -> Acted:
        record = (await self.ledger.read(history.resolve, effect)).record
        subject, corrected = record.subject, None
        if fields is not None:
            given = {**subject.identity, **fields}
            corrected = self._routes.intent(subject.effect_type, subject.scope, given)
        if destination_id is not None:
            destination_id = clean_name("destination_id", destination_id)
        acted = await self.apply(
            verb, record, by, version, Detail(destination_id, corrected, finding)
        )
        await self.notify([acted.record])
        return acted

    async def apply(
        self, verb: Verb, record: Record, by: Signature, version: int | None, detail: Detail
    ) -> Acted:
        """Record an action. `notify` must follow."""
        if verb is Verb.PROBE and not self.can_probe(record):
            raise ActionRefused(f"{record.destination} has no probe.")
        change = partial(actions.act, verb=verb, by=by, seen=version, detail=detail)
        acted = await self.ledger.apply(record.effect_id, lambda d: Acted(change(d), d.record))
        log.info(verb.value, extra={"effect_id": record.effect_id, "by": by.by})
        return acted

    def can_probe(self, record: Record) -> bool:
        known = self.routes.destinations.get(record.destination) if self.routes else None
        return known is None or known.declaration.probes

    async def cancel_identity(
        self, effect_type: str, scope: object, identity: Mapping[str, object], by: Signature
    ) -> Acted:
        """Cancel an effect that may not have been requested yet."""
        fields = await self._identity_fields(effect_type)
        if wrong := set(fields) ^ identity.keys():
            raise InvalidEffect(min(wrong), f"the identity of {effect_type} is {', '.join(fields)}")
        subject = subject_of(effect_type, scope, identity)
        acted = await self.ledger.apply(
            subject.effect_id, lambda draft: Acted(actions.cancel(draft, subject, by), draft.record)
        )
        await self.notify([acted.record])
        return acted

    async def compensate(
        self,
        effect: str,
        by: Signature,
        version: int | None,
        finding: int | None,
        effect_type: str,
        scope: object,
        fields: Mapping[str, Any],
    ) -> Acted:
        record = (await self.ledger.read(history.resolve, effect)).record
        actions.check(record, Verb.COMPENSATE, version)
        actions.findings_named(record, finding)
        intent, rules = (
            self._routes.intent(effect_type, scope, fields),
            self._routes[effect_type].rules,
        )
        remedy = intent.subject.effect_id
        if remedy == record.effect_id:
            raise InvalidEffect("fields", "an effect can't compensate for itself")
        caller = Caller(f"compensating-{record.effect_id[:32]}", rationale=by.reason)
        accept = partial(protocol.accept, rules=rules, intent=intent, caller=caller)
        # The remedy is accepted first: a crash then leaves the finding open, never falsely closed.
        told, _ = await self.ledger.apply(remedy, accept, rules.effect_type)
        if told.kind in (OutcomeKind.CONFLICT, OutcomeKind.DENIED, OutcomeKind.FAILED):
            raise ActionRefused(f"The compensating effect was not accepted. {told.message}")
        detail = Detail(finding=finding, compensation=remedy)
        acted = await self.apply(Verb.COMPENSATE, record, by, version, detail)
        await self.notify(await self.ledger.read(search.records, [remedy]))
        return acted

    async def place(self, order: Order, target: Target, name: str, by: Signature) -> Control:
        name = await self._target_name(target, name)
        control = await self.ledger.run(controls.place, order, target, name, by)
        log.info(order.value, extra={"target": target, "target_name": name, "by": by.by})
        if order is not Order.PAUSE:
            await self._wake([name] if target is Target.EFFECT else None)
        return control

    async def lift(self, order: Order, target: Target, name: str, by: Signature) -> None:
        name = await self._target_name(target, name, placing=False)
        if not await self.ledger.run(controls.lift, order, target, name, by):
            raise ActionRefused(f"No {order} is in force on {target} {name}".strip() + ".")
        log.info(f"{order} lifted", extra={"target": target, "target_name": name, "by": by.by})
        await self._wake([name] if target is Target.EFFECT else None)

    async def notify(self, records: Sequence[Record]) -> None:
        await self._wake(
            [record.effect_id for record in records],
            reconcile=any(record.needs_reconciler for record in records),
        )

    async def _wake(self, effect_ids: list[str] | None, *, reconcile: bool = False) -> None:
        sleepers = await self.ledger.read(waiters.sleepers, effect_ids)
        if not (sleepers or reconcile) or (client := await self.temporal()) is None:
            return
        try:
            await dispatch.wake(client, self.ledger, sleepers)
            if reconcile:  # It gives a workflow to whatever has none, and makes a wanted probe.
                await dispatch.reconcile_now(client, self.task_queue)
        except RPCError as error:
            log.warning("Temporal was not told, so waiting effects will notice later: %s", error)

    async def _target_name(self, target: Target, name: str, *, placing: bool = True) -> str:
        """A misspelt name would stop nothing, so it is checked where it can be."""
        if target is Target.ALL:
            if name.strip():
                raise InvalidEffect(
                    "target", "say whether the name is a type, scope or destination"
                )
            return ""
        name = clean_branch(name) if target is Target.BRANCH else clean_name("name", name)
        if target is Target.EFFECT:
            unseen = len(name) == 64 and history.id_prefix(name)
            return unseen or (await self.ledger.read(history.resolve, name)).record.effect_id
        if placing and target is Target.TYPE:
            await self._identity_fields(name)
        known = self.routes.destinations if self.routes else None
        if placing and target is Target.DESTINATION and known is not None and name not in known:
            raise InvalidEffect("name", f"is not a destination (known: {', '.join(known)})")
        return name

    async def _identity_fields(self, effect_type: str) -> tuple[str, ...]:
        known = await self.ledger.read(schema.identities)
        if effect_type not in known:
            raise InvalidEffect("type", f"is not in the ledger (known: {', '.join(known)})")
        return known[effect_type]

    @property
    def _routes(self) -> Routes:
        if self.routes is None:
            raise ConfigError("new fields are checked against the effect types: pass --config")
        return self.routes
