"""The fault proxy, with a script and a record for each trial."""

import json
import math
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from onceward.testing.proxy import Action, Exchange, Fault, FaultProxy

OUTAGE = Fault(Action.REFUSE, status=429)
_MARKER = re.compile(r"order-\d{7}")


@dataclass
class Line:
    """One trial's traffic."""

    script: list[Fault] = field(default_factory=list)
    """What happens to its first sends, in order."""
    down_until: float = -math.inf
    """Until then, whatever the script leaves is refused, reads too."""
    log: list[Exchange] = field(default_factory=list)

    @property
    def sends(self) -> list[Exchange]:
        return [each for each in self.log if each.method == "POST"]


class Wire(FaultProxy):
    def __init__(self, upstream: str) -> None:
        super().__init__(upstream)
        self._lines: dict[str, Line] = {}
        self._by_reference: dict[str, Line] = {}

    def open(self) -> tuple[str, Line]:
        """A new order id, which marks the trial's requests."""
        marker = f"order-{len(self._lines):07}"
        return marker, self._lines.setdefault(marker, Line())

    def choose(self, exchange: Exchange) -> Fault | None:
        if (line := self._line(exchange)) is None:
            return None
        line.log.append(exchange)
        if exchange.method == "POST" and line.script:
            return line.script.pop(0)
        return OUTAGE if exchange.at < line.down_until else None

    def _line(self, exchange: Exchange) -> Line | None:
        if marker := _MARKER.search(exchange.body + exchange.target):
            line = self._lines[marker[0]]
            if exchange.body and (reference := json.loads(exchange.body).get("client_ref")):
                self._by_reference[reference] = line
            return line
        # Onceward's probe names only the reference that its send carried.
        query = parse_qs(urlsplit(exchange.target).query)
        return self._by_reference.get(query.get("client_ref", [""])[0])
