"""Checking a deployment, in plain words."""

from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack
from pathlib import Path

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.client import Client
from temporalio.service import RPCError

from onceward.activities.routes import Routes
from onceward.activities.sight_checker import SightChecker
from onceward.core.errors import CodecFailed, LedgerUnavailable, OncewardError, WrongLedger
from onceward.core.messages import system_queue
from onceward.core.model.breakers import advice
from onceward.core.model.declaration import spell
from onceward.core.model.effects import type_of
from onceward.core.protocol.sight_checks import SightCheck
from onceward.ledger import (
    Ledger,
    breakers,
    controls,
    facts,
    failures,
    history,
    job_runs,
    outbox,
    queues,
    schema,
    search,
)
from onceward.service.config import Config, load
from onceward.service.config.settings import Settings
from onceward.service.runtime import cluster
from onceward.service.runtime.ledgers import ledger_of
from onceward.verification import Grade, Observation, observed
from onceward.worker.binding import Binding
from onceward.worker.restores import RestoreDetector
from onceward.worker.temporal_store import TemporalStore
from onceward.worker.workflow_calls import pollers


async def examine(
    file: Path | None, settings: Settings, sample: int | None
) -> AsyncIterator[Observation]:
    """One failed part doesn't stop the checks of the others."""
    config = None
    try:
        if file is None:
            yield observed("configuration", True, "no file, and the plugin needs none")
        else:
            config = load(file)
            yield observed("configuration", True, f"{file}: {len(config.routes)} effect type(s)")
            for name, destination in config.destinations.items():
                declared = destination.declaration
                yield observed(f"destination {name}", True, f"{declared.tier}. {declared.promise}")
    except OncewardError as error:
        yield observed("configuration", False, str(error))
    async with AsyncExitStack() as stack:
        ledger = None
        try:
            opened = await stack.enter_async_context(ledger_of(settings).existing())
            async for observation in _ledger(opened, config, sample):
                yield observation
            ledger = opened
        except OncewardError as error:
            yield observed("ledger", False, str(error))
        async for observation in _temporal(settings, ledger, service=file is not None):
            yield observation


async def _ledger(
    ledger: Ledger, config: Config | None, sample: int | None
) -> AsyncIterator[Observation]:
    found = await ledger.read(ledger.database.durability)
    shown = ", ".join(f"{name} = {value}" for name, (value, _) in found.items())
    safe = all(safe for _, safe in found.values())
    risk = "" if safe else ". A crash could forget a claim, and repeat its send."
    yield observed("durability", safe, f"{ledger.database.label}: {shown}{risk}")
    yield observed("schema", True, f"version {schema.HEAD}")  # Opening it has seen to that.
    await ledger.check_writable()
    if config:
        await ledger.read(schema.check_identities, map(type_of, config.routes))
        async for observation in _sight_checker(ledger, Routes(config.routes)):
            yield observation
    checked, wrong = await ledger.read(history.drifted, sample)
    which = f"; {len(wrong)} differ, such as {wrong[0]}" if wrong else ""
    yield observed(
        "cached state", not wrong, f"{checked} effect(s) compared with their events{which}"
    )
    if last := (await ledger.read(job_runs.last_runs)).get(job_runs.RECONCILER):
        age = max(await ledger.now() - last, 0)
        recent = age < 60 + 3 * (config.reconcile_every if config else 10)
        yield observed("reconciler", recent, f"last pass {spell(age)} ago", Grade.WARNING)
    else:
        yield Observation("reconciler", Grade.WARNING, "it has not run yet")
    for it in await ledger.read(failures.current, await ledger.now()):
        said = f"{it.job} has failed {it.count} times in a row in {it.process}: {it.cause}"
        yield Observation("job", Grade.WARNING if it.outage else Grade.FAILED, said)
    if count := await ledger.read(search.count, search.Filter(needs_person=True)):
        yield Observation("need a person", Grade.NOTE, f"{count}; `onceward list --needs-person`")
    if waiting := await ledger.read(outbox.count):
        yield Observation("accept", Grade.WARNING, f"{waiting} request(s) wait for a worker")
    for control in await ledger.read(controls.in_force):
        if control.kind != "block":
            yield Observation("sends are held", Grade.WARNING, str(control))
    for place, breaker in (await ledger.read(breakers.tripped)).items():
        yield Observation("breaker", Grade.WARNING, advice(*place, breaker))


async def _sight_checker(ledger: Ledger, routes: Routes) -> AsyncIterator[Observation]:
    checker, now = SightChecker(ledger, routes), await ledger.now()
    for name, destination in routes.destinations.items():
        declared = destination.declaration
        if declared.probes and declared.sight_check:
            for account in declared.accounts or [""]:
                check = f"probe {name} {account}".strip()
                try:
                    for route in (it for it in routes if it.destination == name):
                        await ledger.salt(route.effect_type.name)  # Or no witness can be read.
                    yield _probe_check(check, await checker.check(name, account, now, now))
                except CodecFailed as error:
                    grade = Grade.FAILED if ledger.codec.present else Grade.NOTE
                    yield Observation(check, grade, f"unchecked: {error}")
        await destination.close()


def _probe_check(check: str, sight: SightCheck) -> Observation:
    if sight.newest is None:
        why = "unchecked: it has no witness yet, so it permits no resend"
        return Observation(check, Grade.NOTE, f"{why}; run `onceward verify`")
    if sight.found is None:
        cause = "is blind: it finds none of" if sight.answered else "fails for each of"
        return observed(check, False, f"it {cause} the newest effects; run `onceward verify`")
    if sight.found != sight.newest:
        return Observation(check, Grade.WARNING, "it finds an older effect only")
    return observed(check, True, "it finds the newest effect")


async def _temporal(
    settings: Settings, ledger: Ledger | None, *, service: bool
) -> AsyncIterator[Observation]:
    options = cluster.existing(settings.home)
    client = await cluster.connect(options)
    if client is None or options is None:
        if options is None and not service:
            yield observed("temporal", False, "set TEMPORAL_ADDRESS to the one your workers use")
            return
        where = f"{options['target_host']} does not answer" if options else "none is running"
        advise = service and not cluster.configured().get("target_host")
        advice = "; run `onceward serve`, or set TEMPORAL_ADDRESS" if advise else ""
        yield observed("temporal", False, where + advice)
        return
    try:
        served = {settings.task_queue: set[str]()}
        if not (service or settings.queue_named):
            served = await ledger.read(queues.served) if ledger else {}
        workers = {queue: await _workers(client, queue) for queue in served}
        yield observed("temporal", True, f"{options['target_host']}, namespace {client.namespace}")
        if ledger and not served:
            why = "no worker with a `once` activity or a route has started on this ledger"
            yield observed("workers", False, why)
        covered = {name for queue in served if workers[queue] for name in served[queue]}
        for queue, count in workers.items():
            said = f"{count} polled {queue} in the last few minutes"
            # The ledger remembers a queue for ever, so one that nothing needs may be retired.
            needed = not (ledger and any(workers.values())) or await ledger.read(
                queues.any_open, served[queue] - covered
            )
            yield observed("workers", count, said, Grade.FAILED if needed else Grade.WARNING)
        if ledger:
            async for observation in _kept_in_temporal(ledger, client, served):
                yield observation
    except RPCError as error:
        yield observed("temporal", False, f"{options['target_host']}: {error}")
    except LedgerUnavailable as error:
        yield observed("ledger", False, str(error))


async def _workers(client: Client, home: str) -> int:
    kind = TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY
    return max([len(await pollers(client, queue, kind)) for queue in (home, system_queue(home))])


async def _kept_in_temporal(
    ledger: Ledger, client: Client, task_queues: Iterable[str]
) -> AsyncIterator[Observation]:
    ours = await ledger.read(facts.ledger_id)
    for queue in task_queues:
        try:
            if (await Binding(ledger, lambda: client, queue).verify()).entries:
                yield observed("ledger id", True, f"{ours}, which serves {queue}")
        except WrongLedger as error:
            yield observed("ledger id", False, str(error))
    if await RestoreDetector(ledger, TemporalStore(lambda: client), ours).would_declare():
        why = "the ledger has lost commits, or Temporal's copy of its watermarks was overwritten"
        yield Observation(
            "restore", Grade.WARNING, f"{why}; the next worker will declare a restore"
        )
