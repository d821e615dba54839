"""Many effects in few activities, which is safe only because each step is safe to repeat."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterable, Iterator
from datetime import timedelta
from itertools import islice
from typing import Any, TypeVar, Unpack

from msgspec.structs import replace
from temporalio import workflow

from onceward.core.errors import InvalidEffect, TooLarge, within
from onceward.core.messages import CHECK, CHUNK, ROOM, Perform, Request, pack
from onceward.core.model.effects import Effect
from onceward.core.model.outcomes import Outcome
from onceward.core.values import MAX_BATCH, MAX_BATCH_BYTES
from onceward.workflows import asked
from onceward.workflows.perform import Options, message_of, request_of, send
from onceward.workflows.waiting import run_to_end

T = TypeVar("T")

# Temporal warns of a payload past 512 KiB, and takes at most 4 MB from one workflow task.
_CHUNK_BYTES = 400 * 1024
_TASK_BYTES = 2 * 1024 * 1024
# It ends a run whose history passes 50 MiB.
_HISTORY_BYTES, _HISTORY_LIMIT = 40 * 1024 * 1024, 50 * 1024 * 1024
_LEAST_REPLY = 200


async def perform_many(
    effects: Iterable[Effect], *, scope: str, **options: Unpack[Options]
) -> list[Outcome]:
    """`try_perform` for each effect, all at once. The outcomes are in the same order."""
    chunks = list(_chunks(_requests(effects, scope, options)))
    size = sum(size for _, size in chunks)
    if size > MAX_BATCH_BYTES:
        raise TooLarge("effects", f"are larger than {MAX_BATCH_BYTES >> 20} MiB in all")
    # The requests are written twice, and the replies share what is then left of the history.
    used = workflow.info().get_current_history_size() + min(len(chunks), 2) * size
    least = used + _LEAST_REPLY * sum(len(chunk) for chunk, _ in chunks)
    if chunks and least > _HISTORY_LIMIT and workflow.patched("onceward-room-first"):
        raise TooLarge("effects", "don't fit in what is left of the history; continue as new first")
    room, first, batches = min(ROOM, (_HISTORY_BYTES - used) // max(len(chunks), 1)), 0, []
    for chunk, size in chunks:
        batches.append((replace(message_of(chunk, options), first=first, room=room), size))
        first += len(chunk)
    # One activity checks all of its requests before it sends any. Several must all agree first.
    if len(batches) > 1 and workflow.patched("onceward-check-first"):
        queue = options.get("task_queue")
        await _each(batches, lambda batch: run_to_end(CHECK, pack(batch), queue))
    replies = await _each(batches, lambda batch: send(batch, options))
    return [outcome for outcomes in replies for outcome in outcomes]


async def _each(
    batches: list[tuple[Perform, int]], start: Callable[[Perform], Coroutine[Any, Any, T]]
) -> list[T]:
    running, unflushed = [], 0
    try:
        # No chunk waits for another, so a straggler holds up only the answer.
        for batch, size in batches:
            if unflushed + size > _TASK_BYTES:
                await workflow.sleep(timedelta(milliseconds=1))
                unflushed = 0
            unflushed += size
            running.append(asyncio.create_task(start(batch)))
        return await asyncio.gather(*running)
    finally:
        for task in running:
            task.cancel()


def _requests(effects: Iterable[Effect], scope: str, options: Options) -> list[Request]:
    for option in ("reverses", "local"):
        if options.get(option):
            raise InvalidEffect(option, "is about one effect, so it is for `perform`")
    listed = list(islice(effects, MAX_BATCH + 1))
    if len(listed) > MAX_BATCH:
        raise TooLarge("effects", f"are more than {MAX_BATCH:,}")
    batch, workflow_id, requests = workflow.uuid4().hex, workflow.info().workflow_id, []
    for index, effect in enumerate(listed):
        with within(f"effects.{index}"):
            requests.append(request_of(effect, scope, options, f"{batch}.{index}", workflow_id))
        asked.note(effect, requests[-1].scope)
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
