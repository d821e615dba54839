"""Many effects in few activities, which is safe only because each step is safe to repeat."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import islice
from typing import Unpack

from msgspec.structs import replace
from temporalio import workflow

from onceward.core.effects import Effect
from onceward.core.errors import InvalidEffect, TooLarge
from onceward.core.messages import CHUNK, Request, pack
from onceward.core.outcome import Outcome
from onceward.core.values import MAX_BATCH, MAX_BATCH_BYTES
from onceward.workflows.perform import Options, request_of, send_requests

# Temporal warns of a payload past 512 KiB, and takes at most 4 MB from one workflow task.
_CHUNK_BYTES = 400 * 1024
_TASK_BYTES = 2 * 1024 * 1024


async def perform_many(
    effects: Iterable[Effect], *, scope: str, **options: Unpack[Options]
) -> list[Outcome]:
    """`try_perform` for each effect, all at once. The outcomes are in the same order."""
    chunks = list(_chunks(_requests(effects, scope, options)))
    if sum(size for _, size in chunks) > MAX_BATCH_BYTES:
        raise TooLarge("effects", f"are larger than {MAX_BATCH_BYTES >> 20} MiB in all")
    running, unflushed = [], 0
    try:
        # No chunk waits for another, so a straggler holds up only the answer.
        for chunk, size in chunks:
            if unflushed + size > _TASK_BYTES:
                await workflow.sleep(timedelta(milliseconds=1))
                unflushed = 0
            unflushed += size
            running.append(asyncio.create_task(send_requests(chunk, options)))
        return [outcome for outcomes in await asyncio.gather(*running) for outcome in outcomes]
    finally:
        for task in running:
            task.cancel()


def _requests(effects: Iterable[Effect], scope: str, options: Options) -> list[Request]:
    listed = list(islice(effects, MAX_BATCH + 1))
    if len(listed) > MAX_BATCH:
        raise TooLarge("effects", f"are more than {MAX_BATCH:,}")
    batch, workflow_id, requests = workflow.uuid4().hex, workflow.info().workflow_id, []
    for index, effect in enumerate(listed):
        try:
            requests.append(request_of(effect, scope, options, f"{batch}.{index}", workflow_id))
        except InvalidEffect as error:
            raise error.within(f"effects.{index}") from None
    return requests


def _chunks(requests: list[Request]) -> Iterator[tuple[list[Request], int]]:
    chunk: list[Request] = []
    size = 0
    envelope = len(json.dumps(pack(replace(requests[-1], payload="")))) if requests else 0
    for request in requests:
        needed = envelope + len(json.dumps(request.payload))
        if chunk and (len(chunk) == CHUNK or size + needed > _CHUNK_BYTES):
            yield chunk, size
            chunk, size = [], 0
        chunk.append(request)
        size += needed
    if chunk:
        yield chunk, size
