import asyncio

from temporalio import activity

HANG = object()


def scripted(name, *attempts):
    """An activity whose attempts hang or raise as listed, and then succeed."""

    async def call() -> None:
        number = activity.info().attempt
        if number <= len(attempts):
            if attempts[number - 1] is HANG:
                await asyncio.Future()
            raise attempts[number - 1]

    return activity.defn(name=name)(call)
