"""Whether a failed attempt may have acted, from what Temporal keeps of its failure.

Types decide where they can, since a codec may hide the message. Some can't: `requests` has one for
a refused and a broken connection, every HTTP client has one for 402 and 502, and Go's say little.
"""

import re
from collections.abc import Iterator
from enum import StrEnum

from temporalio.api.enums.v1 import TimeoutType
from temporalio.api.failure.v1 import Failure


class Doubt(StrEnum):
    """Why an attempt may have acted."""

    START_TO_CLOSE = "start-to-close timeout"
    HEARTBEAT = "heartbeat timeout"
    SCHEDULE_TO_CLOSE = "schedule-to-close timeout"
    INTERRUPTED = "worker shutdown or interruption"
    WORKFLOW_CLOSED = "workflow closed during the attempt"
    WORKFLOW_TASK = "lost workflow task"
    REQUEST_TIMEOUT = "request timeout"
    CONNECTION = "broken connection"
    SERVER_ERROR = "server error"
    HTTP_ERROR = "HTTP error of unknown status"
    RESULT = "result too large"


_TIMEOUTS = {
    TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE: Doubt.START_TO_CLOSE,
    TimeoutType.TIMEOUT_TYPE_HEARTBEAT: Doubt.HEARTBEAT,
    TimeoutType.TIMEOUT_TYPE_SCHEDULE_TO_CLOSE: Doubt.SCHEDULE_TO_CLOSE,
}


class _Signs:
    """Patterns for an exception's type, with or without its package, and for its message."""

    def __init__(self, types: str, phrases: str = "(?!)") -> None:
        self._types, self._phrases = re.compile(types), re.compile(phrases, re.IGNORECASE)

    def shown_by(self, failure: Failure) -> bool:
        kind = failure.application_failure_info.type
        return bool(self._types.search(kind) or self._phrases.search(failure.message))


_NEVER_CONNECTED = _Signs(
    r"ConnectionRefused|ECONNREFUSED|\bConnect(Error|Exception)$|Connect(ion)?Timeout|OpenTimeout"
    r"|PoolTimeout|NewConnectionError|ClientConnector|EndpointConnectionError|HostConnectException"
    r"|NameResolution|gaierror|UnknownHost|DNSError|NoRouteToHost|SSLCertVerif|SSLHandshake",
    r"connection refused|ECONNREFUSED|actively refused|failed to establish a new connection"
    r"|connect (timed out|ETIMEDOUT)|\bdial tcp\b|no such host|ENOTFOUND|EAI_AGAIN"
    r"|failed to resolve|name or service not known|certificate.verify.failed|TLS handshake timeout",
)
_HTTP_ERROR = _Signs(
    r"\b(HTTPError|HTTPStatusError|ClientResponseError|APIStatusError|HttpError"
    r"|HttpRequestException|HttpResponseException)$"
)
_DOUBTS = {
    Doubt.INTERRUPTED: _Signs(
        r"\b(WorkerShutdown|Activity(Pause|Reset)|CancelledError|CancelledFailure"
        r"|InterruptedException|BrokenProcessPool|ActivityWorkerShutdownException)$",
        r"worker is shutting down|context canceled",
    ),
    Doubt.RESULT: _Signs(r"^PayloadsTooLarge$", r"result exceeds size limit"),
    Doubt.REQUEST_TIMEOUT: _Signs(
        r"(?i)time(d)?out(error|exception)?$|deadline_?exceeded|\bTaskCanceledException$",
        r"deadline.exceeded|i/o timeout|read timed out|timeout of \d+ms exceeded|ETIMEDOUT",
    ),
    Doubt.CONNECTION: _Signs(
        r"Connection(Reset|Aborted|Closed|Lost)?(Error|Exception)$|BrokenPipe|Disconnected"
        r"|\b(Remote)?ProtocolError$|\b(Read|Write|Network|Socket)Error$|IncompleteRead"
        r"|ChunkedEncodingError|Client(OS|Payload)Error|SSLEOFError|\bSocketException$"
        r"|NoHttpResponseException|HttpIOException|ECONNRESET|EPIPE",
        r"connection (was )?(reset|aborted|closed)|broken pipe|socket hang up|ECONNRESET"
        r'|other side closed|server closed the connection|": (unexpected )?EOF$',
    ),
    Doubt.SERVER_ERROR: _Signs(
        r"ServerError|BadGateway|ServiceUnavailable|\bAPIError$",  # The last is Stripe's 5xx.
        r"internal server error|bad gateway|service unavailable|gateway time-?out"
        r"|\((InternalError|InternalFailure|ServiceUnavailable)\)",
    ),
}
_NAMED_STATUS = re.compile(
    r"\b(?:HTTP(?: error)?|status(?:[ _]?code)?|error (?:code|occurred)|returned|answered)"
    r"[ :=(]{1,3}([45]\d\d)\b",
    re.IGNORECASE,
)
# Not a port, nor a part of an address or an id.
_BARE_STATUS = re.compile(r"(?<![\w:/.=-])(?<!port )([45]\d\d)\b")


def doubt_of(failure: Failure) -> Doubt | None:
    """None if the attempt never connected, was refused, or failed in a way that we don't know."""
    if failure.HasField("timeout_failure_info"):
        # Its cause is the failure of the attempt before, which counts if this one never began.
        return _TIMEOUTS.get(failure.timeout_failure_info.timeout_type) or cause_doubt(failure)
    if failure.HasField("canceled_failure_info"):
        return Doubt.INTERRUPTED
    chain = list(_chain(failure))
    if any(map(_NEVER_CONNECTED.shown_by, chain)):
        return None
    if status := next(filter(None, map(_status, chain)), None):
        return Doubt.SERVER_ERROR if status >= 500 or status == 408 else None
    for link in chain:
        for doubt, signs in _DOUBTS.items():
            if signs.shown_by(link):
                return doubt
    return Doubt.HTTP_ERROR if any(map(_HTTP_ERROR.shown_by, chain)) else None


def cause_doubt(failure: Failure) -> Doubt | None:
    return doubt_of(failure.cause) if failure.HasField("cause") else None


def is_guards(failure: Failure) -> bool:
    """Whether `once` raised it, to wait."""
    kinds = (link.application_failure_info.type for link in _chain(failure))
    return any(kind in ("EffectUnknown", "EffectPending") for kind in kinds)


def _chain(failure: Failure) -> Iterator[Failure]:
    yield failure
    if failure.HasField("cause"):
        yield from _chain(failure.cause)


def _status(failure: Failure) -> int | None:
    found = _NAMED_STATUS.search(failure.message)
    if not found and _HTTP_ERROR.shown_by(failure):
        found = _BARE_STATUS.search(failure.message)
    return int(found[1]) if found else None
