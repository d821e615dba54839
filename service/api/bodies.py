"""Reading a request's body without holding up the sends that share its event loop."""

import asyncio
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import TypeVar, TypeVarTuple

from fastapi import Request
from starlette.requests import ClientDisconnect

from onceward.core import values
from onceward.core.errors import InvalidEffect, TooLarge

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# Room for the largest fields with every character escaped.
MAX_BODY = 2 * 1024 * 1024
_SMALL = 32 * 1024
# One thread, so that large bodies wait for each other and take nothing from the loop's own pool.
_READER = ThreadPoolExecutor(1, "onceward-reader")

_OPENING = re.compile(r'\s*+\{\s*+"effects"\s*+:\s*+\[\s*+', re.ASCII)
_COMMA = re.compile(r"\s*+,\s*+", re.ASCII)
_CLOSING = re.compile(r"\s*+]", re.ASCII)
_END = re.compile(r"\s*+}\s*+", re.ASCII)
_NOT_A_BATCH = 'must be {"effects": [...]} and nothing else'


async def read_body(request: Request, limit: int) -> bytes:
    too_large = TooLarge("body", f"is larger than {limit // 1024} KiB")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise InvalidEffect("body", "ended early") from None
    request.state.body_size = len(body)
    return bytes(body)


async def aside(request: Request, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """For work that grows with the body, which must have been read."""
    if request.state.body_size <= _SMALL:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_READER, work, *arguments)


def parse_body(body: bytes) -> object:
    return values.parse_input("body", body)


def parse_batch(body: bytes) -> object:
    """The effects of a large one are parsed as they are asked for, so a bad one ends the work."""
    if len(body) <= MAX_BODY:
        return parse_body(body)
    with values.parsing("body"):
        text = body.decode(json.detect_encoding(body), "surrogatepass")
    if not (opening := _OPENING.match(text)):
        raise InvalidEffect("body", _NOT_A_BATCH)
    return {"effects": _items(text, opening.end())}


def _items(text: str, at: int) -> Iterator[object]:
    for index in count():
        if closing := _CLOSING.match(text, at):
            if not _END.fullmatch(text, closing.end()):
                raise InvalidEffect("body", _NOT_A_BATCH)
            return
        if index:
            if not (comma := _COMMA.match(text, at)):
                raise InvalidEffect("body", _NOT_A_BATCH)
            at = comma.end()
        with values.parsing(name := f"effects.{index}"):
            item, length = _item(name, text, at)
        yield item
        at += length


def _item(name: str, text: str, at: int) -> tuple[object, int]:
    """The parser can't be interrupted, so it is shown no more than one effect may take."""
    try:
        return values.INPUT_DECODER.raw_decode(text[at : at + _SMALL])
    except json.JSONDecodeError:
        most = text[at : at + MAX_BODY]
    try:
        return values.INPUT_DECODER.raw_decode(most)
    except json.JSONDecodeError as error:
        # An error in a word or an escape is placed at its start.
        at_the_cut = error.pos > MAX_BODY - 16 or error.msg.startswith("Unterminated")
        if at_the_cut and at + MAX_BODY < len(text):
            raise TooLarge(name, f"is larger than {MAX_BODY // 1024} KiB") from None
        raise
