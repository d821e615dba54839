"""What the requests of one send allow, and what they prove. `hooks.py` reports them."""

import hashlib
import re
import time
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from onceward.core.model.answers import Ambiguous, Answer, HttpRequest, NotSent, Rejected
from onceward.core.model.declaration import Declaration
from onceward.core.rules import rule
from onceward.destinations.base import Outbound
from onceward.destinations.secrets import public_path

_READS = ("GET", "HEAD", "OPTIONS")
_GRANTS = rb"(client_credentials|refresh_token|authorization_code|password|urn(:|%3A))"
_OAUTH = re.compile(rb'(^|&)grant_type=%s|"grant_type"\s*:\s*"%s' % (_GRANTS, _GRANTS))
_OAUTH_BYTES = 16 * 1024
_SHOWN = 20


class HiddenRetry(BaseException):
    """Not an `Exception`, so that it gets through the retry loop of any SDK."""


@dataclass(eq=False)
class Request:
    method: str
    host: str
    path: str
    write: bool
    key: str | None
    began: float = field(default_factory=time.monotonic)
    ended: float | None = None
    digest: bytes | None = None
    """Of its body, unless that is a stream."""
    left: bool = False
    status: int | None = None

    def answered(self, status: int) -> None:
        self.status, self.ended = status, time.monotonic()

    def failed(self, *, left: bool = True) -> None:
        """Half of a reply is no reply, though an error's status stands without its body."""
        self.left, self.ended = self.left and left, time.monotonic()
        if self.status and self.status < 400:
            self.status = None

    @property
    def refused(self) -> bool:
        return self.status is not None and 400 <= self.status < 500

    @property
    def in_doubt(self) -> bool:
        unsure = self.status is None or self.status >= 500 or self.status == 408
        return self.ended is not None and unsure

    def __str__(self) -> str:
        return f"{self.method} {self.host}{public_path(self.path)}"


class Watch:
    """The requests of one send. It only ever takes belief away."""

    def __init__(self, declared: Declaration, outbound: Outbound) -> None:
        self._declared, self._outbound = declared, outbound
        self._requests: list[Request] = []
        self._began = time.monotonic()
        self._answer: Answer | None = None
        self.stopped: Request | None = None
        """The write whose retry was stopped."""

    def begin(self, method: str, url: str, headers: Mapping[str, str]) -> Request:
        """Before its first byte. Raises `HiddenRetry` if it must not leave."""
        parts, method = urlsplit(url), method.upper()
        host, path = parts.netloc.rpartition("@")[2], parts.path or "/"
        address = f"{parts.scheme}://{host}{path}"
        harmless = any(fnmatchcase(address, each) for each in self._declared.harmless)
        write = method not in _READS and not harmless
        request = Request(method, host, path, write, self._key(headers) if write else None)
        self._stop_retry(request, body_known=False)
        if self._answer is None:
            self._requests.append(request)
        return request

    def body(self, request: Request, body: bytes | None) -> None:
        """Before its last byte, with None for a stream. Raises `HiddenRetry` as `begin` does."""
        if request.write and body is not None:
            request.digest = hashlib.sha256(body).digest()
            request.write = not (len(body) <= _OAUTH_BYTES and _OAUTH.search(body))
        self._stop_retry(request, body_known=True)

    def _key(self, headers: Mapping[str, str]) -> str | None:
        # The claim's deadline is what keeps a replay inside the key's window.
        if self._declared.key_window is None or self._outbound.remaining <= 0:
            return None
        keys = (
            value
            for name, value in headers.items()
            if "idempoten" in name.lower() or self._outbound.reference in value
        )
        return " ".join(sorted(keys)) or None

    @rule("a write in doubt does not leave again")
    def _stop_retry(self, request: Request, body_known: bool) -> None:
        for earlier in self._writes() if request.write else ():
            same_path = (earlier.method, earlier.path) == (request.method, request.path)
            if earlier is request or not same_path:
                continue
            same_body = request.digest is not None and request.digest == earlier.digest
            replay = request.key and request.key == earlier.key and (same_body or not body_known)
            # A caller that has timed out may leave its first request waiting in a thread.
            if not replay and (earlier.in_doubt or (earlier.ended is None and same_body)):
                self.stopped = earlier
                request.failed(left=False)
                raise HiddenRetry(f"{earlier} may have taken effect, so it is not sent again")

    def _writes(self) -> list[Request]:
        return [each for each in self._requests if each.write and each.left]

    @property
    def nothing_taken(self) -> bool:
        """Whether every write that left got a 4xx."""
        return all(each.refused for each in self._writes())

    @rule("a refusal speaks only for the write that it answers")
    def _unrefused(self) -> list[Request]:
        """The writes for which the function's refusal can't speak."""
        writes = [each for each in self._writes() if not each.refused]
        if writes and (last := self._requests[-1]) is writes[-1] and last.status:
            alone = all(it.ended and it.ended <= last.began for it in self._requests[:-1])
            return writes[:-1] if alone else writes
        return writes

    def judge(self, answer: Answer) -> Answer:
        """What the send proved, given what its function says."""
        if self.stopped:
            reason = f"{self.stopped} got {_reply(self.stopped)}, and its retry was stopped"
            answer = Ambiguous(reason + self._harmless_advice([self.stopped]))
        elif isinstance(answer, Rejected | NotSent) and (writes := self._unrefused()):
            reason = f"{answer.reason}, but {writes[0]} got {_reply(writes[0])}"
            answer = Ambiguous(reason + self._harmless_advice(writes), refusal=answer)
        self._answer = answer
        return answer

    @property
    def active(self) -> bool:
        """A thread can outlive a send that is in doubt, and must not retry then either."""
        return isinstance(self._answer, Ambiguous | None)

    def _harmless_advice(self, writes: Iterable[Request]) -> str:
        """Only beside a write to another path, which may then be the effect itself."""
        path, *others = {each.path for each in writes}
        if others or all(each.path == path for each in self._requests if each.write):
            return ""
        return f'; if that changes nothing, harmless=["*{public_path(path)}"] spares this doubt'

    def advice(self, error: BaseException) -> str:
        """For an exception that no declaration covers."""
        if not (any(each.write for each in self._requests) and self.nothing_taken):
            return ""
        name = f"{type(error).__module__.partition('.')[0]}.{type(error).__name__}"
        name = name.removeprefix("builtins.")
        if self._writes():
            return f"; each write got a 4xx, so {name} in rejected or not_sent spares this doubt"
        return f"; no write left, so {name} in not_sent spares this doubt"

    @property
    def requests(self) -> tuple[HttpRequest, ...]:
        """For the timeline: the first few and the last few."""
        shown = [*self._requests]
        del shown[_SHOWN // 2 : -_SHOWN // 2]
        now = time.monotonic()
        return tuple(
            HttpRequest(
                each.method,
                each.host,
                public_path(each.path),
                round(each.began - self._began, 3),
                round((each.ended or now) - each.began, 3),
                each.status,
                each.left,
            )
            for each in shown
        )


WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


def _reply(request: Request) -> str:
    return str(request.status or "no reply")
