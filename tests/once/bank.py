"""A transfer whose workflow knows nothing of Onceward, and its activities as a user guards them."""

import asyncio
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta

import requests
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, FailureError

from onceward import Onceward, once
from onceward.core.model.callers import Signature
from onceward.core.model.controls import ControlKind, Target
from onceward.ledger import search
from onceward.operations.operator import Operator
from tests.support.waiting import eventually

ANA = Signature("ana", "checked at the bank")
PAUSE = (ControlKind.PAUSE, Target.TYPE, "deposit", ANA)


@dataclass
class Entry:
    id: str
    note: str = ""


@dataclass
class Terms:
    attempts: int = 3
    timeout: float = 5
    deadline: float | None = None
    patience: float | None = None
    non_retryable: list[str] = field(default_factory=list)
    local: bool = False
    queue: str | None = None


@workflow.defn(sandboxed=False)
class Transfer:
    @workflow.run
    async def run(self, order: str, terms: Terms) -> list:
        options = {
            "start_to_close_timeout": timedelta(seconds=terms.timeout),
            "retry_policy": RetryPolicy(
                timedelta(seconds=0.1),
                maximum_attempts=terms.attempts,
                non_retryable_error_types=terms.non_retryable,
            ),
            "result_type": Entry,
        } | ({"task_queue": terms.queue} if terms.queue else {})
        execute = workflow.execute_local_activity if terms.local else workflow.execute_activity
        deadline = terms.deadline and timedelta(seconds=terms.deadline)
        await execute("withdraw", order, **options)
        try:
            async with asyncio.timeout(terms.patience):
                entry = await execute(
                    "deposit", order, schedule_to_close_timeout=deadline, **options
                )
        except (FailureError, TimeoutError) as error:
            await execute("refund", order, **options)
            cause = error.cause if isinstance(error, ActivityError) else error
            return [
                "refunded",
                type(cause).__name__,
                getattr(cause, "type", None),
                getattr(cause, "message", ""),
            ]
        return ["deposited", entry.id, len(entry.note)]


def post(url):
    reply = requests.post(url, json={})
    reply.raise_for_status()
    return Entry(**reply.json())


def guarded(name, function, probe=None, **options):
    def step(order: str) -> Entry:
        return function()

    guard = once(name, identity=["order"], scope="bank", probe=probe, **options)
    return activity.defn(name=name)(guard(step))


def activities(provider, deposit=None, probed=False, refund=None, **options):
    def plain(name):
        return lambda: post(f"{provider.url}/{name}")

    def find(order):
        return [Entry(**each) for each in provider.visible("/deposit")]

    return [
        guarded("withdraw", plain("withdraw")),
        guarded("deposit", deposit or plain("deposit"), find if probed else None, **options),
        guarded("refund", refund, **options) if refund else guarded("refund", plain("refund")),
    ]


@dataclass
class Bank:
    client: Client
    queue: str
    plugin: Onceward

    def __post_init__(self):
        self.ledger = self.plugin.engine.ledger
        self.operator = Operator(self.ledger, lambda: asyncio.sleep(0, self.client), self.queue)

    async def transfer(self, name=None, **terms):
        return await self.client.start_workflow(
            Transfer.run,
            args=["T-1", Terms(**terms)],
            id=name or uuid.uuid4().hex,
            task_queue=self.queue,
            task_timeout=timedelta(seconds=3),
        )

    async def listed(self):
        return (await self.ledger.read(search.find, search.Filter(needs_person=True))).records

    async def deposit(self, **wanted):
        """Its record, once that is as wanted."""

        async def reached():
            page = await self.ledger.read(search.find, search.Filter(effect_type="deposit"))
            found = (it for it in page.records if all(getattr(it, k) == wanted[k] for k in wanted))
            return next(found, None)

        return await eventually(reached)

    async def act(self, verb, record, **given):
        return await self.operator.act(verb, record.effect_id, ANA, record.version, **given)


async def outlasts_its_attempts(run):
    """Returns once Temporal has ended the deposit, and its workflow waits all the same."""

    async def rerun():
        described = await run.describe()
        assert described.close_time is None, await run.result()
        pending = described.raw_description.pending_activities
        return any(
            it.activity_type.name == "onceward.rerun.deposit" and it.attempt > 1 for it in pending
        )

    await eventually(rerun)


@asynccontextmanager
async def bank_of(onceward_env, provider, *given, **options):
    steps = activities(provider, *given, **options)
    async with onceward_env(workflows=[Transfer], activities=steps) as env:
        yield Bank(env.client, env.task_queue, env.plugin)
