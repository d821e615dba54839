"""What the requests of one send allow, and what they prove. `hooks.py` reports them."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from urllib.parse import parse_qsl, urlsplit

from onceward.core.model.answers import Ambiguous, Answer, HttpRequest, NotSent, Ok, Rejected
from onceward.core.model.declaration import Declaration
from onceward.core.rules import rule
from onceward.destinations.base import Outbound
from onceward.destinations.secrets import public_path, without_variables

_READS = ("GET", "HEAD", "OPTIONS")
_GRANT = re.compile("client_credentials|refresh_token|authorization_code|password|urn:.+")
_OAUTH_BYTES = 16 * 1024
_SHOWN = 20


class HiddenRetry(BaseException):
    """Not an `Exception`, so that it gets through the retry loop of any SDK."""


@dataclass(eq=False)
class Request:
    method: str
    host: str
    path: str
    query: str
    write: bool
    key: str | None = None
    began: float = field(default_factory=time.monotonic)
    ended: float | None = None
    digest: bytes | None = None
    """Of its body, unless that is a stream."""
    left: bool = False
    status: int | None = None
    cut_short: Callable[[], bool] = bool
    """For a client that does not raise through us when a reply's body breaks off."""

    def answered(self, status: int) -> None:
        self.status, self.ended = status, time.monotonic()

    def failed(self, *, left: bool = True) -> None:
        """Half of a reply is no reply, though an error's status stands without its body."""
        self.left, self.ended = self.left and left, self.ended or time.monotonic()
        if self.status and self.status < 400:
            self.status = None

    @property
    def refused(self) -> bool:
        return self.status is not None and 400 <= self.status < 500

    @property
    def accepted(self) -> bool:
        """A form is accepted with a 302 or a 303. Other redirects ask for the request again."""
        return self.status is not None and (self.status < 300 or self.status in (302, 303))

    @property
    def in_doubt(self) -> bool:
        unsure = self.status is None or self.status >= 500 or self.status == 408
        return self.ended is not None and unsure

    def repeats(self, other: "Request") -> bool:
        same_url = (self.host, self.path, self.query) == (other.host, other.path, other.query)
        return same_url and self.digest is not None and self.digest == other.digest

    def __str__(self) -> str:
        return f"{self.method} {without_variables(self.host)}{public_path(self.path)}"


class Observer:
    """Is told of each request, and tells the writes from the rest."""

    def __init__(self, harmless: Sequence[str]) -> None:
        self._harmless = harmless

    def begin(self, method: str, url: str, headers: Mapping[str, str]) -> Request:
        """Before its first byte."""
        parts, method = urlsplit(url), method.upper()
        host, path = parts.netloc.rpartition("@")[2], parts.path or "/"
        address = f"{parts.scheme}://{host}{path}"
        harmless = any(fnmatchcase(address, each) for each in self._harmless)
        return Request(method, host, path, parts.query, method not in _READS and not harmless)

    def body(self, request: Request, body: bytes | None) -> None:
        """Before its last byte, with None for a stream."""
        if request.write and body is not None:
            request.digest = hashlib.sha256(body).digest()
            request.write = not _asks_for_a_token(body)


class Watch(Observer):
    """The requests of one send. They can put its answer in doubt, and never do more."""

    def __init__(self, declared: Declaration, outbound: Outbound) -> None:
        super().__init__(declared.harmless)
        self._declared, self._outbound = declared, outbound
        self._requests: list[Request] = []
        self._began = time.monotonic()
        self._answer: Answer | None = None
        self.stopped: Request | None = None
        """The write whose repeat was stopped."""

    def begin(self, method: str, url: str, headers: Mapping[str, str]) -> Request:
        """Raises `HiddenRetry` if it must not leave."""
        if (request := super().begin(method, url, headers)).write:
            request.key = self._key(headers)
        self._stop_retry(request, body_known=False)
        if self._answer is None:
            self._requests.append(request)
        return request

    def body(self, request: Request, body: bytes | None) -> None:
        """Raises `HiddenRetry` as `begin` does."""
        super().body(request, body)
        self._stop_retry(request, body_known=True)
        self._stop_straggler(request)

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
        if not request.write:
            return
        for earlier in self._writes():
            same_path = (earlier.method, earlier.path) == (request.method, request.path)
            if earlier is request or not same_path:
                continue
            same = request.repeats(earlier)
            if request.key and request.key == earlier.key and (same or not body_known):
                continue
            # Once the send is over, other writes to that path may be the application's own.
            in_doubt = earlier.in_doubt and (same or self._answer is None)
            # A caller that timed out may leave its first request waiting in a thread. And a loop
            # begins again when it can't parse a reply, or when a later request fails.
            again = same and (
                earlier.ended is None or earlier.accepted or self._failed_since(earlier)
            )
            if in_doubt or again:
                self.stopped = earlier
                request.failed(left=False)
                raise HiddenRetry(f"{earlier} may have taken effect, so it is not sent again")

    def _failed_since(self, write: Request) -> bool:
        later = self._requests[self._requests.index(write) + 1 :]
        return not write.refused and any(it.refused or it.in_doubt for it in later)

    def _stop_straggler(self, request: Request) -> None:
        """After a refusal the effect may be sent again at once, or be made up for."""
        refused = isinstance(self._answer, Rejected | NotSent)
        if request.write and refused and self._outbound.remaining > 0:
            raise HiddenRetry(f"{request} is not sent, since its function has reported a refusal")

    def _writes(self) -> list[Request]:
        """Those that have left, or are connecting and may yet."""
        for each in self._requests:
            if each.cut_short():
                each.failed()
        return [it for it in self._requests if it.write and (it.left or it.ended is None)]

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
        """What a failed send leaves running, in a thread or a task, may still write."""
        return not isinstance(self._answer, Ok)

    def _harmless_advice(self, writes: Iterable[Request]) -> str:
        """Only beside a write to another path, which may then be the effect itself."""
        path, *others = {each.path for each in writes}
        pattern = f"*{public_path(path)}"
        rest = [each.path for each in self._requests if each.write and each.path != path]
        if others or not rest or any(fnmatchcase(each, pattern) for each in rest):
            return ""
        return f'; if that changes nothing, harmless=["{pattern}"] spares this doubt'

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
                without_variables(each.host),
                public_path(each.path),
                round(each.began - self._began, 3),
                round((each.ended or now) - each.began, 3),
                each.status,
                each.left,
            )
            for each in shown
        )


WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


def _asks_for_a_token(body: bytes) -> bool:
    if len(body) <= _OAUTH_BYTES and b"grant_type" in body:
        with suppress(ValueError, RecursionError):
            form = json.loads(body) if body.startswith(b"{") else dict(parse_qsl(body.decode()))
            return bool(_GRANT.fullmatch(str(form.get("grant_type"))))
    return False


def _reply(request: Request) -> str:
    return str(request.status or "no reply")
