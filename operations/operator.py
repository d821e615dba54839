"""Operator actions, the same behind the API, the console and the command line."""

import dataclasses
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any, TypedDict, Unpack

from msgspec.structs import replace
from temporalio.client import Client
from temporalio.service import RPCError

from onceward.activities import object_ids
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core import values
from onceward.core.errors import (
    ActionRefused,
    CodecFailed,
    ConfigError,
    Forbidden,
    InvalidEffect,
    WorkflowGone,
)
from onceward.core.model.callers import Caller, Signature, clean_branch
from onceward.core.model.controls import Control, ControlKind, Target
from onceward.core.model.identity import CASELESS, clean_name, subject_by
from onceward.core.model.lookalikes import mistyped
from onceward.core.model.outcomes import Outcome
from onceward.core.model.principals import ANYONE, Principal
from onceward.core.model.record import Record
from onceward.core.protocol import operator_actions, progress, transitions
from onceward.core.protocol.next_actions import current_outcome
from onceward.core.protocol.objects import ObjectTaken
from onceward.core.protocol.operator_actions import Acted, Detail, Verb
from onceward.core.protocol.transaction import SharedState, Transaction
from onceward.ledger import (
    Ledger,
    ReadSet,
    breakers,
    codec,
    controls,
    facts,
    history,
    queues,
    schema,
    search,
    targets,
    tokens,
    waiters,
)
from onceward.operations import results
from onceward.worker import workflow_calls
from onceward.worker.schedule import reconcile_now

log = logging.getLogger("onceward.operator")

SHOWN = 10
# There may be a queue for each host. Any left out finds its work at its next look at the ledger.
_MOST_QUEUES = 8


class ActionOptions(TypedDict, total=False):
    destination_id: str | None
    fields: Mapping[str, Any] | None
    finding: int | None
    effect: Mapping[str, Any]
    """The `type`, `scope` and `fields` of one that compensates."""
    result: Any
    """What a guarded activity is to return, which may be None."""
    detached: bool


def _leave(waiter: Caller, tx: Transaction) -> bool:
    transitions.leave(tx, waiter.request_id)
    return operator_actions.gone_on(tx.record)


def _nearest(name: str, known: Iterable[str]) -> str:
    """Those that are spelt alike or share a part, as "prod" and "acme/prod" do, or else any."""
    typed, spelt = name.casefold(), {each: each.casefold() for each in sorted(known)}
    close = get_close_matches(typed, set(spelt.values()))
    near = [each for it in close for each in spelt if spelt[each] == it]
    near += [each for each, it in spelt.items() if (typed in it or it in typed) and it not in close]
    listed = ", ".join((near or list(spelt))[:SHOWN])
    return listed and (f" Did you mean {listed}?" if near else f" It knows {listed}.")


@dataclass(frozen=True)
class Operator:
    """Each action is decided in the ledger. Temporal is told afterwards, if it can be reached."""

    ledger: Ledger
    temporal: Callable[[], Awaitable[Client | None]]
    task_queue: str
    routes: Routes | None = None
    principal: Principal = ANYONE
    """What lies outside its limits does not exist for this operator."""

    def acting_as(self, principal: Principal) -> "Operator":
        return dataclasses.replace(self, principal=principal)

    async def require_live(self) -> None:
        """For work that goes on long after its token was shown."""
        name, ledger = self.principal.name, self.ledger
        if name and not await ledger.read(tokens.named, ledger.database, name):
            raise Forbidden(f"the token {name} has been revoked, or has expired")

    async def resolve(self, named: str) -> history.History:
        return await self.ledger.read(history.resolve, named, self.principal)

    async def fields(
        self, records: Sequence[Record], *, required: bool = False
    ) -> dict[str, dict[str, Any]]:
        """By effect id. Unless they are `required`, those that can't be decoded are left out."""
        bodies, texts = await self.ledger.read(search.fields, records), {}
        with suppress(*[] if required else [CodecFailed]):
            texts = await codec.each(self.ledger.codec.decode, [*bodies.values()])
        shown = {id_: texts.get(body, body) for id_, body in bodies.items()}
        return {id_: values.loads(it) for id_, it in shown.items() if not codec.is_encoded(it)}

    async def shown(self, named: str) -> history.History:
        """Decoded if it can be. A codec that is down must not hide the rest."""
        found = await self.resolve(named)
        try:
            [found] = await self.ledger.decoded([found])
        except CodecFailed as error:
            log.warning("%s", error, extra={"effect_id": found.record.effect_id})
        return found

    async def outcome(self, found: history.History) -> Outcome:
        """What a caller would be told. This takes no lock."""
        controls_in_force = (
            {}
            if found.record.proof
            else await self.ledger.read(controls.bearing, self.ledger.database)
        )
        tx = Transaction(
            found.record, await self.ledger.now(), SharedState(controls_in_force), found.payloads
        )
        return current_outcome(
            tx, self.routes.get(found.record.subject.effect_type) if self.routes else None
        )

    async def controls_in_force(self, limit: int = 1000) -> list[Control]:
        """Those in force that this operator could have given."""
        found = await self.ledger.read(controls.in_force, limit)
        ids = [each.name for each in found if each.target is Target.EFFECT]
        own = await self.ledger.read(search.among, search.Filter(within=self.principal), ids)
        return [
            each for each in found if self._commands(each.target, each.name) or each.name in own
        ]

    def _commands(self, target: Target, name: str) -> bool:
        """Whether all that such an order bears on is within the limits."""
        principal = self.principal
        if target is Target.SCOPE and not principal.types:
            return principal.has_scope(name)
        if target is Target.TYPE and not principal.scopes:
            return principal.has_type(name)
        return not principal.limited

    async def act(
        self,
        verb: Verb,
        named: str,
        by: Signature,
        version: int | None,
        **given: Unpack[ActionOptions],
    ) -> Acted:
        record = (await self.resolve(named)).record
        subject, finding, corrected, remedies = record.subject, given.get("finding"), None, []
        if (fields := given.get("fields")) is not None:
            corrected = self._routes.intent(
                subject.effect_type, subject.scope, {**subject.identity, **fields}
            )
        if (found_as := given.get("destination_id")) is not None:
            found_as = clean_name("destination_id", found_as)
            stored = await object_ids.as_stored(self.ledger, record.destination, [found_as])
            found_as = stored.get(found_as, found_as)
        if verb is Verb.COMPENSATE:
            # The remedy comes first: a crash then leaves the finding open, never falsely closed.
            operator_actions.check(record, verb, version)
            operator_actions.findings_named(record, finding)
            remedies = await self._accept_remedy(record, by, given["effect"])
        detail = Detail(
            found_as,
            corrected,
            finding,
            remedies[0].effect_id if remedies else None,
            await results.stored(self.ledger, record, given["result"])
            if "result" in given
            else None,
            detached=given.get("detached", False),
        )
        acted = await self.apply(verb, record, by, version, detail)
        await self.notify([acted.record, *remedies])
        return acted

    async def apply(
        self, verb: Verb, record: Record, by: Signature, version: int | None, detail: Detail
    ) -> Acted:
        """Record an action. `notify` must follow."""
        if verb is Verb.PROBE and not self.can_probe(record):
            raise ActionRefused(f"{record.destination} has no probe.")
        if verb is Verb.MARK_DONE and record.workflow:
            wanted = await self.ledger.read(facts.result_schema, record.subject.effect_type)
            detail = replace(detail, needs_result=wanted is not None)
        if verb.sends:
            await self.gone_on(record)
        change = partial(operator_actions.act, verb=verb, by=by, seen=version, detail=detail)
        read_set = ReadSet.of_objects(record.destination, [detail.destination_id])
        try:
            acted = await self.ledger.apply(
                record.effect_id, lambda tx: Acted(change(tx), tx.record), read_set
            )
        except ObjectTaken as taken:
            why = taken if self.principal.reaches(taken.claimant) else "Another effect has that id"
            raise ActionRefused(
                f"{why}. One object can't be two effects. Nothing was done."
            ) from None
        except WorkflowGone as refusal:
            raise WorkflowGone(f"{refusal} {await self.other_effects(record)}") from None
        log.info(verb.value, extra={"effect_id": record.effect_id, "by": by.by})
        return acted

    async def gone_on(self, record: Record) -> bool:
        """Whether its guarded activity's workflow waits no longer, which is then recorded."""
        waiter = record.waiter
        if waiter and waiter.activity and waiter.workflow_id and (client := await self.temporal()):
            with suppress(RPCError):  # Then only that workflow could send it.
                if await workflow_calls.gone(client, [waiter.workflow_id], [waiter.activity]):
                    return await self.ledger.apply(record.effect_id, partial(_leave, waiter))
        return operator_actions.gone_on(record)

    async def other_effects(self, record: Record) -> str:
        """What else its workflow has asked for, such as a refund."""
        wanted = search.Filter(workflow_id=record.workflow, within=self.principal)
        page = await self.ledger.read(search.find, wanted, limit=SHOWN)
        others = [
            f"{it.subject.effect_type} {', '.join(it.subject.identity.values())} "
            f"({it.state or 'not accepted'}, effect {it.effect_id[:12]})"
            for it in page.records
            if it.effect_id != record.effect_id
        ]
        listed = "; ".join(others) + "; and more" * bool(page.cursor)
        return f"That workflow's other effects: {listed or 'none that the ledger knows'}."

    def can_probe(self, record: Record) -> bool:
        known = self.routes.destinations.get(record.destination) if self.routes else None
        return known is None or progress.can_ask(record, known.declaration)

    async def cancel_identity(
        self, effect_type: str, scope: object, identity: Mapping[str, object], by: Signature
    ) -> Acted:
        """Cancel an effect that may not have been requested yet."""
        self.principal.require(effect_type, scope)
        spelt = await self._identity_fields(effect_type)
        fields = [each.removesuffix(CASELESS) for each in spelt]
        if wrong := set(fields) ^ identity.keys():
            raise InvalidEffect(min(wrong), f"the identity of {effect_type} is {', '.join(fields)}")
        subject = subject_by(effect_type, scope, spelt, identity)
        acted = await self.ledger.apply(
            subject.effect_id, lambda tx: Acted(operator_actions.cancel(tx, subject, by), tx.record)
        )
        await self.notify([acted.record])
        return acted

    async def _accept_remedy(
        self, record: Record, by: Signature, new: Mapping[str, Any]
    ) -> list[Record]:
        self.principal.require(new["type"], new["scope"])
        intent = self._routes.intent(new["type"], new["scope"], new["fields"])
        if intent.subject.effect_id == record.effect_id:
            raise InvalidEffect("fields", "an effect can't compensate for itself")
        caller = by.asking(f"compensating-{record.effect_id[:32]}")
        outcome = (await Engine(self.ledger, self._routes).accept(intent, caller)).outcome
        [stands] = await self.ledger.read(search.records, [outcome.effect_id])
        if not (outcome.receipt or (stands.accepted and not outcome.kind.final)):
            raise ActionRefused(f"The compensating effect was not accepted. {outcome.message}")
        return [stands]

    async def place(
        self, kind: ControlKind, target: Target, name: str, by: Signature, *, unseen: bool = False
    ) -> Control:
        name = await self._target_name(target, name)
        if target in (Target.TYPE, Target.SCOPE, Target.DESTINATION) and not unseen:
            await self._require_known(target, name)
        control = await self.ledger.run(controls.place, kind, target, name, by)
        log.info(kind.value, extra={"target": target, "target_name": name, "by": by.by})
        if kind is not ControlKind.PAUSE:
            await self.wake([name] if target is Target.EFFECT else None)
        return control

    async def lift(self, kind: ControlKind, target: Target, name: str, by: Signature) -> None:
        name = await self._target_name(target, name)
        if not await self.ledger.run(controls.lift, kind, target, name, by):
            others = [str(each) for each in await self.controls_in_force() if each.kind is kind]
            what = "everything" if target is Target.ALL else f"{target} {name}"
            listed = f" In force: {'; '.join(others[:SHOWN])}" * bool(others)
            raise ActionRefused(f"No {kind} is in force on {what}.{listed}")
        log.info(f"{kind} lifted", extra={"target": target, "target_name": name, "by": by.by})
        await self.wake([name] if target is Target.EFFECT else None)

    async def close_breaker(self, destination: str, by: Signature) -> None:
        self.principal.require_all()
        if not await self.ledger.run(breakers.close, clean_name("name", destination), by):
            raise ActionRefused(f"No breaker is open for {destination}.")
        log.info("breaker closed", extra={"destination": destination, "by": by.by})
        await self.wake(None)

    async def notify(self, records: Sequence[Record]) -> None:
        await self.wake(
            [record.effect_id for record in records],
            reconcile={it.subject.effect_type for it in records if it.needs_reconciler},
        )

    async def wake(self, effect_ids: list[str] | None, *, reconcile: Collection[str] = ()) -> None:
        """`reconcile` names the types for which a pass of the reconciler is wanted."""
        sleepers = await self.ledger.read(waiters.sleepers, effect_ids)
        if not (sleepers or reconcile) or (client := await self.temporal()) is None:
            return
        try:
            await workflow_calls.wake(client, self.ledger, sleepers)
            if reconcile:  # It gives a workflow to whatever has none, and makes a wanted probe.
                for queue in await self._queues_of(reconcile):
                    await reconcile_now(client, queue)
        except RPCError as error:
            why = error.status.name.lower().replace("_", " ")
            log.warning("Temporal was not told (%s), so waiting effects will notice later.", why)

    async def _queues_of(self, types: Collection[str]) -> list[str]:
        """Our own for the types that it serves, and for the rest those that the ledger knows."""
        served = await self.ledger.read(queues.served)
        ours = served.get(self.task_queue, set()).intersection(types)
        rest = {*types} - ours
        others = [queue for queue, names in served.items() if names & rest][:_MOST_QUEUES]
        return [self.task_queue, *others] if ours or not others else others

    async def _target_name(self, target: Target, name: str) -> str:
        stored = clean_name("name", name) if target in (Target.SCOPE, Target.TYPE) else name
        if target is not Target.EFFECT and not self._commands(target, stored):
            self.principal.require_all()
        if target is Target.ALL:
            if name.strip():
                raise InvalidEffect(
                    "target", "say whether the name is a type, scope or destination"
                )
            return ""
        name = clean_branch(name) if target is Target.BRANCH else clean_name("name", name)
        if target is Target.EFFECT:
            unseen = len(name) == 64 and not self.principal.limited and search.id_prefix(name)
            return unseen or (await self.resolve(name)).record.effect_id
        return name

    async def _require_known(self, target: Target, name: str) -> None:
        """An order on a misspelt name would stop nothing."""
        routes = self.routes or Routes({})
        declared = {Target.TYPE: routes.names, Target.DESTINATION: list(routes.destinations)}
        if name in declared.get(target, ()) or await self.ledger.read(targets.known, target, name):
            return
        known = {*declared.get(target, ()), *await self.ledger.read(targets.some, target)}
        if "*" in name:
            raise InvalidEffect(
                "name", "an order takes no wildcard; give one name, or none for all"
            )
        # A scope may well be stopped before its first effect, and nothing declares one.
        if target is Target.SCOPE and not any(mistyped(name, each) for each in known):
            return
        hint = _nearest(name, (each for each in known if self._commands(target, each)))
        raise InvalidEffect(
            "name",
            f"the ledger has never heard of the {target} {name}, so nothing was done.{hint} "
            'If the name is right, add --unseen ("unseen": true).',
        )

    async def _identity_fields(self, effect_type: str) -> tuple[str, ...]:
        known = await self.ledger.read(schema.identities)
        if effect_type not in known:
            own = ", ".join(filter(self.principal.has_type, known))
            raise InvalidEffect("type", f"is not in the ledger (known: {own})")
        return known[effect_type]

    @property
    def _routes(self) -> Routes:
        if self.routes is None:
            raise ConfigError("new fields are checked against the effect types: pass --config")
        return self.routes
