"""Checking a deployment, in plain words."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.service import RPCError

from onceward.activities.dispatch import RPC_TIMEOUT
from onceward.core.declaration import spell
from onceward.core.effects import type_of
from onceward.core.errors import OncewardError
from onceward.ledger import Ledger, agenda, controls, history, schema
from onceward.service import cluster
from onceward.service.config import Config, load
from onceward.service.settings import Settings


class Health(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"


@dataclass(frozen=True)
class Diagnosis:
    check: str
    health: Health
    detail: str


def _either(check: str, good: object, detail: str, bad: Health = Health.FAILED) -> Diagnosis:
    return Diagnosis(check, Health.OK if good else bad, detail)


async def examine(file: Path, settings: Settings, sample: int | None) -> AsyncIterator[Diagnosis]:
    """Changes nothing. One failed part doesn't stop the checks of the others."""
    config = None
    try:
        config = load(file)
        yield _either("configuration", True, f"{file}: {len(config.routes)} effect type(s)")
        for name, destination in config.destinations.items():
            declared = destination.declaration
            yield _either(f"destination {name}", True, f"{declared.tier}. {declared.promise}")
    except OncewardError as error:
        yield _either("configuration", False, str(error))
    try:
        async for diagnosis in _ledger(settings.existing_ledger(), config, sample):
            yield diagnosis
    except OncewardError as error:
        yield _either("ledger", False, str(error))
    async for diagnosis in _temporal(settings):
        yield diagnosis


async def _ledger(
    ledger: Ledger, config: Config | None, sample: int | None
) -> AsyncIterator[Diagnosis]:
    found = await ledger.read(ledger.database.durability)
    shown = ", ".join(f"{name} = {value}" for name, (value, _) in found.items())
    safe = all(safe for _, safe in found.values())
    risk = "" if safe else ". A crash could forget a claim, and repeat its send."
    yield _either("durability", safe, f"{ledger.database.label}: {shown}{risk}")
    revision = await ledger.read(schema.revision)
    current = revision == schema.HEAD
    yield _either("schema", current, f"version {revision}; this release uses {schema.HEAD}")
    if not current:
        return
    if config:
        await ledger.read(schema.check_identities, map(type_of, config.routes))
    checked, wrong = await ledger.read(history.drifted, sample)
    which = f"; {len(wrong)} differ, such as {wrong[0]}" if wrong else ""
    yield _either(
        "cached state", not wrong, f"{checked} effect(s) compared with their events{which}"
    )
    if last := (await ledger.read(agenda.marks)).get(agenda.RECONCILER):
        age = max(await ledger.now() - last, 0)
        recent = age < 60 + 3 * (config.reconcile_every if config else 10)
        yield _either("reconciler", recent, f"last pass {spell(age)} ago", Health.WARNING)
    else:
        yield Diagnosis("reconciler", Health.WARNING, "it has not run yet")
    for control in await ledger.read(controls.in_force):
        if control.order != "block":
            yield Diagnosis("sends are held", Health.WARNING, str(control))


async def _temporal(settings: Settings) -> AsyncIterator[Diagnosis]:
    options = cluster.existing(settings.home)
    client = await cluster.connect(options)
    if client is None or options is None:
        where = f"{options['target_host']} does not answer" if options else "none is running"
        yield _either("temporal", False, f"{where}; run `onceward serve`, or set TEMPORAL_ADDRESS")
        return
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=settings.task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
    )
    try:
        queue = await client.workflow_service.describe_task_queue(request, timeout=RPC_TIMEOUT)
    except RPCError as error:
        yield _either("temporal", False, f"{options['target_host']}: {error}")
        return
    yield _either("temporal", True, f"{options['target_host']}, namespace {client.namespace}")
    polling = f"{len(queue.pollers)} polled {settings.task_queue} in the last few minutes"
    yield _either("workers", queue.pollers, polling)
