"""A transfer between two accounts. It knows nothing of Onceward, and calls activities by name."""

from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError


@dataclass
class Transfer:
    transfer_id: str
    source: str
    target: str
    cents: int


async def step(name: str, transfer: Transfer) -> str:
    return await workflow.execute_activity(
        name,
        transfer,
        start_to_close_timeout=timedelta(seconds=5),
        retry_policy=RetryPolicy(maximum_attempts=3),
    )


@workflow.defn
class MoveMoney:
    @workflow.run
    async def run(self, transfer: Transfer) -> str:
        try:
            await step("withdraw", transfer)
        except ActivityError:
            return "not withdrawn"
        try:
            return f"deposited as {await step('deposit', transfer)}"
        except ActivityError:
            workflow.logger.info("The deposit failed, so the money goes back.")
        # Giving up here would leave the money in neither account.
        while True:
            try:
                return f"refunded as {await step('refund', transfer)}"
            except ActivityError:
                await workflow.sleep(2)
