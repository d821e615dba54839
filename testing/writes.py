"""The writes of one round: which may be faulted, and which of them an earlier round made too."""

import ipaddress
import re
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from onceward.core.errors import ConfigError
from onceward.destinations.secrets import public_path
from onceward.destinations.watch.rules import Request
from onceward.testing.network import Exchange, FaultKind

LAG = 5.0
"""Real seconds that a lookup gets to show a write which arrived, before any time is skipped."""


@dataclass(frozen=True, eq=False)
class Write:
    request: Request
    activity: str
    activity_id: str
    effect_type: str | None
    effect_id: str | None

    @property
    def host(self) -> str:
        return _plain(urlsplit(f"//{self.request.host}").hostname or "")

    @property
    def shape(self) -> str:
        return public_path(self.request.path)

    def may_be(self, other: "Write") -> bool:
        """Any segment may be a fresh id, and the port that of a fresh server."""
        ours, theirs = (
            (it.activity, it.effect_type, it.request.method, it.host, it.request.path.count("/"))
            for it in (self, other)
        )
        return ours == theirs

    def likeness(self, other: "Write") -> tuple[int, ...]:
        """Temporal numbers a workflow's activities, which tells those that run at once apart."""
        ours, theirs = self.request, other.request
        segments = zip(ours.path.split("/"), theirs.path.split("/"), strict=True)
        return (
            self.shape == other.shape,
            self.activity_id == other.activity_id,
            sum(one == another for one, another in segments),
            ours.host == theirs.host,
            ours.query == theirs.query,
            ours.digest == theirs.digest,
        )

    def __str__(self) -> str:
        ours = self.effect_type and self.activity.startswith("onceward.")
        sending = f", sending {self.effect_type}" if ours else ""
        return f"{self.request} in activity {self.activity}{sending}"


@dataclass(frozen=True)
class Made:
    write: Write
    exchange: Exchange
    counterpart: Write | None
    """The same write in the first round."""


class Writes:
    """Does `fault` to the write that stands for `target`, one of the first round's `learnt`."""

    def __init__(
        self,
        hosts: Collection[str],
        learnt: Sequence[Write] = (),
        target: Write | None = None,
        fault: FaultKind | None = None,
    ) -> None:
        self._hosts, self._learnt, self._target, self._fault = hosts, learnt, target, fault
        self._made: list[Made] = []
        self._lock = threading.Lock()

    def begin(self, write: Write) -> Exchange:
        with self._lock:
            taken = {it.counterpart for it in self._made if not it.exchange.failed}
            free = (it for it in self._learnt if it not in taken and write.may_be(it))
            counterpart = max(free, key=write.likeness, default=None)
            exchange = Exchange(self._fault if counterpart is self._target else None)
            self._made.append(Made(write, exchange, counterpart))
        return exchange

    @property
    def faultable(self) -> list[Write]:
        answered = (it.write for it in self._made if it.exchange.status)
        return [it for it in answered if self._allowed(it.host)]

    @property
    def left_alone(self) -> list[Write]:
        return [it.write for it in self._made if not self._allowed(it.write.host)]

    @property
    def unanswered(self) -> list[Write]:
        return [it.write for it in self._made if not it.exchange.status]

    @property
    def struck(self) -> Write | None:
        """The write that met the fault, unless it was a new one that was taken for the target."""
        hits = (it for it in self._made if it.exchange.fault and not it.exchange.failed)
        if not (self._target and (hit := next(hits, None)) and hit.exchange.ended):
            return None
        target, others = self._target, (it.write for it in self._made if not it.counterpart)
        passed = any(it.may_be(target) and it.shape == target.shape for it in others)
        return None if passed and hit.write.shape != target.shape else hit.write

    def at_rest(self, effect_id: str) -> bool:
        """Whether the destination has had its time to act on this effect's writes, and show it."""
        for exchange in (it.exchange for it in self._made if it.write.effect_id == effect_id):
            if exchange.ended is None:
                return False
            refused = 400 <= (exchange.status or 0) < 500
            arrived = exchange.status or exchange.failed
            if arrived and not refused and time.monotonic() < exchange.ended + LAG:
                return False
        return True

    def _allowed(self, host: str) -> bool:
        if host in self._hosts or f".{host}".endswith(".localhost"):
            return True
        address = _address(host)
        return bool(address and (getattr(address, "ipv4_mapped", None) or address).is_loopback)


def host_names(hosts: Iterable[str]) -> frozenset[str]:
    given = [hosts] if isinstance(hosts, str | bytes) or not isinstance(hosts, Iterable) else hosts
    return frozenset(map(_host_name, given))


def _host_name(given: object) -> str:
    if not isinstance(given, str):
        raise ConfigError(f"hosts: takes names as text, and not {type(given).__name__}")
    name = _plain(given.strip().removeprefix("[").removesuffix("]"))
    if _address(name) or re.fullmatch(r"[\w-]+(\.[\w-]+)*", name):
        return name
    # It is not quoted, since a URL may hold a credential.
    raise ConfigError(
        'hosts: takes whole names, such as "sandbox.example.com", '
        "with no scheme, port, path or wildcard"
    )


def _plain(host: str) -> str:
    if address := _address(host):
        return str(address)
    try:
        return host.lower().removesuffix(".").encode("idna").decode()
    except UnicodeError:
        return host


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
