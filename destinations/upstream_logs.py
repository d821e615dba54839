"""What an upstream, and the SDK that speaks to it, add to our log, without secrets."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from onceward.destinations.secrets import Secrets, without_variables

_SDK = ("client", "httpx2", "mcp.client.stdio", "mcp.client.streamable_http")


@contextmanager
def standard_error(secrets: Secrets) -> Iterator[TextIO]:
    """A file for a child to write to. Its lines go on to ours until the child has gone."""
    reading, writing = os.pipe()

    def relay() -> None:
        with open(reading, encoding="utf-8", errors="replace") as lines:
            for line in lines:
                with suppress(OSError, ValueError):  # The child would block if we stopped reading.
                    sys.stderr.write(secrets.scrub(line))

    threading.Thread(target=relay, daemon=True).start()
    with open(writing, "w", encoding="utf-8") as file:
        yield file


def filter_sdk() -> None:
    for name in _SDK:
        logging.getLogger(name).addFilter(_scrubbed)


def _scrubbed(record: logging.LogRecord) -> bool:
    # An exception quotes what it could not parse, already cut, so only its class is kept.
    raised = record.exc_info and record.exc_info[0]
    record.msg = without_variables(record.getMessage()) + (
        f" ({raised.__name__})" if raised else ""
    )
    record.args, record.exc_info = (), None
    return True
