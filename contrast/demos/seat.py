"""The one-way seat: a reply is lost after the destination commits, then the worker is killed."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any

from onceward import OutcomeKind, State, execute_effect
from onceward.contrast import b5, shop, worker
from onceward.contrast.stage import Stage, killed
from onceward.core.model import events, timeline
from onceward.core.model.effects import Effect, effect_id, payload_of
from onceward.core.model.events import CheckName, Verdict
from onceward.ledger import search
from onceward.testing.proxy import Action, Fault, FaultProxy

ONCEWARD, B5 = "onceward", "b5"
LOST_REPLY = Fault(Action.LOSE_REPLY)
KILL_POINT = Fault(Action.HOLD, method=None)
"""The worker's next request, whatever it is, is discarded, and the worker is killed."""


@dataclass(frozen=True)
class Target:
    """A destination, and the same intent as each arm would express it."""

    url: str
    routes: Callable[..., object]
    """Called in the worker with the proxy's address as `base_url`."""
    effect: Effect
    reworded: Effect
    operation: b5.Operation
    count: Callable[[str], Awaitable[int]]
    """How many objects an arm has made, by the destination's own record."""
    headers: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)


def reference_target(stage: Stage) -> Target:
    order = partial(shop.Order, order_id="9410", customer_ref="C-0007", amount=Decimal("412.00"))
    first = order(note="One-way seat to Lisbon")
    paths = {ONCEWARD: "/c2/orders", B5: "/c2/b5-orders"}

    async def count(arm: str) -> int:
        return sum(made.collection == paths[arm] for made in await stage.reference.committed())

    return Target(
        stage.reference.url,
        shop.routes,
        first,
        order(note="Please book the Lisbon seat, one way"),
        b5.Operation("order.create:9410", paths[B5], payload_of(first)),
        count,
    )


async def run(stage: Stage, target: Target | None = None) -> dict[str, Any]:
    """Play both arms under the same two faults, and return the summary."""
    target = target or reference_target(stage)
    summary = {
        arm: await play(stage, target, await stage.proxy(target.url, (LOST_REPLY, KILL_POINT)))
        for arm, play in ((ONCEWARD, _onceward), (B5, _b5))
    }
    counts = [summary[arm]["destination_effects"] for arm in (ONCEWARD, B5)]
    return {**summary, "contrast_holds": counts == [1, 2]}


async def _onceward(stage: Stage, target: Target, proxy: FaultProxy) -> dict[str, Any]:
    say, queue = partial(stage.say, ONCEWARD), stage.queue(ONCEWARD)
    ask = partial(execute_effect, stage.client, scope=shop.SCOPE, task_queue=queue)
    routes = {"routes": worker.name_of(target.routes), "base_url": proxy.url, **target.settings}
    start_worker = partial(
        stage.start_worker, queue, worker.onceward_arm, ledger=stage.ledger_url, **routes
    )
    id_ = effect_id(target.effect, scope=shop.SCOPE)
    first = await start_worker()
    asking = stage.start_task(ask(target.effect))
    _, named = await stage.recorded(id_, events.Named)
    subject = named.subject
    facts = ", ".join(f"{name} {value}" for name, value in subject.identity.items())
    what = f"{subject.effect_type} in {subject.scope}: {facts}"
    say("Business facts name the effect", what, "ledger")
    say("They hash to one id", subject.effect_id, "ledger")
    entry, _ = await stage.recorded(id_, events.Bound)
    say("Recorded before anything is sent", entry.state, "ledger")
    _, decision = await stage.recorded(id_, events.Decided)
    checks = ", ".join(f"{check.name} {check.verdict}" for check in decision.checks)
    say("The gate allows", f"decision {decision.number}: {checks}", "ledger")
    _, claim = await stage.recorded(id_, events.Claimed)
    sent = await proxy.struck(LOST_REPLY)
    say("One send", f"attempt {claim.attempt}: {sent.method} {sent.target}", "proxy")
    say("The destination commits", _effects(await target.count(ONCEWARD)), "destination")
    entry, _ = await stage.recorded(id_, events.Answered)
    say("The reply is lost", entry.state, "ledger")

    await proxy.struck(KILL_POINT)
    say("The worker is killed", await killed(first), "process")
    doubts = await stage.ledger.read(search.count, search.Filter(state=State.AMBIGUOUS))
    second = await start_worker()
    say("A new process takes over and probes", f"pid {second.pid}, {doubts} open effect", "ledger")
    entry, _ = await stage.recorded(id_, events.Probed)
    say("The probe finds it", timeline.describe(entry).title, "ledger")
    entry, found = await stage.recorded(id_, events.Found)
    say("Settled", f"{entry.state}, {found.finding}; told {(await asking).kind}", "ledger")

    repeat = await ask(target.reworded, rationale="The first call seemed to time out.")
    entry, decision = await stage.recorded(id_, events.Decided, lambda each: each.variant)
    dedup = next(check for check in decision.checks if check.name is CheckName.DEDUP)
    cited = f"{timeline.describe(entry).title}, citing {dedup.evidence}"
    say("A reworded retry comes from a new workflow", cited, "ledger")
    await second.stop()

    history = await stage.ledger.history(id_)
    return {
        "effect_id": id_,
        "destination_effects": await target.count(ONCEWARD),
        "state": history and history.record.state,
        "classification": history and history.record.classification,
        "duplicate_rejected": repeat.kind is OutcomeKind.DUPLICATE
        and dedup.verdict is Verdict.DENY,
    }


async def _b5(stage: Stage, target: Target, proxy: FaultProxy) -> dict[str, Any]:
    say, queue = partial(stage.say, B5), stage.queue(B5)
    start_worker = partial(
        stage.start_worker, queue, worker.b5_arm, base_url=proxy.url, headers=target.headers
    )
    first = await start_worker()
    handle = await b5.start(stage.client, target.operation, queue)
    sent = await proxy.struck(LOST_REPLY)
    made = _effects(await target.count(B5))
    say("It sends with a key, and the reply is lost", f"key {sent.key}; {made}", "proxy")
    await proxy.struck(KILL_POINT)
    death = await killed(first)
    second = await start_worker()
    say("The worker is killed and restarts", f"{death}; new pid {second.pid}", "process")
    await handle.result()
    history = (await handle.fetch_history()).events
    attempt = max(event.activity_task_started_event_attributes.attempt for event in history)
    retry = f"attempt {attempt}, key {proxy.sends()[-1].key}"
    say("Temporal retries with the same key", retry, "history")
    effects = await target.count(B5)
    say("The destination commits again", _effects(effects), "destination")
    await second.stop()
    return {"destination_effects": effects}


def _effects(count: int) -> str:
    return "1 effect" if count == 1 else f"{count} effects"
